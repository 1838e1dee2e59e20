"""The rows, labels and memory that all tasks of one stage use."""

import hashlib
import logging
from dataclasses import dataclass

import numpy as np
from sqlalchemy.orm import Session

from fedmend.arrays import Array
from fedmend.site.site_data import SiteData
from fedmend.study.tasks import Phase, Task
from fedmend.wire.arrays import get_array_bytes
from fedmend_agent.grants.worklists import get_capacity
from fedmend_agent.labels import overlay
from fedmend_agent.privacy.replies import DataVersion, ReplyLedger
from fedmend_agent.store.outbound import LabelVersionPin
from fedmend_agent.work import snapshots
from fedmend_agent.work.agent_context import AgentContext
from fedmend_agent.work.site_rows import build_site_data
from fedmend_agent.work.study_data import StudyData

log = logging.getLogger(__name__)


@dataclass
class StageData:
    """The site's data in the stage `number`."""

    number: int
    site_data: SiteData
    row_keys: Array
    version: DataVersion
    last_serial: int | None = None
    """The last task applied to `site_data.memory`. None if the memory must be restored."""
    snapshot: bytes = b""
    """The memory as it is stored in the database."""

    def restore_memory(self, session: Session, study_uid: str, serial: int) -> None:
        """Reset the memory to its state before task `serial`."""
        self.snapshot = snapshots.load_snapshot(session, study_uid, before_serial=serial)
        memory, is_known_row = snapshots.deserialize_memory(self.snapshot, self.row_keys)
        self.site_data.memory.clear()
        # A learner cannot initialize only some rows, so any new row discards the whole memory.
        if is_known_row.all():
            self.site_data.memory.update(memory)


def is_first_task(task: Task) -> bool:
    """Return whether `task` begins its stage."""
    return task.phase is Phase.DESCRIBE and not task.round


def pin_label_version(
    context: AgentContext, study_uid: str, task: Task, ledger: ReplyLedger | None
) -> LabelVersionPin:
    """Return the pin of the stage of `task`. A new or restarted stage gets the latest labels."""
    latest_version = overlay.get_latest_version(context.store)
    with context.store.write() as session:
        pin = session.get(LabelVersionPin, (study_uid, task.stage))
        if pin and not (is_first_task(task) and task.seed != pin.seed):
            return pin
        return session.merge(
            LabelVersionPin(
                study=study_uid,
                stage=task.stage,
                seed=task.seed,
                version=latest_version,
                number=ledger.count_pin(session) if ledger else 0,
            )
        )


def build_stage_data(
    context: AgentContext, data: StudyData, pin: LabelVersionPin, min_rows: int
) -> StageData:
    """Return `data` with the corrections up to `pin` applied, and an empty memory."""
    corrected = overlay.get_labels(context.store, data.spec, data.dataset, pin.version)
    if corrected.unapplied_count:
        log.warning(
            "%s: %d corrections no longer match the data; see `client_agent labels held`",
            data.spec.name,
            corrected.unapplied_count,
        )
    site_data = build_site_data(
        context.site_name,
        data.dataset,
        corrected,
        data.holdout_mask,
        min_rows=min_rows,
        capacity=get_capacity(context.store),
        predictions=data.predictions,
    )
    # With the same noise, equal replies would show that an edited prediction is of no patient here.
    stamp = np.frombuffer(data.prediction_stamp, np.uint8)
    version = DataVersion(
        pin.number,
        _hash_arrays(data.row_keys, corrected.labels, corrected.reviewed, data.holdout_mask, stamp),
        _hash_arrays(data.row_keys, data.holdout_mask),
    )
    return StageData(pin.stage, site_data, data.row_keys, version)


def _hash_arrays(*arrays: Array) -> bytes:
    return hashlib.sha256(b"".join(map(get_array_bytes, arrays))).digest()[:16]

"""The rules that create, start, pause, advance and end a study.

`actor` is the name written to the audit log. An operator's change to a finished study raises
ConflictError.
"""

import secrets
import uuid
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from fedmend.engine.state import STAGE_GROUPS, State
from fedmend.errors import ConflictError
from fedmend.study.ledger import Ledger
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase
from fedmend_server.domain import grants
from fedmend_server.domain.events import COORDINATOR_ACTOR
from fedmend_server.domain.study import (
    MembershipState,
    StageResult,
    Study,
    StudyChange,
    StudyStatus,
)


def create_study(spec: StudySpec, seed: int | None, now: datetime) -> Study:
    """Return a new study of `spec`. A `seed` of None selects a random seed."""
    return Study(
        id=uuid.uuid4().hex,
        spec=spec,
        seed=secrets.randbits(63) if seed is None else seed,
        receipt_key=secrets.token_hex(32),
        created_at=now,
        ledger=Ledger(spec.budget.total),
        members=dict.fromkeys(spec.sites, MembershipState.INVITED),
    )


def start_study(study: Study, actor: str, now: datetime) -> StudyChange:
    """Start `study`. Raises ConflictError if fewer than `quorum.sites` sites have joined."""
    study.require_active()
    if study.started_at:
        return study, ()
    joined_count, quorum = len(study.joined_sites), study.spec.quorum.sites
    if joined_count < quorum:
        raise ConflictError(
            f"{study.name} needs {quorum} sites to start; {joined_count} joined so far"
        )
    event = study.create_event(actor, "study.start", f"{joined_count} sites")
    return replace(study, started_at=now), [event]


def pause_study(study: Study, actor: str, now: datetime) -> StudyChange:
    """Pause `study`: no tasks are sent and no grants expire until it is resumed."""
    study.require_active()
    if study.paused_at:
        return study, ()
    return replace(study, paused_at=now), [study.create_event(actor, "study.pause")]


def resume_study(study: Study, actor: str, now: datetime) -> StudyChange:
    """Resume `study`, and extend each open grant's deadline by the duration of the pause."""
    study.require_active()
    if not study.paused_at:
        return study, ()
    study = grants.postpone_deadlines(study, now - study.paused_at)
    event = study.create_event(actor, "study.resume")
    return replace(study, paused_at=None), [event]


def cancel_study(study: Study, actor: str, reason: str, now: datetime) -> StudyChange:
    """Cancel `study` and its open grants, and discard its unfinished training."""
    if study.cancelled_at:
        return study, ()
    study.require_active()
    study, events = grants.cancel_open_grants(study, actor)
    study = replace(study, cancelled_at=now, files=get_persistent_files(study))
    return study, [study.create_event(actor, "study.cancel", reason), *events]


def restart_stage(
    study: Study, actor: str, reason: str, *, is_short_of_privacy_budget: bool = False
) -> StudyChange:
    """Restart the current stage with a new seed, because sites' labels may have changed.

    A completed study is reopened at its last stage. Sites are then asked to renew that stage's
    privacy budget, as they are if it `is_short_of_privacy_budget`. Raises ConflictError if the
    stage is under review.
    """
    is_completed = study.status is StudyStatus.COMPLETED
    if not is_completed:
        study.require_active()
    stage = study.state.stage
    if study.state.phase is Phase.CORRECT:
        raise ConflictError(f"stage {stage} is under review; its training is over")
    study = replace(
        study,
        rerun_count=study.rerun_count + (is_completed or is_short_of_privacy_budget),
        state=study.state.restart_stage(),
        files=get_persistent_files(study),
        seed=secrets.randbits(63),
    )
    detail = f"stage {stage}: {reason}" if reason else f"stage {stage}"
    return study, [study.create_event(actor, "stage.restart", detail)]


def reseed_stage(study: Study, site: str, serial: int) -> StudyChange:
    """Restart the stage, if it is still at the step `serial` whose weights `site` has refused."""
    if study.is_finished or study.state.serial != serial:
        return study, ()
    reason = f"with a new seed, because {site} has answered at these weights with other labels"
    return restart_stage(study, COORDINATOR_ACTOR, reason)


def archive_study(study: Study, actor: str, name: str) -> StudyChange:
    """Rename the cancelled `study` to `name`, so that a new study can take its name."""
    if study.archived_name:
        return study, ()
    event = study.create_event(actor, "study.rename", f"to {name}")
    return replace(study, archived_name=name), [event]


def advance_study(
    study: Study, state: State, files: Mapping[str, str], result: StageResult | None
) -> StudyChange:
    """Apply the engine's next `state`, whose array groups are stored in `files`.

    `result` is set after a stage's assessment: its grants are proposed, or the study completes.
    Does nothing if `study` finished or its serial changed while `state` was being computed.
    """
    if study.is_finished or state.serial != study.state.serial + 1:
        return study, ()
    if state.phase is Phase.DONE and "carried" in study.files:
        files = {**files, "carried": study.files["carried"]}  # A rerun starts from it.
    study = replace(study, state=replace(state, groups={}), files=files)
    if result is None:
        return study, ()
    earlier_results = (earlier for earlier in study.results if earlier.stage < result.stage)
    study = replace(study, results=(*earlier_results, result))
    if result.selection:
        return grants.propose_grants(study, result.selection.grants, result.at)
    study, events = grants.cancel_open_grants(study, COORDINATOR_ACTOR)
    return study, [*events, study.create_event(COORDINATOR_ACTOR, "study.complete")]


def record_privacy_spent(study: Study, fractions: Mapping[str, float]) -> Study:
    """Return `study` with each site's spending raised to its entry in `fractions`, if any."""
    spent = study.privacy_spent
    increases = {site: value for site, value in fractions.items() if value > spent.get(site, 0)}
    return replace(study, privacy_spent={**spent, **increases}) if increases else study


def replace_situation_files(study: Study, actor: str, files: Mapping[int, str]) -> StudyChange:
    """Make each stage in `files` refer to that file, a copy of its situation without sketches."""
    if not files:
        return study, ()
    results = tuple(
        replace(result, situation_file=files[result.stage]) if result.stage in files else result
        for result in study.results
    )
    event = study.create_event(actor, "evidence.purge", f"stages {', '.join(map(str, files))}")
    return replace(study, results=results), [event]


def get_persistent_files(study: Study) -> dict[str, str]:
    """Return the entries of `study.files` that are retained after a stage's training."""
    return {group: name for group, name in study.files.items() if group not in STAGE_GROUPS}

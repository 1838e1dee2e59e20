"""Computes the reply to each task of one study, and commits it before it is sent."""

from dataclasses import dataclass, field

from fedmend.arrays import Arrays
from fedmend.data import Dataset
from fedmend.privacy.ledger import BudgetExhaustedError
from fedmend.secure_aggregation.participant import Release
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase, Task
from fedmend.v1.site_pb2 import Refusal
from fedmend.wire.arrays import get_array_bytes
from fedmend_agent.privacy.replies import PendingCharge
from fedmend_agent.work import (
    admission,
    assessed_models,
    data_questions,
    policy,
    snapshots,
    weight_reuse,
)
from fedmend_agent.work.agent_context import AgentContext
from fedmend_agent.work.outbound_log import OutboundRecord
from fedmend_agent.work.refusal import TaskRefusalError, refuse_on_error
from fedmend_agent.work.secure_rounds import SecureRounds
from fedmend_agent.work.stage_data import (
    StageData,
    build_stage_data,
    is_first_task,
    pin_label_version,
)
from fedmend_agent.work.study_data import StudyData, load_study_data


@dataclass(frozen=True)
class _ComputedReply:
    """A reply before any masking, and what must be committed before it is sent."""

    arrays: Arrays = field(default_factory=dict)
    charge: PendingCharge | None = None
    weight_fingerprints: list[bytes] = field(default_factory=list)
    """Only in a study without noise."""


class TaskExecutor:
    """Executes the tasks of one study. All methods block, so call them from a worker thread."""

    def __init__(
        self, context: AgentContext, study_uid: str, spec: StudySpec, rerun_count: int = 0
    ) -> None:
        """Check the policy, load the data and record consent, or raise RefusalError."""
        self.context, self.study_uid, self.spec = context, study_uid, spec
        self.rerun_count = rerun_count
        self._stage: StageData | None = None
        self._secure_rounds = SecureRounds(context, study_uid, spec.name)
        self.spent_fraction: float | None = None
        """The part of the privacy budget spent as of the last reply. None without noise."""
        self.config = admission.load_allowing_config(context, study_uid, spec)
        with refuse_on_error(Refusal.UNSUPPORTED):
            self.components = context.site_directory.load_components(
                spec, context.extensions.learners
            )
        self._data = self._load_data(cached=None)
        self._ledger = admission.join_study(
            context, study_uid, self.components, self.config.policy, rerun_count
        )

    @property
    def dataset(self) -> Dataset:
        return self._data.dataset

    def execute_task(self, serial: int, task: Task) -> Arrays:
        """Return the reply to `task`, whose sequence number in the study is `serial`.

        The outbound record, the privacy charge or weight exposures, and the memory snapshot are
        committed first. Raises TaskRefusalError to refuse this task, and RefusalError to refuse
        the study.
        """
        with refuse_on_error(Refusal.POLICY, TaskRefusalError):
            components = self.components.resolve_model(task.arrays)
            # This raises if the study plans no such task.
            components.get_reply_fields(task.phase, task.stage, task.round)
        stage = self._stage
        if is_first_task(task) or not stage or stage.number != task.stage:
            stage = self._stage = self._begin_stage(task)
        if task.phase is Phase.PROBE:
            with self.context.store.write() as session:
                policy.record_probes(session, self.config.policy, self.study_uid, task)
        if stage.last_serial is None or serial <= stage.last_serial:
            with self.context.store.read() as session:
                stage.restore_memory(session, self.study_uid, serial)
        stage.last_serial = None  # Until the commit, the memory is newer than its snapshot.
        computed = _ComputedReply()

        def compute_arrays(round_task: Task, release: Release | None) -> Arrays:
            nonlocal computed
            computed = self._compute_reply(stage, round_task, release)
            return computed.arrays

        try:
            if training := components.secure_training if task.phase is Phase.TRAIN else None:
                reply = self._secure_rounds.compute_reply(
                    training, task, stage.version, compute_arrays
                )
            else:
                reply = compute_arrays(task, None)
            if task.phase is Phase.ASSESS:
                assessed_models.save_model(self.context.site_directory, self.spec, task)
                data_questions.log_questions(self.spec, stage.site_data, task)
            self._commit_reply(stage, serial, task, reply, computed, is_masked=bool(training))
        except BudgetExhaustedError as error:
            raise TaskRefusalError(Refusal.BUDGET_SPENT, str(error)) from None
        return reply

    def _compute_reply(
        self, stage: StageData, task: Task, release: Release | None
    ) -> _ComputedReply:
        """Run `task` on the data of `stage`. `release` is given for an input to a secure sum."""
        arguments = self.components, stage.site_data, task, stage.site_data.sites
        charge, fingerprints = None, []
        if self._ledger:
            with self.context.store.read() as session:
                charge = self._ledger.prepare_charge(session, task, stage.version, release)
            (replies,) = self.context.extensions.execute_task(*arguments, charge.noise)
        else:
            # Fingerprint the weights first, because a learner may modify them in place.
            network = self.components.resolve_model(task.arrays).network
            fingerprints = weight_reuse.fingerprint_task_weights(task, network)
            (replies,) = self.context.extensions.execute_task(*arguments)
        arrays = {name: values[0, ...] for name, values in replies.arrays.items()}
        return _ComputedReply(arrays, charge, fingerprints)

    def _commit_reply(
        self,
        stage: StageData,
        serial: int,
        task: Task,
        reply: Arrays,
        computed: _ComputedReply,
        *,
        is_masked: bool,
    ) -> None:
        """Log `reply` and store the state behind it, in one transaction."""
        snapshot = snapshots.serialize_memory(stage.site_data.memory, stage.row_keys)
        content = map(get_array_bytes, reply.values())
        record = OutboundRecord.from_content(
            self.spec.name, task.phase, _describe_reply(task, reply), content
        )
        with self.context.outbound_log.record_in_transaction(record) as connection:
            if ledger := self._ledger:
                if charge := computed.charge:
                    ledger.commit_charge(connection, charge, computed.arrays, self.config.policy)
                self.spent_fraction = ledger.get_spent_fraction(connection)
            weight_reuse.record_exposures(
                connection, computed.weight_fingerprints, stage.version.data_digest
            )
            if snapshot != stage.snapshot:
                snapshots.save_snapshot(connection, self.study_uid, serial, snapshot)
            if is_masked:
                self._secure_rounds.save_state(connection)
        stage.last_serial, stage.snapshot = serial, snapshot
        max_bytes = self.config.storage.sent_values_mb * 10**6
        self.context.reply_archive.save_reply(record.kind, record.digest, reply, max_bytes)

    def _load_data(self, cached: StudyData | None) -> StudyData:
        data = load_study_data(self.context.site_directory, self.context.store, self.spec, cached)
        policy.check_model_size(self.config.policy, self.components)
        policy.check_row_count(self.config.policy, data.training_row_count)
        return data

    def _begin_stage(self, task: Task) -> StageData:
        """Build the data for the stage of `task`. Only its first task reloads policy and data."""
        if is_first_task(task):
            self.config = admission.load_allowing_config(self.context, self.study_uid, self.spec)
            self._data = self._load_data(self._data)
        pin = pin_label_version(self.context, self.study_uid, task, self._ledger)
        return build_stage_data(self.context, self._data, pin, self.config.policy.min_rows)


def _describe_reply(task: Task, reply: Arrays) -> str:
    round_text = f", round {task.round + 1}" if task.phase is Phase.TRAIN or task.round else ""
    return f"stage {task.stage}{round_text}: {', '.join(reply) or 'no fields'}"

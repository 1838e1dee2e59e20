"""The loop that joins one study and replies to its tasks."""

import asyncio
import logging
from dataclasses import dataclass
from typing import NamedTuple

from fedmend.arrays import Arrays
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase, Task
from fedmend.v1 import site_pb2
from fedmend.v1.site_pb2 import Refusal, Reply, SiteMessage, StudyNotice
from fedmend.wire.arrays import build_headers
from fedmend_agent.connection.stream import CoordinatorStream
from fedmend_agent.connection.task_receiver import TaskReceiver
from fedmend_agent.work.agent_context import AgentContext, DeduplicatingLogger, WakeEvent
from fedmend_agent.work.refusal import RefusalError, TaskRefusalError, refuse_on_error
from fedmend_agent.work.task_executor import TaskExecutor

RETRY_SECONDS = 15.0
"""The delay before a refused study, or a failed grant report, is tried again."""
APPROVAL_POLL_SECONDS = 1.0
"""The interval between checks of whether a study has been approved by another process."""
_PHASE_BY_NUMBER = {number: Phase[name] for name, number in site_pb2.Task.Phase.items() if number}

log = logging.getLogger(__name__)


class TaskRequest(NamedTuple):
    """A received task, and the stream on which to reply."""

    stream: CoordinatorStream
    header: site_pb2.Task
    arrays: Arrays


@dataclass
class _LastReply:
    """A reply, which is kept until the next task in case the stream has lost part of it."""

    task: site_pb2.Task
    arrays: Arrays
    is_sent: bool = False

    def is_reusable(self, task: site_pb2.Task) -> bool:
        """Return whether `task` resumes this reply, or repeats one that could not be sent."""
        is_same_task = (task.serial, task.seed) == (self.task.serial, self.task.seed)
        return is_same_task and (task.HasField("reply_offset") or not self.is_sent)


class StudyWorker:
    """Serves one study. It outlives a connection, so reconnecting does not restart a task."""

    def __init__(
        self, context: AgentContext, stream: CoordinatorStream, notice: StudyNotice
    ) -> None:
        self._context, self._stream, self._notice = context, stream, notice
        self._study_name = notice.name
        self._wake_event = WakeEvent()
        self._error_logger = DeduplicatingLogger(f"{notice.name}: not taking part")
        self._executor: TaskExecutor | None = None
        self._last_status: tuple[CoordinatorStream, str] | None = None
        self._pending_request: TaskRequest | None = None
        self._last_reply: _LastReply | None = None
        self._task_receiver = TaskReceiver()

    def update_notice(self, stream: CoordinatorStream, notice: StudyNotice) -> None:
        """Wake the worker if `stream` is new or `notice` changes the study's state."""
        state = stream, notice.state, notice.rerun_count
        if state != (self._stream, self._notice.state, self._notice.rerun_count):
            self._stream, self._notice = stream, notice
            self._wake_event.set()

    def request_rejoin(self) -> None:
        """Make the worker load and check the data again, and refuse the study if that fails."""
        self._executor = None
        self._wake_event.set()

    def submit_task(self, request: TaskRequest) -> None:
        """Make `request` the next task, replacing any that has not started."""
        self._pending_request = request
        self._wake_event.set()

    async def run(self) -> None:
        """Serve the study until cancelled. After an error, refuse the study and then retry."""
        while True:
            try:
                await self._process_pending_work()
            except Exception as error:  # A failure in one study must not stop the others.
                self._executor = self._pending_request = None
                reason = error.reason if isinstance(error, RefusalError) else Refusal.FAILED
                self._error_logger.log_error(error)
                await self._refuse_study(reason)
                is_unapproved = reason == Refusal.NOT_APPROVED
                await self._wake_event.wait(
                    APPROVAL_POLL_SECONDS if is_unapproved else RETRY_SECONDS
                )
            else:
                await self._wake_event.wait()

    async def _process_pending_work(self) -> None:
        """Join the study if necessary, and reply to the pending task if there is one."""
        if self._notice.state != StudyNotice.ACTIVE:
            if self._executor:
                log.info("%s: the study has ended", self._study_name)
            self._executor = self._pending_request = self._last_reply = self._last_status = None
            self._task_receiver = TaskReceiver()
            self._stream.task_receivers.pop(self._study_name, None)
            offered_studies = self._context.site_directory.offered_studies
            await asyncio.to_thread(offered_studies.delete_spec, self._study_name)
            return
        rerun_count = self._notice.rerun_count
        if not self._executor or self._executor.rerun_count != rerun_count:
            with refuse_on_error(Refusal.UNSUPPORTED):
                spec = _parse_study_spec(self._notice)
            self._executor = await asyncio.to_thread(
                TaskExecutor, self._context, self._notice.uid, spec, rerun_count
            )
            log.info("%s: joined with %d rows", self._study_name, len(self._executor.dataset.ids))
        executor = self._executor
        await self._join_study()
        if request := self._pending_request:
            self._pending_request = None
            try:
                await self._reply_to_task(executor, request)
            except TaskRefusalError as error:
                log.warning("%s: refused a task: %s", self._study_name, error)
                await self._send_refusal(error.reason, request.header.serial)
            self._error_logger.reset()

    async def _reply_to_task(self, executor: TaskExecutor, request: TaskRequest) -> None:
        header = request.header
        if not (self._last_reply and self._last_reply.is_reusable(header)):
            self._last_reply = None
            self._last_reply = _LastReply(header, await self._compute_reply(executor, request))
        last_reply = self._last_reply
        last_reply.task = header
        reply = Reply(
            study=self._study_name,
            serial=header.serial,
            arrays=build_headers(last_reply.arrays),
            budget_spent=executor.spent_fraction,
            offset=header.reply_offset,
        )
        message = SiteMessage(reply=reply)
        last_reply.is_sent = await request.stream.send_message(message, last_reply.arrays, header)

    async def _compute_reply(self, executor: TaskExecutor, request: TaskRequest) -> Arrays:
        header = request.header
        if header.HasField("reply_offset"):
            raise TaskRefusalError(Refusal.FAILED, "it resumes a reply that this site lacks")
        if header.phase not in _PHASE_BY_NUMBER:
            raise TaskRefusalError(
                Refusal.UNSUPPORTED, f"its phase, {header.phase}, is unknown; upgrade fedmend"
            )
        phase = _PHASE_BY_NUMBER[header.phase]
        task = Task(phase, header.stage, header.round, header.seed, request.arrays)
        if not task.round:
            log.info("%s: stage %d, %s", self._study_name, task.stage, task.phase)
        return await asyncio.to_thread(executor.execute_task, header.serial, task)

    async def _join_study(self) -> None:
        """Join on the current stream, stating what the site has from earlier ones."""
        self._stream.task_receivers[self._study_name] = self._task_receiver
        join = self._task_receiver.describe_progress()
        join.study = self._study_name
        if self._last_reply and not join.transfer_id:
            join.transfer_id, join.has_reply = self._last_reply.task.transfer_id, True
        await self._send_status(SiteMessage(join=join), "ready")

    async def _refuse_study(self, reason: Refusal.Reason.ValueType) -> None:
        try:
            await self._send_refusal(reason)
        except Exception:  # A message that cannot be logged is not sent. The join is still retried.
            self._last_status = None

    async def _send_refusal(
        self, reason: Refusal.Reason.ValueType, serial: int | None = None
    ) -> None:
        """Refuse the task `serial`, or the whole study if it is None."""
        refusal = Refusal(study=self._study_name, serial=serial, reason=reason)
        await self._send_status(SiteMessage(refusal=refusal), Refusal.Reason.Name(reason).lower())

    async def _send_status(self, message: SiteMessage, detail: str) -> None:
        """Log and send a join or refusal, unless it repeats the study's status on this stream."""
        stream, kind = self._stream, message.WhichOneof("kind") or ""
        if message.refusal.HasField("serial") or self._last_status != (stream, detail):
            await asyncio.to_thread(
                self._context.outbound_log.record_message, self._study_name, kind, detail, message
            )
            await stream.send_message(message)
            if not message.refusal.HasField("serial"):
                self._last_status = stream, detail


def _parse_study_spec(notice: StudyNotice) -> StudySpec:
    """Parse the study file in `notice`, and raise RefusalError if its name is not the notice's."""
    spec = StudySpec.from_definition(notice.definition, "the study file")
    if spec.name != notice.name:
        raise RefusalError(
            Refusal.UNSUPPORTED,
            f"the study file has the name {spec.name!r}, but was announced as {notice.name!r}",
        )
    return spec

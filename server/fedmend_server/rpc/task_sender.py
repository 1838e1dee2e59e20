"""Sends tasks down one site's stream, leaving out the bytes that the site already has."""

from copy import copy

from fedmend.v1 import site_pb2 as pb
from fedmend.wire.flow_control import FrameWriter
from fedmend.wire.limits import MAX_WINDOW_BYTES
from fedmend_server.domain.study import StudyStatus
from fedmend_server.studies.reply_collector import ReplyCollector
from fedmend_server.studies.runner import StudyRunner

_TOTAL_WINDOW_BYTES = 96 << 20
"""Divided among a step's sites, to bound the memory of the data in flight."""
_MIN_SITE_WINDOW_BYTES = 512 << 10
_MIN_PREFETCH_BYTES = 64 << 10
"""A smaller task gains less from overlapping the commit than a second frame costs."""


class TaskSender:
    """Tracks what `site` has of each study's tasks, and writes the rest with `writer`."""

    def __init__(self, site: str, writer: FrameWriter[pb.CoordinatorMessage]) -> None:
        self._site, self._writer = site, writer
        self._progress: dict[str, pb.Join] = {}
        """By study id, the Join that the site would send once it has read all that was written."""
        self._sent_request_tokens: dict[str, object] = {}

    def record_join(self, runner: StudyRunner, join: pb.Join) -> None:
        """Make the pending task of `runner` due again, even if it was sent on this stream."""
        # A later Join may have crossed a task, so only the first one's progress is current.
        self._progress.setdefault(runner.study.id, join)
        self._sent_request_tokens.pop(runner.study.id, None)

    async def send_pending_task(self, runner: StudyRunner) -> None:
        """Send the task that is due from `runner`, whose study the site has joined, if any."""
        study = runner.study
        if study.status is not StudyStatus.RUNNING or self._site not in study.joined_sites:
            return
        progress = self._progress[study.id]
        if collector := runner.next_collector:
            await self._prefetch_task(collector, progress)
        elif collector := runner.collector:
            request_token = collector.get_request_token(self._site)
            if request_token not in (None, self._sent_request_tokens.get(study.id)):
                self._sent_request_tokens[study.id] = request_token
                is_timed = runner.round_timer.is_timing and progress.window_bytes > 0
                await self._send_task(collector, progress, is_timed=is_timed)
                if is_timed:
                    await self._writer.wait_until_delivered()
                    runner.round_timer.record_delivery(self._site)

    async def _prefetch_task(self, collector: ReplyCollector, progress: pb.Join) -> None:
        """Send all but the last byte of a task whose state is not yet committed.

        The site cannot act on it. Once the step opens, it is resumed like a cut transfer.
        """
        encoder = collector.task_encoder
        if progress.window_bytes <= 0 or self._site not in collector.plan.sites:
            return
        task = encoder.encode_task(progress.weights_digest)
        if len(task.payload) < _MIN_PREFETCH_BYTES or encoder.has_transfer(progress.transfer_id):
            return
        progress.transfer_id, progress.has_reply = task.header.transfer_id, False
        progress.received_bytes = len(task.payload) - 1
        message = pb.CoordinatorMessage(task=task.header)
        window_bytes = _compute_window_bytes(collector, progress)
        await self._writer.write_message(message, task.payload[:-1], window_bytes)

    async def _send_task(
        self, collector: ReplyCollector, progress: pb.Join, *, is_timed: bool
    ) -> None:
        encoder, window_bytes = collector.task_encoder, _compute_window_bytes(collector, progress)
        task = encoder.encode_task(progress.weights_digest)
        header, payload = copy(task.header), task.payload
        header.window_bytes, header.is_timed = window_bytes, is_timed
        if progress.has_reply and encoder.has_transfer(progress.transfer_id):
            header.reply_offset, payload = collector.count_spooled_bytes(self._site), payload[:0]
        else:
            collector.discard_spool(self._site)  # The site will compute its reply again.
            is_resumed = progress.transfer_id == header.transfer_id
            if is_resumed and 0 < progress.received_bytes < len(payload):
                header.offset, payload = progress.received_bytes, payload[progress.received_bytes :]
            if window_bytes and header.weights_digest:
                progress.weights_digest = header.weights_digest
        progress.transfer_id, progress.has_reply = 0, False
        await self._writer.write_message(pb.CoordinatorMessage(task=header), payload, window_bytes)


def _compute_window_bytes(collector: ReplyCollector, progress: pb.Join) -> int:
    """Return the window in both directions, which is zero if the site does not acknowledge."""
    site_bytes = max(_TOTAL_WINDOW_BYTES // len(collector.plan.sites), _MIN_SITE_WINDOW_BYTES)
    return max(min(site_bytes, MAX_WINDOW_BYTES, progress.window_bytes), 0)

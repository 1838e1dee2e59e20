"""Receives a site's reply chunk by chunk, validates it, and gives it to the step's collector."""

from fedmend.errors import ConflictError, InvalidError
from fedmend.v1.site_pb2 import Reply
from fedmend_server.errors import StorageError
from fedmend_server.studies.reply_collector import ReplyCollector
from fedmend_server.studies.runner import StudyRunner


class IncomingReply:
    """The new or resumed `reply` of `site` to a step of `runner`.

    The constructor raises ConflictError if no such reply is expected, and InvalidError if its
    headers are malformed or announce more bytes than the task declares.
    """

    def __init__(self, runner: StudyRunner, site: str, reply: Reply) -> None:
        self.study_name, self.serial = reply.study, reply.serial
        self._runner, self._site = runner, site
        collector = self._require_collector()
        runner.round_timer.record_header(site)
        try:
            self._upload = collector.create_upload(site, reply)
        except InvalidError as error:
            self._record_invalid(error)
            raise

    async def receive_chunk(self, chunk: memoryview) -> bool:
        """Add `chunk`. After the last one, validate and accept the reply, and return True.

        Raises:
            ConflictError: The reply is no longer expected.
            InvalidError: The reply does not match the task's fields. It counts as a refusal.
            StorageError: The reply could not be spooled. It will be requested again.
        """
        runner, collector = self._runner, self._require_collector()
        try:
            await self._upload.add_chunk(chunk)
            if self._upload.remaining_bytes:
                return False
            await self._validate_upload()
        except InvalidError as error:
            self._record_invalid(error)
            raise
        except StorageError as error:
            collector.record_lost_reply(self._site, str(error))
            runner.wake()
            raise
        collector.accept_upload(self._upload)
        runner.round_timer.record_reply(self._site)
        runner.record_response(self._site)
        return True

    async def _validate_upload(self) -> None:
        # The step may have closed while the last chunk was being written.
        plan, upload = self._require_collector().plan, self._upload
        if upload.is_on_disk:
            # On the study's single thread, so that only one large reply is in memory at a time.
            executor = self._runner.executor
            await executor.run_on_thread(lambda: plan.validate_replies(upload.to_replies()))
        else:
            plan.validate_replies(upload.to_replies())

    def _require_collector(self) -> ReplyCollector:
        """Return the collector, or raise ConflictError unless it expects this reply."""
        runner, site, serial = self._runner, self._site, self.serial
        collector = runner.collector
        if collector and collector.serial == serial and collector.expects_reply(site):
            return collector
        runner.record_response(site)
        if collector is None or collector.serial != serial:
            raise ConflictError(
                f"step {serial} is not open; the study is at {runner.study.state.serial}"
            )
        if site in collector.requested_sites:
            raise ConflictError(f"{site} has already answered step {serial}")
        raise ConflictError(f"{site} was not asked in step {serial}")

    def _record_invalid(self, error: InvalidError) -> None:
        self._runner.record_refusal(self._site, self.serial, f"its reply was refused: {error}")

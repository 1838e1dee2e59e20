"""The handler of one site's long-lived bidirectional stream, the `Attend` RPC.

Tasks and notices are not queued. When woken, the handler compares what it last sent with the
current state and sends the difference, so a slow site skips stale messages and a new stream
misses none.
"""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any

from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.v1 import site_pb2 as pb
from fedmend.wire.flow_control import WRITE_ERRORS, FrameWriter
from fedmend.wire.frames import decode_frame
from fedmend_server.connections import StreamSession
from fedmend_server.coordinator import Coordinator
from fedmend_server.domain.accounts import Role
from fedmend_server.domain.study import MembershipState, Study
from fedmend_server.errors import StorageError
from fedmend_server.rpc.handlers import ServicerContext
from fedmend_server.rpc.site_messages import encode_membership, encode_notice
from fedmend_server.rpc.task_sender import TaskSender
from fedmend_server.studies import participation
from fedmend_server.studies.reply_intake import IncomingReply
from fedmend_server.studies.runner import StudyRunner

_MAX_QUEUED_REJECTIONS = 16
"""Bounds the memory of a site that sends invalid messages and does not read the stream."""


class SiteStreamHandler:
    """Sends notices and tasks to a site, and passes its messages to the study runners."""

    def __init__(
        self, coordinator: Coordinator, session: StreamSession, context: ServicerContext
    ) -> None:
        self._coordinator = coordinator
        self._session = session
        self._context = context
        self._site = session.site
        self._joined_studies: set[str] = set()
        """The ids of the studies joined on this stream. Tasks are sent only for these."""
        self._incoming_reply: IncomingReply | None = None
        self._rejections: deque[pb.Rejection] = deque(maxlen=_MAX_QUEUED_REJECTIONS)
        self._sent_authorities: str | None = None
        self._sent_notices: dict[str, object] = {}
        """By study id, the values that the last notice was made from."""
        self._writer = FrameWriter(context.write, pb.CoordinatorMessage)
        self._task_sender = TaskSender(session.site, self._writer)

    async def run(self) -> None:
        """Serve the stream until the site closes it.

        If the coordinator closes it instead, raise the session's `close_reason`.
        """
        tasks = [asyncio.create_task(self._send_loop()), asyncio.create_task(self._receive_loop())]
        try:
            futures: list[asyncio.Future[Any]] = [self._session.close_reason, *tasks]
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if error := next(future for future in futures if future.done()).result():
                raise error
        finally:
            self._writer.close()
            for task in tasks:
                task.cancel()

    async def _send_loop(self) -> None:
        with suppress(*WRITE_ERRORS):  # The site has disconnected.
            while True:
                self._session.wake_event.clear()
                await self._send_pending_messages()
                await self._session.wake_event.wait()

    async def _send_pending_messages(self) -> None:
        coordinator = self._coordinator
        if coordinator.certificates.current.authorities != self._sent_authorities:
            account = coordinator.accounts.get_account(self._site, Role.SITE)
            message = pb.CoordinatorMessage(membership=encode_membership(coordinator, account))
            self._sent_authorities = message.membership.authorities
            await self._writer.write_message(message)
        if warning := self._session.warning:
            self._session.warning = ""
            self._rejections.append(pb.Rejection(message=warning))
        while self._rejections:
            await self._writer.write_message(
                pb.CoordinatorMessage(rejection=self._rejections.popleft())
            )
        for runner in list(coordinator.runners.values()):
            if notice := self._take_pending_notice(runner.study):
                await self._writer.write_message(pb.CoordinatorMessage(study=notice))
            if runner.study.id in self._joined_studies:
                await self._task_sender.send_pending_task(runner)

    def _take_pending_notice(self, study: Study) -> pb.StudyNotice | None:
        """Return the notice of `study` if it differs from the last one, and mark it as sent."""
        state = study.get_membership_state(self._site)
        if state is None:
            return None
        last_key = self._sent_notices.get(study.id)
        if study.is_finished and state is MembershipState.INVITED and last_key is None:
            return None
        offers = study.ledger.offers_by_site.get(self._site, [])
        key = study.name, study.has_ended_for(self._site), study.rerun_count, offers
        if key == last_key:
            return None
        self._sent_notices[study.id] = key
        return encode_notice(study, self._site)

    async def _receive_loop(self) -> None:
        while isinstance(frame := await self._context.read(), bytes):
            await self._handle_frame(*decode_frame(frame, pb.SiteMessage))
            del frame  # Otherwise every idle stream would retain its last chunk.

    async def _handle_frame(self, message: pb.SiteMessage, chunk: memoryview) -> None:
        """Handle a frame. A `message` without a kind continues the incoming reply."""
        self._writer.handle_acks(message)
        if kind := message.WhichOneof("kind"):
            self._incoming_reply = None  # A new message discards an incomplete reply.
            body = getattr(message, kind)
            self._coordinator.agent_runs.record_position(self._site, message.log_position)
            try:
                runner = self._coordinator.get_runner(body.study, visible_to=self._site)
                if kind == "join":
                    await self._handle_join(runner, body)
                elif kind == "grants_reported":
                    await participation.handle_grants_reported(runner, self._site, body)
                elif kind == "refusal":
                    await self._handle_refusal(runner, body)
                else:
                    runner.record_spending(self._site, body.budget_spent)
                    self._incoming_reply = IncomingReply(runner, self._site, body)
            except (InvalidError, ConflictError, NotFoundError) as error:
                self._queue_rejection(body.study[:80], getattr(body, "serial", 0), error)
        await self._handle_chunk(chunk)

    async def _handle_chunk(self, chunk: memoryview) -> None:
        if (reply := self._incoming_reply) is None:
            return  # The remaining chunks of a rejected reply are discarded.
        try:
            if await reply.receive_chunk(chunk):
                self._incoming_reply = None
        except (InvalidError, ConflictError, StorageError) as error:
            self._incoming_reply = None
            self._queue_rejection(reply.study_name, reply.serial, error)

    async def _handle_join(self, runner: StudyRunner, join: pb.Join) -> None:
        await participation.handle_join(runner, self._site)
        self._joined_studies.add(runner.study.id)
        self._task_sender.record_join(runner, join)
        self._session.wake_event.set()

    async def _handle_refusal(self, runner: StudyRunner, refusal: pb.Refusal) -> None:
        """Record the refusal of one task if `refusal` has a serial, and else of the study."""
        if not refusal.HasField("serial"):
            self._joined_studies.discard(runner.study.id)
        await participation.handle_refusal(runner, self._site, refusal)

    def _queue_rejection(self, study_name: str, serial: int, error: Exception) -> None:
        self._rejections.append(pb.Rejection(study=study_name, serial=serial, message=str(error)))
        self._session.wake_event.set()

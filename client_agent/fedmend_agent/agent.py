"""The agent's main loop: it stays connected and dispatches each message to its study."""

import asyncio
import logging
import random
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NoReturn

from fedmend.errors import ConflictError, FedmendError, InvalidError
from fedmend.names import describe_invalid_name
from fedmend.terminal import escape_control_characters
from fedmend.v1.site_pb2 import Membership, StudyNotice
from fedmend.wire.runs import PREVIOUS_RUN_ID_KEY, RUN_ID_KEY
from fedmend.wire.status import UnauthenticatedError
from fedmend_agent.connection.coordinator_client import (
    CoordinatorClient,
    connect_to_coordinator,
    get_credential_expiry,
)
from fedmend_agent.connection.identity import SiteIdentity
from fedmend_agent.connection.stream import CoordinatorStream
from fedmend_agent.recovery import runs
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.work.agent_context import AgentContext, DeduplicatingLogger
from fedmend_agent.work.extensions import Extensions
from fedmend_agent.work.grant_synchronizer import GrantSynchronizer
from fedmend_agent.work.outbound_log import OutboundLog
from fedmend_agent.work.reply_archive import ReplyArchive
from fedmend_agent.work.worker import StudyWorker, TaskRequest

INITIAL_BACKOFF_SECONDS = 0.2
"""The delay before the first attempt to reconnect. It grows by half after each failure."""
MAX_BACKOFF_SECONDS = 5.0
_ROTATION_CHECK_SECONDS = 60.0
"""The interval between checks of whether the credential is due for rotation."""

log = logging.getLogger(__name__)


async def run_agent(
    site_directory: SiteDirectory, extensions: Extensions | None = None
) -> NoReturn:
    """Serve the coordinator's studies from `site_directory` until cancelled.

    Blocking work runs in the event loop's default executor, so many agents can share one loop.
    Raises UnauthenticatedError if the site is revoked, and ConflictError if another agent is
    running in `site_directory`, or if that is a second copy or an old backup.
    """
    site_name = SiteIdentity.load(site_directory.identity_file).site
    with (
        site_directory.open_store() as store,
        site_directory.hold_lock(),
        closing(OutboundLog(store)) as outbound_log,
    ):
        site_directory.load_config()  # Report an invalid site.toml now, not at the first study.
        run = runs.begin_run(store)
        if run.is_copy:
            log.warning(
                "%s has been copied or restored since the agent last ran in it; "
                "asking the coordinator whether it is up to date",
                site_directory.path,
            )
        context = AgentContext(
            site_name,
            site_directory,
            store,
            outbound_log,
            ReplyArchive(site_directory.reply_directory),
            extensions or Extensions(),
            run.restore_id,
        )
        await _Agent(context, run).run()


class DirectoryRefusedError(ConflictError):
    """The site's directory is a second copy, or lacks work that the coordinator has seen."""


@dataclass(frozen=True)
class _ActiveStudy:
    """The two asyncio tasks that serve one announced study."""

    uid: str
    worker: StudyWorker
    synchronizer: GrantSynchronizer
    tasks: tuple[asyncio.Task[None], ...]

    def stop(self) -> None:
        for task in self.tasks:
            task.cancel()


class _Agent:
    def __init__(self, context: AgentContext, run: runs.Run) -> None:
        self._context, self._run = context, run
        self._may_be_duplicate = run.is_copy or context.site_directory.refusal_file.exists()
        self._studies: dict[str, _ActiveStudy] = {}
        self._error_logger = DeduplicatingLogger("retrying")
        self._backoff_seconds = INITIAL_BACKOFF_SECONDS
        self._last_address = ""
        self._credential_expiry: datetime | None = None

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._serve_connection()
                # Jitter keeps all sites from reconnecting at the same instant.
                await asyncio.sleep(self._backoff_seconds * random.uniform(0.5, 1))
                self._backoff_seconds = min(self._backoff_seconds * 1.5, MAX_BACKOFF_SECONDS)
        finally:
            for study in self._studies.values():
                study.stop()

    async def _serve_connection(self) -> None:
        """Connect, and dispatch messages until the connection fails."""
        is_authenticated = False
        try:
            # The coordinator that just failed may be frozen, which costs a full connect timeout.
            async with connect_to_coordinator(
                self._context.site_directory, last_address=self._last_address
            ) as client:
                is_authenticated, self._last_address = True, client.address
                await self._dispatch_messages(await self._open_stream(client))
        except DirectoryRefusedError:
            self._context.site_directory.refusal_file.touch(0o600)
            raise
        except (FedmendError, OSError) as error:
            # After authentication, this error may only mean that the credential was just rotated.
            if isinstance(error, UnauthenticatedError) and not is_authenticated:
                raise
            self._error_logger.log_error(error)

    async def _open_stream(self, client: CoordinatorClient) -> CoordinatorStream:
        """Open the stream as the successor of the coordinator's last run, if this one is."""
        context, last_run = self._context, client.membership.last_run
        is_current = not last_run.id or await asyncio.to_thread(
            runs.contains_run, context.store, last_run
        )
        # An outdated directory still makes the call, whose failure tells the operator.
        metadata = [(RUN_ID_KEY, self._run.id), (PREVIOUS_RUN_ID_KEY, last_run.id * is_current)]
        stream = CoordinatorStream(client, metadata, lambda: context.outbound_log.last_position)
        try:
            message, _ = await stream.receive_message()
        except ConflictError as error:
            # After a power cut, the previous run's stream stays open for some seconds.
            if is_current and not self._may_be_duplicate:
                raise
            raise DirectoryRefusedError(
                f"the coordinator refuses {context.site_directory.path}: {error}\n"
                "if another copy of this directory is in use, go on with that one; otherwise run "
                "`client_agent recover`"
            ) from None
        self._may_be_duplicate = False
        context.site_directory.refusal_file.unlink(missing_ok=True)
        await self._handle_membership(client, message.membership)
        credentials = SiteIdentity.load(context.site_directory.identity_file).credentials
        if client.credential != credentials[0]:  # A restore has made a replaced one valid again.
            self._credential_expiry = get_credential_expiry(await client.rotate_credential())
        return stream

    async def _dispatch_messages(self, stream: CoordinatorStream) -> NoReturn:
        client = stream.client
        rotation_task = asyncio.create_task(self._rotate_credential_when_due(client))
        try:
            while True:
                message, arrays = await stream.receive_message()
                match message.WhichOneof("kind"):
                    case "task" if study := self._studies.get(message.task.study):
                        study.worker.submit_task(TaskRequest(stream, message.task, arrays))
                    case "study":
                        self._handle_notice(stream, message.study)
                    case "membership":
                        await self._handle_membership(client, message.membership)
                    case "rejection" if not message.rejection.study:
                        log.warning("%s", escape_control_characters(message.rejection.message))
                    case "rejection":
                        log.warning(
                            "%s: reply not used: %s",
                            escape_control_characters(message.rejection.study),
                            escape_control_characters(message.rejection.message),
                        )
                del arrays  # Otherwise a large model stays in memory while the next one arrives.
        finally:
            rotation_task.cancel()

    async def _handle_membership(self, client: CoordinatorClient, membership: Membership) -> None:
        await asyncio.to_thread(
            SiteIdentity.update_file,
            self._context.site_directory.identity_file,
            lambda identity: identity.with_membership(membership),
        )
        self._credential_expiry = get_credential_expiry(membership)
        self._backoff_seconds = INITIAL_BACKOFF_SECONDS
        self._error_logger.reset()
        site_name = escape_control_characters(membership.site)
        log.info("connected to %s as %s", client.address, site_name)

    def _handle_notice(self, stream: CoordinatorStream, notice: StudyNotice) -> None:
        """Pass `notice` to its study's tasks, starting them if the study's uid is new."""
        if describe_invalid_name(notice.name):
            raise InvalidError(
                f"the coordinator announced a study with an invalid name: {notice.name[:100]!r}"
            )
        study = self._studies.get(notice.name)
        if study and study.uid == notice.uid:
            study.worker.update_notice(stream, notice)
            study.synchronizer.update_notice(stream, notice)
            return
        if study:
            study.stop()
        worker = StudyWorker(self._context, stream, notice)
        synchronizer = GrantSynchronizer(self._context, stream, notice, worker.request_rejoin)
        tasks = asyncio.create_task(worker.run()), asyncio.create_task(synchronizer.run())
        self._studies[notice.name] = _ActiveStudy(notice.uid, worker, synchronizer, tasks)

    async def _rotate_credential_when_due(self, client: CoordinatorClient) -> None:
        """Rotate at half the credential's lifetime, so that it cannot expire in a long outage."""
        error_logger = DeduplicatingLogger("the credential is due to be replaced, but was not")
        while True:
            await asyncio.sleep(_ROTATION_CHECK_SECONDS)
            try:
                rotated_at = SiteIdentity.load(self._context.site_directory.identity_file).rotated
                expiry = self._credential_expiry
                if expiry and datetime.now(UTC) > rotated_at + (expiry - rotated_at) / 2:
                    membership = await client.rotate_credential()
                    self._credential_expiry = get_credential_expiry(membership)
                    log.info("replaced the credential, which was half-way to expiry")
            except (FedmendError, OSError) as error:
                error_logger.log_error(error)

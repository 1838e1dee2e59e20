"""The coordinator's main loop: acquire leadership of the database and serve until it is lost."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress

from fedmend.errors import ConflictError
from fedmend.wire.status import UnavailableError
from fedmend_server import views
from fedmend_server.config import CoordinatorConfig
from fedmend_server.coordinator import Coordinator
from fedmend_server.dashboard import Dashboard
from fedmend_server.errors import LeadershipLostError, StorageError
from fedmend_server.identity.certificates import validate_tls_files
from fedmend_server.local_operator import write_access_file
from fedmend_server.rpc.server import RpcServer
from fedmend_server.store.database import Database
from fedmend_server.store.engines import resolve_database_url

TICK_SECONDS = 1.0
"""The interval between renewals of the leader lock, and between a standby's attempts at it."""
_LOCK_TIMEOUT_SECONDS = 2.0
"""How long startup waits for the lock, since Postgres detects a dead holder only after a delay."""
_LOCK_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


async def serve(
    config: CoordinatorConfig, on_ready: Callable[[Coordinator], None] = lambda _: None
) -> None:
    """Run a coordinator until cancelled. Call `on_ready` whenever it starts to accept calls.

    With `config.standby`, wait for leadership and return to waiting when it is lost. Otherwise
    raise ConflictError if another coordinator is the leader, and LeadershipLostError on a takeover.
    """
    validate_tls_files(config)
    config.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    url = resolve_database_url(config.database, config.state_dir)
    with closing(Database(url, config.state_dir)) as database:
        while True:
            await (_wait_as_standby(database) if config.standby else _acquire_lock(database))
            try:
                await _serve_as_leader(config, database, on_ready)
            except (LeadershipLostError, StorageError) as error:
                if not config.standby:
                    raise
                log.warning("leader.end", extra={"fields": {"cause": str(error)}})
                database.lock.release()
                await asyncio.sleep(TICK_SECONDS)


async def _acquire_lock(database: Database) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while not await database.run_on_lock_thread(database.lock.try_acquire):
        if time.monotonic() > deadline:
            raise ConflictError(
                f"another coordinator is using {database}; stop it, or add --standby"
            )
        await asyncio.sleep(_LOCK_POLL_SECONDS)


async def _wait_as_standby(database: Database) -> None:
    """Poll until the leader lock is acquired, and log each new cause of waiting."""
    logged_cause = ""
    while True:
        cause = "another coordinator is leading"
        try:
            # Detects a wrong state directory now instead of at failover.
            await asyncio.to_thread(database.find_array_store)
            if await database.run_on_lock_thread(database.lock.try_acquire):
                return
        except StorageError as error:
            cause = str(error)
        if cause != logged_cause:
            logged_cause = cause
            log.info("standby.wait", extra={"fields": {"cause": cause}})
        await asyncio.sleep(TICK_SECONDS)


async def _load_coordinator(config: CoordinatorConfig, database: Database) -> Coordinator:
    """Acquire leadership and load the stored state, renewing the lock meanwhile.

    Without renewal, two coordinators that start slowly would take the lock from each other forever.
    """
    load_task = asyncio.ensure_future(
        asyncio.to_thread(lambda: Coordinator(config, database, database.acquire_leadership()))
    )
    while not load_task.done():
        # On an outage the load fails too, and it must finish before another load starts.
        with suppress(StorageError):
            await database.run_on_lock_thread(database.lock.try_acquire)
        await asyncio.wait([load_task], timeout=TICK_SECONDS)
    return load_task.result()


async def _serve_as_leader(
    config: CoordinatorConfig, database: Database, on_ready: Callable[[Coordinator], None]
) -> None:
    coordinator = await _load_coordinator(config, database)
    async with AsyncExitStack() as stack:
        dashboard = Dashboard(coordinator)
        server = RpcServer(coordinator, dashboard)
        stack.push_async_callback(coordinator.stop)
        stack.push_async_callback(server.stop)
        stack.callback(
            coordinator.connections.close_streams, UnavailableError("the coordinator is stopping")
        )
        coordinator.addresses = config.addresses or (config.get_local_address(server.port),)
        await stack.enter_async_context(dashboard.serve())
        await write_access_file(coordinator, server.port)
        coordinator.start()
        await server.start()
        fields = {"port": server.port, "addresses": coordinator.addresses, "database": database}
        log.info("leader.begin", extra={"fields": fields})
        on_ready(coordinator)
        await _run_maintenance_loop(coordinator, server)


async def _run_maintenance_loop(coordinator: Coordinator, server: RpcServer) -> None:
    """Renew the lock, finish interrupted writes, refresh certificates and report health."""
    database = coordinator.database
    warnings: list[str] = []
    while True:
        await asyncio.sleep(TICK_SECONDS)
        storage_error = ""
        try:
            await database.run_on_lock_thread(database.confirm_leadership)
            await coordinator.accounts.reload_if_uncertain()
            for runner in list(coordinator.runners.values()):
                await runner.reload_if_uncertain()
            coordinator.refresh_runners()
            await coordinator.remove_revoked_members()
            await coordinator.agent_runs.save_changes()
            await _refresh_certificates(coordinator, server.port)
        except (StorageError, OSError) as error:
            storage_error = str(error)
        if storage_error != coordinator.storage_error:
            coordinator.storage_error = storage_error
            await server.report_health(not storage_error)
            event_name = "store.fail" if storage_error else "store.recover"
            log.warning(event_name, extra={"fields": {"cause": storage_error}})
        logged_warnings = [storage_error, *warnings]
        warnings = views.list_warnings(coordinator)
        for warning in warnings:
            if warning not in logged_warnings:
                log.warning("operator.needed", extra={"fields": {"cause": warning}})


async def _refresh_certificates(coordinator: Coordinator, port: int) -> None:
    previous_authorities = coordinator.certificates.current.authorities
    coordinator.certificates.refresh_material()
    if coordinator.certificates.current.authorities != previous_authorities:
        coordinator.connections.notify_sites()
        await write_access_file(coordinator, port)

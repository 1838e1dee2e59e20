"""Long tasks, large arrays, outages and revocation."""

import asyncio
import threading

import numpy as np
import pytest

from fedmend.engine.task_execution import execute_task
from fedmend.errors import ConflictError
from fedmend.study.tasks import Replies
from fedmend.wire import channels
from fedmend.wire.status import UnauthenticatedError
from fedmend_agent import agent
from fedmend_agent.connection import route
from fedmend_agent.connection.identity import SiteIdentity
from fedmend_agent.work.extensions import Extensions
from tests.support.hospital import make_table_study, make_task
from tests.support.mock_coordinator import TIMEOUT_SECONDS, MockAuthority
from tests.support.polling import wait_until_async

pytestmark = pytest.mark.anyio
SPEC = make_table_study()


class BlockingExecutor:
    """Executes a task only once `may_finish` is set."""

    def __init__(self):
        self.call_count, self.may_finish = 0, threading.Event()

    def __call__(self, *arguments):
        self.call_count += 1
        assert self.may_finish.wait(TIMEOUT_SECONDS)
        return execute_task(*arguments)


def echo_task_arrays(components, site_data, task, sites):
    yield Replies(sites, {name: values[None] for name, values in task.arrays.items()})


def shorten_ping_intervals(options):
    """Return `options` with the ping interval and its permitted minimum divided by 100."""
    intervals = ("grpc.keepalive_time_ms", "grpc.http2.min_ping_interval_without_data_ms")
    return tuple((key, value // 100 if key in intervals else value) for key, value in options)


async def test_keepalive_pings_keep_stream_open_while_idle_and_computing(
    agent_harness, monkeypatch
):
    coordinator, executor = agent_harness.coordinator, BlockingExecutor()
    monkeypatch.setattr(route, "CLIENT_OPTIONS", shorten_ping_intervals(channels.CLIENT_OPTIONS))
    await coordinator.stop()
    await coordinator.start(options=shorten_ping_intervals(channels.SERVER_OPTIONS))
    await agent_harness.join_study(SPEC, Extensions(execute_task=executor))
    await asyncio.sleep(1)
    coordinator.send_task("heart", make_task(SPEC, "train"))
    await asyncio.sleep(1)
    executor.may_finish.set()
    assert "weights" in await coordinator.receive_response()
    assert coordinator.stream_count == executor.call_count == 1


async def test_task_interrupted_by_reconnection_is_computed_once(agent_harness):
    coordinator, executor = agent_harness.coordinator, BlockingExecutor()
    await agent_harness.join_study(SPEC, Extensions(execute_task=executor))
    coordinator.send_task("heart", make_task(SPEC, "train"), serial=7)
    await wait_until_async(lambda: executor.call_count)
    coordinator.close_stream()
    await wait_until_async(lambda: coordinator.stream_count == 2)
    executor.may_finish.set()
    assert await coordinator.receive_response() is True
    assert "weights" in await agent_harness.run_task(SPEC, "train", serial=7)
    assert executor.call_count == 1


async def test_array_above_message_limit_round_trips_after_truncated_transfer(agent_harness):
    coordinator, large_task = agent_harness.coordinator, make_task(SPEC, "train")
    large_task.arrays["weights"] = np.random.default_rng(0).random(3_000_000, np.float32)
    await agent_harness.join_study(SPEC, Extensions(execute_task=echo_task_arrays))
    coordinator.send_task("heart", large_task, truncate=True)
    coordinator.close_stream()
    assert await coordinator.receive_response() is True
    np.testing.assert_equal(await coordinator.run_task("heart", large_task), large_task.arrays)


async def test_agent_reconnects_after_outage_and_logs_it_once(agent_harness, caplog, monkeypatch):
    await agent_harness.join_study(SPEC)
    attempts, open_channel = [], route.Route.open_channel
    monkeypatch.setattr(
        route.Route, "open_channel", lambda self: attempts.append(self) or open_channel(self)
    )
    await agent_harness.coordinator.stop()
    await wait_until_async(lambda: len(attempts) > 20)
    assert caplog.text.count("cannot connect to") == 1
    await agent_harness.coordinator.start()
    assert await agent_harness.coordinator.receive_response() is True


async def test_revoked_agent_raises_unauthenticated_error(agent_harness):
    await agent_harness.join_study(SPEC)
    agent_harness.coordinator.credential_digest = "revoked"
    agent_harness.coordinator.close_stream()
    with pytest.raises(UnauthenticatedError, match="revoked\nask the operator for a new"):
        await agent_harness.agent_task


async def test_agent_fails_over_to_announced_address_and_authority(agent_harness):
    primary = agent_harness.coordinator
    await agent_harness.join_study(SPEC)
    replacement = agent_harness.coordinator = type(primary)()
    replacement.authority, replacement.notices = MockAuthority(), primary.notices
    replacement.credential_digest = primary.credential_digest
    await replacement.start()
    primary.addresses = [primary.address, replacement.address]
    primary.trusted_authorities += replacement.authority.pem
    primary.send_message(membership=primary.make_membership())
    await wait_until_async(
        lambda: len(SiteIdentity.load(agent_harness.site_directory.identity_file).addresses) == 2
    )
    await primary.stop()
    assert await replacement.receive_response() is True


async def test_second_agent_in_same_directory_raises_conflict_error(agent_harness):
    await agent_harness.join_study(SPEC)
    with pytest.raises(ConflictError, match="already running"):
        await agent.run_agent(agent_harness.site_directory)


async def test_disconnected_address_is_tried_last(agent_harness):
    primary, standby = agent_harness.coordinator, type(agent_harness.coordinator)()
    standby.authority, standby.notices = primary.authority, primary.notices
    standby.trusted_authorities = primary.trusted_authorities
    await standby.start()
    primary.addresses = [primary.address, standby.address]
    await agent_harness.join_study(SPEC)
    standby.credential_digest = primary.credential_digest
    primary.close_stream()
    assert await standby.receive_response() is True
    await standby.stop()

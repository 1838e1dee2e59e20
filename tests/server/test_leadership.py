"""One leader at a time: startup conflicts, standbys, and the fencing of a former leader."""

import threading

import pytest

from fedmend.access import Access
from fedmend.client import Operator
from fedmend.errors import ConflictError, InvalidError
from fedmend.wire.status import UnavailableError
from fedmend_server.config import CoordinatorConfig
from fedmend_server.errors import LeadershipLostError
from fedmend_server.store import locks
from fedmend_server.store.database import Database
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.polling import wait_until


def test_port_in_use_raises_conflict_error(sqlite_harness, make_harness):
    with pytest.raises(ConflictError, match="the port is in use"):
        make_harness("other", listen=sqlite_harness.address).start()
    sqlite_harness.operator.status()


def test_database_in_use_raises_conflict_error(harness, make_harness, database_url):
    access = Access.load(harness.state_dir)
    with pytest.raises(ConflictError, match="another coordinator is using"):
        make_harness(database=database_url).start()
    assert Access.load(harness.state_dir) == access
    harness.operator.invite("a")


@pytest.mark.parametrize("standby", [False, True])
def test_database_with_another_state_directory_raises_conflict_error(
    harness, make_harness, database_url, standby
):
    if not standby:
        harness.stop()
    with pytest.raises(ConflictError, match="is not the state directory of"):
        make_harness("other", database=database_url, standby=standby).start()


def test_used_state_directory_with_empty_database_raises_conflict_error(harness, make_harness):
    harness.stop()
    with pytest.raises(ConflictError, match="has served another database"):
        make_harness().start()
    harness.start().operator.status()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"listen": "0.0.0.0:7700"}, "give the --address"),
        ({"listen": "[::]:7700"}, "give the --address"),
        ({"listen": "7700"}, "is not an address"),
        ({"addresses": ("https://example.org",)}, "is not an address"),
        ({"dashboard": "yes"}, "is not an address"),
        ({"tls_cert": "cert.pem"}, "must be given together"),
    ],
)
def test_invalid_config_raises_invalid_error(tmp_path, settings, message):
    with pytest.raises(InvalidError, match=message):
        CoordinatorConfig(tmp_path, **settings)


def test_standby_completes_the_leaders_study(harness, make_harness, database_url):
    site_a, site_b = harness.run_until_first_grants()
    site_a.report_grant(site_a.wait_for_grant(), "ACCEPTED", reviewed=2)
    standby = make_harness(database=database_url, standby=True).start(wait=False)
    state_before = harness.get_stored_state()

    harness.stop()
    assert isinstance(wait_until(lambda: site_a.stream_error), UnavailableError)
    standby.wait_until_leading()
    assert standby.get_stored_state() == state_before
    for site in (site_a, site_b):
        site.connect_to(standby.address)
        site.open_stream()
    assert standby.complete_study([site_a, site_b]).budget.spent == 24


def test_lock_is_renewed_during_slow_startup(postgres_url, make_harness, monkeypatch):
    acquire_leadership, try_acquire = Database.acquire_leadership, locks._AdvisoryLock.try_acquire
    renewals = []

    def acquire_leadership_slowly(database):
        wait_until(lambda: len(renewals) > 3)
        return acquire_leadership(database)

    def record_renewal(lock):
        renewals.append(lock)
        return try_acquire(lock)

    monkeypatch.setattr(Database, "acquire_leadership", acquire_leadership_slowly)
    monkeypatch.setattr(locks._AdvisoryLock, "try_acquire", record_renewal)
    assert make_harness(database=postgres_url).start().operator.status().sites == 0


@pytest.mark.parametrize("standby", [False, True])
def test_former_leader_cannot_write_after_takeover(postgres_url, make_harness, standby):
    old_leader = make_harness(database=postgres_url, standby=standby).start()
    site_a, _ = old_leader.run_until_first_grants()
    database = old_leader.coordinator.database
    suspended = threading.Event()
    resumed = threading.Event()

    def suspend_leader():
        """Release the lock, as Postgres does after LEASE_SECONDS, and block the leader's check."""
        database.lock.release()
        suspended.set()
        resumed.wait(TIMEOUT_SECONDS)
        del database.confirm_leadership

    database.confirm_leadership = suspend_leader
    suspended.wait(TIMEOUT_SECONDS)
    new_leader = make_harness(database=postgres_url, standby=True).start()
    state_before = new_leader.get_stored_state()

    with pytest.raises(UnavailableError, match="taken over"):
        site_a.report_grant(site_a.wait_for_grant())
    resumed.set()
    assert isinstance(wait_until(lambda: site_a.stream_error), UnavailableError)
    assert new_leader.get_stored_state() == state_before
    if standby:
        new_leader.stop()
        with Operator(old_leader.state_dir, patience=TIMEOUT_SECONDS) as operator:
            assert operator.study("study").budget.spent == 0
    else:
        assert isinstance(old_leader.exit_future.exception(TIMEOUT_SECONDS), LeadershipLostError)

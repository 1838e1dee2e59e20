"""Copies, old backups and the loss of a site's directory."""

import pytest

from fedmend.errors import ConflictError, InvalidError
from fedmend.v1.site_pb2 import AgentRun, Join
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.fake_sites import FakeSite
from tests.support.polling import wait_until

FIRST_RUN, SECOND_RUN, THIRD_RUN = (digit * 32 for digit in "123")


def copy_site(harness, site):
    """Return a second FakeSite with the credential of `site`."""
    harness.fake_sites.append(copy := FakeSite(site.invitation.encode(), site.name))
    copy.credential = site.credential
    return copy


def attend(site, run_id, previous_run_id=""):
    """Open a stream, and return the coordinator's error, or None if it admits the run."""
    site.memberships.clear()
    site.open_stream(run_id, previous_run_id)
    wait_until(lambda: site.memberships or site.stream_error, TIMEOUT_SECONDS)
    return site.stream_error


def disconnect(harness, site, online_count=0):
    site.close_stream()
    harness.wait_for_online_count(online_count)


@pytest.fixture
def site(sqlite_harness):
    """A site whose stream is open as FIRST_RUN."""
    site = sqlite_harness.invite_site("a")
    site.enroll()
    assert attend(site, FIRST_RUN) is None
    return site


def test_second_agent_is_refused_and_both_sides_are_told(sqlite_harness, site, run_command):
    copy = copy_site(sqlite_harness, site)
    for _ in range(2):
        error = attend(copy, SECOND_RUN, FIRST_RUN)
        assert isinstance(error, ConflictError)
        assert "a second agent was refused" in str(error)
    assert "another agent tried to connect as this site" in site.wait_for_rejection()
    assert site.stream_error is None
    assert "warning: a: a second agent was refused" in run_command("status")
    assert "a second agent was refused" in run_command("site list")
    with pytest.raises(ConflictError, match="an agent of a is connected"):
        copy.call_rpc("RecoverSite")
    assert sqlite_harness.restart().list_audit_actions().count("site.refuse") == 1


def test_warning_ends_when_the_refused_run_is_admitted_or_after_a_day(
    sqlite_harness, site, advance_clock
):
    restarted_site = copy_site(sqlite_harness, site)
    assert attend(restarted_site, SECOND_RUN, FIRST_RUN)
    disconnect(sqlite_harness, site)
    assert attend(restarted_site, SECOND_RUN, FIRST_RUN) is None
    assert not sqlite_harness.operator.status().warnings

    assert attend(site, FIRST_RUN)
    assert sqlite_harness.operator.status().warnings
    advance_clock(days=1)
    assert not sqlite_harness.operator.status().warnings


def test_outdated_directory_is_refused_after_a_restart_and_re_enrolment(harness):
    site = harness.invite_site("a")
    site.enroll()
    attend(site, FIRST_RUN)
    disconnect(harness, site)
    assert attend(site, SECOND_RUN, FIRST_RUN) is None
    site.send_message(join=Join(study="unknown"), log_position=7)
    site.wait_for_rejection()
    harness.restart()

    new_site = harness.invite_site("a", replace=True)
    assert new_site.enroll().last_run == AgentRun(id=SECOND_RUN, log_position=7)
    for run_ids in [(THIRD_RUN, FIRST_RUN), (THIRD_RUN, ""), (FIRST_RUN, ""), ("", SECOND_RUN)]:
        assert "a copy, an old backup or new" in str(attend(new_site, *run_ids))
    assert isinstance(attend(new_site, "x" * 32, SECOND_RUN), InvalidError)


def test_recovery_returns_spending_and_grants_and_charges_finished_work(sqlite_harness, site):
    (other_site,) = sqlite_harness.connect_sites("b")
    site.budget_spent = 0.3
    sqlite_harness.create_study(privacy={"epsilon": 8})
    grant = site.wait_for_grant()
    site.report_grant(grant, "ACCEPTED", reviewed=2)
    sqlite_harness.operator.cancel_grant("study", 1, "a")
    new_site = sqlite_harness.invite_site("a", replace=True)
    new_site.enroll()
    sqlite_harness.wait_for_online_count(1)
    assert attend(new_site, SECOND_RUN)
    assert "`client_agent recover`" in sqlite_harness.operator.study("study").members[0].note

    response = new_site.call_rpc("RecoverSite")
    (notice,) = response.studies
    assert (notice.budget_spent, notice.grants[0].reviewed) == (0.3, 2)
    assert sqlite_harness.list_audit_actions(site="a")[-2:] == ["site.refuse", "site.recover"]
    assert not sqlite_harness.operator.status().warnings
    assert attend(new_site, THIRD_RUN, response.last_run.id) is None
    new_site.report_grant(notice.grants[0], "CANCELLED", reviewed=5)
    assert sqlite_harness.get_ledger()[1, "a"] == ("cancelled", 6, 5)
    sqlite_harness.complete_study([new_site, other_site])

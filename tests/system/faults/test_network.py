"""Sites that are killed, suspended or partitioned from the coordinator."""

import pytest

from fedmend.v1.operator_pb2 import Study
from tests.support.consortia import STUDY_NAME, get_baseline_outcome
from tests.support.fault_proxy import FaultProxy
from tests.support.polling import wait_until
from tests.support.processes import TIMEOUT_SECONDS

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]


def get_waiting_notes(study):
    """Return the note of each site that `study` is waiting for, by site name."""
    return {member.site: member.note for member in study.waiting_for}


def test_status_lists_killed_and_suspended_sites_and_study_resumes(sqlite_consortium):
    slow_site, suspended_site, killed_site = sqlite_consortium.sites
    slow_site.hold_reply("1-train-0")
    sqlite_consortium.start_study()
    with slow_site.wait_for_held_reply("1-train-0"):
        sqlite_consortium.wait_for_study(
            lambda study: [*get_waiting_notes(study)] == [slow_site.name]
        )
        suspended_site.agent.suspend()
        killed_site.agent.kill()
    sqlite_consortium.wait_for_study(
        lambda study: (
            (study.round, get_waiting_notes(study).keys())
            == (1, {suspended_site.name, killed_site.name})
            and get_waiting_notes(study)[killed_site.name] == "offline"
        )
    )
    assert "site-2 (offline)" in sqlite_consortium.run_command(
        "fedmend", "status", *sqlite_consortium.access_options
    )
    suspended_site.agent.resume()
    sqlite_consortium.wait_for_study(
        lambda study: [*get_waiting_notes(study)] == [killed_site.name]
    )

    slow_site.agent.kill()
    suspended_site.agent.kill()
    sqlite_consortium.wait_until_sites_offline()
    for site in sqlite_consortium.sites:
        site.agent.start()
    assert sqlite_consortium.complete_study() == get_baseline_outcome()


def test_study_continues_during_partition_and_site_reconnects(make_consortium, database_url):
    consortium = make_consortium(
        database_url, quorum={"share": 0.5}, deadlines={"reply": "3s"}
    ).enroll_sites()
    partitioned_site = consortium.sites[0]
    with FaultProxy(consortium.address) as proxy:
        partitioned_site.use_proxy(proxy.address)
        consortium.start_study()
        consortium.wait_for_study(lambda study: study.phase == Study.CORRECT)
        proxy.forwarding.clear()
        if partitioned_site in consortium.get_granted_sites():
            consortium.operator.cancel_grant(STUDY_NAME, 1, partitioned_site.name)

        consortium.wait_for_grants(stage=2)
        members = consortium.get_study().members
        assert next(member for member in members if member.site == partitioned_site.name).late
        scored_sites = [
            verdict.site for verdict in consortium.operator.decision(STUDY_NAME, 2).verdicts
        ]
        assert partitioned_site.name not in scored_sites

        proxy.forwarding.set()
        consortium.complete_study()
        partitioned_site.agent.wait_for_output(f"{STUDY_NAME}: the study has ended")


def test_reviews_done_during_partition_are_reported_after_it(sqlite_consortium):
    partitioned_site = sqlite_consortium.sites[0]

    def is_offline():
        return (
            get_waiting_notes(sqlite_consortium.get_study()).get(partitioned_site.name) == "offline"
        )

    with FaultProxy(sqlite_consortium.address) as proxy:
        partitioned_site.use_proxy(proxy.address)
        assert partitioned_site in sqlite_consortium.start_study().wait_for_grants()
        partitioned_site.wait_and_review_cases(max_cases=1)
        sqlite_consortium.wait_until_spent(1)
        proxy.forwarding.clear()
        assert partitioned_site.review_cases()

        # The connection stays open, so only keepalive pings can detect the partition.
        wait_until(is_offline, TIMEOUT_SECONDS, interval_seconds=1)
        assert sqlite_consortium.get_study().budget.spent == 1
        proxy.forwarding.set()
        assert sqlite_consortium.complete_study() == get_baseline_outcome()


def test_interrupted_upload_is_resumed(make_consortium):
    settings = {
        "site_count": 2,
        "model": {"hidden": [1500, 1500]},  # One array of 9 MB, above the message size limit.
        "compression": False,
        "options": {"rounds": 1},
        "budget": {"stages": 0},
    }
    consortium = make_consortium(**settings).enroll_sites()
    with FaultProxy(consortium.address) as proxy:
        proxy.cut_after_bytes = 5_000_000
        consortium.sites[0].use_proxy(proxy.address)
        assert consortium.start_study().complete_study() == get_baseline_outcome(**settings)
        assert proxy.cut_count == 1
        assert proxy.uploaded_bytes < 9_000_000 + 5_000_000

"""Faults of long deployments: clock skew, credential rotation, revocation and resource leaks."""

import asyncio

import psutil
import pytest

from fedmend.v1.operator_pb2 import Study
from fedmend_agent.connection.coordinator_client import connect_to_coordinator
from fedmend_agent.connection.stream import CoordinatorStream
from fedmend_agent.site_directory import SiteDirectory
from tests.support.consortia import get_baseline_outcome

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]

MEGABYTE = 1 << 20


def measure_resources(process):
    """Return the resident bytes and the open file descriptor count of `process`."""
    process_info = psutil.Process(process.pid)
    return process_info.memory_info().rss, process_info.num_fds()


def assert_no_leak(before, after):
    (bytes_before, descriptors_before), (bytes_after, descriptors_after) = before, after
    assert bytes_after - bytes_before < 10 * MEGABYTE
    assert descriptors_after - descriptors_before < 10


@pytest.mark.parametrize("minutes", [-30, 30])
def test_coordinator_clock_skew_gives_baseline_outcome(make_consortium, minutes):
    """By the sites' clocks, the certificate is issued in the future, or grants arrive expired."""
    consortium = make_consortium(deadlines={"reply": "20m", "review": "20m"})
    consortium.coordinator.injections["shift_clock"] = minutes
    assert consortium.enroll_sites().start_study().complete_study() == get_baseline_outcome()


def test_credential_rotation_during_open_grant_gives_baseline_outcome(consortium):
    granted_site = consortium.start_study().wait_for_grants()[0]
    granted_site.wait_and_review_cases(max_cases=4)
    granted_site.run_command("rotate")
    assert granted_site.review_cases()
    consortium.coordinator.restart()  # Every start issues a new certificate.
    assert consortium.complete_study() == get_baseline_outcome()


def test_revoked_agent_exits_and_other_sites_complete_the_study(consortium):
    revoked_site = consortium.start_study().wait_for_grants()[0]
    consortium.operator.revoke_site(revoked_site.name)
    assert revoked_site.agent.wait_for_exit() == 1
    assert "has been revoked" in revoked_site.agent.output
    grants = consortium.complete_study().grants
    assert [grant["state"] for grant in grants if grant["site"] == revoked_site.name] == [
        "CANCELLED"
    ]


def test_memory_and_descriptors_are_bounded_over_500_rounds(make_consortium):
    settings = {"options": {"rounds": 501}, "budget": {"stages": 0}, "model": {"kind": "linear"}}
    consortium = make_consortium(site_count=2, row_count=20, **settings).enroll_sites()
    slow_site, measurements = consortium.sites[0], []
    steps = ("1-train-100", "1-train-500")
    for step in steps:
        slow_site.hold_reply(step)
    consortium.start_study()
    for step in steps:
        with slow_site.wait_for_held_reply(step):
            measurements.append(
                [measure_resources(consortium.coordinator), measure_resources(slow_site.agent)]
            )
    for before, after in zip(*measurements, strict=True):
        assert_no_leak(before, after)
    consortium.wait_for_study(lambda study: study.state == Study.COMPLETED)


def test_memory_and_descriptors_are_bounded_over_1000_connections(make_consortium):
    consortium = make_consortium(site_count=1, sites=[]).enroll_sites()
    site_directory = SiteDirectory(consortium.sites[0].directory)

    async def open_connections(connection_count):
        for _ in range(connection_count):
            async with connect_to_coordinator(site_directory) as client:
                await CoordinatorStream(client).receive_message()

    def measure_after_connections(connection_count):
        asyncio.run(open_connections(connection_count))
        consortium.wait_until_sites_offline()
        return measure_resources(consortium.coordinator)

    assert_no_leak(measure_after_connections(200), measure_after_connections(800))

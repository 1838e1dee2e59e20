"""Failover between two coordinators that share a database."""

from dataclasses import replace

import pytest

from fedmend.client import Operator
from fedmend.v1.operator_pb2 import Study
from fedmend.wire.status import UnavailableError
from tests.support.consortia import STUDY_NAME, get_baseline_outcome

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]


def test_second_coordinator_on_same_port_or_database_exits_with_error(
    make_consortium, database_url, tmp_path
):
    consortium = make_consortium(database_url, site_count=0).enroll_sites()
    consortium.operator.status()
    other_state_options = ("--state-dir", tmp_path / "other")
    same_port = consortium.run_process(
        "fedmend", "serve", *other_state_options, "--listen", consortium.address
    )
    assert same_port.exit_code == 1
    assert "the port is in use" in same_port.output
    same_database = consortium.run_process(
        "fedmend", "serve", *consortium.storage_options, "--listen", "127.0.0.1:0"
    )
    assert same_database.exit_code == 1
    assert "another coordinator is using" in same_database.output
    consortium.operator.invite("still-served")


def test_leadership_passes_to_standby_and_back_after_kills(make_consortium, database_url):
    consortium = make_consortium(database_url)
    standby = consortium.add_standby()
    slow_site = consortium.enroll_sites().sites[0]
    slow_site.hold_reply("1-train-1")
    consortium.start_study()
    standby.start()
    with slow_site.wait_for_held_reply("1-train-1"):
        consortium.coordinator.kill()
    consortium.wait_for_grants()
    consortium.coordinator.start()
    consortium.coordinator.wait_for_output("standby.wait")
    standby.kill()
    assert consortium.complete_study() == get_baseline_outcome()


def test_agents_leave_suspended_leader_which_steps_down_when_resumed(make_consortium, postgres_url):
    consortium = make_consortium(postgres_url)
    standby, old_leader = consortium.add_standby(), consortium.coordinator
    slow_site = consortium.enroll_sites().sites[0]
    slow_site.hold_reply("1-train-1")
    consortium.start_study()
    standby.start()
    with slow_site.wait_for_held_reply("1-train-1"):
        old_leader.suspend()  # When resumed, it has all replies and tries to commit the round.
    standby.wait_for_output("leader.begin")
    consortium.operator.close()
    consortium.wait_for_grants(stage=2)
    old_leader.resume()
    old_leader.wait_for_output("leader.end")
    assert consortium.complete_study() == get_baseline_outcome()
    assert old_leader.exit_code is None


def test_leader_unaware_of_takeover_cannot_write(make_consortium, postgres_url, tmp_path):
    consortium = make_consortium(postgres_url, site_count=2)
    standby, old_leader = consortium.add_standby(), consortium.coordinator
    old_leader.injections["disable_leadership_check"] = True
    consortium.enroll_sites().create_study()
    access = consortium.operator.add_user("stale", "operator")
    replace(access, addresses=(consortium.address,)).save(tmp_path / "stale.json")
    standby.start()
    old_leader.suspend()
    standby.wait_for_output("leader.begin")
    old_leader.resume()
    with Operator(tmp_path / "stale.json") as stale_operator:
        assert stale_operator.study(STUDY_NAME).state == Study.JOINING  # Reads still succeed.
        with pytest.raises(UnavailableError):
            stale_operator.cancel(STUDY_NAME)
    old_leader.kill()
    standby.restart()
    assert consortium.get_study().state == Study.JOINING
    assert "study.cancel" not in [event.action for event in consortium.operator.audit()]

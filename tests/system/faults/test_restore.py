"""A restore from an old backup, with real agents that have worked on since, under privacy noise."""

import json
import shutil

import pytest

from fedmend.v1.operator_pb2 import Study
from tests.support.consortia import STUDY_NAME
from tests.support.polling import wait_until
from tests.support.processes import TIMEOUT_SECONDS

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]


def run_operator_command(consortium, *arguments):
    return consortium.run_command("fedmend", *arguments, *consortium.access_options)


def restore_coordinator(consortium, backup_path):
    """Lose the coordinator's directory, restore it, confirm every site and resume the study."""
    consortium.coordinator.kill()
    shutil.rmtree(consortium.state_dir)
    consortium.run_command("fedmend", "restore", backup_path, *consortium.storage_options)
    consortium.coordinator.start()
    for site in consortium.sites:
        site.agent.wait_for_output(f"fedmend site confirm {site.name}")
    assert "waiting for sites' receipts" in run_operator_command(
        consortium, "study", "resume", STUDY_NAME
    )
    run_operator_command(consortium, "site", "confirm", *(site.name for site in consortium.sites))


def test_restore_charges_later_work_and_repeats_a_rotation(make_consortium, tmp_path):
    consortium = make_consortium(site_count=2, selector="uniform", privacy={"epsilon": 8})
    consortium.enroll_sites().start_study().wait_for_grants(1)
    consortium.run_command("fedmend", "backup", tmp_path / "backup", *consortium.storage_options)
    site = consortium.sites[0]
    site.run_command("rotate")
    run_operator_command(consortium, "study", "top-up", STUDY_NAME, 40)
    consortium.wait_for_grants(2)
    site.wait_and_review_cases(5)
    consortium.wait_until_spent(35)

    restore_coordinator(consortium, tmp_path / "backup")
    study = wait_until(
        lambda: (study := consortium.get_study()).stage == 2 and study, TIMEOUT_SECONDS, 0.05
    )
    assert (study.phase, study.budget.spent, study.budget.total) == (Study.CORRECT, 35, 100)
    study = consortium.wait_for_study(lambda study: study.state == Study.COMPLETED)
    assert study.budget.spent == sum(len(site.answers) for site in consortium.sites) == 100
    assert study.privacy.max_epsilon_spent <= 8
    actions = json.loads(run_operator_command(consortium, "audit", "--site", site.name, "--json"))
    assert "site.rotate" in [event["action"] for event in actions]

"""A SIGKILL at any point does not change the outcome of a study."""

import json

import pytest

from tests.support.consortia import get_baseline_outcome
from tests.support.processes import supervise_processes

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]

STEPS = ("describe-0", "probe-0", "train-0", "train-1", "assess-0")
PRIVATE_STEPS = ("describe-0", "describe-1", "train-0", "train-1", "assess-0")
ONE_STAGE = {"budget": {"stages": 1, "reviews_per_stage": 30}, "options": {"rounds": 2}}
PRIVATE = {"privacy": {"epsilon": 8}}


def test_baseline_study_makes_grants_and_corrects_labels():
    outcome = get_baseline_outcome()
    assert {grant["stage"] for grant in outcome.grants} == {1, 2}
    assert any(old != new for _, old, new in outcome.corrections["site-0"])


def test_private_baseline_study_corrects_labels_and_spends_its_budget():
    outcome = get_baseline_outcome(**PRIVATE)
    assert any(old != new for _, old, new in outcome.corrections["site-0"])
    assert all(grant["noisy"] for grant in outcome.grants)
    assert all(7 < epsilon <= 8 for epsilon in outcome.privacy_spent.values())
    assert outcome.model != get_baseline_outcome().model


@pytest.mark.parametrize("target", ["coordinator", "agents"])
def test_kill_in_every_phase_gives_baseline_outcome(make_consortium, database_url, target):
    # Each target is killed once with noise and once without.
    adds_noise = "postgres" not in (database_url or "")
    settings = PRIVATE if adds_noise else {}
    consortium = make_consortium(database_url, **settings).enroll_sites()

    def restart_targets():
        agents = [site.agent for site in consortium.sites]
        for process in agents if target == "agents" else [consortium.coordinator]:
            process.restart()

    slow_site = consortium.sites[0]
    first_stage_steps = [f"1-{step}" for step in (PRIVATE_STEPS if adds_noise else STEPS)]
    later_steps = ["2-train-2", "3-describe-0", "3-assess-0"]
    for step in (*first_stage_steps, *later_steps):
        slow_site.hold_reply(step)
    consortium.start_study()
    for step in first_stage_steps:
        with slow_site.wait_for_held_reply(step):
            restart_targets()

    granted_site = consortium.wait_for_grants()[0]
    restart_targets()
    granted_site.wait_and_review_cases(max_cases=4)
    consortium.wait_until_spent(4)
    restart_targets()

    for step in later_steps:
        with slow_site.wait_for_held_reply(step):
            restart_targets()
    assert consortium.complete_study() == get_baseline_outcome(**settings)


def test_reviews_done_while_all_processes_are_down_are_charged_once(consortium):
    granted_site = consortium.start_study().wait_for_grants()[0]
    granted_site.wait_and_review_cases(max_cases=4)
    for process in consortium.processes.values():
        process.kill()
    assert granted_site.review_cases()
    for process in consortium.processes.values():
        process.start()
    assert consortium.complete_study() == get_baseline_outcome()


def run_with_crash_at_every_commit(consortium, target, settings):
    """Crash `processes[target]` before and after each commit, and check the study's outcome."""
    crash_log_path, process = consortium.directory / "crashes", consortium.processes[target]
    process.injections["crash_at_commits"] = crash_log_path
    consortium.coordinator.restart()
    with supervise_processes(consortium.coordinator):
        consortium.start_study()
    with supervise_processes(process):
        assert consortium.complete_study() == get_baseline_outcome(**settings)

    steps = PRIVATE_STEPS if consortium.spec.privacy.adds_noise else STEPS
    phases = {step.partition("-")[0] for step in steps}
    entries = [json.loads(line) for line in crash_log_path.read_text().splitlines()]
    for timing in ("before", "after"):
        texts = [
            " ".join(statements) for crash_timing, *statements in entries if crash_timing == timing
        ]
        for keyword in (*phases, "offered", "completed"):
            assert keyword in " ".join(texts).lower(), f"no crash {timing} a commit of {keyword}"


def test_coordinator_crash_at_every_commit_gives_baseline_outcome(make_consortium, database_url):
    consortium = make_consortium(database_url, **ONE_STAGE).enroll_sites()
    run_with_crash_at_every_commit(consortium, "coordinator", ONE_STAGE)


@pytest.mark.parametrize("privacy", [{}, PRIVATE], ids=["exact", "private"])
def test_agent_crash_at_every_commit_gives_baseline_outcome(make_consortium, privacy):
    settings = ONE_STAGE | privacy
    run_with_crash_at_every_commit(make_consortium(**settings).enroll_sites(), "site-0", settings)

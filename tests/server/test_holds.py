"""Sites that hold a study, and stages that are run again."""

from datetime import UTC, timedelta

import pytest
from safetensors.numpy import load

from fedmend.errors import ConflictError
from fedmend.v1.operator_pb2 import Member, Study
from fedmend.v1.site_pb2 import Join, Refusal, StudyNotice

ONE_STAGE = {"stages": 1, "reviews_per_stage": 12}


def refuse_study(harness, site, reason):
    """Make `site` refuse the study for `reason`, and return the study once that holds it."""
    site.send_message(refusal=Refusal(study="study", reason=reason))
    return harness.wait_for_study(lambda study: any(member.holding for member in study.members))


def export_weights(harness):
    return load(harness.export_model())["weights"].tolist()


def run_until_last_stage(harness):
    """Return three sites, two of which are a quorum. The last leaves its first task unanswered."""
    sites = harness.run_until_first_grants("abc", budget=ONE_STAGE, quorum={"share": 0.5})
    sites[-1].hold_task("describe", stage=2)
    for site in sites:
        site.report_grant(site.wait_for_grant(1))
    sites[-1].wait_for_held_task()
    return sites


def test_hold_outlasts_deadlines_disconnection_and_restart(harness, advance_clock):
    *others, site_c = run_until_last_stage(harness)
    refuse_study(harness, site_c, Refusal.DATA_SHRANK)
    site_c.close_stream()
    harness.restart()
    for site in others:
        site.open_stream()
    harness.wait_for_online_count(2)
    advance_clock(harness, days=20)

    study = harness.operator.study("study")
    assert (study.state, study.stage, study.phase) == (Study.RUNNING, 2, Study.DESCRIBE)
    assert study.activity.startswith("held until")
    assert not study.HasField("deadline_time")
    (member,) = study.waiting_for
    assert member.site == "c"
    assert member.note.startswith("its data has shrunk; it must put its file back")
    site_c.open_stream()
    assert harness.wait_for_study().state == Study.COMPLETED
    assert site_c.tasks[-1].step == ("assess", 2, 0)
    assert harness.list_audit_actions(site="c")[-2:] == ["member.hold", "member.release"]


@pytest.mark.parametrize("reason", ["CORRECTIONS_UNMATCHED", "DATA", "TOO_FEW_ROWS"])
def test_overdue_step_includes_the_site_that_held_it(sqlite_harness, advance_clock, reason):
    *_, site_c = run_until_last_stage(sqlite_harness)
    refuse_study(sqlite_harness, site_c, reason)
    advance_clock(sqlite_harness, days=20)

    site_c.send_message(join=Join(study="study"))
    assert not sqlite_harness.wait_for_study().absent
    assert site_c.tasks[-1].step == ("assess", 2, 0)


def test_hold_stops_only_the_deadline_of_its_own_site(sqlite_harness, advance_clock):
    _, site_b = sqlite_harness.run_until_first_grants()
    deadline = site_b.wait_for_grant().expire_time.ToDatetime(UTC)
    refuse_study(sqlite_harness, site_b, Refusal.RECOVERING)
    advance_clock(sqlite_harness, days=20)
    sqlite_harness.wait_for_study(lambda study: study.budget.reserved == 6)

    site_b.send_message(join=Join(study="study"))
    study = sqlite_harness.wait_for_study(lambda study: study.HasField("deadline_time"))
    delay = study.deadline_time.ToDatetime(UTC) - deadline
    assert timedelta(days=20) <= delay < timedelta(days=20, minutes=5)
    assert sqlite_harness.get_ledger() == {(1, "a"): ("expired", 6, 0), (1, "b"): ("offered", 6, 0)}


def test_removing_the_site_ends_its_hold(sqlite_harness):
    *others, site_c = sqlite_harness.run_until_first_grants("abc")
    refuse_study(sqlite_harness, site_c, Refusal.DATA_SHRANK)
    sqlite_harness.operator.remove_member("study", "c")
    assert not any(member.holding for member in sqlite_harness.complete_study(others).members)


def test_site_that_has_not_joined_cannot_hold_the_study(sqlite_harness):
    *others, site_c = sqlite_harness.connect_sites("abc")
    site_c.auto_join = False
    sqlite_harness.create_study()
    site_c.wait_for_notice()
    site_c.send_message(refusal=Refusal(study="study", reason=Refusal.DATA_SHRANK))
    study = sqlite_harness.wait_for_study(
        lambda study: ["shrunk" in member.note for member in study.waiting_for] == [True]
    )
    assert (study.state, study.waiting_for[0].standing) == (Study.JOINING, Member.INVITED)
    sqlite_harness.operator.start("study")
    sqlite_harness.complete_study(others)


def test_last_stage_runs_again_with_the_site_that_missed_it(harness, advance_clock):
    *_, site_c = run_until_last_stage(harness)
    site_c.close_stream()
    harness.wait_until_blocked_on("c")
    advance_clock(harness, days=1)
    (member,) = harness.wait_for_study().absent
    assert "the model lacks its 4 reviews; `fedmend study restart-stage study`" in member.note
    first_weights, ledger = export_weights(harness), harness.get_ledger()
    first_row_count = harness.operator.stage_result("study").rows

    assert harness.operator.restart_stage("study", "c is back").state == Study.RUNNING
    assert export_weights(harness) == first_weights
    notice = site_c.open_stream().wait_for_notice()
    assert (notice.state, notice.rerun_count) == (StudyNotice.ACTIVE, 1)
    assert not harness.wait_for_study().absent
    study = harness.restart().operator.study("study")
    assert [result.stage for result in study.results] == [1, 2]
    assert study.results[-1].rows == 1.5 * first_row_count
    assert export_weights(harness) != first_weights
    assert harness.get_ledger() == ledger


def test_private_rerun_continues_from_the_same_state_and_shows_its_cost(sqlite_harness):
    sites = sqlite_harness.run_until_first_grants(budget=ONE_STAGE, privacy={"epsilon": 8})
    sqlite_harness.complete_study(sites)
    for site in sites:
        site.budget_spent = 1.4
    sqlite_harness.operator.restart_stage("study")

    privacy = sqlite_harness.wait_for_study().privacy
    assert 9 < privacy.max_epsilon_spent < 11
    assert "exceeded with sites' approval" in privacy.description
    first, second = (task.task for task in sites[0].tasks if task.step == ("train", 2, 0))
    assert first.seed != second.seed
    assert (first.arrays["weights"] == second.arrays["weights"]).all()


def test_last_stage_without_privacy_budget_is_restarted_as_a_rerun(sqlite_harness):
    sites = sqlite_harness.run_until_first_grants(budget=ONE_STAGE, privacy={"epsilon": 8})
    sites[0].hold_task("describe", stage=2)
    for site in sites:
        site.report_grant(site.wait_for_grant(1))
    serial = sites[0].wait_for_held_task().serial
    sites[0].send_message(refusal=Refusal(study="study", serial=serial, reason="BUDGET_SPENT"))
    sqlite_harness.wait_for_study(lambda study: "more privacy budget" in study.activity)

    sqlite_harness.operator.restart_stage("study")
    assert sqlite_harness.wait_for_study().state == Study.COMPLETED
    assert sites[0].wait_for_notice().rerun_count == 1


def test_cancelled_study_cannot_be_run_again(sqlite_harness):
    sqlite_harness.run_until_first_grants()
    sqlite_harness.operator.cancel("study")
    with pytest.raises(ConflictError, match="is cancelled"):
        sqlite_harness.operator.restart_stage("study")


def test_repeated_weights_restart_the_stage_at_most_three_times(sqlite_harness):
    _, site_b = sqlite_harness.connect_sites("ab")
    refused_seeds = []

    def refuse_training(task):
        if is_refused := task.step == ("train", 1, 0):
            refused_seeds.append(task.seed)
            refusal = Refusal(study="study", serial=task.serial, reason=Refusal.REPEATED_WEIGHTS)
            site_b.send_message(refusal=refusal)
        return is_refused

    site_b.should_hold = refuse_training
    sqlite_harness.create_study()
    study = sqlite_harness.wait_for_study(
        lambda study: any("these weights" in member.note for member in study.waiting_for)
    )
    assert [member.site for member in study.waiting_for if member.note] == ["b"]
    assert len(set(refused_seeds)) == 4
    events = [event for event in sqlite_harness.operator.audit() if event.action == "stage.restart"]
    assert ["new seed, because b has" in event.detail for event in events] == [True] * 3

"""Which sites a study waits for, until which deadline, and the status that it reports."""

import pytest

from fedmend.errors import ConflictError, NotFoundError
from fedmend.v1.operator_pb2 import Member, Study
from fedmend.v1.site_pb2 import Join, Refusal, StudyNotice
from tests.support.polling import wait_until


def get_member(harness, site):
    return next(member for member in harness.operator.study("study").members if member.site == site)


def test_study_waits_for_invited_sites_until_join_deadline(harness, advance_clock):
    harness.connect_sites("ab")
    harness.invite_site("c")
    harness.create_study(sites=["a", "b", "c", "typo"])

    study = harness.wait_until_blocked_on("c", "typo")
    assert study.state == Study.JOINING
    assert [member.note for member in study.waiting_for] == ["not enrolled", "not invited"]
    advance_clock(harness, days=7)
    harness.wait_for_grants(1)
    assert harness.get_ledger().keys() == {(1, "a"), (1, "b")}


def test_manual_start_requires_a_quorum(harness):
    site_b, _ = harness.invite_site("b"), harness.invite_site("c")
    harness.connect_sites("a")
    harness.create_study()
    harness.wait_until_blocked_on("b", "c")
    with pytest.raises(ConflictError, match="needs 2 sites to start; 1 joined"):
        harness.operator.start("study")

    site_b.enroll()
    site_b.open_stream()
    harness.wait_until_blocked_on("c")
    harness.operator.start("study")
    harness.wait_for_grants(1)


def test_declining_site_is_listed_with_reason_and_can_join_later(sqlite_harness):
    _, site_b = sqlite_harness.connect_sites("ab")
    site_b.auto_join = False
    sqlite_harness.create_study()
    site_b.send_message(refusal=Refusal(study="study", reason=Refusal.DATA))

    wait_until(lambda: get_member(sqlite_harness, "b").standing == Member.DECLINED)
    (member,) = sqlite_harness.wait_until_blocked_on("b").waiting_for
    assert "its data is missing" in member.note
    site_b.send_message(join=Join(study="study"))
    sqlite_harness.wait_for_grants(1)


def test_unresponsive_site_delays_one_deadline_and_is_not_scored(harness, advance_clock):
    *_, site_c = harness.connect_sites("abc")
    site_c.should_hold = lambda task: task.step[0] != "describe"
    harness.create_study()
    study = harness.wait_for_study(
        lambda study: study.phase == Study.TRAIN and study.waiting_count == 1
    )
    assert [member.site for member in study.waiting_for] == ["c"]

    advance_clock(harness, minutes=10)
    harness.wait_for_grants(1)
    assert get_member(harness, "c").late
    assert {verdict.site for verdict in harness.operator.decision("study").verdicts} == {"a", "b"}


def test_late_site_participates_in_the_next_stage(sqlite_harness, advance_clock):
    site_a, site_b, site_c = sqlite_harness.connect_sites("abc")
    site_c.hold_task("describe")
    sqlite_harness.create_study()
    site_c.wait_for_held_task()
    sqlite_harness.wait_until_blocked_on("c")
    advance_clock(sqlite_harness, minutes=10)
    sqlite_harness.wait_for_grants(1)

    sqlite_harness.complete_study([site_a, site_b, site_c])
    assert {site for stage, site in sqlite_harness.get_ledger() if stage == 2} == {"a", "b", "c"}
    assert not get_member(sqlite_harness, "c").late


def pass_reply_deadline(harness, advance_clock):
    """Pass the open step's deadline, and return the study once the runner has renewed it."""
    collector = harness.coordinator.get_runner("study").collector
    deadline = collector.deadline
    advance_clock(harness, hours=1)
    return harness.wait_for_study(lambda _: collector.deadline != deadline)


def test_step_without_quorum_waits_past_deadline(harness, advance_clock):
    site_a, site_b = harness.connect_sites("ab")
    site_b.hold_task("train", round_index=1)
    harness.create_study()
    site_b.wait_for_held_task()
    site_b.close_stream()
    harness.wait_for_online_count(1)
    assert not harness.wait_until_blocked_on("b").HasField("deadline_time")

    study = pass_reply_deadline(harness, advance_clock)
    assert (study.phase, study.round) == (Study.TRAIN, 1)
    assert [(member.site, member.note, member.late) for member in study.waiting_for] == [
        ("b", "offline", False)
    ]
    harness.complete_study([site_a, site_b.open_stream()])


def test_quorum_share_of_one_requires_every_site(sqlite_harness, advance_clock):
    *_, site_c = sqlite_harness.connect_sites("abc")
    site_c.hold_task("describe")
    sqlite_harness.create_study(quorum={"share": 1.0})
    task = site_c.wait_for_held_task()
    sqlite_harness.wait_until_blocked_on("c")

    study = pass_reply_deadline(sqlite_harness, advance_clock)
    assert "2 of 3 are in, 3 are needed" in study.activity
    site_c.send_reply(task)
    sqlite_harness.wait_for_grants(1)


def test_step_does_not_wait_for_refusing_site(sqlite_harness):
    *_, site_c = sqlite_harness.connect_sites("abc")
    site_c.hold_task("assess")
    sqlite_harness.create_study()
    site_c.send_message(
        refusal=Refusal(
            study="study", serial=site_c.wait_for_held_task().serial, reason=Refusal.FAILED
        )
    )

    sqlite_harness.wait_for_grants(1)
    assert sqlite_harness.get_ledger().keys() == {(1, "a"), (1, "b")}


def test_refusal_that_breaks_quorum_is_shown_and_task_is_resent(sqlite_harness, advance_clock):
    _, site_b = sqlite_harness.connect_sites("ab")
    site_b.hold_task("train")
    sqlite_harness.create_study()
    site_b.send_message(
        refusal=Refusal(
            study="study", serial=site_b.wait_for_held_task().serial, reason=Refusal.POLICY
        )
    )
    wait_until(lambda: "its policy" in get_member(sqlite_harness, "b").note)

    advance_clock(sqlite_harness, minutes=10)
    sqlite_harness.wait_for_grants(1)


def test_added_member_participates_from_the_next_stage(harness):
    site_a, site_b = harness.run_until_first_grants(sites=["a", "b"])
    (site_c,) = harness.connect_sites("c")
    with pytest.raises(NotFoundError, match="no site is named 'd'"):
        harness.operator.add_member("study", "d")
    harness.operator.add_member("study", "c")
    wait_until(lambda: get_member(harness, "c").standing == Member.JOINED)

    harness.complete_study([site_a, site_b, site_c])
    assert [stage for stage, site in harness.get_ledger() if site == "c"] == [2]


def test_withdrawn_site_is_charged_and_gets_no_more_tasks(harness):
    site_a, site_b, site_c = harness.run_until_first_grants("abc")
    site_c.report_grant(site_c.wait_for_grant(), "ACCEPTED", reviewed=1)
    site_c.call_rpc("Withdraw", study="study")
    wait_until(lambda: site_c.notices["study"].state == StudyNotice.ENDED)
    task_count = len(site_c.tasks)
    site_c.send_message(join=Join(study="study"))

    assert harness.complete_study([site_a, site_b]).budget.spent == 24
    assert [grant for (_, site), grant in harness.get_ledger().items() if site == "c"] == [
        ("cancelled", 4, 1)
    ]
    assert (get_member(harness, "c").standing, len(site_c.tasks)) == (Member.WITHDRAWN, task_count)


def test_removing_awaited_site_completes_the_step(harness):
    *_, site_c = harness.connect_sites("abc")
    site_c.hold_task("train")
    harness.create_study()
    site_c.wait_for_held_task()
    harness.operator.remove_member("study", "c", "unreachable")
    harness.wait_for_grants(1)

    harness.operator.add_member("study", "c")
    wait_until(lambda: get_member(harness, "c").standing == Member.JOINED)


def test_stage_with_too_few_sites_restarts_when_a_site_joins(harness):
    site_a, site_b = harness.connect_sites("ab")
    site_b.hold_task("train")
    harness.create_study()
    site_b.wait_for_held_task()
    site_b.call_rpc("Withdraw", study="study")
    assert "too few sites: 1 left" in harness.operator.study("study").activity

    harness.complete_study([site_a, *harness.connect_sites("c")])
    assert "stage.restart" in harness.list_audit_actions()
    assert {site for _, site in harness.get_ledger()} == {"a", "c"}

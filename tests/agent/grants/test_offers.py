from datetime import UTC, datetime, timedelta

import pytest

from fedmend.errors import ConflictError, InvalidError
from fedmend.study.ledger import GrantState, LabelTally, Tally
from fedmend_agent.grants import answers, offers, worklists
from fedmend_agent.store.tables import Case
from tests.support.site_fixtures import (
    OfflineSite,
    make_patient_rows,
    make_review_study,
    write_rows,
)


@pytest.fixture
def site(tmp_path):
    return OfflineSite(tmp_path)


def make_labels(numbers, label):
    return dict.fromkeys(numbers, label)


def test_worklist_is_created_once_and_starts_with_random_slice(site):
    site.offer_grant(4, random_slice=2)
    site.offer_grant(4, random_slice=0)

    assert site.get_worklist() == ["030", "029", "001", "002"]
    assert offers.has_worklist(site.store, "heart", 1)
    assert not offers.has_worklist(site.store, "heart", 2)


def test_worklist_excludes_held_out_reviewed_and_cannot_tell_rows(site):
    site.offer_grant(4, held_out=[1])
    site.record_answers({1: "yes", 2: "no", 3: None})
    site.run_command("grants", "finish")
    site.offer_grant(3, stage=2, held_out=[1])

    assert site.get_worklist("heart-1") == ["001", "003", "004", "005"]
    assert site.get_worklist("heart-2") == ["005", "006", "007"]


def test_open_worklists_of_two_studies_are_disjoint(site):
    site.offer_grant(2)
    site.offer_grant(2, spec=make_review_study("other"))

    assert site.get_worklist("other-1") == ["003", "004"]
    with pytest.raises(InvalidError, match="name one of heart-1, other-1 with --grant"):
        site.run_command("grants", "accept")


def test_reused_study_name_gets_suffixed_grant_name(site):
    site.offer_grant(2)
    site.offer_grant(2, study_uid="another coordinator's")

    assert site.get_worklist("heart-1.2") == ["003", "004"]


def test_grant_above_eligible_row_count_completes_with_fewer_reviews(site):
    first, second = site.offer_grant(50), site.offer_grant(5, stage=2)

    assert (
        answers.answer_unread_cases(site.store, "simulated", lambda sample, current: current) == 30
    )
    assert (site.reconcile_grant(first).state, site.reconcile_grant(first).reviewed) == (
        "completed",
        30,
    )
    assert (site.reconcile_grant(second).state, site.reconcile_grant(second).reviewed) == (
        "completed",
        0,
    )


def test_open_grant_reports_progress_and_closed_grant_reports_tally(site):
    grant = site.offer_grant(12, random_slice=5)
    assert site.reconcile_grant(grant) == grant

    site.record_answers(make_labels(range(1, 4), "yes") | make_labels(range(4, 8), "no"))
    partial_report = site.reconcile_grant(grant)
    assert (partial_report.state, partial_report.reviewed, partial_report.tally) == (
        "accepted",
        7,
        None,
    )

    site.record_answers({8: "yes", 9: "no", 10: "no", 11: "no", 12: None})
    final_report = site.reconcile_grant(partial_report)
    assert (final_report.state, final_report.reviewed, final_report.tally) == (
        "completed",
        12,
        Tally(4, 5, 3),
    )
    assert (
        partial_report.with_progress(12)
        .transition_to(final_report.state)
        .with_tally(final_report.tally)
        == final_report
    )


def test_worklist_follows_label_quotas_and_tally_is_split_by_label(site):
    rows = make_patient_rows(site.ids)
    write_rows(site.data_path, rows[:20] + [row | {"disease": "yes"} for row in rows[20:]])
    grant = site.offer_grant(12, label_quotas=(5, 7))
    assert sorted(site.get_worklist()) == site.ids[:5] + site.ids[20:27]

    answers.answer_unread_cases(
        site.store, "simulated", lambda sample, label: "no" if sample > "024" else label
    )
    expected = Tally(3, by_label=(LabelTally(0, 5, 0), LabelTally(1, 7, 3)))
    assert site.reconcile_grant(grant).tally == expected
    assert site.reconcile_grant(grant).tally == expected  # Now read from the database.


@pytest.mark.parametrize(("held_out_count", "expected_count"), [(8, 4), (3, 3)])
def test_holdout_reviews_come_first_and_are_charged_but_not_tallied(
    site, held_out_count, expected_count
):
    grant = site.offer_grant(14, random_slice=5, held_out=range(held_out_count), holdout_reviews=4)
    is_held_out = [int(sample) <= held_out_count for sample in site.get_worklist()]
    assert is_held_out == [True] * expected_count + [False] * 10

    # Every held-out case changes, with the first of the random slice and the first ranked case.
    changed_numbers = [*range(1, expected_count + 2), expected_count + 6]
    site.record_answers(
        make_labels(range(1, expected_count + 11), "no") | make_labels(changed_numbers, "yes")
    )
    report = site.reconcile_grant(grant)
    assert (report.reviewed, report.tally) == (expected_count + 10, Tally(2, 5, 1))


def test_answer_after_tally_does_not_change_tally(site):
    grant = site.offer_grant(6)
    site.record_answers(make_labels(range(1, 7), "no"))
    first = site.reconcile_grant(grant)
    site.record_answers({1: "yes"})

    assert site.reconcile_grant(grant) == site.reconcile_grant(first) == first
    assert site.get_reviewed_labels()["001"] == "yes"


def test_tally_below_min_rows_is_withheld(site):
    grant = site.offer_grant(6)
    site.record_answers(make_labels(range(1, 5), "yes") | {5: None, 6: None})

    assert (site.reconcile_grant(grant).reviewed, site.reconcile_grant(grant).tally) == (6, None)


def test_answers_after_expiry_correct_labels_but_are_not_charged(site):
    grant = site.offer_grant(10)
    site.record_answers(make_labels(range(6, 11), "no"))
    deadline = datetime.now(UTC)
    site.record_answers({1: "yes"})  # The agent was offline, and had not yet received the expiry.
    expired = site.reconcile_grant(grant, state=GrantState.EXPIRED, reviewed=5, deadline=deadline)
    late = site.record_answers(make_labels(range(2, 6), "yes"))

    assert late.late
    assert (expired.state, expired.reviewed, expired.tally) == ("expired", 5, Tally(0))
    assert site.reconcile_grant(expired) == expired
    assert len(site.get_reviewed_labels()) == 10


def test_offline_answers_before_deadline_are_claimed_then_tallied(site):
    grant = site.offer_grant(10)
    site.record_answers(make_labels(range(1, 8), "yes"))
    claim = site.reconcile_grant(
        grant, state=GrantState.EXPIRED, reviewed=2, deadline=datetime.now(UTC)
    )
    assert (claim.state, claim.reviewed, claim.tally) == ("expired", 7, None)
    assert site.describe_grant()["charged"] == 2

    assert site.reconcile_grant(claim).tally == Tally(7)
    assert site.describe_grant()["charged"] == 7


def test_completion_after_expiry_sends_no_tally(site):
    grant = site.offer_grant(10)
    site.record_answers(make_labels(range(1, 11), "yes"))
    site.reconcile_grant(grant)

    assert site.reconcile_grant(grant, state=GrantState.EXPIRED, reviewed=6).tally is None


def test_expired_grant_reopened_by_restore_is_reported_as_completed(site):
    grant = site.offer_grant(10)
    site.record_answers(make_labels(range(1, 7), "yes"))
    site.reconcile_grant(grant, state=GrantState.EXPIRED, reviewed=6)
    report = site.reconcile_grant(grant)

    assert (report.state, report.reviewed, report.tally) == ("completed", 6, Tally(6))


def test_undo_does_not_refund_reported_review(site):
    grant = site.offer_grant(10)
    site.record_answers({1: "yes", 2: "yes"})
    grant = site.reconcile_grant(grant)
    answers.undo_answers(site.store, "Reader A", Case.number == 2)

    assert site.reconcile_grant(grant) == grant


def test_grant_declined_after_charge_is_reported_as_completed(site):
    grant = site.offer_grant(10)
    site.record_answers({1: "yes"})
    grant = site.reconcile_grant(grant)
    site.run_command("labels", "undo", "001")
    site.run_command("grants", "decline")

    assert site.reconcile_grant(grant) == grant.transition_to(GrantState.COMPLETED)


def test_extended_deadline_updates_local_grant(site):
    grant = site.offer_grant()
    later = grant.deadline + timedelta(days=7)
    site.reconcile_grant(grant, deadline=later)

    assert site.describe_grant()["deadline"] == later.isoformat()


def test_accept_and_decline_succeed_only_for_valid_transitions(site):
    first = site.offer_grant()
    site.run_command("grants", "accept")
    assert site.reconcile_grant(first).state == "accepted"
    site.run_command("grants", "decline")
    assert site.reconcile_grant(first).state == "declined"
    with pytest.raises(ConflictError, match="is declined"):
        site.run_command("grants", "accept", "--grant", "heart-1")

    site.offer_grant(stage=2)
    site.record_answers({1: "no"}, grant_name="heart-2")
    with pytest.raises(ConflictError, match="grants finish"):
        site.run_command("grants", "decline")


def test_capacity_command_sets_validates_and_clears_limit(site):
    assert worklists.get_capacity(site.store) is None
    site.run_command("grants", "capacity", 0)
    assert worklists.get_capacity(site.store) == 0
    with pytest.raises(InvalidError, match="or `unlimited`"):
        site.run_command("grants", "capacity", "many")
    assert "unlimited" in site.run_command("grants", "capacity", "unlimited")


def test_work_done_before_site_sees_cancellation_is_claimed_and_later_work_is_not(tmp_path):
    site = OfflineSite(tmp_path)
    grant = site.offer_grant(10)
    site.record_answers({1: "yes", 2: "yes", 3: "no"})
    assert site.reconcile_grant(grant, state=GrantState.CANCELLED, reviewed=1).reviewed == 3

    site.record_answers({4: "yes"})
    for charged_count in (1, 3):
        report = site.reconcile_grant(grant, state=GrantState.CANCELLED, reviewed=charged_count)
        assert (report.state, report.reviewed) == (GrantState.CANCELLED, 3)

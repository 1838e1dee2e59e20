"""Changes to the ledger by operators and sites."""

import hmac
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.study.ledger import Grant
from fedmend.v1.site_pb2 import SiteGrant
from fedmend_server.domain import grants, lifecycle, membership, receipts
from tests.support.polling import wait_until
from tests.support.studies import make_study


def get_grant_deadline(harness, site):
    return harness.operator.grants("study", site=site).grants[0].expire_time.ToDatetime(UTC)


def test_duplicate_and_out_of_order_reports_are_charged_once(harness):
    site_a, _ = harness.run_until_first_grants()
    grant = site_a.wait_for_grant()
    for reviewed_count in (2, 2, 5, 3):
        site_a.report_grant(grant, "ACCEPTED", reviewed=reviewed_count)
    assert harness.get_ledger()[1, "a"] == ("accepted", 6, 5)

    closed_grant = site_a.report_grant(grant, tally=SiteGrant.Tally(changed=2))
    state_before = harness.get_stored_state()
    assert site_a.report_grant(grant, tally=SiteGrant.Tally(changed=4)) == closed_grant
    assert site_a.report_grant(grant, "ACCEPTED", reviewed=2) == closed_grant
    assert harness.get_stored_state() == state_before
    assert harness.operator.grants("study", site="a").grants[0].changed == 2


def test_invalid_report_is_rejected_without_effect(harness):
    site_a, site_b = harness.run_until_first_grants(selector="uniform")
    grant = site_a.wait_for_grant()
    site_a.report_grant(grant, "ACCEPTED", reviewed=1)
    state_before = harness.get_stored_state()

    for overrides, error_type, message in [
        ({"reviewed": 7}, InvalidError, "covers 6 reviews, not 7"),
        ({"reviewed": -1}, InvalidError, "not -1"),
        ({"reviews": 9, "reviewed": 9}, InvalidError, "covers 6 reviews, not 9"),
        ({"state": "STATE_UNSPECIFIED"}, InvalidError, "`state` is unspecified"),
        ({"state": "DECLINED", "reviewed": 1}, ConflictError, "has been started"),
        ({"tally": SiteGrant.Tally(changed=7)}, InvalidError, "does not fit"),
        ({"state": "ACCEPTED", "tally": SiteGrant.Tally()}, ConflictError, "still open"),
        ({"stage": 2}, NotFoundError, "no stage 2 grant"),
        (
            {"stage": 2, "receipt": site_b.wait_for_grant().receipt},
            NotFoundError,
            "no stage 2 grant",
        ),
    ]:
        with pytest.raises(error_type, match=message):
            site_a.report_grant(grant, **overrides)
    assert harness.get_stored_state() == state_before


def test_report_with_another_sites_receipt_raises_not_found_error(sqlite_harness):
    sites = sqlite_harness.run_until_first_grants("ab", selector="random")
    ((_, granted_name),) = sqlite_harness.get_ledger()
    granted_site, other_site = sites if granted_name == "a" else sites[::-1]

    with pytest.raises(NotFoundError, match="no stage 1 grant"):
        other_site.report_grant(granted_site.wait_for_grant())
    assert sqlite_harness.get_ledger() == {(1, granted_name): ("offered", 12, 0)}


def test_declined_and_unused_reviews_roll_over(harness):
    site_a, site_b = harness.run_until_first_grants()
    site_a.report_grant(site_a.wait_for_grant(), "DECLINED", reviewed=0)
    site_b.report_grant(site_b.wait_for_grant(), reviewed=4)

    assert harness.wait_for_grants(2).budget.reserved == 20


def test_expired_grant_unblocks_study_and_late_reviews_are_charged(harness, advance_clock):
    site_a, site_b = harness.run_until_first_grants(budget={"stages": 1, "reviews_per_stage": 12})
    site_a.report_grant(site_a.wait_for_grant())
    site_b.report_grant(site_b.wait_for_grant(), "ACCEPTED", reviewed=2)
    harness.wait_until_blocked_on("b")

    advance_clock(harness, days=14)
    harness.wait_for_study()
    assert harness.get_ledger()[1, "b"] == ("expired", 6, 2)
    site_b.report_grant(site_b.wait_for_grant(), reviewed=5)
    assert harness.get_ledger()[1, "b"] == ("expired", 6, 5)


def test_late_reviews_are_not_charged_once_budget_is_regranted(sqlite_harness, advance_clock):
    site_a, _ = sqlite_harness.run_until_first_grants()
    advance_clock(sqlite_harness, days=14)
    sqlite_harness.wait_for_grants(2)

    assert site_a.report_grant(site_a.wait_for_grant()).reviewed == 0
    assert sqlite_harness.operator.study("study").budget.reserved == 24


def test_extended_grant_outlives_its_first_deadline(harness, advance_clock):
    site_a, _ = harness.run_until_first_grants()
    first_deadline = get_grant_deadline(harness, "a")
    with pytest.raises(InvalidError, match="already runs until"):
        harness.operator.extend_grant("study", 1, "a", first_deadline - timedelta(days=1))
    harness.operator.extend_grant(
        "study", 1, "a", later_deadline := first_deadline + timedelta(days=7)
    )
    wait_until(lambda: site_a.wait_for_grant().expire_time.ToDatetime(UTC) == later_deadline)

    advance_clock(harness, days=15)
    harness.wait_until_blocked_on("a")
    assert harness.get_ledger() == {(1, "a"): ("offered", 6, 0), (1, "b"): ("expired", 6, 0)}
    with pytest.raises(ConflictError, match="is expired"):
        harness.operator.extend_grant("study", 1, "b", later_deadline)


def test_pause_extends_deadlines_and_still_accepts_reports(harness, advance_clock):
    site_a, _ = harness.run_until_first_grants()
    first_deadline = get_grant_deadline(harness, "a")
    harness.operator.pause("study")
    advance_clock(harness, days=20)
    site_a.report_grant(site_a.wait_for_grant(), "ACCEPTED", reviewed=3)

    harness.operator.resume("study")
    assert harness.get_ledger() == {(1, "a"): ("accepted", 6, 3), (1, "b"): ("offered", 6, 0)}
    assert (get_grant_deadline(harness, "a") - first_deadline).days == 20


def test_cancelled_grant_keeps_its_charge_and_accepts_no_more(harness):
    site_a, _ = harness.run_until_first_grants()
    site_a.report_grant(site_a.wait_for_grant(), "ACCEPTED", reviewed=2)
    harness.operator.cancel_grant("study", 1, "a", "wrong ward")

    wait_until(lambda: site_a.wait_for_grant().state == SiteGrant.CANCELLED)
    site_a.report_grant(site_a.wait_for_grant())
    assert harness.get_ledger()[1, "a"] == ("cancelled", 6, 2)
    *_, event = harness.operator.audit(site="a")
    assert (event.actor, event.detail) == ("local", "stage 1: 6 reviews, 2 done: wrong ward")


def test_budget_top_up_is_spent_by_the_next_selection(harness):
    sites = harness.run_until_first_grants()
    with pytest.raises(InvalidError, match="from 12, as granted"):
        harness.operator.set_budget("study", 11)
    harness.operator.set_budget("study", 30)

    assert harness.complete_study(sites).budget.spent == 30


def test_proposed_grant_is_hidden_from_site_until_approved(harness):
    site_a, site_b = harness.run_until_first_grants(needs_approval=True)
    assert "operator to approve" in harness.operator.study("study").activity
    assert harness.get_ledger() == {(1, "a"): ("proposed", 6, 0), (1, "b"): ("proposed", 6, 0)}
    assert not site_a.open_stream().wait_for_notice().grants
    with pytest.raises(NotFoundError):
        site_a.report_grant(SiteGrant(stage=1, reviews=6))

    harness.operator.approve("study", 1)
    assert site_a.wait_for_grant().state == site_b.wait_for_grant().state == SiteGrant.OFFERED


def test_override_requires_reason_that_only_audit_log_shows(harness):
    site_a, site_b, site_c = harness.run_until_first_grants("abc", needs_approval=True)
    state_before = harness.get_stored_state()
    for overrides, reason, error_type, message in [
        ({"a": 1}, "", InvalidError, "needs a reason"),
        ({"a": -1}, "reason", InvalidError, "reviews >= 0"),
        ({"z": 1}, "reason", InvalidError, "'z' must be a site that has joined"),
        ({"a": 17}, "reason", ConflictError, "1 more reviews than are free"),
    ]:
        with pytest.raises(error_type, match=message):
            harness.operator.approve("study", 1, overrides, reason)
    with pytest.raises(ConflictError, match="no grants of stage 2"):
        harness.operator.approve("study", 2)
    assert harness.get_stored_state() == state_before

    harness.operator.approve("study", 1, {"a": 0, "b": 9}, "a is closed for the summer")
    assert harness.get_ledger() == {(1, "b"): ("offered", 9, 0), (1, "c"): ("offered", 4, 0)}
    assert "summer" not in site_b.wait_for_grant().reason + site_c.wait_for_grant().reason
    assert not site_a.notices["study"].grants
    details = [
        event.detail for event in harness.operator.audit() if event.action == "grant.override"
    ]
    assert details[1] == "stage 1: 4 -> 9 reviews: a is closed for the summer"
    assert [verdict.reviews for verdict in harness.operator.decision("study").verdicts] == [4, 4, 4]


@pytest.mark.parametrize(
    ("review_count", "expected"),
    [(80, (8, 12, (40, 0, 20))), (20, (4, 12, (3, 0, 1))), (5, (1, 4, (0, 0, 0)))],
)
def test_override_keeps_the_label_mix_and_its_parts_sum_to_the_grant(review_count, expected):
    now = datetime.now(UTC)
    spec = make_study(budget={"stages": 1, "reviews_per_stage": 100})
    study = replace(lifecycle.create_study(spec, 0, now), needs_approval=True)
    study, _ = membership.join_study(study, "a", datetime.now(UTC))
    proposal = Grant(1, "a", 38, 12, "", label_quotas=(12, 0, 6), holdout_reviews=8)
    study, _ = grants.propose_grants(study, [proposal], now)
    study, _ = grants.approve_grants(study, "local", 1, {"a": review_count}, "reason", now)
    (grant,) = study.ledger.grants
    assert (grant.holdout_reviews, grant.random_slice, grant.label_quotas) == expected
    assert grant.holdout_reviews + grant.random_slice + sum(grant.label_quotas) == review_count


def test_receipt_of_grant_without_split_has_the_released_format():
    study = replace(lifecycle.create_study(make_study(), 0, datetime.now(UTC)), receipt_key="key")
    receipt = receipts.compute_receipt(study, Grant(2, "a", 30, 5, ""))
    assert receipt == hmac.digest(b"key", b"2/a/30/5", "sha256")


def test_every_write_is_idempotent(harness):
    _, _, site_c, _ = harness.run_until_first_grants("abcd", needs_approval=True)
    operator = harness.operator
    operator.approve("study", 1)
    later_deadline = get_grant_deadline(harness, "a") + timedelta(days=1)
    operator.add_user("ada", "viewer")

    for write in [
        lambda: operator.approve("study", 1),
        lambda: operator.start("study"),
        lambda: operator.extend_grant("study", 1, "a", later_deadline),
        lambda: operator.cancel_grant("study", 1, "b"),
        lambda: operator.set_budget("study", 40),
        lambda: operator.pause("study"),
        lambda: operator.resume("study"),
        lambda: operator.add_member("study", "a"),
        lambda: operator.remove_member("study", "b"),
        site_c.enroll,
        lambda: site_c.call_rpc("Withdraw", study="study"),
        lambda: operator.revoke_site("d"),
        lambda: operator.revoke_user("ada"),
        lambda: operator.cancel("study"),
    ]:
        write()
        state_after_first_write = harness.get_stored_state()
        write()
        assert harness.get_stored_state() == state_after_first_write


def test_site_sees_only_its_own_scores_and_grants(harness):
    sites = harness.run_until_first_grants("abc", selector="gpaec")
    verdicts = {verdict.site: verdict for verdict in harness.operator.decision("study").verdicts}

    for site in sites:
        (stage_scores,) = site.call_rpc("ListOwnScores", study="study").stages
        assert stage_scores.stage == 1
        assert dict(stage_scores.scores) == dict(verdicts[site.name].scores)
        announced_reviews = sum(
            grant.reviews for grant in site.open_stream().wait_for_notice().grants
        )
        assert announced_reviews == verdicts[site.name].reviews

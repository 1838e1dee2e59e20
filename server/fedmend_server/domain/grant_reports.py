"""The rule by which a site's report changes a study's ledger. This is where reviews are charged."""

from dataclasses import replace
from datetime import datetime

from fedmend.errors import InvalidError
from fedmend.study.ledger import Grant, GrantState, Tally
from fedmend_server.domain.events import COORDINATOR_ACTOR, Event
from fedmend_server.domain.grants import (
    create_grant_event,
    format_terms,
    get_grant,
    offer_grant,
    remove_grants,
)
from fedmend_server.domain.receipts import get_proven_budget, verify_receipt
from fedmend_server.domain.study import Study, StudyChange


def apply_grant_report(study: Study, report: Grant, receipt: bytes, now: datetime) -> StudyChange:
    """Charge the reviews in a site's `report` of its grant, and record its state and tally.

    The report is trusted only within the terms that were offered. If a restore has lost the grant,
    a valid `receipt` adds it to the ledger again, with the budget that paid for it.
    """
    events: list[Event] = []
    site = report.site
    stored = study.ledger.find_grant(*report.key)
    if _is_lost(report, stored) and verify_receipt(study, report, receipt):
        events.append(study.create_event(site, "grant.recover", format_terms(report), site))
        study, budget_events = _cover_ledger(
            _recover_grant(study, report, stored, now), get_proven_budget(receipt)
        )
        events += budget_events
    stored = get_grant(study, *report.key, include_proposed=False)
    updated = _merge_report(study, stored, report)
    if updated == stored:
        return study, events
    if updated.state != stored.state or not updated.state.is_open:
        events.append(create_grant_event(study, site, updated))
    study, budget_events = _cover_ledger(
        replace(study, ledger=study.ledger.replace_grants([updated]))
    )
    return study, [*events, *budget_events]


def _is_lost(report: Grant, stored: Grant | None) -> bool:
    """Return whether the ledger lacks the terms of `report`, and could take them for `stored`."""
    if not stored or stored.state is GrantState.PROPOSED or stored.reviews < report.reviews:
        return True
    return not stored.reviewed and _get_terms(stored) != _get_terms(report)


def _get_terms(grant: Grant) -> tuple[object, ...]:
    return grant.reviews, grant.random_slice, grant.holdout_reviews, grant.label_quotas


def _recover_grant(study: Study, report: Grant, stored: Grant | None, now: datetime) -> Study:
    """Add a grant that was offered after the restored backup was taken, replacing `stored`.

    The result may be overdrawn.
    """
    reason = "Offered before a restore, and recovered from the site's receipt."
    terms = replace(report, reason=reason, state=GrantState.OFFERED, reviewed=0, tally=None)
    grant = offer_grant(study, terms, now)
    grant = grant.with_progress(max(report.reviewed, stored.reviewed if stored else 0))
    if not report.state.is_open:
        grant = grant.transition_to(report.state)
    elif study.has_ended_for(report.site):
        grant = grant.transition_to(GrantState.CANCELLED)
    ledger = remove_grants(study.ledger, [stored] if stored else [])
    return replace(study, ledger=replace(ledger, grants=(*ledger.grants, grant)))


def _cover_ledger(study: Study, proven_budget: int = 0) -> StudyChange:
    """Raise the budget to `proven_budget`, and set `overdraft` to what the grants need beyond it.

    Sites report in any order, so an overdraft can shrink again when another site's grant closes.
    """
    ledger = study.ledger
    authorized_budget = max(ledger.budget - study.overdraft, proven_budget)
    budget = max(authorized_budget, ledger.spent + ledger.reserved)
    study = replace(study, overdraft=budget - authorized_budget)
    if budget == ledger.budget:
        return study, ()
    detail = f"{ledger.budget} -> {budget} reviews, from sites' receipts"
    event = study.create_event(COORDINATOR_ACTOR, "study.budget", detail)
    return replace(study, ledger=replace(ledger, budget=budget)), [event]


def _merge_report(study: Study, grant: Grant, report: Grant) -> Grant:
    """Return `grant` with the progress, state and tally of `report`."""
    if grant.state.is_open:
        grant = grant.with_progress(report.reviewed)
        if report.state is not GrantState.OFFERED:
            grant = grant.transition_to(report.state)
    elif _accepts_late_reviews(study, grant, report):
        reviewed_count = min(report.reviewed, grant.reviews, grant.reviewed + study.ledger.free)
        grant = replace(grant, reviewed=max(grant.reviewed, reviewed_count))
    if report.tally and report.reviewed == grant.reviewed:
        _check_label_changes(study, report.tally)
        grant = grant.with_tally(report.tally)
    return grant


def _accepts_late_reviews(study: Study, grant: Grant, report: Grant) -> bool:
    """Return whether the closed `grant` is charged for work that its site could not report in time.

    For a cancelled grant, `report` must acknowledge the cancellation, as a recovering site's does.
    """
    is_recovered = grant.state is report.state is GrantState.CANCELLED
    is_recovered = is_recovered and grant.site in study.joined_sites
    return (grant.state is GrantState.EXPIRED or is_recovered) and not grant.tally


def _check_label_changes(study: Study, tally: Tally) -> None:
    label_count = sum(study.spec.label_task.label_shape)
    if len(tally.label_changes) not in (0, label_count):
        raise InvalidError(
            f"`label_changes` has {len(tally.label_changes)} entries, but {study.name} takes "
            f"{label_count}"
        )

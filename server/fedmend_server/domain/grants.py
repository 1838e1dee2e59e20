"""The rules by which the coordinator and operators change a study's ledger.

`actor` is the name written to the audit log. `grant_reports` has the sites' changes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import accumulate, pairwise

from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.study.ledger import Grant, GrantState, Ledger
from fedmend.study.tasks import Phase
from fedmend_server.domain.events import COORDINATOR_ACTOR, Event
from fedmend_server.domain.study import Study, StudyChange
from fedmend_server.limits import MAX_BUDGET


def get_blocking_grants(study: Study) -> list[Grant]:
    """Return the open grants that must close before the current stage of `study` can end."""
    stage = study.state.stage
    return [grant for grant in study.ledger.grants if grant.state.is_open and grant.stage <= stage]


def get_grant(study: Study, stage: int, site: str, *, include_proposed: bool = True) -> Grant:
    """Return the grant to `site` in `stage`, or raise NotFoundError."""
    grant = study.ledger.find_grant(stage, site)
    if grant is None or (grant.state is GrantState.PROPOSED and not include_proposed):
        raise NotFoundError(f"{study.name} has no stage {stage} grant to {site[:80]!r}")
    return grant


def propose_grants(study: Study, selected_grants: Iterable[Grant], now: datetime) -> StudyChange:
    """Add `selected_grants` to the ledger, and offer them unless `study` needs approval.

    Skips sites that are no longer joined, and a stage whose grants a restore has recovered.
    """
    granted_stages = {grant.stage for grant in study.ledger.grants}
    proposals = [
        replace(grant, state=GrantState.PROPOSED)
        for grant in selected_grants
        if grant.stage not in granted_stages and grant.site in study.joined_sites
    ]
    study = replace(study, ledger=study.ledger.add_grants(proposals))
    if study.needs_approval:
        return study, [create_grant_event(study, COORDINATOR_ACTOR, grant) for grant in proposals]
    offers = [offer_grant(study, grant, now) for grant in proposals]
    return _replace_grants(study, COORDINATOR_ACTOR, offers)


def approve_grants(
    study: Study, actor: str, stage: int, overrides: Mapping[str, int], reason: str, now: datetime
) -> StudyChange:
    """Offer the proposed grants of `stage`.

    `overrides` maps a site to the review count that replaces its proposal, with 0 for no grant.
    Overrides require a `reason`. Raises ConflictError if the stage has no proposals yet.
    """
    proposals = {
        grant.site: grant
        for grant in study.ledger.grants
        if grant.state is GrantState.PROPOSED and grant.stage == stage
    }
    if not proposals:
        last_selected_stage = study.state.stage - (study.state.phase is not Phase.CORRECT)
        if not overrides and stage <= last_selected_stage:
            return study, ()
        raise ConflictError(f"no grants of stage {stage} of {study.name} await approval")
    if study.unreconciled_sites:
        raise ConflictError(
            f"{study.name} was restored, and these grants may have been approved before; wait "
            "until `fedmend status` no longer waits for receipts"
        )
    if overrides and not reason:
        raise InvalidError("an override needs a reason")
    ledger = remove_grants(study.ledger, proposals.values())
    events = [study.create_event(actor, "stage.approve", _append_reason(f"stage {stage}", reason))]
    for site, review_count in overrides.items():
        if review_count < 0 or site not in study.joined_sites:
            raise InvalidError(f"{site[:80]!r} must be a site that has joined, with reviews >= 0")
        proposal = proposals.get(site, Grant(stage, site, 0, 0, ""))
        # `reason` may name other sites, so it is written only to the audit log.
        site_reason = "An operator set this grant."
        proposals[site] = replace(_resize_grant(proposal, review_count), reason=site_reason)
        detail = f"stage {stage}: {proposal.reviews} -> {review_count} reviews: {reason}"
        events.append(study.create_event(actor, "grant.override", detail, site))
    offers = [offer_grant(study, grant, now) for grant in proposals.values() if grant.reviews]
    events += [create_grant_event(study, actor, grant) for grant in offers]
    return replace(study, ledger=ledger.add_grants(offers)), events


def extend_grant(
    study: Study, actor: str, stage: int, site: str, deadline: datetime
) -> StudyChange:
    """Postpone the deadline of the open grant to `site` in `stage` until `deadline`."""
    grant = get_grant(study, stage, site)
    if grant.deadline == deadline:
        return study, ()
    if not grant.state.is_open or grant.deadline is None:
        raise ConflictError(f"{grant} is {grant.state}, so it has no deadline to move")
    if deadline < grant.deadline:
        raise InvalidError(f"{grant} already runs until {grant.deadline:%Y-%m-%d %H:%M} UTC")
    ledger = study.ledger.replace_grants([replace(grant, deadline=deadline)])
    detail = f"stage {stage}: until {deadline:%Y-%m-%d %H:%M} UTC"
    return replace(study, ledger=ledger), [study.create_event(actor, "grant.extend", detail, site)]


def cancel_grant(study: Study, actor: str, stage: int, site: str, reason: str) -> StudyChange:
    """Cancel the grant to `site` in `stage`. Its completed reviews stay charged."""
    grant = get_grant(study, stage, site)
    if grant.state is GrantState.CANCELLED:
        return study, ()
    return cancel_grants(study, actor, [grant], reason)


def cancel_open_grants(study: Study, actor: str, site: str | None = None) -> StudyChange:
    """Cancel the open grants of `site`, or of all sites if None."""
    open_grants = [
        grant for grant in study.ledger.grants if grant.state.is_open and site in (None, grant.site)
    ]
    return cancel_grants(study, actor, open_grants, "")


def expire_grants(study: Study, now: datetime) -> StudyChange:
    """Expire the grants whose deadline applies and is at or before `now`."""
    expired_grants = [
        grant.transition_to(GrantState.EXPIRED)
        for deadline, grant in _list_deadlines(study)
        if deadline <= now
    ]
    if not expired_grants:
        return study, ()
    return _replace_grants(study, COORDINATOR_ACTOR, expired_grants)


def get_next_expiry(study: Study) -> datetime | None:
    """Return the earliest deadline that applies to a grant of `study`, if any does."""
    return min((deadline for deadline, _ in _list_deadlines(study)), default=None)


def set_budget(study: Study, actor: str, budget: int) -> StudyChange:
    """Set the total `budget`, in reviews. It must cover the spent and reserved reviews."""
    study.require_active()
    ledger = study.ledger
    if budget == ledger.budget:
        return study, ()
    min_budget = ledger.spent + ledger.reserved
    if not min_budget <= budget <= MAX_BUDGET:
        raise InvalidError(
            f"the budget must be from {min_budget:,}, as granted, to {MAX_BUDGET:,}; got {budget:,}"
        )
    event = study.create_event(actor, "study.budget", f"{ledger.budget} -> {budget} reviews")
    return replace(study, ledger=replace(ledger, budget=budget), overdraft=0), [event]


def postpone_deadlines(study: Study, delay: timedelta, site: str | None = None) -> Study:
    """Add `delay` to the deadline of each open grant of `site`, or of all sites if None."""
    ledger = study.ledger.replace_grants(
        replace(grant, deadline=grant.deadline + delay)
        for grant in study.ledger.grants
        if grant.state.is_open and grant.deadline and site in (None, grant.site)
    )
    return replace(study, ledger=ledger)


def cancel_grants(study: Study, actor: str, grants: list[Grant], reason: str) -> StudyChange:
    """Cancel the open `grants`, and write `reason` to the audit log."""
    # A proposal is deleted instead of cancelled, because its site was never notified of it.
    proposals = [grant for grant in grants if grant.state is GrantState.PROPOSED]
    offers = [grant for grant in grants if grant.state is not GrantState.PROPOSED]
    cancelled_offers = [grant.transition_to(GrantState.CANCELLED) for grant in offers]
    events = [
        study.create_event(
            actor, "grant.cancelled", _append_reason(format_terms(grant), reason), grant.site
        )
        for grant in grants
    ]
    ledger = remove_grants(study.ledger, proposals).replace_grants(cancelled_offers)
    return replace(study, ledger=ledger), events


def offer_grant(study: Study, grant: Grant, now: datetime) -> Grant:
    """Return `grant` as offered at `now`, with the review deadline of `study`."""
    deadline = now + study.spec.deadlines.review
    return replace(grant.transition_to(GrantState.OFFERED), deadline=deadline)


def remove_grants(ledger: Ledger, grants: Iterable[Grant]) -> Ledger:
    """Return `ledger` without `grants`."""
    keys = {grant.key for grant in grants}
    return replace(ledger, grants=tuple(grant for grant in ledger.grants if grant.key not in keys))


def create_grant_event(study: Study, actor: str, grant: Grant) -> Event:
    """Return the audit log event for the state of `grant`."""
    return study.create_event(actor, f"grant.{grant.state}", format_terms(grant), grant.site)


def format_terms(grant: Grant) -> str:
    """Return the stage, size and progress of `grant`, for the audit log."""
    progress = f", {grant.reviewed} done" if grant.reviewed else ""
    return f"stage {grant.stage}: {grant.reviews} reviews{progress}"


def _list_deadlines(study: Study) -> list[tuple[datetime, Grant]]:
    """Return the open grants' deadlines, except during a pause and those of blocking sites."""
    blocking_sites = study.blocking_sites
    return [
        (grant.deadline, grant)
        for grant in (() if study.paused_at else study.ledger.grants)
        if grant.state.is_open and grant.deadline and grant.site not in blocking_sites
    ]


def _resize_grant(grant: Grant, review_count: int) -> Grant:
    """Return `grant` with `review_count` reviews, of which the ranked ones keep their label mix.

    The random slice and the held-out reviews never grow. Held-out reviews shrink in proportion.
    """
    holdout_count = grant.holdout_reviews * review_count // max(grant.reviews, review_count, 1)
    random_count = min(grant.random_slice, review_count - holdout_count)
    scale = (review_count - holdout_count - random_count) / max(sum(grant.label_quotas), 1)
    bounds = (round(total * scale) for total in accumulate(grant.label_quotas, initial=0))
    return replace(
        grant,
        reviews=review_count,
        random_slice=random_count,
        holdout_reviews=holdout_count,
        label_quotas=tuple(end - start for start, end in pairwise(bounds)),
    )


def _replace_grants(study: Study, actor: str, changed_grants: list[Grant]) -> StudyChange:
    events = [create_grant_event(study, actor, grant) for grant in changed_grants]
    return replace(study, ledger=study.ledger.replace_grants(changed_grants)), events


def _append_reason(detail: str, reason: str) -> str:
    return f"{detail}: {reason}" if reason else detail

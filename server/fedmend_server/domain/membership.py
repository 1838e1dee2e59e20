"""The rules by which sites join, hold and leave a study. A new member starts at the next stage.

`actor` is the name written to the audit log.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta

from fedmend.errors import ConflictError, NotFoundError
from fedmend_server.domain import grants
from fedmend_server.domain.events import Event
from fedmend_server.domain.study import Hold, MembershipState, Study, StudyChange


def add_member(study: Study, actor: str, site: str) -> StudyChange:
    """Invite an unlisted or removed `site`. Raises ConflictError if it has withdrawn."""
    study.require_active()
    state = study.get_membership_state(site)
    if state is MembershipState.WITHDRAWN:
        raise ConflictError(f"{site} withdrew from {study.name}, which cannot be undone")
    if state not in (None, MembershipState.REMOVED):
        return study, ()
    event = study.create_event(actor, "member.add", site=site)
    return _set_state(study, site, MembershipState.INVITED), [event]


def join_study(study: Study, site: str, now: datetime) -> StudyChange:
    """Mark `site` as joined, if it is invited or has declined, or else end its hold.

    Its open grant's deadline moves by the duration of the hold.
    """
    if study.is_finished:
        return study, ()
    if hold := study.holds.get(site):
        # Resuming the study adds the duration of its pause.
        delay = max((study.paused_at or now) - hold.since, timedelta(0))
        study = grants.postpone_deadlines(_remove_hold(study, site), delay, site)
        return study, [study.create_event(site, "member.release", site=site)]
    if study.get_membership_state(site) not in (MembershipState.INVITED, MembershipState.DECLINED):
        return study, ()
    event = study.create_event(site, "member.join", site=site)
    return _set_state(study, site, MembershipState.JOINED), [event]


def hold_study(study: Study, site: str, reason: str, now: datetime) -> StudyChange:
    """Make `study` wait for the joined `site`, for `reason`, until it joins again or leaves."""
    previous = study.holds.get(site)
    is_repeat = previous and previous.reason == reason
    if study.is_finished or site not in study.joined_sites or is_repeat:
        return study, ()
    holds = {**study.holds, site: Hold(reason, previous.since if previous else now)}
    return replace(study, holds=holds), [study.create_event(site, "member.hold", reason, site)]


def decline_study(study: Study, site: str, reason: str) -> StudyChange:
    """Mark `site` as declined, if it is invited or has joined."""
    state = study.get_membership_state(site)
    if study.is_finished or state not in (MembershipState.INVITED, MembershipState.JOINED):
        return study, ()
    event = study.create_event(site, "member.decline", reason, site)
    return _set_state(study, site, MembershipState.DECLINED), [event]


def withdraw_member(study: Study, site: str) -> StudyChange:
    """Withdraw `site` permanently, at its own request, and cancel its open grants."""
    return _end_membership(study, site, site, MembershipState.WITHDRAWN, "member.withdraw", "")


def remove_member(study: Study, actor: str, site: str, reason: str) -> StudyChange:
    """Remove `site` and cancel its open grants. `add_member` can invite it again."""
    return _end_membership(study, actor, site, MembershipState.REMOVED, "member.remove", reason)


def remove_revoked_members(
    study: Study, actor: str, revoked_sites: Mapping[str, datetime]
) -> StudyChange:
    """Remove `revoked_sites`, which maps each site to the time of its revocation.

    A site stays invited to a study created after its revocation, since it may be re-enrolled.
    """
    events: list[Event] = []
    for site, revoked_at in revoked_sites.items():
        state = study.get_membership_state(site)
        if state and (state is not MembershipState.INVITED or study.created_at <= revoked_at):
            study, removal_events = remove_member(study, actor, site, "revoked")
            events += removal_events
    return study, events


def _end_membership(
    study: Study, actor: str, site: str, new_state: MembershipState, action: str, reason: str
) -> StudyChange:
    state = study.get_membership_state(site)
    if state is None:
        raise NotFoundError(f"{site[:80]!r} is not a site of {study.name}")
    if state.has_left or study.is_finished:
        return study, ()
    study, events = grants.cancel_open_grants(_set_state(study, site, new_state), actor, site)
    return study, [study.create_event(actor, action, reason, site), *events]


def _set_state(study: Study, site: str, state: MembershipState) -> Study:
    if state.has_left:
        study = replace(study, unreconciled_sites=study.unreconciled_sites - {site})
    return replace(_remove_hold(study, site), members={**study.members, site: state})


def _remove_hold(study: Study, site: str) -> Study:
    holds = {other: hold for other, hold in study.holds.items() if other != site}
    return replace(study, holds=holds)

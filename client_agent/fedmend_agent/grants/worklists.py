"""Queries of grants and their cases, and the site's commands to accept, decline or limit them."""

from typing import Any

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.names import format_unknown_name
from fedmend.study.ledger import GrantState
from fedmend_agent.grants.transitions import transition_grant
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Case, CaseStatus, LocalGrant, Preference


def list_grants(session: Session) -> list[LocalGrant]:
    """Return the grants of all studies, oldest first."""
    return list(session.scalars(select(LocalGrant).order_by(LocalGrant.offered_at)))


def get_grant(session: Session, grant_name: str | None) -> LocalGrant:
    """Return the grant named `grant_name` or, if that is None, the only open grant.

    Raises NotFoundError if there is no such grant, and InvalidError if a name is needed.
    """
    if grant_name is not None and (grant := session.get(LocalGrant, grant_name)):
        return grant
    grants = list_grants(session)
    if not grants:
        raise NotFoundError("this site has been offered no grant yet")
    if grant_name is not None:
        known_names = (grant.name for grant in grants)
        raise NotFoundError(format_unknown_name("grant", grant_name, known_names))
    open_grants = [grant for grant in grants if grant.state.is_open]
    if len(open_grants) == 1:
        return open_grants[0]
    names = ", ".join(grant.name for grant in open_grants or grants)
    problem = "several grants are open" if open_grants else "no grant is open"
    raise InvalidError(f"{problem}; name one of {names} with --grant")


def list_cases(session: Session, grant: LocalGrant, *conditions: ColumnElement[bool]) -> list[Case]:
    """Return the cases of `grant` that meet all `conditions`, in worklist order."""
    query = select(Case).where(Case.grant == grant.name, *conditions).order_by(Case.number)
    return list(session.scalars(query))


def count_cases_by_status(session: Session, grant: LocalGrant) -> dict[CaseStatus, int]:
    """Return the number of cases of `grant` for every status, including zeros."""
    query = select(Case.status, func.count()).where(Case.grant == grant.name).group_by(Case.status)
    return dict.fromkeys(CaseStatus, 0) | dict(session.execute(query).all())


def describe_grant(session: Session, grant: LocalGrant) -> dict[str, Any]:
    """Return `grant` and its progress as JSON values, for `grants --json` and the review page."""
    return {
        "name": grant.name,
        "study": grant.study.name,
        "stage": grant.stage,
        "state": grant.state,
        "open": grant.state.is_open,
        "reason": grant.reason,
        "deadline": grant.deadline and grant.deadline.isoformat(timespec="seconds"),
        "readers": grant.readers,
        "cases": grant.size,
        "charged": grant.charged,
        **{status.value: count for status, count in count_cases_by_status(session, grant).items()},
    }


def change_grant_state(store: Store, grant_name: str | None, target: GrantState) -> LocalGrant:
    """Accept, decline or complete a grant. Completing it early releases the unused reviews.

    Raises ConflictError if the grant is closed, or if `target` is DECLINED and it has answers.
    """
    with store.write() as session:
        grant = get_grant(session, grant_name)
        answered_count = grant.size - count_cases_by_status(session, grant)[CaseStatus.UNREAD]
        try:
            transition_grant(grant, target, reviewed_count=answered_count)
        except ConflictError:
            if not grant.state.can_transition_to(target):
                raise
            # Only the answers prevent the transition, so name the command to use instead.
            raise ConflictError(
                f"{grant.name} has answers; close it with `client_agent grants finish` instead"
            ) from None
        return grant


def get_capacity(store: Store) -> int | None:
    """Return the most reviews that the site accepts in one stage, or None if unlimited."""
    with store.read() as session:
        return session.scalar(select(Preference.value).where(Preference.name == "capacity"))


def set_capacity(store: Store, review_count: int | None) -> None:
    """Limit the site to `review_count` reviews per stage. None removes the limit."""
    with store.write() as session:
        session.execute(delete(Preference).where(Preference.name == "capacity"))
        if review_count is not None:
            session.add(Preference(name="capacity", value=review_count))

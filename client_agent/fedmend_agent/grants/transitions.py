"""Every change of a local grant's state, under the rule in `fedmend.study.ledger`."""

from fedmend.errors import ConflictError
from fedmend.study.ledger import GrantState, check_transition
from fedmend_agent.store.tables import LocalGrant


def transition_grant(grant: LocalGrant, target: GrantState, *, reviewed_count: int) -> None:
    """Set the state of `grant` to `target`, given `reviewed_count` cases with answers.

    Raises ConflictError if the coordinator's ledger would reject the same transition.
    """
    check_transition(grant.name, grant.state, target, reviewed_count=reviewed_count)
    grant.state = target


def merge_ledger_state(grant: LocalGrant, ledger_state: GrantState, *, reviewed_count: int) -> None:
    """Update the state of `grant` from `ledger_state`, its state at the coordinator.

    A closed `ledger_state` replaces any local state, even another closed one. A grant that was
    declined locally counts as completed if its reported `reviewed_count` is positive.
    """
    if not ledger_state.is_open:
        grant.state = ledger_state
    elif grant.state is GrantState.DECLINED:
        try:
            check_transition(grant.name, ledger_state, grant.state, reviewed_count=reviewed_count)
        except ConflictError:
            grant.state = GrantState.COMPLETED


def get_state_to_report(grant: LocalGrant, ledger_state: GrantState) -> GrantState:
    """Return the state of `grant` if the ledger can reach it, and otherwise `ledger_state`."""
    if not ledger_state.can_transition_to(grant.state):
        return ledger_state
    # Only the coordinator may expire or cancel a grant. After a restore from backup it may have
    # the grant open again, and the site can then only complete it.
    if grant.state in (GrantState.EXPIRED, GrantState.CANCELLED):
        return GrantState.COMPLETED
    return grant.state

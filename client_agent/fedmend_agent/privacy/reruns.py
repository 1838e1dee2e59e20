"""The privacy cost of training a completed study's last stage again."""

from fedmend.engine.components import StudyComponents
from fedmend.privacy.ledger import Spending, is_within_limit
from fedmend.study.tasks import Phase
from fedmend_agent.privacy import accounts, tallies
from fedmend_agent.privacy.replies import compute_task_costs
from fedmend_agent.store.privacy import PrivacyAccount


def needs_approval(account: PrivacyAccount, components: StudyComponents) -> bool:
    """Return whether `account` has too little left for the last stage at its planned noise."""
    required = _add_last_stage(_get_reserved_spending(account, components), components).total
    return not is_within_limit(required, accounts.get_limit(components.spec) + account.extra_limit)


def compute_rerun_limit(account: PrivacyAccount, components: StudyComponents) -> float:
    """Return the μ² at which `account` covers the last stage, even if the data has been edited."""
    spending = _get_reserved_spending(account, components).equalize_pools()
    return _add_last_stage(spending, components).total


def _get_reserved_spending(account: PrivacyAccount, components: StudyComponents) -> Spending:
    return accounts.get_spending(account).add_tally(tallies.get_tally_cost(components.spec))


def _add_last_stage(spending: Spending, components: StudyComponents) -> Spending:
    last_stage = components.spec.budget.stages + 1
    _, stage_cost = compute_task_costs(components)[last_stage, Phase.DESCRIBE, 0]
    return spending.add_reply(stage_cost)

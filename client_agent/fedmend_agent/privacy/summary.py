"""The privacy ledger in terms of ε. The field names are the keys of `privacy --json`."""

import math
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedmend.privacy.ledger import convert_to_epsilon
from fedmend.study.spec import StudySpec
from fedmend_agent.config import POLICY_DELTA, Policy
from fedmend_agent.privacy import accounts
from fedmend_agent.store.outbound import Participation
from fedmend_agent.store.privacy import PrivacyAccount


@dataclass(frozen=True)
class StudySummary:
    """One account. `epsilon` and `delta` are those of the study file."""

    name: str
    opened_at: str
    epsilon_spent: float
    epsilon: float
    delta: float
    fraction_spent: float
    """Of the study's μ², which ε does not follow linearly. Above 1 after an approved rerun."""


@dataclass(frozen=True)
class TotalSummary:
    """The guarantee for a patient who is in every private study."""

    epsilon_spent: float
    max_epsilon: float | None
    """`policy.max_total_epsilon`, or None if there is no limit."""
    delta: float


@dataclass(frozen=True)
class PrivacySummary:
    """Every study that the site has joined, oldest first."""

    studies: list[StudySummary]
    total: TotalSummary
    studies_without_noise: list[str]
    """Names. They have no guarantee, and `total` does not cover them."""


def summarize_ledger(session: Session, policy: Policy) -> PrivacySummary:
    """Return what the site has spent."""
    studies, total_amount = [], 0.0
    for account in session.scalars(select(PrivacyAccount).order_by(PrivacyAccount.id)):
        spec, amount = accounts.parse_spec(account), accounts.get_spending(account).total
        total_amount += amount
        studies.append(
            StudySummary(
                account.name,
                account.opened_at.isoformat(timespec="seconds"),
                convert_to_epsilon(amount, spec.privacy.delta),
                spec.privacy.epsilon,
                spec.privacy.delta,
                accounts.get_spent_fraction(account),
            )
        )
    max_epsilon = policy.max_total_epsilon if math.isfinite(policy.max_total_epsilon) else None
    total = TotalSummary(convert_to_epsilon(total_amount, POLICY_DELTA), max_epsilon, POLICY_DELTA)
    names_without_noise = dict.fromkeys(
        row.name
        for row in session.scalars(select(Participation).order_by(Participation.joined_at))
        if not StudySpec.from_definition(row.definition, row.name).privacy.adds_noise
    )
    return PrivacySummary(studies, total, list(names_without_noise))

"""Chooses the noise of each reply in a private study, and charges the reply to its account."""

import sqlite3
from dataclasses import dataclass

from blake3 import blake3
from sqlalchemy.orm import Session

from fedmend.arrays import Arrays
from fedmend.engine.components import StudyComponents
from fedmend.privacy.ledger import Cost, Spending
from fedmend.privacy.noise import NoiseSource, hash_task
from fedmend.secure_aggregation.participant import Release
from fedmend.secure_aggregation.shared_noise import SharedNoiseSource
from fedmend.study.tasks import Phase, Task
from fedmend.wire.arrays import get_array_bytes
from fedmend_agent.config import Policy
from fedmend_agent.privacy import accounts, tallies
from fedmend_agent.store.database import get_driver_connection
from fedmend_agent.store.privacy import PrivacyAccount

type TaskPosition = tuple[int, Phase, int]
"""A stage, a phase and a round."""

_SELECT_SCALE_SQL = """
SELECT noise_scale FROM privacy_charges WHERE account = ? AND request_digest = ? LIMIT 1
"""
_INSERT_CHARGE_SQL = """
INSERT INTO privacy_charges (account, request_digest, reply_digest, noise_scale)
VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING
"""


@dataclass(frozen=True)
class DataVersion:
    """Identifies the data from which a stage's replies are computed."""

    pin_number: int
    """Changes whenever labels may have changed. Otherwise, a repeat with equal bytes would show
    that a review changed no label."""
    data_digest: bytes
    """A hash of the rows and their labels."""
    split_digest: bytes
    """A hash of the rows and of which are held out."""


@dataclass(frozen=True)
class PendingCharge:
    """The noise for one reply, and what that reply costs unless it is an exact repeat."""

    noise: NoiseSource
    cost: Cost
    request_digest: bytes
    split_digest: bytes


class ReplyLedger:
    """The ledger of one private study. Call `prepare_charge`, compute, then `commit_charge`."""

    def __init__(self, site_name: str, components: StudyComponents, account: PrivacyAccount):
        self._site_name, self._components = site_name, components
        self._account_id, self._secret = account.id, account.secret
        self._limit = accounts.get_limit(components.spec)
        self._tally_cost = tallies.get_tally_cost(components.spec)
        self._costs_by_kind: dict[str, dict[TaskPosition, tuple[Cost, Cost]]] = {}

    def check_new_study(self, session: Session, policy: Policy) -> float:
        """Return the noise scale at which a whole study fits, or raise BudgetExhaustedError."""
        connection = get_driver_connection(session)
        accounts.check_total_limit(connection, self._account_id, self._limit, policy)
        spending, _ = accounts.load_spending(connection, self._account_id)
        _, plan_cost = self._get_costs(self._components)[1, Phase.DESCRIBE, 0]
        limit = self._load_limit(connection)
        return spending.compute_noise_scale(plan_cost, plan_cost, self._tally_cost, limit)

    def count_pin(self, session: Session) -> int:
        """Return a `DataVersion.pin_number` that the account has not used."""
        account = session.get_one(PrivacyAccount, self._account_id)
        account.pin_count += 1
        return account.pin_count

    def prepare_charge(
        self, session: Session, task: Task, version: DataVersion, release: Release | None
    ) -> PendingCharge:
        """Choose the noise for `task`, or raise BudgetExhaustedError. Nothing is written.

        `release` is given if the reply is an input to a secure sum.
        """
        connection = get_driver_connection(session)
        costs = self._get_costs(self._components.resolve_model(task.arrays))
        cost, remaining_cost = costs[task.stage, task.phase, task.round]
        context = b"reply/%d/%s" % (version.pin_number, version.data_digest)
        repeat_index = release.repeat_index if release else 0
        request_digest = blake3(context + hash_task(task) + b"%d" % repeat_index).digest(16)
        key = self._account_id, request_digest
        if stored := connection.execute(_SELECT_SCALE_SQL, key).fetchone():
            (scale,) = stored
        else:
            scale = self._load_spending(connection, version.split_digest).compute_noise_scale(
                cost, remaining_cost, self._tally_cost, self._load_limit(connection)
            )
        secrets = {self._site_name: accounts.derive_secret(self._secret, context)}
        noise = NoiseSource(secrets, scale)
        if release:
            noise = SharedNoiseSource(secrets, scale, {self._site_name: release})
        return PendingCharge(
            noise, cost.apply_noise_scale(scale), request_digest, version.split_digest
        )

    def commit_charge(
        self, connection: sqlite3.Connection, charge: PendingCharge, reply: Arrays, policy: Policy
    ) -> None:
        """Pay for `reply`, unless the same bytes are paid for, or raise BudgetExhaustedError.

        Call this in the transaction that logs the reply.
        """
        hasher = blake3()
        for values in reply.values():
            hasher.update(get_array_bytes(values))
        row = self._account_id, charge.request_digest, hasher.digest(16), charge.noise.scale
        if connection.execute(_INSERT_CHARGE_SQL, row).rowcount:
            spending = self._load_spending(connection, charge.split_digest).add_reply(charge.cost)
            spec = self._components.spec
            accounts.save_spending(
                connection, self._account_id, spending, charge.split_digest, spec, policy
            )

    def get_spent_fraction(self, connection: sqlite3.Connection) -> float:
        """Return the fraction of the study's μ² that is spent. Only a rerun can exceed 1."""
        spending, _ = accounts.load_spending(connection, self._account_id)
        return min(spending.total, self._load_limit(connection)) / self._limit

    def _load_limit(self, connection: sqlite3.Connection) -> float:
        return accounts.load_limit(connection, self._account_id, self._components.spec)

    def _load_spending(self, connection: sqlite3.Connection, split_digest: bytes) -> Spending:
        spending, charged_digest = accounts.load_spending(connection, self._account_id)
        if charged_digest in (split_digest, b""):
            return spending
        # Any edit of the source may move a patient between pools, as when rows have no ids.
        # That patient may be on a worklist whose tally is still to be sent.
        return spending.add_tally(self._tally_cost).equalize_pools()

    def _get_costs(self, components: StudyComponents) -> dict[TaskPosition, tuple[Cost, Cost]]:
        kind = components.spec.model.kind
        if kind not in self._costs_by_kind:
            self._costs_by_kind[kind] = compute_task_costs(components)
        return self._costs_by_kind[kind]


def compute_task_costs(components: StudyComponents) -> dict[TaskPosition, tuple[Cost, Cost]]:
    """Return each planned task's cost, and its cost together with that of all later tasks."""
    limit = accounts.get_limit(components.spec)
    costs, remaining_cost = {}, Cost()
    for stage, phase, round_index in reversed(list_task_positions(components)):
        fields = components.get_reply_fields(phase, stage, round_index)
        cost = Cost.from_fields(fields.values(), limit)
        remaining_cost += cost
        costs[stage, phase, round_index] = cost, remaining_cost
    return costs


def list_task_positions(components: StudyComponents) -> list[TaskPosition]:
    """Return the position of every task that the study plans, in order."""
    return [
        (stage, phase, round_index)
        for stage in range(1, components.spec.budget.stages + 2)
        for phase in Phase
        for round_index in range(components.count_rounds(phase, stage))
    ]

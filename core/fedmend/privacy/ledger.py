"""The arithmetic of a site's privacy ledger. Amounts are in μ², so they add under composition."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from fedmend.errors import ConflictError
from fedmend.privacy.accounting import compute_epsilon
from fedmend.study.tasks import Field

MAX_NOISE_SCALE = 4.0
"""Above this multiple of the planned noise, a reply would harm the model more than it helps."""
_ROUNDING_TOLERANCE = 1e-9
"""Relative to a limit. `compute_mu` leaves a far larger margin."""
_MIN_REPORTED_MU = 0.01
"""The accountant's run time grows as 1 / μ, so a smaller positive μ is rounded up to this."""


class BudgetExhaustedError(ConflictError):
    """A release needs more of a privacy budget than is left."""


@dataclass(frozen=True)
class Cost:
    """An amount of μ² for each of a site's two disjoint pools of patients."""

    training: float = 0.0
    holdout: float = 0.0

    @classmethod
    def from_fields(cls, fields: Iterable[Field], limit: float) -> Self:
        """Return the cost of `fields` at their planned noise, in a study whose μ² is `limit`."""
        mechanisms = [field.mechanism for field in fields if field.mechanism]
        return cls(
            limit * sum(item.budget_fraction for item in mechanisms if not item.is_holdout),
            limit * sum(item.budget_fraction for item in mechanisms if item.is_holdout),
        )

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.training + other.training, self.holdout + other.holdout)

    def apply_noise_scale(self, scale: float) -> Cost:
        """Return the cost with `scale` times the planned noise."""
        return Cost(self.training / scale**2, self.holdout / scale**2)


@dataclass(frozen=True)
class Spending:
    """The μ² that one budget has paid, by pool."""

    training: float = 0.0
    holdout: float = 0.0
    tally: float = 0.0
    """Also paid by training patients, but only once, because each counts in one tally."""

    @property
    def total(self) -> float:
        """The most that any one patient has paid."""
        return max(self.training + self.tally, self.holdout)

    def add_reply(self, cost: Cost) -> Self:
        """Return the spending after a reply that has `cost`."""
        return replace(
            self, training=self.training + cost.training, holdout=self.holdout + cost.holdout
        )

    def add_tally(self, tally_cost: float) -> Self:
        """Return the spending after a tally. A second one at the same `tally_cost` adds nothing."""
        return replace(self, tally=max(self.tally, tally_cost))

    def equalize_pools(self) -> Self:
        """Return the spending that holds if any patient may have moved to the other pool."""
        return replace(self, training=max(self.training, self.holdout), holdout=self.total)

    def compute_noise_scale(
        self, cost: Cost, remaining_cost: Cost, tally_cost: float, limit: float
    ) -> float:
        """Return the least noise scale, from 1, at which the rest of the plan fits in `limit`.

        Args:
            cost: The next reply's planned cost. A pool that it does not use is ignored.
            remaining_cost: The planned cost of that reply and of all later ones.
            tally_cost: Reserved for tallies, whose noise is never raised.
            limit: The study's μ².

        Raises:
            BudgetExhaustedError: The scale would exceed MAX_NOISE_SCALE.
        """
        training_spent = self.training + max(self.tally, tally_cost)
        variance_ratio = 1.0
        for is_used, required, spent in (
            (cost.training, remaining_cost.training, training_spent),
            (cost.holdout, remaining_cost.holdout, self.holdout),
        ):
            if not is_used or is_within_limit(spent + required, limit):
                continue
            if required > MAX_NOISE_SCALE**2 * (limit - spent):
                raise BudgetExhaustedError(
                    f"{min(spent / limit, 1):.1%} of the privacy budget is spent or reserved, and "
                    f"the rest of the study needs {required / limit:.1%}, which would take more "
                    f"than {MAX_NOISE_SCALE:g} times the planned noise"
                )
            variance_ratio = max(variance_ratio, required / (limit - spent))
        return math.sqrt(variance_ratio)


def is_within_limit(amount: float, limit: float) -> bool:
    """Return whether `amount` is at most `limit`, apart from floating-point rounding."""
    return amount <= limit * (1 + _ROUNDING_TOLERANCE)


def convert_to_epsilon(amount: float, delta: float) -> float:
    """Return an upper bound on the ε at `delta` that an `amount` of μ² gives."""
    return compute_epsilon(max(math.sqrt(amount), _MIN_REPORTED_MU), delta) if amount else 0.0

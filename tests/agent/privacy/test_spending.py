"""The ledger's arithmetic, against a literal sum for each patient."""

import numpy as np
import pytest

from fedmend.privacy.ledger import BudgetExhaustedError, Cost, Spending
from fedmend.study.tasks import PUBLIC, Field, Mechanism


def test_reply_cost_sums_fractions_by_pool():
    mechanisms = [Mechanism(3, 0.1), Mechanism(1, 0.2), Mechanism(1, 0.5, is_holdout=True), PUBLIC]
    fields = [Field((), "float64", "", mechanism=mechanism) for mechanism in mechanisms]

    cost = Cost.from_fields(fields, limit=2).apply_noise_scale(2)

    assert (cost.training, cost.holdout) == pytest.approx((0.15, 0.25))


@pytest.mark.parametrize(
    ("spending", "cost", "expected_scale"),
    [
        (Spending(0.5), Cost(0.1), 1),
        (Spending(0.8), Cost(0.1), 2),
        (Spending(0.8, tally=0.1), Cost(0.1), 2),
        (Spending(0, 1), Cost(0.1), 1),
        (Spending(0, 0.9), Cost(0.1, 0.1), 3),
    ],
)
def test_noise_scale_fits_the_remaining_plan(spending, cost, expected_scale):
    scale = spending.compute_noise_scale(cost, Cost(0.4, 0.9), tally_cost=0.1, limit=1)
    assert scale == pytest.approx(expected_scale)


@pytest.mark.parametrize("training", [0.88, 0.9, 2])
def test_nearly_spent_budget_raises_error(training):
    with pytest.raises(BudgetExhaustedError, match="more than 4 times the planned noise"):
        Spending(training).compute_noise_scale(Cost(0.1), Cost(0.4), tally_cost=0.1, limit=1)


def test_total_bounds_every_patient_who_moves_between_pools():
    rng = np.random.default_rng(0)
    for _ in range(200):
        spending, amounts = Spending(), np.zeros(100)
        is_held_out, is_tallied = rng.random(100) < 0.5, np.zeros(100, bool)
        for action in rng.integers(3, size=8):
            if action == 0:
                cost = Cost(*rng.random(2))
                spending = spending.add_reply(cost)
                amounts += np.where(is_held_out, cost.holdout, cost.training)
            elif action == 1:
                spending = spending.add_tally(0.7)
                is_counted = ~is_held_out & ~is_tallied & (rng.random(100) < 0.5)
                amounts += 0.7 * is_counted
                is_tallied |= is_counted
            else:
                spending, is_held_out = spending.equalize_pools(), rng.random(100) < 0.5
            assert amounts.max() <= spending.total + 1e-12

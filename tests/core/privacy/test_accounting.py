"""The accountant against Opacus, and the split of the budget."""

from itertools import product

import pytest
from opacus.accountants.analysis import gdp

from fedmend.privacy.accounting import compute_epsilon, compute_mu
from fedmend.selection import SELECTORS
from fedmend.study.spec import MAX_EPSILON
from fedmend.study.tasks import Phase
from tests.support.private_studies import build_private_components

DATA_SPECS = [
    {"kind": "arrays", "shape": [6], "holdout": 0},
    {"kind": "arrays", "shape": [6]},
    {"kind": "table", "features": ["age", "sex"], "categories": {"sex": ["f", "m"]}},
    {"kind": "table", "features": ["sex"], "categories": {"sex": ["f", "m"]}},
]


@pytest.mark.parametrize(("mu", "delta"), [*product([0.05, 0.5, 1.7, 6], [1e-10, 1e-5, 1e-3])])
def test_epsilon_is_a_close_upper_bound(mu, delta):
    expected = gdp.eps_from_mu(mu=mu, delta=delta)
    assert expected <= compute_epsilon(mu, delta) <= 1.01 * expected


def test_epsilon_is_zero_without_a_release():
    assert compute_epsilon(0, 1e-5) == 0


@pytest.mark.parametrize(
    ("epsilon", "delta"), [(1, 1e-5), (8, 1e-5), *product([0.1, MAX_EPSILON], [1e-10, 1e-3])]
)
def test_mu_never_exceeds_the_stated_epsilon(epsilon, delta):
    mu = compute_mu(epsilon, delta)
    assert compute_epsilon(mu, delta) <= epsilon
    assert 0.99 * epsilon <= gdp.eps_from_mu(mu=mu, delta=delta) <= epsilon


def sum_budget_fractions(components):
    """Return the fractions of μ² that the noise of all releases implies: (training, held-out)."""
    plan, totals = components.privacy_plan, [0, 0]
    mechanisms = [plan.tally_mechanism]
    for stage, phase in product(range(plan.stage_count + 2), Phase):
        for round_index in range(components.count_rounds(phase, stage)):
            fields = components.get_reply_fields(phase, stage, round_index)
            mechanisms += [field.mechanism for field in fields.values()]
    for mechanism in mechanisms:
        if mechanism.sensitivity:
            mu = mechanism.sensitivity / plan.get_noise_std(mechanism)
            totals[mechanism.is_holdout] += (mu / plan.mu) ** 2
    return totals


@pytest.mark.parametrize("stages", [0, 1, 12])
@pytest.mark.parametrize("selector", [*SELECTORS, "all"])
def test_budget_fractions_total_at_most_one_in_each_pool(selector, stages):
    for data, options in product(DATA_SPECS, [{}, {"rounds": 1}, {"rounds": 7}]):
        has_holdout = "holdout" not in data
        budget = {"stages": stages, "reviews_per_stage": 10}
        budget["holdout_reviews"] = 2 * (has_holdout and data["kind"] == "table")
        components = build_private_components(
            selector=selector, learner="site-em", data=data, budget=budget, options=options
        )
        training_total, holdout_total = sum_budget_fractions(components)
        assert 0.9 < training_total <= 1 + 1e-9
        assert holdout_total == pytest.approx(int(has_holdout), abs=1e-9)

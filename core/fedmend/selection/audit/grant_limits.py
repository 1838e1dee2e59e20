"""Grant sizes under limits that start with a pilot grant and grow with verified corrections."""

import math

import numpy as np

from fedmend.arrays import Floats, Ints
from fedmend.selection.audit.history import AuditHistory
from fedmend.selection.audit.sizing import MIN_GRANT_SIZE, allocate_reviews
from fedmend.selection.audit.trust import TrustAssessment
from fedmend.selection.base import Situation

PILOT_STUDY_RATIO = 0.4
"""The maximum pilot grant, as a multiple of the study's budget per site."""
PILOT_STAGE_RATIO = 2.0
"""The maximum pilot grant, as a multiple of the stage's budget per site."""
REVIEWS_PER_VERIFIED_CHANGE = 5
"""The increase of a site's limit for each correction that its evidence verifies."""
CLAIMS_PER_OBSERVED_CHANGE = 2
"""The number of claimed corrections that one observed change verifies, as only some show."""
MIN_GAIN_RATIO = 1 / 3
"""The minimum gain of a review, relative to the marginal gain if there were no trust limits.
The budget for worse reviews carries over to the next stage, when the limits are higher."""
MAX_STAGE_FRACTION = 0.5
"""The maximum fraction of a stage for one site, while other sites have rows above that gain."""
LAST_STAGE_GROWTH = 0.25
"""The relative increase of every trust limit per iteration, until the last stage is spent."""


def compute_sizes_and_limits(
    history: AuditHistory,
    trust: TrustAssessment,
    histograms: Floats,
    gains: Floats,
    max_sizes: Ints,
) -> tuple[Ints, Ints]:
    """Return the (sites,) grant sizes, and the limits that applied to them.

    `histograms` and `gains` are the (sites, cells) row counts and expected values of a review, best
    first. `max_sizes` are (sites,) upper bounds that hold regardless of trust.
    """
    situation = history.situation

    def allocate_within(limits: Ints, min_gain: float) -> tuple[Ints, float]:
        return allocate_reviews(
            histograms, gains, limits, situation.reviews, situation.max_sites, min_gain
        )

    _, marginal_gain = allocate_within(max_sizes, 0)
    min_gain = MIN_GAIN_RATIO * marginal_gain
    useful_row_counts = np.vecdot(histograms, gains >= min_gain).astype(np.int64)
    trust_limits = _compute_trust_limits(history, trust)
    while True:
        limits = np.minimum(trust_limits, max_sizes)
        demands = np.minimum(limits, useful_row_counts)
        limits = np.minimum(limits, _compute_concentration_limits(situation, demands))
        sizes, _ = allocate_within(limits, min_gain)
        is_budget_spent = sizes.sum() > situation.reviews - MIN_GRANT_SIZE
        if situation.later_reviews or is_budget_spent or (trust_limits >= max_sizes).all():
            return sizes, limits
        # No later stage can spend the remainder, so all trust limits grow by the same factor.
        increments = (LAST_STAGE_GROWTH * trust_limits).astype(np.int64)
        trust_limits = np.minimum(trust_limits + increments, max_sizes)


def _compute_trust_limits(history: AuditHistory, trust: TrustAssessment) -> Ints:
    pilot_sizes = _compute_pilot_size(history.situation) * trust.relative_trust
    # Claims that the evidence could not show are accepted without verification, as are most claims
    # under a model that has learned the errors.
    checked_changes = (1 - history.inversion_risk) * trust.verifiable_changes
    verified_changes = (CLAIMS_PER_OBSERVED_CHANGE * trust.observed_changes).clip(
        history.changed_counts - checked_changes, history.changed_counts
    )
    expected_changes = verified_changes * trust.honest_probability
    limits = pilot_sizes + REVIEWS_PER_VERIFIED_CHANGE * expected_changes
    return np.asarray(np.maximum(limits, MIN_GRANT_SIZE).round(), np.int64)


def _compute_pilot_size(situation: Situation) -> float:
    pilot_budget = PILOT_STAGE_RATIO * situation.reviews
    if situation.later_reviews:
        spent_reviews = sum(grant.reviewed for grant in situation.grants)
        study_budget = spent_reviews + situation.reviews + situation.later_reviews
        pilot_budget = min(pilot_budget, PILOT_STUDY_RATIO * study_budget)
    # Under `max_sites`, smaller pilots could not spend the stage's budget.
    min_size = situation.reviews / (situation.max_sites or math.inf)
    return max(pilot_budget / len(situation.sites), min_size)


def _compute_concentration_limits(situation: Situation, demands: Ints) -> Ints:
    """Limit each site to MAX_STAGE_FRACTION of the stage, or to what the others' `demands` leave.

    The larger of the two applies. `demands` is the (sites,) number of useful reviews.
    """
    other_demands = demands.sum() - demands
    if max_sites := situation.max_sites:
        # Only the `max_sites - 1` largest other demands can be granted too.
        top_demands = np.append(np.sort(demands)[::-1][:max_sites], 0)
        smallest_top_demand = top_demands[min(max_sites - 1, len(demands))]
        other_demands = top_demands.sum() - np.maximum(demands, smallest_top_demand)
    base_limit = max(math.ceil(MAX_STAGE_FRACTION * situation.reviews), MIN_GRANT_SIZE)
    return np.asarray(np.maximum(base_limit, situation.reviews - other_demands))

"""A stage's grants: their sizes, their split by label, and their random slices."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betaincinv, ndtri

from fedmend.arrays import Arrays, Bools, Floats, Ints
from fedmend.seeds import create_generator
from fedmend.selection.audit.error_model import ErrorForecast
from fedmend.selection.audit.grant_limits import compute_sizes_and_limits
from fedmend.selection.audit.history import AuditHistory
from fedmend.selection.audit.outcomes import predict_reviewed_rows, truncate_histogram
from fedmend.selection.audit.sizing import MIN_GRANT_SIZE
from fedmend.selection.audit.trust import TrustAssessment
from fedmend.site.output_filter import MIN_ROWS
from fedmend.study.estimates import INTERVAL_PROBABILITY
from fedmend.study.ledger import Grant

RANDOM_REVIEWS_PER_ROOT = 1.0
"""A stage's random reviews, per square root of its budget: 10 of 100, and 32 of 1,000."""
MIN_SAMPLED_YIELD = 0.01
"""Random reviews are spread as if no yield were lower, so that no site is written off."""
MAX_ROUNDED_UP_FRACTION = 0.1
"""A random slice grows to MIN_ROWS, so that it is tallied apart, if that is at most this fraction
of its grant."""
INVERTED_RANDOM_FRACTION = 0.5
"""The random fraction of a grant at an inversion risk of 1, where the ranking may be reversed."""
REVERSED_RANDOM_FRACTION = 0.9
"""The same once reviews have shown that it is. The ranked rest shows if that changes."""
MAX_GAIN_JITTER = 0.5
"""The largest fraction by which a site's gains are randomly reduced, at an inversion risk of 1."""


@dataclass(frozen=True)
class Allocation:
    """The grants, still without reasons, and the scores that describe them."""

    grants: dict[int, Grant]
    """By site index."""
    scores: Arrays
    is_yield_low: bool
    """Whether reviews have shown that the yield is below the minimum."""

    @classmethod
    def from_forecast(
        cls,
        history: AuditHistory,
        trust: TrustAssessment,
        forecast: ErrorForecast,
        min_yield: float,
    ) -> Self:
        """Allocate the stage's reviews to the cells with the highest expected value."""
        situation, histograms = history.situation, history.score_histograms
        rng = create_generator(situation.seed, situation.stage, "allocation")
        gains = _compute_gains(history, trust, forecast.yields, rng).reshape(len(histograms), -1)
        order = np.argsort(-gains, axis=1, kind="stable")
        gains = np.take_along_axis(gains, order, 1)
        row_counts = np.take_along_axis(histograms.reshape(gains.shape), order, 1)

        is_eligible = ~trust.is_barred & ~history.has_open_grant & (situation.room > 0)
        max_sizes = situation.room * is_eligible
        is_yield_low = _has_low_yield(history, ~trust.is_barred, min_yield)
        paying_yields = forecast.max_yields if is_yield_low else forecast.yields
        paying_counts = (histograms * (paying_yields >= min_yield)).sum((1, 2)).round()
        if is_yield_low:
            useful_sizes = np.where(paying_counts, paying_counts.clip(MIN_GRANT_SIZE), 0)
            max_sizes = np.minimum(max_sizes, useful_sizes).astype(np.int64)
        sizes, limits = compute_sizes_and_limits(history, trust, row_counts, gains, max_sizes)

        # A site that would get nothing has a chance of a spot check in place of its random reviews.
        random_counts = _spread_random_reviews(history, forecast.yields, is_eligible)
        check_size = max(
            MIN_GRANT_SIZE, situation.reviews // (situation.max_sites or situation.reviews + 1)
        )
        is_checked = (sizes == 0) & (rng.random(len(sizes)) * check_size < random_counts)
        if is_checked.any():
            gains[is_checked] = gains.max()
            max_sizes[is_checked] = situation.room[is_checked].clip(max=check_size)
            sizes, limits = compute_sizes_and_limits(history, trust, row_counts, gains, max_sizes)
        random_sizes = _size_random_slices(
            history, forecast.yields, sizes, random_counts, is_checked
        )

        ranked_rows = np.empty_like(row_counts)
        ranked_counts = (sizes - random_sizes)[:, None]
        np.put_along_axis(ranked_rows, order, truncate_histogram(row_counts, ranked_counts), 1)
        quotas = np.diff(ranked_rows.reshape(histograms.shape).sum(2).cumsum(1).round(), prepend=0)
        grants, expected_fixes = {}, np.zeros(len(sizes))
        for index in np.flatnonzero(sizes).tolist():
            grants[index] = grant = Grant(
                situation.stage,
                situation.sites[index],
                int(sizes[index]),
                int(random_sizes[index]),
                reason="",
                label_quotas=tuple(map(int, quotas[index])) if history.stratum_count > 1 else (),
            )
            ranked, random = predict_reviewed_rows(
                histograms[index], history.sampling_weights, grant, grant.reviews
            )
            expected_fixes[index] = ((ranked + random) * forecast.yields[index]).sum()
        scores = {
            "reviews_that_pay": paying_counts,
            "grant_limit": limits,
            "granted": sizes,
            "random_slice": random_sizes,
            "expected_fixes": expected_fixes,
        }
        return cls(grants, scores, is_yield_low)


def _compute_gains(
    history: AuditHistory, trust: TrustAssessment, yields: Floats, rng: np.random.Generator
) -> Floats:
    """Return the (sites, strata, bins) expected value of a review, which falls along the bins."""
    # A site reviews a stratum from the top, so a bin is worth at least the mean of those below it.
    counts = history.score_histograms[..., ::-1]
    tail_means = (counts * yields[..., ::-1]).cumsum(2) / counts.cumsum(2).clip(1e-9)
    monotonic_yields = np.minimum.accumulate(
        np.where(history.score_histograms > 0, np.maximum(yields, tail_means[..., ::-1]), 1), axis=2
    )
    weighted_values = history.prevalence * history.situation.error_values
    other_class_values = (weighted_values.sum() - weighted_values) / (1 - history.prevalence)
    stratum_values = other_class_values.reshape(history.stratum_count, -1).mean(1, keepdims=True)
    # A model that has learned the errors disputes the sites whose labels are correct.
    jitter = history.inversion_risk * MAX_GAIN_JITTER * rng.random(len(yields))
    site_factors = trust.relative_trust * trust.completion_rate * (1 - jitter)
    return np.asarray(monotonic_yields * stratum_values * site_factors[:, None, None])


def _has_low_yield(history: AuditHistory, is_trusted: Bools, min_yield: float) -> bool:
    """Return whether the reviews since some stage bound their yield below `min_yield`.

    The bound is Clopper and Pearson's, so it does not depend on the model.
    """
    # The reviews, changes and noise variance of each stage and all later ones.
    totals = np.zeros((history.situation.stage + 1, 3))
    for site_index, outcomes in history.outcomes_by_site.items():
        for outcome in outcomes if is_trusted[site_index] else ():
            for part in outcome.observations:
                totals[: outcome.grant.stage + 1] += (
                    part.reviewed,
                    part.changed,
                    part.noise_variance,
                )
    reviewed, changed, variances = totals[totals[:, 0] > 0].T
    changed = (changed + ndtri(INTERVAL_PROBABILITY) * np.sqrt(variances)).clip(0)
    unchanged = (reviewed - changed).clip(1e-9)
    return bool((betaincinv(changed + 1, unchanged, INTERVAL_PROBABILITY) < min_yield).any())


def _spread_random_reviews(history: AuditHistory, yields: Floats, is_eligible: Bools) -> Floats:
    """Split the stage's random reviews among the eligible sites, by Neyman allocation."""
    yields = yields.clip(MIN_SAMPLED_YIELD)
    weights = (history.score_histograms * np.sqrt(yields * (1 - yields))).sum((1, 2)) * is_eligible
    total = RANDOM_REVIEWS_PER_ROOT * math.sqrt(history.situation.reviews)
    return np.asarray(total * weights / max(weights.sum(), 1e-9))


def _size_random_slices(
    history: AuditHistory, yields: Floats, sizes: Ints, random_counts: Floats, is_checked: Bools
) -> Ints:
    """Return the size of each grant's random slice: at least 1, and half of a spot check."""
    fractions = np.where(is_checked, 0.5, INVERTED_RANDOM_FRACTION * history.inversion_risk)
    # The rows that the ranking would pick may have turned out to hold fewer errors than the rest.
    histograms = history.score_histograms
    sampled_fractions = (sizes / history.unreviewed_counts.clip(1))[:, None, None]
    top_rows = truncate_histogram(histograms, sampled_fractions * histograms.sum(2, keepdims=True))
    is_reversed = ((top_rows - sampled_fractions * histograms) * yields).sum((1, 2)) < 0
    fractions[is_reversed] = REVERSED_RANDOM_FRACTION
    min_sizes = np.where(MAX_ROUNDED_UP_FRACTION * sizes >= MIN_ROWS, MIN_ROWS, 1)
    random_sizes = np.maximum(np.maximum(random_counts, fractions * sizes).round(), min_sizes)
    # A grant of all the remaining rows is reviewed in random order, in case it is not finished.
    is_exhaustive = sizes >= history.unreviewed_counts
    return np.where(is_exhaustive, sizes, np.minimum(random_sizes, sizes)).astype(np.int64)

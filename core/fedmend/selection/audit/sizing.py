"""Greedy allocation of reviews to the rows with the highest expected gain, within given limits."""

import numpy as np

from fedmend.arrays import Array, Floats, Ints
from fedmend.selection.audit.outcomes import truncate_histogram

MIN_GRANT_SIZE = 10
"""Fewer reviews do not justify a reviewer's setup time, and the output filter would suppress
the counts of their random slice."""
_THRESHOLD_BISECTION_STEPS = 20
"""The number of bisection steps that find the gain threshold under a limit on sites."""


def allocate_reviews(
    row_counts: Floats,
    gains: Floats,
    limits: Ints,
    review_count: int,
    max_sites: int | None,
    min_gain: float = 0,
) -> tuple[Ints, float]:
    """Allocate up to `review_count` reviews to the rows with the highest gain.

    Args:
        row_counts: (sites, bins) row counts, with bins in review order.
        gains: (sites, bins) expected gain of one review. It must not increase along the bins.
        limits: (sites,) maximum grant sizes.
        review_count: The stage's budget.
        max_sites: The maximum number of grants, or None for no limit.
        min_gain: Rows with a lower gain get no review.

    Returns:
        The (sites,) grant sizes, and the lowest gain of an allocated review (infinity if none).
    """
    row_counts, gains = _prepend_minimum_bin(row_counts, gains, np.minimum(limits, review_count))
    row_counts[gains < min_gain] = 0
    if max_sites and max_sites < len(limits):
        row_counts[~_select_best_sites(row_counts, gains, review_count, max_sites)] = 0
    order = np.argsort(-gains, axis=None, kind="stable")
    allocated = np.empty_like(row_counts)
    allocated.flat[order] = truncate_histogram(row_counts.flat[order], review_count)
    # The budget can end inside a site's minimum bin. Those reviews go to sites that have a grant.
    row_counts[allocated[:, 0] < row_counts[:, 0]] = 0
    allocated.flat[order] = truncate_histogram(row_counts.flat[order], review_count)
    marginal_gain = float(gains.min(initial=np.inf, where=allocated > 0))
    return allocated.sum(axis=1).astype(np.int64), marginal_gain


def sum_first_rows(row_counts: Floats, values: Floats, sizes: Array) -> Floats:
    """Sum `values` over the first `sizes` rows of each site.

    `row_counts` and the per-row `values` have shape (sites, bins), and `sizes` (sites,).
    """
    return np.asarray(np.vecdot(truncate_histogram(row_counts, sizes[:, None]), values))


def _prepend_minimum_bin(row_counts: Floats, gains: Floats, limits: Ints) -> tuple[Floats, Floats]:
    """Return (sites, bins + 1) row counts and gains, rounded to integer counts within `limits`.

    The new first bin holds each site's first MIN_GRANT_SIZE rows, which are allocated as a unit.
    """
    min_sizes = np.minimum(limits, MIN_GRANT_SIZE)
    bin_ends = row_counts.cumsum(axis=1).round().clip(min_sizes[:, None], limits[:, None])
    bin_sizes = np.diff(np.column_stack([min_sizes, bin_ends]), prepend=0)
    first_gains = sum_first_rows(row_counts, gains, min_sizes) / np.maximum(min_sizes, 1)
    return bin_sizes, np.minimum.accumulate(np.column_stack([first_gains, gains]), axis=1)


def _select_best_sites(
    row_counts: Floats, gains: Floats, review_count: int, max_sites: int
) -> Array:
    """Return a mask of the `max_sites` sites with the most total gain above a threshold.

    The threshold is the highest at which those sites have more than `review_count` rows above it.
    """

    def select_at_threshold(threshold: float) -> Array:
        surplus = np.vecdot(row_counts, np.maximum(gains - threshold, 0))
        is_selected = np.zeros(len(row_counts), bool)
        is_selected[np.argsort(-surplus, kind="stable")[:max_sites]] = True
        return is_selected

    low, high = 0.0, float(gains.max())
    for _ in range(_THRESHOLD_BISECTION_STEPS):
        threshold = (low + high) / 2
        is_selected = select_at_threshold(threshold)
        row_count = row_counts[is_selected].sum(where=gains[is_selected] > threshold)
        low, high = (threshold, high) if row_count > review_count else (low, threshold)
    return select_at_threshold(low)

"""Statistics over sites that a single site cannot dominate."""

import numpy as np

from fedmend.arrays import Array, Floats, Ints

MAX_ROW_RATIO = 4.0
"""The upper bound on a site's row count, as a multiple of the median row count."""
OUTLIER_ROW_RATIO = 10_000
"""A row count above this multiple of the median is an outlier, and is replaced by the median."""


def compute_lower_median(values: Array) -> Array:
    """Return the lower median of `values` along axis 0.

    Unlike `np.median`, it never averages the two middle values, one of which may be an outlier.
    """
    return np.asarray(np.sort(values, axis=0)[(len(values) - 1) // 2])


def clip_row_counts(row_counts: Ints) -> Floats:
    """Clip the (sites,) `row_counts` to between 1 and `MAX_ROW_RATIO` times their lower median.

    Counts above `OUTLIER_ROW_RATIO` times the median become the median.
    """
    row_counts = np.maximum(row_counts, 1)
    median = compute_lower_median(row_counts)
    is_outlier = row_counts > OUTLIER_ROW_RATIO * median
    return np.where(is_outlier, median, np.minimum(row_counts, MAX_ROW_RATIO * median))

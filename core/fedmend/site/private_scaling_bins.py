"""The two maps from a feature value to a unit vector, on which private scaling's sensitivity rests.

Each function takes (rows, features, pixels) values and (rows,) weights, and returns for each
feature the weighted sum over rows of the mean vector over pixels. Non-finite values are missing.
"""

import math

import numpy as np

from fedmend.arrays import Floats

KNOT_SPACING = 2
KNOT_EXPONENTS = np.arange(-36, 45, KNOT_SPACING)
"""The base-2 logarithms of the magnitudes at which the histogram's bins are centred."""
ZERO_BIN, MISSING_BIN = len(KNOT_EXPONENTS), len(KNOT_EXPONENTS) + 1
BIN_COUNT = len(KNOT_EXPONENTS) + 2
RADIANS_PER_SPREAD = 0.9
MAX_ANGLE = 3.0
"""Below π, so that an outlier keeps its sign."""


def sum_histograms(values: Floats, weights: Floats) -> Floats:
    """Return (features, BIN_COUNT) sums. A magnitude is split between the two nearest knots."""
    feature_count = values.shape[1]
    is_missing = ~np.isfinite(values)
    magnitudes = np.where(is_missing, 0, np.abs(values))
    is_zero = magnitudes < 2.0 ** KNOT_EXPONENTS[0]
    exponents = np.log2(np.where(is_zero, 1, magnitudes))
    positions = ((exponents - int(KNOT_EXPONENTS[0])) / KNOT_SPACING).clip(0, ZERO_BIN - 1)
    lower_knots = np.floor(positions)
    angles = np.where(is_zero, 0, (positions - lower_knots) * (math.pi / 2))
    bins = np.where(is_zero, ZERO_BIN + is_missing, lower_knots.astype(np.int64))
    bins = (bins + BIN_COUNT * np.arange(feature_count)[:, None]).ravel()
    weights = weights[:, None, None] / values.shape[2]
    size = feature_count * BIN_COUNT
    sums = np.bincount(bins, (weights * np.cos(angles)).ravel(), size)
    # The sine is 0 for the last knot and the later bins, so nothing reaches the next feature.
    sums[1:] += np.bincount(bins, (weights * np.sin(angles)).ravel(), size)[:-1]
    return sums.reshape(feature_count, BIN_COUNT).astype(np.float64)


def sum_phases(values: Floats, weights: Floats) -> Floats:
    """Return (features, 3) sums of the cosine, the sine and the indicator of a missing value."""
    is_missing = ~np.isfinite(values)
    angles = np.where(is_missing, 0, values * RADIANS_PER_SPREAD).clip(-MAX_ANGLE, MAX_ANGLE)
    terms = np.cos(angles) - is_missing, np.sin(angles), is_missing
    return np.column_stack([np.tensordot(weights, term, 1).mean(1) for term in terms])

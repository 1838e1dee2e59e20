"""Estimates of the sites' score histograms from noisy ones."""

from collections.abc import Mapping

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.special import softmax

from fedmend.arrays import Floats
from fedmend.site.label_ranking import BIN_SCORES

_MIN_Z_SCORE = 2.0
"""A pooled count below this many standard deviations of its noise is treated as unknown."""
_SITE_VARIATION = 0.6
"""How much a site's count in a cell differs from its share of the pooled one, relatively."""
_SMOOTH_SHAPE_WEIGHT = 1.0
"""The least weight of the smooth shape that fills unknown cells, in pooled standard deviations."""
_SCORE_DRIFT_BINS = 1.0
"""The standard deviation, in bins, by which a row's score moves from one stage to the next."""


def denoise_histograms(
    counts: Floats, noise_stds: Floats, stratum_totals: Floats, remainders: Mapping[int, Floats]
) -> Floats:
    """Shrink noisy (sites, strata, bins) `counts` towards the shape of their sum.

    Clipping at zero would put spurious rows into the empty bins of high score, and those rows would
    look like certain errors. `noise_stds` is (sites,), and `stratum_totals` is a (sites, strata)
    estimate of the rows.

    `remainders` maps a site's index to the (strata, bins) rows that its last grant left. That site
    is shrunk towards those instead, because review has emptied its top bins and not the others'.
    """
    limits = stratum_totals.sum(1)[:, None, None] + 4 * noise_stds[:, None, None]
    counts, pooled_std = counts.clip(-limits, limits), np.linalg.norm(noise_stds)
    pooled = counts.sum(0)
    pooled[pooled < _MIN_Z_SCORE * pooled_std] = 0
    # Rows in no significant cell get a Gaussian with the mean and spread of the others.
    weights = pooled.sum(0) + pooled_std * softmax(-0.5 * BIN_SCORES**2)
    mean = np.average(BIN_SCORES, weights=weights)
    variance = np.average((BIN_SCORES - mean) ** 2, weights=weights)
    gaussian = softmax(
        -0.5 * (BIN_SCORES - mean) ** 2 / variance + np.log(-np.gradient(BIN_SCORES))
    )
    missing_counts = (stratum_totals.sum(0) - pooled.sum(1)).clip(_SMOOTH_SHAPE_WEIGHT * pooled_std)
    pooled += missing_counts[:, None] * gaussian

    expected = stratum_totals[..., None] * pooled / pooled.sum(1, keepdims=True)
    for site_index, remainder in remainders.items():
        expected[site_index] = gaussian_filter1d(remainder, _SCORE_DRIFT_BINS)
    variances = expected + (_SITE_VARIATION * expected) ** 2
    gains = variances / (variances + noise_stds[:, None, None] ** 2)
    return np.asarray((expected + gains * (counts - expected)).clip(0))

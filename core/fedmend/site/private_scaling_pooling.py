"""Pooling of private scaling's noisy replies, with a bound on any one site's influence."""

import math
from typing import NamedTuple

import numpy as np

from fedmend.arrays import Bools, Floats
from fedmend.site.private_scaling_bins import ZERO_BIN

_SUFFICIENT_NOISE_RATIO = 0.05
"""A ratio of noise to patient count that is small enough to limit the largest site's weight."""
_MAX_SQUARED_DISTANCE = 0.6
"""Between a site's mean vector and the other sites'. Disjoint histograms give 1 to 2."""


class NoisySums(NamedTuple):
    """The replies of one round, with the standard deviation of each site's noise."""

    sums: Floats
    """(sites, features, bins)"""
    noise_std: float
    patient_counts: Floats
    """(sites,)"""
    count_noise_std: float


class SiteTerms(NamedTuple):
    """Replies, divided by the total patient count."""

    terms: Floats
    """(sites, features, bins) terms, whose sum over sites is the mean over patients."""
    noise_std: float
    """Of that sum."""
    count_error: float
    """The relative standard error of the total patient count."""


def compute_noise_ratio(replies: NoisySums, *, limit_largest_site: bool = False) -> float:
    """Return the noise of a mean over all patients, erring high if their count is uncertain.

    With `limit_largest_site`, one site cannot lower the result by claiming many patients.
    """
    counts = np.maximum(replies.patient_counts, -3 * replies.count_noise_std)
    weights = _compute_site_weights(counts, 0) if limit_largest_site else np.ones(len(counts))
    weight_norm = float(np.linalg.norm(weights))
    total_count = float(weights @ counts) - replies.count_noise_std * weight_norm
    return replies.noise_std * weight_norm / max(total_count, 1)


def average_features(replies: NoisySums) -> NoisySums:
    """Return `replies` as those of a single feature, the mean of all."""
    noise_std = replies.noise_std / math.sqrt(replies.sums.shape[1])
    return replies._replace(sums=replies.sums.mean(1, keepdims=True), noise_std=noise_std)


def normalize_replies(replies: NoisySums) -> SiteTerms:
    """Bound each site's influence, and divide by the total patient count."""
    sums, noise_std, counts, count_noise_std = replies
    counts = np.maximum(counts, -3 * count_noise_std)
    max_norms = np.maximum(counts + 3 * count_noise_std, 0)
    max_norms += noise_std * (math.sqrt(sums.shape[2]) + 3)
    norms = np.maximum(np.linalg.norm(sums, axis=2, keepdims=True), 1e-30)
    sums = sums * np.minimum(max_norms[:, None, None] / norms, 1)
    is_kept = ~_find_outlier_site(NoisySums(sums, noise_std, counts, count_noise_std))
    sums, counts = sums[is_kept], counts[is_kept]
    weights = _compute_site_weights(counts, noise_std)
    count_std = count_noise_std * float(np.linalg.norm(weights))
    total_count = max(float(weights @ counts), 2 * count_std, 1)
    return SiteTerms(
        sums * weights[:, None, None] / total_count,
        max(noise_std * float(np.linalg.norm(weights)) / total_count, 1e-6),
        count_std / total_count,
    )


def _compute_site_weights(patient_counts: Floats, noise_std: float) -> Floats:
    """Return (sites,) weights that limit the largest site to a third, if the others suffice."""
    weights = np.ones(len(patient_counts))
    if len(weights) > 1:
        other_count = max(float(np.sort(patient_counts)[:-1].sum()), 1)
        sufficient_count = noise_std * math.sqrt(len(weights) - 1) / _SUFFICIENT_NOISE_RATIO
        max_count = max(other_count / 2, sufficient_count - other_count)
        weights[patient_counts.argmax()] = max_count / max(float(patient_counts.max()), max_count)
    return weights


def _find_outlier_site(replies: NoisySums) -> Bools:
    """Return a (sites,) mask of the one site, if any, whose mean is far from the other sites'."""
    sums, noise_std, counts, count_noise_std = replies
    site_count = len(counts)
    if site_count < 3:
        return np.zeros(site_count, bool)
    # A site that claims most of the patients must not set the others' reference.
    weights = _compute_site_weights(counts, 0)
    own_counts, other_counts = (
        np.maximum(values + 2 * count_noise_std, 1)
        for values in (counts, weights @ counts - weights * counts)
    )
    variances = noise_std**2 * (own_counts**-2 + (site_count - 1) * other_counts**-2)
    other_sums = np.tensordot(weights, sums, 1) - weights[:, None, None] * sums
    offsets = sums / own_counts[:, None, None] - other_sums / other_counts[:, None, None]
    _, feature_count, bin_count = offsets.shape
    # Both are lower bounds on the mean squared distance. Averaging features has less noise.
    distances = np.maximum(
        np.square(offsets).sum(2).mean(1)
        - variances * (bin_count + 3 * math.sqrt(2 * bin_count / feature_count)),
        np.square(offsets.mean(1)).sum(1)
        - variances / feature_count * (bin_count + 3 * math.sqrt(2 * bin_count)),
    )
    is_farthest = np.arange(site_count) == distances.argmax()
    return np.asarray(is_farthest & (distances > _MAX_SQUARED_DISTANCE))


def pool_histograms(replies: NoisySums) -> tuple[Floats, float]:
    """Return the (features, bins) mean over patients, and the standard deviation of its noise.

    If several sites agree on a feature's magnitude, a magnitude that only one reports is dropped.
    """
    terms, noise_std, _ = normalize_replies(replies)
    histograms = terms.sum(0)
    knots = histograms[:, :ZERO_BIN]
    other_sites = knots - terms.max(0)[:, :ZERO_BIN]
    has_agreement = other_sites.max(1, keepdims=True) > 3 * noise_std
    np.minimum(knots, 3 * np.maximum(other_sites, noise_std / 2), out=knots, where=has_agreement)
    return histograms, noise_std

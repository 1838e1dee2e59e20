"""The coordinator's side of private scaling: estimates of centre and spread from noisy sums.

Each estimate is shrunk toward those of the other features, as far as the noise requires. Replies
with a single feature apply to all features.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtri, softmax

from fedmend.arrays import Floats
from fedmend.site.private_scaling_bins import (
    KNOT_EXPONENTS,
    MISSING_BIN,
    RADIANS_PER_SPREAD,
    ZERO_BIN,
    sum_histograms,
)
from fedmend.site.private_scaling_pooling import NoisySums, normalize_replies, pool_histograms

_EXPONENT_STEP = 0.5
_EXPONENTS = np.arange(-34, 42, _EXPONENT_STEP)
"""The base-2 logarithms of the candidate root mean squares."""
_NONZERO_FRACTIONS = {1.0: 0.55, 0.75: 0.15, 0.5: 0.1, 0.25: 0.1, 0.1: 0.05, 0.03: 0.05}
"""The prior probability of each fraction of a feature's values that are present and not zero."""
_SHAPE_PRIOR = np.array([0.3, 0.25, 0.3, 0.13, 0.015, 0.005])
"""The prior probability of each shape in `_build_templates`."""
_MODEL_ERROR = 0.01
"""The standard deviation of a bin's fraction around the best template's, without noise."""
_POPULATION_WIDTHS = np.array([0.25, 0.5, 1, 2, 4])
"""The candidate standard deviations of the features' exponents around their common mean."""
_OUTLIER_PROBABILITY = 0.05
"""The prior probability that a feature's exponent is unrelated to the other features'."""
_MAGNITUDE_QUANTILE, _SPREAD_QUANTILE = 0.7, 0.6
"""The posterior quantiles that are used. An overestimate does less harm than an underestimate."""


class Scaling(NamedTuple):
    """(features,) arrays."""

    centre: Floats
    spread: Floats
    min_spread: Floats
    """A lower bound on `spread`, which could collapse if one value dominates the feature."""
    centre_error: Floats
    """The standard error of `centre`."""


def locate_magnitudes(scaling: Scaling, replies: NoisySums, is_table: bool) -> Scaling:
    """Set the spread to the root mean square of the nonzero values, from the first histograms."""
    histograms, noise_std = pool_histograms(replies)
    log_likelihoods = _compute_log_likelihoods(histograms, noise_std)
    zero_fractions = (histograms[:, ZERO_BIN] - noise_std).clip(0, 1)
    # Columns have unrelated units, whereas arrays tend to have one scale, which is often 1.
    if is_table:
        prior = 0.97 * _get_normal(_EXPONENTS, 2.5, 3) + 0.03 * _get_normal(_EXPONENTS, 2.5, 15)
        width_prior = np.array([0.02, 0.03, 0.05, 0.2, 0.7])
    else:
        prior = 0.99 * _get_normal(_EXPONENTS, 0, 1.5) + 0.01 * _get_normal(_EXPONENTS, 2, 10)
        width_prior = np.array([0.4, 0.3, 0.2, 0.07, 0.03])
    priors = _learn_priors(log_likelihoods, _EXPONENTS, prior, width_prior)
    if is_table:  # A column with many zeros is probably an indicator.
        priors += 0.9 * zero_fractions[:, None] * ((_EXPONENTS == 0) - priors)
    log_posteriors = log_likelihoods + np.log(priors)
    magnitudes = 2 ** _find_quantiles(log_posteriors, _EXPONENTS, _MAGNITUDE_QUANTILE)
    min_spreads = magnitudes * np.minimum(zero_fractions, 0.25)
    ones = np.ones_like(scaling.spread)  # All features may share one histogram.
    return scaling._replace(spread=magnitudes * ones, min_spread=min_spreads * ones)


def locate_spreads(scaling: Scaling, replies: NoisySums) -> Scaling:
    """Set the spread to the root mean square distance from the centre, from later histograms."""
    histograms, noise_std = pool_histograms(replies)
    log_likelihoods = _compute_log_likelihoods(histograms, noise_std)
    previous_exponents = np.log2(scaling.spread)
    if len(log_likelihoods) < len(previous_exponents):
        previous_exponents = previous_exponents.mean(keepdims=True)
    log_ratios = np.arange(-16, 3, _EXPONENT_STEP)
    log_likelihoods = np.array(
        [
            np.interp(exponent + log_ratios, _EXPONENTS, values)
            for exponent, values in zip(previous_exponents, log_likelihoods, strict=True)
        ]
    )
    prior = 0.9 * _get_normal(log_ratios, -0.5, 1) + 0.1 * _get_normal(log_ratios, -3, 4)
    priors = _learn_priors(log_likelihoods, log_ratios, prior, np.array([0.3, 0.3, 0.3, 0.1, 0.01]))
    ratios = 2 ** _find_quantiles(log_likelihoods + np.log(priors), log_ratios, _SPREAD_QUANTILE)
    spread = np.maximum(scaling.spread * ratios, scaling.centre_error)
    # The likelihood fits the bulk of the values. A tail within the previous range counts too.
    magnitudes = 2.0**KNOT_EXPONENTS
    is_tail = (magnitudes > 4 * spread[:, None]) & (magnitudes <= 4 * scaling.spread[:, None])
    tail_fractions = is_tail * np.maximum(histograms[:, :ZERO_BIN] - 2 * noise_std, 0)
    min_spread = np.maximum(scaling.min_spread, np.sqrt(tail_fractions @ magnitudes**2) / 2)
    return scaling._replace(spread=np.maximum(spread, min_spread), min_spread=min_spread)


def apply_phases(scaling: Scaling, replies: NoisySums, is_final: bool) -> Scaling:
    """Correct the centre from the mean phase, and if `is_final` the spread too.

    For normal angles with mean m and variance v, the mean of exp(i × angle) is exp(i m - v / 2).
    """
    terms, noise_std, count_error = normalize_replies(replies)
    cosines, sines, missing_fractions = terms.sum(0).T
    missing_fractions = np.where(missing_fractions > 2 * noise_std, missing_fractions, 0)
    present_fractions = np.maximum(1 - missing_fractions, 0.01)
    noise_stds = noise_std / present_fractions
    length_errors = np.hypot(count_error, noise_std * (missing_fractions > 0)) / present_fractions
    prior_length = math.exp(-(RADIANS_PER_SPREAD**2) / 2)
    sines, sine_errors = _shrink_values(
        sines / present_fractions, noise_stds, 0, 0.25 if is_final else 0.5
    )
    cosines, errors = _shrink_values(
        cosines / present_fractions, np.hypot(noise_stds, length_errors), prior_length, 0.15
    )
    # The angle is unreliable if the mean phase is near the origin.
    angles = np.arctan2(sines, np.where(np.hypot(sines, cosines) < 0.2, 0.2, cosines))
    centre = scaling.centre + scaling.spread * angles / RADIANS_PER_SPREAD
    if not is_final:
        return scaling._replace(centre=centre, centre_error=scaling.spread * sine_errors)
    lengths = np.hypot(sines, cosines).clip(0.2, 1 - errors.clip(1e-3, 0.5))
    spread = scaling.spread * np.sqrt(-2 * np.log(lengths)) / RADIANS_PER_SPREAD
    resolution = np.maximum(1e-5 * np.abs(centre), 1e-12)  # Well above that of float32.
    spread = np.maximum.reduce([spread, scaling.min_spread, resolution])
    return scaling._replace(centre=centre, spread=spread)


@cache
def _build_templates() -> Floats:
    """Return the (shapes, exponents, knots) histograms of typical distributions of magnitudes."""
    quantiles = (np.arange(100) + 0.5) / 100
    normal = ndtri(quantiles)
    shapes = [
        1 + 0.1 * normal,  # Far from the centre.
        quantiles,
        normal,
        np.exp(normal),
        (quantiles < 0.15) - 0.15,  # Centred indicators.
        (quantiles < 0.05) - 0.05,
    ]
    scales = 2 ** _EXPONENTS[:, None]
    values = [scales * shape / np.sqrt(np.mean(shape**2)) for shape in shapes]
    return np.stack([sum_histograms(row[None], np.ones(1))[:, :ZERO_BIN] for row in values])


def _compute_log_likelihoods(histograms: Floats, noise_std: float) -> Floats:
    """Return the (features, exponents) log likelihoods, with a maximum of 0 for each feature."""
    templates, variance = _build_templates(), noise_std**2 + _MODEL_ERROR**2
    products = templates @ histograms[:, :ZERO_BIN].T
    squared_norms = np.vecdot(templates, templates)[..., None]
    nonzero_fractions = 1 - histograms[:, ZERO_BIN] - histograms[:, MISSING_BIN]
    terms = [
        logsumexp(
            (fraction * products - fraction**2 / 2 * squared_norms) / variance,
            axis=0,
            b=_SHAPE_PRIOR[:, None, None],
        )
        - (nonzero_fractions - fraction) ** 2 / (4 * variance)
        + math.log(probability)
        for fraction, probability in _NONZERO_FRACTIONS.items()
    ]
    log_likelihoods = logsumexp(terms, axis=0).T
    return np.asarray(log_likelihoods - log_likelihoods.max(1, keepdims=True))


def _get_normal(grid: Floats, mean: float | Floats, std: float | Floats) -> Floats:
    """Return normal probabilities on the last axis, `grid`."""
    return np.asarray(softmax(-(((grid - mean) / std) ** 2) / 2, axis=-1))


def _learn_priors(
    log_likelihoods: Floats, grid: Floats, prior: Floats, width_prior: Floats
) -> Floats:
    """Return each feature's (features, grid) prior, given the other features' `log_likelihoods`.

    Features are normal around a common mean, whose prior is `prior`, with one of
    `_POPULATION_WIDTHS`, whose prior is `width_prior`.
    """
    populations = _get_normal(grid, grid[:, None, None], _POPULATION_WIDTHS[:, None])
    populations += _OUTLIER_PROBABILITY * (prior - populations)
    populations = populations.reshape(-1, len(grid))
    log_evidence = np.log(softmax(log_likelihoods, axis=1) @ populations.T)
    log_posterior = log_evidence.sum(0) + np.log(np.outer(prior, width_prior)).ravel()
    return np.asarray(softmax(log_posterior - log_evidence, axis=1) @ populations)


def _find_quantiles(log_posteriors: Floats, grid: Floats, quantile: float) -> Floats:
    """Return the `quantile` of each row of the (features, grid) `log_posteriors`."""
    cumulative = softmax(log_posteriors, axis=1).cumsum(1)
    return np.asarray(grid[(cumulative >= quantile).argmax(1)])


def _shrink_values(
    values: Floats, noise_stds: Floats, prior_mean: float, prior_std: float
) -> tuple[Floats, Floats]:
    """Return the posterior mean and standard deviation of each feature's noisy entry of `values`.

    The true values are normal around a common mean, which is normal around `prior_mean`. Their
    standard deviation is an unknown multiple of `prior_std`.
    """
    true_variances = (prior_std * np.array([0.1, 0.2, 0.4, 0.7, 1, 1.5, 2.5])[:, None]) ** 2
    precisions = 1 / (true_variances + noise_stds**2)
    offsets = values - prior_mean
    mean_precisions = precisions.sum(1, keepdims=True) + prior_std**-2
    means = (precisions @ offsets)[:, None] / mean_precisions
    log_evidence = (np.log(precisions) - precisions * offsets**2).sum(1, keepdims=True)
    log_evidence += means**2 * mean_precisions - np.log(mean_precisions)
    probabilities = softmax(log_evidence[:, 0] / 2)
    gains = true_variances * precisions
    variances = gains * noise_stds**2 + (1 - gains) ** 2 / mean_precisions
    posterior_means = prior_mean + probabilities @ (means + gains * (offsets - means))
    return posterior_means, np.sqrt(probabilities @ variances)

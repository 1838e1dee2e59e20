"""The coordinator's estimate of the ranges in `feature_ranges`, from the first stage's summaries.

Each site, or with noise each group of sites, gives a range for a column, and the median range is
used. With noise this only reads the first histograms of feature scaling, so it spends no budget.
"""

from functools import cache

import numpy as np
from scipy.special import ndtri, softmax

from fedmend.arrays import Arrays, Floats
from fedmend.site import feature_ranges
from fedmend.site.private_scaling_bins import KNOT_EXPONENTS, ZERO_BIN, sum_histograms
from fedmend.study.data_spec import DataSpec

_HALF_WIDTH_STDS = 2.0
"""A range extends this many standard deviations of log2 |value| on each side of the mean."""
_MIN_HALF_WIDTH = 0.6
"""A range also extends by at least this, a factor of 1.5."""
_MAX_GROUP_COUNT = 5
"""More sites are summed in this many groups, so that small sites rise above their noise."""
_MIN_Z_SCORE = 5.0
"""A histogram gives a range only if its best template has this signal-to-noise ratio."""
_MODEL_ERROR = 0.02
"""The standard deviation of a bin around the best template, relative to the histogram's norm."""
_PRIOR_MEAN_STD = 1.0
"""The scale of the exponential prior on the standard deviation, which bins resolve poorly."""
_MEANS, _STDS = (
    grid.ravel()
    for grid in np.meshgrid(
        np.arange(KNOT_EXPONENTS[0], KNOT_EXPONENTS[-1], 0.125), [0.2, 0.4, 0.6, 0.9, 1.4, 2.2, 3.5]
    )
)
"""The mean and standard deviation of log2 |value| in each template."""


def estimate_from_moments(data_spec: DataSpec, summaries: Arrays) -> Arrays:
    """Return the "ranges" group from the (sites, columns) magnitude fields in `summaries`."""
    if not (names := feature_ranges.get_magnitude_fields(data_spec)):
        return {}
    counts, means, stds = (summaries[name].astype(float) for name in names)
    stds = np.abs(stds).clip(max=feature_ranges.UNBOUNDED[1])
    means = np.where(counts >= feature_ranges.MIN_MARGIN, means, np.nan)
    ranges = _build_ranges(
        means.clip(*feature_ranges.UNBOUNDED), stds, stds / counts.clip(1) ** 0.5
    )
    return _select_median_ranges(data_spec, ranges)


def estimate_from_histograms(data_spec: DataSpec, histograms: Floats, noise_std: float) -> Arrays:
    """Return the "ranges" group from the (sites, columns, bins) noisy `histograms` of |value|."""
    column_count = len(feature_ranges.get_column_indices(data_spec))
    if histograms.shape[1] != column_count:  # Very many columns share one histogram.
        return {}
    groups = np.array_split(histograms[..., :ZERO_BIN], min(len(histograms), _MAX_GROUP_COUNT))
    ranges = [_fit_ranges(group.sum(0, float), noise_std * len(group) ** 0.5) for group in groups]
    return _select_median_ranges(data_spec, np.stack(ranges))


def _fit_ranges(histograms: Floats, noise_std: float) -> Floats:
    """Return the (columns, 2) range of the largest mode of each histogram, or NaN if unclear."""
    # Most bins are empty, so they show whether a site has added more noise than planned.
    noise_std = max(noise_std, float(np.median(np.abs(histograms)) / ndtri(0.75)))
    signals = (histograms @ _build_templates().T).clip(0)
    best_signals = signals.max(1, keepdims=True)
    variances = noise_std**2 + (_MODEL_ERROR * best_signals) ** 2
    posteriors = softmax(signals**2 / (2 * variances) - _STDS / _PRIOR_MEAN_STD, axis=1)
    means = posteriors @ _MEANS
    mean_errors = np.sqrt(np.vecdot(posteriors, (_MEANS - means[:, None]) ** 2))
    ranges = _build_ranges(means, posteriors @ _STDS, mean_errors)
    return np.where(best_signals > _MIN_Z_SCORE * noise_std, ranges, np.nan)


@cache
def _build_templates() -> Floats:
    """Return the (templates, knots) histograms of log-normal values, each of norm 1."""
    normal = ndtri((np.arange(64) + 0.5) / 64)
    values = 2 ** (_MEANS[:, None] + _STDS[:, None] * normal)
    templates = sum_histograms(values[None], np.ones(1))[:, :ZERO_BIN]
    return np.asarray(templates / np.linalg.norm(templates, axis=1, keepdims=True))


def _build_ranges(means: Floats, stds: Floats, mean_errors: Floats) -> Floats:
    """Return (..., 2) ranges around `means`, widened by their standard errors, `mean_errors`."""
    half_widths = np.maximum(_HALF_WIDTH_STDS * stds, _MIN_HALF_WIDTH) + 2 * mean_errors
    return np.stack([means - half_widths, means + half_widths], -1)


def _select_median_ranges(data_spec: DataSpec, site_ranges: Floats) -> Arrays:
    """Combine (sites, columns, 2) `site_ranges`, which are NaN where a site gives none."""
    ranges = feature_ranges.get_task_arrays(data_spec, {})
    for position, name in enumerate(feature_ranges.get_column_indices(data_spec)):
        candidates = site_ranges[np.isfinite(site_ranges[:, position, 0]), position]
        if bounds := (data_spec.ranges or {}).get(name):
            candidates = _drop_implausible_ranges(candidates, bounds)
        if not (count := len(candidates)):
            continue
        # In site order, so that one side of a tie has the same index in every column.
        pair = candidates[np.sort(candidates.mean(1).argsort()[[(count - 1) // 2, count // 2]])]
        middles, half_widths = np.sort(pair.mean(1)), np.ptp(pair, axis=1) / 2
        if np.ptp(middles) <= half_widths.max():  # The two agree.
            pair = middles + half_widths.mean() * np.array([-1, 1])
        ranges[feature_ranges.RANGES_KEY][:, position] = pair
    return ranges


def _drop_implausible_ranges(candidates: Floats, bounds: tuple[float, float]) -> Floats:
    """Return the `candidates` whose middle is within the study's `bounds`, or all if none is."""
    min_magnitude, max_magnitude = abs(np.clip(0, *bounds)), np.abs(bounds).max()
    magnitudes = np.exp2(candidates.mean(1))
    is_plausible = (min_magnitude <= magnitudes) & (magnitudes <= max_magnitude)
    return candidates[is_plausible] if is_plausible.any() else candidates

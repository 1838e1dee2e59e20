"""Feature standardization, per column or per image channel.

Each site reports its statistics once, and the coordinator pools them into "centre" and "spread".
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.study.data_spec import DataSpec
from fedmend.study.tasks import Field, Fields

MAX_SCALED_VALUE = 10.0
"""Scaled inputs are clipped to this many standard deviations, so that an outlier such as a
misplaced decimal point cannot destabilize training."""
_MAX_RATIO_TO_SECOND_LARGEST = 10
"""The upper bound on one site's statistic, as a multiple of the next largest site's."""
_TAIL_FRACTION = 0.02
"""The fraction of rows at each end that does not count toward the usual range of values."""
_OUTLIER_WIDTHS = 5
"""A gross outlier lies beyond the usual range by this many times its width."""
_MAX_SAMPLE_SIZE = 2_000
"""The number of rows from which the usual range is found."""
_CHUNK_VALUE_COUNT = 1 << 20
"""The number of feature values read at a time, which bounds memory use."""


def get_reply_fields(data_spec: DataSpec) -> Fields:
    """Return the fields of `compute_site_statistics` for the features in `data_spec`."""
    shape, support = data_spec.input_shape[:1], "feature_rows"
    return {
        support: Field(shape, "int64", "For each feature, the rows that have a value.", support),
        "feature_mean": Field(shape, "float64", "The mean of each feature.", support),
        "feature_spread": Field(shape, "float64", "Each feature's standard deviation.", support),
    }


def compute_site_statistics(data_spec: DataSpec, features: Array, row_indices: Ints) -> Arrays:
    """Return each feature's row count, mean and standard deviation over `features[row_indices]`.

    One-hot columns need no scaling, so their row count is reported as zero and the output filter
    keeps their frequencies at the site.
    """
    row_counts, mean, std = compute_moments(
        features, row_indices, is_table=bool(data_spec.features)
    )
    row_counts *= np.isin(np.arange(len(row_counts)), data_spec.numeric_indices)
    return {"feature_rows": row_counts, "feature_mean": mean, "feature_spread": std}


def compute_moments(
    features: Array,
    row_indices: Ints,
    *,
    is_table: bool,
    transform: Callable[[Floats], Floats] = np.asarray,
) -> tuple[Ints, Floats, Floats]:
    """Return the (features,) row counts, means and standard deviations of `features[row_indices]`.

    Missing values and gross outliers are skipped. `transform` maps each (rows, features, pixels)
    chunk before it is summed.
    """
    row_indices = np.sort(row_indices)
    low, high = _find_outlier_bounds(features, row_indices, is_table)
    totals = np.zeros((4, 1))  # The rows, and Σ1, Σx and Σx² over their usable values.
    for chunk in _iterate_chunks(features, row_indices):
        chunk[(chunk < low) | (chunk > high)] = np.nan
        values = transform(chunk)
        is_usable = np.isfinite(values)
        values[~is_usable] = 0
        counts = is_usable.any(2).sum(0), is_usable.sum((0, 2))
        sums = values.sum((0, 2)), np.einsum("rfv,rfv->f", values, values)
        totals = totals + np.stack([*counts, *sums])
    mean, mean_square = totals[2:] / np.maximum(totals[1], 1)
    return totals[0].astype(np.int64), mean, np.sqrt(np.maximum(mean_square - mean**2, 0))


def _find_outlier_bounds(features: Array, row_indices: Ints, is_table: bool) -> tuple[Array, Array]:
    """Return the bounds of plausible values: (features, 1) for a table, else (1, 1) for all.

    They derive from order statistics over rows, so the most extreme row never sets them.
    """
    axes = (2,) if is_table else (1, 2)
    sampled_indices = row_indices[:: math.ceil(len(row_indices) / _MAX_SAMPLE_SIZE) or 1]
    extremes = [
        np.stack([np.fmin.reduce(chunk, axes), -np.fmax.reduce(chunk, axes)])
        for chunk in _iterate_chunks(features, sampled_indices)
    ]
    if not extremes:
        return np.zeros(1), np.zeros(1)
    ordered = np.sort(np.concatenate(extremes, 1).reshape(2, len(sampled_indices), -1), 1)
    counts = (~np.isnan(ordered)).sum(1, keepdims=True)
    ranks = np.minimum(np.ceil(_TAIL_FRACTION * counts).astype(int), (counts - 1) // 2)
    low, negated_high = np.take_along_axis(ordered, ranks, 1).swapaxes(1, 2)
    high = -negated_high
    width = np.where(high > low, high - low, np.maximum(np.abs(high), 1))
    return low - _OUTLIER_WIDTHS * width, high + _OUTLIER_WIDTHS * width


def _iterate_chunks(features: Array, row_indices: Ints) -> Iterator[Floats]:
    """Yield `features[row_indices]` as (rows, features, pixels) float64 copies of bounded size."""
    rows_per_chunk = max(_CHUNK_VALUE_COUNT // math.prod(features.shape[1:]), 1)
    for start in range(0, len(row_indices), rows_per_chunk):
        chunk = features[row_indices[start : start + rows_per_chunk]].astype(np.float64)
        yield chunk.reshape(len(chunk), features.shape[1], -1)


def pool_statistics(site_statistics: Arrays) -> Arrays:
    """Pool (sites, features) `site_statistics` into a mean, "centre", and a deviation, "spread".

    Each site's row count and distance from the median are bounded, which limits its influence.
    """
    max_value = float(np.finfo(np.float32).max) / 4
    row_counts = site_statistics["feature_rows"]
    means, spreads = (
        np.ma.masked_array(site_statistics[name].clip(-max_value, max_value), row_counts == 0)
        for name in ("feature_mean", "feature_spread")
    )
    median = np.ma.median(means, axis=0).filled(0)
    offsets, spreads = (means - median).filled(0), np.abs(spreads.filled(0))
    clip_factors = _compute_clip_factors(np.hypot(offsets, spreads))
    offsets, spreads = offsets * clip_factors, spreads * clip_factors
    row_counts = row_counts * _compute_clip_factors(row_counts)
    site_weights = row_counts / np.maximum(row_counts.sum(0), 1)
    centre = (site_weights * offsets).sum(0)
    spread = np.sqrt((site_weights * (spreads**2 + (offsets - centre) ** 2)).sum(0))
    centre += median
    is_constant = spread <= np.maximum(1e-7 * np.abs(centre), 1e-30)  # Below float32's resolution.
    return {
        "centre": centre.astype(np.float32),
        "spread": np.where(is_constant, np.maximum(np.abs(centre), 1), spread).astype(np.float32),
    }


def _compute_clip_factors(values: Array) -> Floats:
    """Return factors that bound each column's maximum relative to its second largest value."""
    bound = _MAX_RATIO_TO_SECOND_LARGEST * np.sort(values, axis=0)[-2:][0]
    factors = np.ones(values.shape)
    np.divide(bound, values, out=factors, where=(values > bound) & (bound > 0))
    return factors


class ScaledInputs:
    """A view of `features` that standardizes rows on access, by the "centre" and "spread" arrays.

    Missing values become the mean, and results are clipped to ±`MAX_SCALED_VALUE`.
    """

    def __init__(self, features: Array, scaling: Arrays) -> None:
        self._features = features
        shape = (-1,) + (1,) * (features.ndim - 2)
        self._centre = scaling["centre"].reshape(shape)
        self._inverse_spread = 1 / scaling["spread"].reshape(shape)

    def __getitem__(self, row_indices: Ints) -> Floats:
        inputs: Floats = self._features.take(row_indices, axis=0).astype(np.float32, copy=False)
        inputs -= self._centre
        inputs *= self._inverse_spread
        inputs[np.isnan(inputs)] = 0
        return inputs.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=inputs)

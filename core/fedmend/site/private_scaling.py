"""Feature scaling with differential privacy, for features of unknown scale and offset.

Two kinds of round alternate, each relative to the current estimate. A histogram round counts
|value - centre| in logarithmic bins, which locates the spread. A phase round sums the cosine and
sine of the standardized value, whose angle corrects the centre and whose length the spread.

In both, a value maps to a unit vector whatever the estimate is, and a patient contributes the mean
over its rows. The sensitivity is therefore the square root of the number of features.
"""

import math
from collections.abc import Iterator

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.site import feature_range_estimates
from fedmend.site import private_scaling_estimates as estimates
from fedmend.site import private_scaling_pooling as pooling
from fedmend.site.feature_ranges import get_column_indices
from fedmend.site.private_scaling_bins import BIN_COUNT, sum_histograms, sum_phases
from fedmend.site.task_context import TaskContext
from fedmend.study.data_spec import DataSpec
from fedmend.study.tasks import Field, Fields, Mechanism

_HISTOGRAM, _PHASE, _PATIENTS = "feature_histogram", "feature_phase", "feature_patients"
_ROUNDS = (
    *((_HISTOGRAM, 0.35), (_PHASE, 0.15)),
    *((_HISTOGRAM, 0.15), (_PHASE, 0.1)),
    *((_HISTOGRAM, 0.1), (_PHASE, 0.15)),
)
"""Each round's field and its fraction of the scaling budget. A pair of rounds narrows the range by
about the signal-to-noise ratio, so a feature such as 37 ± 0.5 needs three."""
ROUND_COUNT = len(_ROUNDS)
_PATIENTS_FRACTION = 0.1
"""The fraction of each round's budget that the patient count spends."""
_MAX_NOISE_RATIO = 0.3
"""With more noise in a mean over patients, the features of an array share one estimate."""
_MAX_POOLED_NOISE_RATIO = 0.5
"""With more noise in the mean over features too, a round's replies are ignored."""
_MAX_HISTOGRAM_COUNT = 1024
"""More features share one histogram, which bounds the size of a reply."""
_MAX_SAMPLE_SIZE = 128
"""The number of pixels read per channel, or of features per shared histogram."""
_CHUNK_VALUE_COUNT = 1 << 17
"""The number of feature values read at a time, which bounds memory use."""


def get_reply_fields(data_spec: DataSpec, round_index: int, budget_fraction: float) -> Fields:
    """Return the fields of round `round_index`. All rounds together spend `budget_fraction`."""
    name, round_fraction = _get_round(round_index)
    budget_fraction *= round_fraction
    count_mechanism = Mechanism(1.0, budget_fraction * _PATIENTS_FRACTION)
    fields = {_PATIENTS: Field((), "float32", "The number of patients.", None, count_mechanism)}
    if not (feature_count := len(_get_numeric_indices(data_spec))):
        return fields
    if name == _HISTOGRAM:
        shape = (1 if feature_count > _MAX_HISTOGRAM_COUNT else feature_count, BIN_COUNT)
        description = "For each feature, the patients by the order of magnitude of their value."
    else:
        shape = (feature_count, 3)
        description = "For each feature, sums that give its mean, spread and missing values."
    mechanism = Mechanism(math.sqrt(shape[0]), budget_fraction * (1 - _PATIENTS_FRACTION))
    return fields | {name: Field(shape, "float32", description, None, mechanism)}


def compute_sums(context: TaskContext, data_spec: DataSpec) -> Arrays:
    """Return the (sites, ...) fields of round `context.task.round`, before noise.

    Raises InvalidError if there is no such round, or the task's estimate has the wrong shape.
    """
    name, _ = _get_round(context.task.round)
    fields = get_reply_fields(data_spec, context.task.round, 1)
    numeric_indices = _get_numeric_indices(data_spec)
    site_count = len(context.site_indices)
    sums = {key: np.zeros((site_count, *field.shape)) for key, field in fields.items()}
    row_weights = context.site_data.patient_weights[context.row_indices]
    sums[_PATIENTS] += np.bincount(context.row_site_indices, row_weights, site_count)
    if name not in fields:
        return sums
    histogram_count = fields[name].shape[0]
    if histogram_count < len(numeric_indices):
        numeric_indices = numeric_indices[_sample_indices(len(numeric_indices))]
    estimate = _read_estimate(context.task.arrays, context.task.round, data_spec)
    # The estimate is untrusted. A result that is not finite counts as a missing value.
    with np.errstate(all="ignore"):
        centre, spread = (
            estimate[key][numeric_indices, None].astype(np.float32) for key in ("centre", "spread")
        )
        for site_index, values, weights in _iterate_chunks(context, numeric_indices):
            values -= centre
            if name == _HISTOGRAM:
                values = values.reshape(len(values), histogram_count, -1)
                sums[name][site_index] += sum_histograms(values, weights)
            else:
                sums[name][site_index] += sum_phases(values / spread, weights)
    return sums


def update_estimate(
    estimate: Arrays,
    round_index: int,
    data_spec: DataSpec,
    sums: Arrays,
    noise_stds: dict[str, float],
) -> Arrays:
    """Return the next round's task arrays; after the last round, only "centre" and "spread".

    Args:
        estimate: The previous result. It is ignored in round 0.
        round_index: The round that `sums` answer.
        data_spec: The study's features.
        sums: The (sites, ...) noisy replies.
        noise_stds: The standard deviation of each site's noise, by field name.
    """
    name, _ = _get_round(round_index)
    result = {key: values.copy() for key, values in _get_identity(data_spec).items()}
    result |= {key: estimate[key].copy() for key in result if round_index}
    if len(indices := _get_numeric_indices(data_spec)):
        scaling = estimates.Scaling(*(values[indices].astype(float) for values in result.values()))
        replies = pooling.NoisySums(
            sums[name].astype(float),
            noise_stds[name],
            sums[_PATIENTS].astype(float),
            noise_stds[_PATIENTS],
        )
        scaling = _apply_replies(scaling, replies, round_index, bool(data_spec.features))
        for values, numeric_values in zip(result.values(), scaling, strict=True):
            values[indices] = numeric_values
    if round_index == ROUND_COUNT - 1:
        return {key: result[key] for key in ("centre", "spread")}
    return result


def estimate_ranges(data_spec: DataSpec, sums: Arrays, noise_stds: dict[str, float]) -> Arrays:
    """Return the "ranges" group of a table, from the (sites, ...) noisy `sums` of round 0."""
    if not get_column_indices(data_spec):
        return {}
    return feature_range_estimates.estimate_from_histograms(
        data_spec, sums[_HISTOGRAM], noise_stds[_HISTOGRAM]
    )


def _apply_replies(
    scaling: estimates.Scaling, replies: pooling.NoisySums, round_index: int, is_table: bool
) -> estimates.Scaling:
    """Return `scaling` updated for each feature, for all together, or not, as the noise allows."""
    pooled_replies = pooling.average_features(replies)
    is_noise = pooling.compute_noise_ratio(pooled_replies) > _MAX_POOLED_NOISE_RATIO
    # A table's columns are rarely of order 1, so even a guess at their magnitude is better.
    if is_noise and (round_index or not is_table):
        return scaling
    noise_ratio = pooling.compute_noise_ratio(replies, limit_largest_site=True)
    if not is_table and noise_ratio > _MAX_NOISE_RATIO:
        replies = pooled_replies
    if round_index == 0:
        return estimates.locate_magnitudes(scaling, replies, is_table)
    if _get_round(round_index)[0] == _HISTOGRAM:
        return estimates.locate_spreads(scaling, replies)
    return estimates.apply_phases(scaling, replies, round_index == ROUND_COUNT - 1)


def _get_round(round_index: int) -> tuple[str, float]:
    if not 0 <= round_index < ROUND_COUNT:
        raise InvalidError(f"feature scaling has rounds 0 to {ROUND_COUNT - 1}, got {round_index}")
    return _ROUNDS[round_index]


def _get_identity(data_spec: DataSpec) -> Arrays:
    """Return the estimate that leaves features unscaled, with the keys of `estimates.Scaling`."""
    zeros = np.zeros(data_spec.input_shape[0], np.float32)
    spread = zeros + 1
    if data_spec.features and (width := len(spread[data_spec.text_slice])):
        spread[data_spec.text_slice] = width**-0.5  # The embedding has norm 1.
    return {"centre": zeros, "spread": spread, "min_spread": zeros, "centre_error": zeros}


def _read_estimate(arrays: Arrays, round_index: int, data_spec: DataSpec) -> Arrays:
    """Return the estimate in a task's `arrays`, or raise InvalidError if it is malformed."""
    if not round_index:
        return _get_identity(data_spec)
    shape = data_spec.input_shape[:1]
    for key in ("centre", "spread"):
        if (actual_shape := arrays[key].shape if key in arrays else None) != shape:
            raise InvalidError(f"a scaling task needs {key!r} of shape {shape}, got {actual_shape}")
    return arrays


def _get_numeric_indices(data_spec: DataSpec) -> Ints:
    """Return the inputs to estimate: a table's numeric columns, or else all.

    A text's embedding beside columns is left out, as its many histograms would swamp theirs.
    """
    if not data_spec.features:
        return np.arange(data_spec.input_shape[0])
    return np.array(list(get_column_indices(data_spec).values()), int)


def _sample_indices(count: int) -> Ints:
    """Return up to `_MAX_SAMPLE_SIZE` indices below `count`, evenly spread but not periodic."""
    if count <= _MAX_SAMPLE_SIZE:
        return np.arange(count)
    golden_ratio = (1 + math.sqrt(5)) / 2
    return np.sort(np.arange(_MAX_SAMPLE_SIZE) * golden_ratio % 1 * count).astype(np.int64)


def _iterate_chunks(
    context: TaskContext, feature_indices: Ints
) -> Iterator[tuple[int, Array, Floats]]:
    """Yield (site index, (rows, features, pixels) float32 values, (rows,) patient weights)."""
    features = context.site_data.features
    pixel_count = math.prod(features.shape[2:])
    columns = feature_indices[:, None] * pixel_count + _sample_indices(pixel_count)
    rows_per_chunk = max(_CHUNK_VALUE_COUNT // math.prod(features.shape[1:]), 1)
    rows_by_site = np.split(context.row_indices, np.cumsum(context.row_counts)[:-1])
    for site_index, site_rows in enumerate(map(np.sort, rows_by_site)):
        for start in range(0, len(site_rows), rows_per_chunk):
            row_indices = site_rows[start : start + rows_per_chunk]
            values = features[row_indices].reshape(len(row_indices), -1).take(columns, axis=1)
            weights = context.site_data.patient_weights[row_indices]
            yield site_index, values.astype(np.float32, copy=False), weights

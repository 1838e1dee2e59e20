"""A site's comparison of its table's numeric columns with the consortium's usual ranges.

A wrong unit multiplies a column by a constant, so a range bounds log2 |value|. Zeros are ignored:
no unit changes them, and they often mean "not measured". Each column has two ranges, which differ
only if the sites divide evenly, as two sites do.

The site names the columns locally. It sends only the margin by which the patients beyond one end
of a range outnumber the others, in its worst column. One patient changes that maximum by at most 1,
however many columns there are.
"""

import math

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.models import scaling
from fedmend.site.site_data import SiteData
from fedmend.site.task_context import TaskContext
from fedmend.study.data_spec import DataSpec
from fedmend.study.tasks import Field, Fields, Mechanism

RANGES_KEY = "feature_ranges"
"""The (2, columns, 2) array of an Assess task: each range's lower and upper bound by column."""
MARGIN_FIELD = "range_margin"
MIN_MARGIN = 10
"""The smallest margin, in patients, that raises a data question."""
UNBOUNDED = (-200.0, 200.0)
"""The range of a column about which too little is known. It contains every float32."""
MAGNITUDE_PREFIX = "magnitude"
_MAX_CODE = 10
"""Whole numbers up to this may be codes or grades, whose ratios say nothing about a unit."""


def get_column_indices(data_spec: DataSpec) -> dict[str, int]:
    """Return the input index of each numeric column by name. Only a table has any."""
    slices = data_spec.feature_slices
    return {name: slices[name].start for name in slices if name not in data_spec.categories}


def get_task_arrays(data_spec: DataSpec, ranges: Arrays) -> Arrays:
    """Return the state group `ranges` or, if it is empty, ranges that raise no question."""
    if not (column_count := len(get_column_indices(data_spec))):
        return {}
    return ranges or {RANGES_KEY: np.full((2, column_count, 2), UNBOUNDED, np.float32)}


def get_margin_fields(data_spec: DataSpec, budget_fraction: float | None = None) -> Fields:
    """Return the field of `compute_margins`. `budget_fraction` is None in a study without noise."""
    description = (
        "In the column farthest from the consortium's usual range, how many more patients are "
        "beyond one end of that range than are not. The column is not named."
    )
    if budget_fraction is None:
        field = Field((2,), "float64", description, support=MARGIN_FIELD)
    else:
        field = Field((2,), "float64", description, None, Mechanism(math.sqrt(2), budget_fraction))
    return {MARGIN_FIELD: field} if get_column_indices(data_spec) else {}


def compute_margins(context: TaskContext, data_spec: DataSpec) -> Arrays:
    """Return each site's largest margin against each range, (sites, 2) and at least 0."""
    if not (column_indices := get_column_indices(data_spec)):
        return {}
    site_data, ranges = context.site_data, context.task.arrays[RANGES_KEY]
    margins = [
        _compute_column_margins(site_data, row_indices, column_indices, ranges).max(1, initial=0)
        for row_indices in map(site_data.get_training_row_indices, context.site_indices[:, None])
    ]
    return {MARGIN_FIELD: np.stack(margins)}


def list_questions(data_spec: DataSpec, site_data: SiteData, task_arrays: Arrays) -> list[str]:
    """Describe each column of the one site in `site_data` that is far from a range.

    `task_arrays` are those of an Assess task. The text is exact, so it must stay at the site.
    """
    column_indices, ranges = get_column_indices(data_spec), task_arrays.get(RANGES_KEY)
    if ranges is None or ranges.shape != (2, len(column_indices), 2):
        return []
    row_indices = np.flatnonzero(~site_data.held_out)
    margins = _compute_column_margins(site_data, row_indices, column_indices, ranges)
    questions = []
    for position, (name, index) in enumerate(column_indices.items()):
        if margins[:, position].max() < MIN_MARGIN:
            continue
        values = site_data.features[row_indices, index]
        median = np.median(values[np.isfinite(_compute_log_magnitudes(values))])
        low, high = np.exp2(ranges[margins[:, position].argmax(), position].astype(float))
        is_tie = margins[:, position].min() < MIN_MARGIN
        questions.append(
            f"column {name!r} has a median of {median:.3g} here, but a magnitude of about "
            f"{_round_bound(low):g} to {_round_bound(high):g} at "
            + ("half of the sites, which may be the ones in error" if is_tie else "most sites")
        )
    return questions


def get_magnitude_fields(data_spec: DataSpec) -> Fields:
    """Return the fields of `compute_magnitude_statistics`, for a study without noise."""
    shape, support = (len(get_column_indices(data_spec)),), f"{MAGNITUDE_PREFIX}_rows"
    fields = {
        support: Field(shape, "int64", "For each numeric column, the nonzero values.", support),
        f"{MAGNITUDE_PREFIX}_mean": Field(shape, "float64", "Their mean logarithm.", support),
        f"{MAGNITUDE_PREFIX}_spread": Field(shape, "float64", "Its standard deviation.", support),
    }
    return fields if shape[0] else {}


def compute_magnitude_statistics(data_spec: DataSpec, features: Array, row_indices: Ints) -> Arrays:
    """Return each numeric column's count, mean and standard deviation of log2 |value|."""
    if not (indices := list(get_column_indices(data_spec).values())):
        return {}
    moments = scaling.compute_moments(
        features,
        row_indices,
        is_table=True,
        transform=lambda values: _compute_log_magnitudes(values[:, indices]),
    )
    return dict(zip(get_magnitude_fields(data_spec), moments, strict=True))


def _compute_column_margins(
    site_data: SiteData, row_indices: Ints, column_indices: dict[str, int], ranges: Floats
) -> Floats:
    """Return the (2, columns) patients beyond one end of `ranges`, less the others."""
    margins = np.zeros(ranges.shape[:2])
    row_indices = np.sort(row_indices)
    weights = site_data.patient_weights[row_indices]
    for position, index in enumerate(column_indices.values()):
        values = site_data.features[row_indices, index]
        logarithms = _compute_log_magnitudes(values)
        low, high = ranges[:, position].T[..., None]
        is_code = (np.abs(values) <= _MAX_CODE) & (values == values.round())
        is_comparable = ~is_code | (low > math.log2(_MAX_CODE)) | (high < 0)
        is_beyond = np.stack([logarithms < low, logarithms > high]) & is_comparable
        by_side = np.where(is_beyond, 1, -1) @ (weights * np.isfinite(logarithms))
        margins[:, position] = by_side.max(0)
    return margins


def _compute_log_magnitudes(values: Floats) -> Floats:
    """Return log2 |`values`|, which is not finite for a zero or a missing value."""
    with np.errstate(divide="ignore"):
        return np.log2(np.abs(values))


def _round_bound(value: float) -> float:
    return float(f"{value:.2g}")

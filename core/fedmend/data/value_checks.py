"""Notes on a table's values that suggest a data fault: gaps, gross outliers and missing codes."""

import re

import numpy as np

from fedmend.arrays import Bools, Floats
from fedmend.data.dataset import Dataset
from fedmend.data.load_context import LoadContext, quote_text

_OUTLIER_SPREADS = 20
"""A gross outlier is this many times the spread of a column's other values beyond them."""
_CODE_SPREADS = 1
"""The same for a value that looks like a missing code."""
_MISSING_CODE = re.compile(r"-?(999+|888+|777+)(\.9+)?|-99?|99")


def check_columns(context: LoadContext, dataset: Dataset) -> None:
    """Add to `context.notes` what is suspicious in each feature of the table `dataset`."""
    data_spec = context.spec.data
    for name, feature_slice in data_spec.feature_slices.items():
        values = np.array(dataset.features[:, feature_slice.start])
        missing_count = int(np.isnan(values).sum())
        if 2 * missing_count > len(values):
            context.notes.append(
                f"column {name!r} is missing in {missing_count:,} of {len(values):,} rows"
            )
        if name in data_spec.categories or missing_count == len(values):
            continue
        _check_outliers(context, name, values, dataset.ids)
        if bounds := (data_spec.ranges or {}).get(name):
            _check_range(context, name, values, bounds)
        if missing_count and "0" in data_spec.missing and np.nanmin(values) == np.nanmax(values):
            context.notes.append(
                f"column {name!r} has one value left, because `missing` erases 0 in every column; "
                "if 0 is a real value here, use `missing_by_column` instead"
            )


def _check_range(
    context: LoadContext, name: str, values: Floats, bounds: tuple[float, float]
) -> None:
    low, high = np.array(bounds, np.float32)
    if count := int(np.sum((values < low) | (values > high))):
        context.notes.append(
            f"column {name!r} is outside its plausible range, {low:g} to {high:g}, in {count:,} of "
            f"{len(values):,} rows, and its median is {np.nanmedian(values):g}; "
            "`units` or `missing` in the site's mapping may apply"
        )


def _check_outliers(context: LoadContext, name: str, values: Floats, ids: list[str]) -> None:
    distinct_values = np.unique(values[~np.isnan(values)])
    codes = [
        value
        for value in {distinct_values[0], distinct_values[-1]}
        if _MISSING_CODE.fullmatch(_format_number(value))
    ]
    other_values = values[~np.isnan(values) & ~np.isin(values, codes)]
    if len(other_values) < 3:
        return
    # Order statistics, so that even in a short column one extreme value sets neither bound.
    low, high = (
        np.quantile(other_values, 0.02, method="higher"),
        np.quantile(other_values, 0.98, method="lower"),
    )
    spread = float(high - low) or max(abs(float(high)), 1)
    distances = np.maximum(low - values, values - high) / spread
    # A code such as 99 or -9 is also a plausible measurement, unless it stands apart.
    is_code: Bools = np.isin(values, codes) & (distances > _CODE_SPREADS)
    if len(indices := np.flatnonzero(is_code | (distances > _OUTLIER_SPREADS))):
        index = indices[distances[indices].argmax()]
        context.notes.append(
            f"column {name!r} is far from its other values ({low:g} to {high:g}) in "
            f"{len(indices):,} of {len(values):,} rows, such as {_format_number(values[index])} in "
            f"sample {quote_text(ids[index])}; check for a missing code, a typing error or a unit"
        )
    if is_code.any() and name not in context.mapping.units:
        context.suggest_mapping(["missing"], {name: _format_number(values[is_code][0])})


def _format_number(value: np.floating) -> str:
    return np.format_float_positional(value, trim="-")

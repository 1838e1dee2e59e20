"""Conversion and validation of lists, arrays and data frames. pandas is never imported."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmend.arrays import Array, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.study.label_task import UNKNOWN

_MAX_LISTED_VALUES = 10


class ArgumentError(InvalidError, ValueError):
    """An argument is invalid. It is a ValueError too, as callers of scikit-learn expect."""


def get_column_names(values: object) -> list[Any] | None:
    """Return the columns of a data frame, or None if `values` has no names but 0, 1, 2, ..."""
    names = list(getattr(values, "column_names", None) or getattr(values, "columns", ()))
    return None if names == list(range(len(names))) else names


def to_floats(values: ArrayLike, name: str) -> Floats:
    """Return the argument `name` as floats, with NaN where missing. Floats are not copied."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":
            array = np.where(np.frompyfunc(is_missing, 1, 1)(array), np.nan, array)
        return array if array.dtype.kind == "f" else array.astype(np.float64, casting="unsafe")
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} must be an array of numbers: {error}") from None


def factorize_values(values: ArrayLike, name: str, row_count: int) -> tuple[list[Any], Ints]:
    """Return the sorted distinct `values`, and the (row_count,) index of each value among them.

    Raise ArgumentError, which names the argument `name`, if the shape differs or one is missing.
    """
    # Without `object`, NumPy would turn the NaN in a list of strings into "nan".
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.shape not in ((row_count,), (row_count, 1)):
        raise ArgumentError(f"{name} has shape {array.shape}; expected {row_count:,}, one per row")
    array = array.ravel()
    if array.dtype.kind in "iu" and row_count and 0 <= array.min() <= array.max() < row_count:
        is_present = np.bincount(array.astype(np.int64, copy=False)) > 0
        return np.flatnonzero(is_present).tolist(), (is_present.cumsum() - 1)[array]
    items = array.tolist()
    try:
        distinct = set(items)
        if any(map(is_missing, distinct)):
            row_index = next(index for index, item in enumerate(items) if is_missing(item))
            raise ArgumentError(f"{name}[{row_index}] is missing ({items[row_index]!r})")
        index_by_value = {value: index for index, value in enumerate(sorted(distinct))}
    except TypeError as error:
        raise ArgumentError(f"{name} must hold only numbers or only strings: {error}") from None
    indices = np.fromiter(map(index_by_value.__getitem__, items), np.int64, row_count)
    return list(index_by_value), indices


def read_findings(values: ArrayLike, name: str) -> Ints:
    """Return the (rows, labels) argument `name` as 0, 1 and `UNKNOWN`, which NaN also means."""
    findings = np.nan_to_num(to_floats(values, name), nan=UNKNOWN)
    is_invalid = ~np.isin(findings, (0, 1, UNKNOWN))
    reject_cells(is_invalid, findings, name, f"0 or 1, or {UNKNOWN} or NaN if it is unknown")
    return findings.astype(np.int64)


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, or pandas's NA or NaT."""
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas's NA has no truth value.
        return True


def format_value(value: object) -> str:
    """Return `value` as a CSV file would hold it. pandas makes 1.0 of 1 beside a missing value."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return str(value)


def format_values(values: Sequence[Hashable]) -> str:
    """List the first few `values` for an error message."""
    listed = ", ".join(map(repr, values[:_MAX_LISTED_VALUES]))
    return listed + (", ..." if len(values) > _MAX_LISTED_VALUES else "")


def reject_cells(is_invalid: Array, values: Array, name: str, expected: str) -> None:
    """Raise ArgumentError for the first cell of the argument `name` that `is_invalid` marks."""
    if is_invalid.any():
        cell = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        value = "NaN" if np.isnan(values[cell]) else values[cell]
        raise ArgumentError(f"{name}[{', '.join(map(str, cell))}] is {value}; expected {expected}")

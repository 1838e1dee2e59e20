"""Samples in memory, read by the same rules as a site's files."""

import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import ArrayLike

from fedmend.api.arguments import (
    ArgumentError,
    format_value,
    format_values,
    get_column_names,
    is_missing,
    reject_cells,
    to_floats,
)
from fedmend.arrays import Array, Floats
from fedmend.data import DataError, load_dataset
from fedmend.data.names import NameIndex
from fedmend.study.data_spec import DataSpec
from fedmend.study.spec import StudySpec

_MAX_INFERRED_CATEGORIES = 100
_WHITE_LEVEL = 255


def read_samples(
    spec: StudySpec,
    samples: ArrayLike,
    name: str,
    cache_directory: Path | None = None,
) -> Floats:
    """Return the argument `name` as unscaled (rows, *input_shape) features for `spec`.

    A table is a data frame, or an array with the study's columns in order. Other `samples` are an
    array of that shape already.
    """
    if spec.data.kind != "table":
        return _read_array(spec.data, samples, name)
    table = _to_table(spec.data, _get_columns(spec.data, samples, name))
    if not len(table):
        return np.empty((0, *spec.data.input_shape), np.float32)
    spec = spec.model_copy(update={"data": spec.data.model_copy(update={"id": None})})
    with TemporaryDirectory(prefix="fedmend-") as directory:
        pyarrow.parquet.write_table(table, path := Path(directory, "samples.parquet"))
        try:
            return load_dataset(
                spec, path, labelled=False, cache_directory=cache_directory
            ).features
        except DataError as error:
            raise ArgumentError("\n".join(f"{name}: {line}" for line in error.problems)) from None


def infer_data_settings(samples: Any, name: str, ignored_columns: list[Any]) -> dict[str, Any]:
    """Return a `[data]` table for `samples`. A data frame's non-numeric columns are categories."""
    if (columns := get_column_names(samples)) is None:
        if len(shape := to_floats(samples, name).shape) < 2:
            raise ArgumentError(f"{name} has shape {shape}; expected (rows, features)")
        return {"kind": "arrays", "shape": shape[1:]}
    features, categories = [], {}
    for column in (column for column in columns if column not in ignored_columns):
        if (values := _list_categories(samples[column], f"{name}[{column!r}]")) is None:
            features.append(str(column))
        elif len(values) > 1:  # A constant column says nothing.
            features.append(str(column))
            categories[str(column)] = values
    # The label is not among the columns, but a study requires a distinct name for it.
    return {"kind": "table", "features": features, "categories": categories, "label": "(label)"}


def _list_categories(column: Any, name: str) -> list[str] | None:
    """Return the sorted categories of `column`, or None if it holds numbers."""
    if (values := getattr(getattr(column, "dtype", None), "categories", None)) is None:
        array = np.asarray(column)
        if array.dtype.kind in "biuf":
            return None
        values = {value for value in array.tolist() if not is_missing(value)}
        if all(isinstance(value, int | float) for value in values):
            return None
    if len(values) > _MAX_INFERRED_CATEGORIES:
        raise ArgumentError(
            f"{name} is not numeric and has {len(values):,} distinct values; the limit is "
            f"{_MAX_INFERRED_CATEGORIES} categories, so convert it to numbers or drop it"
        )
    return sorted({format_value(value).strip() for value in values} - {""})


def _read_array(data: DataSpec, samples: ArrayLike, name: str) -> Floats:
    values = to_floats(samples, name)
    if values.ndim < 2 or _drop_unit_axes(values.shape[1:]) != _drop_unit_axes(data.input_shape):
        hint = "; give the path of the files instead" if data.encoder or data.backbone else ""
        raise ArgumentError(
            f"{name} has shape {values.shape}, but one row must be {list(data.input_shape)}{hint}"
        )
    is_pixels = data.kind == "images" and data.input_shape == data.shape
    if is_pixels and np.asarray(samples).dtype == np.uint8:
        values = values / _WHITE_LEVEL
    elif is_pixels:
        reject_cells((values < 0) | (values > 1), values, name, "a pixel from 0 to 1, or uint8")
    is_too_large = np.abs(values) > np.finfo(np.float32).max
    reject_cells(is_too_large, values, name, "a finite number, or NaN if it is missing")
    return values.astype(np.float32, copy=False).reshape(len(values), *data.input_shape)


def _drop_unit_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _list_study_columns(data: DataSpec) -> list[str]:
    return [*data.features, *filter(None, [data.text])]


def _get_columns(data: DataSpec, samples: Any, name: str) -> dict[str, Array]:
    if columns := list(samples) if isinstance(samples, Mapping) else get_column_names(samples):
        arrays = {str(column): np.asarray(samples[column]) for column in columns}
        shapes = {array.shape for array in arrays.values()}
        if len(arrays) < len(columns) or len(shapes) > 1 or len(shapes.pop()) != 1:
            raise ArgumentError(f"{name} must have columns of equal length, with distinct names")
        return arrays
    array = samples if isinstance(samples, np.ndarray) else np.asarray(samples, object)
    columns = _list_study_columns(data)
    if array.ndim not in (1, 2) or math.prod(array.shape[1:]) != len(columns):
        raise ArgumentError(
            f"{name} has shape {array.shape}; expected a data frame, or rows of the "
            f"{len(columns)} columns {format_values(columns)}"
        )
    return dict(zip(columns, array.reshape(-1, len(columns)).T, strict=True))


def _to_table(data: DataSpec, columns: dict[str, Array]) -> pa.Table:
    """Return the study's `columns` or, if one is missing, all: the reader then suggests a name."""
    study_columns = _list_study_columns(data)
    index = NameIndex(study_columns)
    used = {name: values for name, values in columns.items() if index.find_index(name) is not None}
    if len(used) >= len(study_columns):
        columns = used
    return pa.table({name: _to_cells(values) for name, values in columns.items()})


def _to_cells(values: Array) -> pa.Array:
    if values.dtype.kind in "biuf":
        return pa.array(values, from_pandas=True)
    texts = [None if is_missing(value) else format_value(value) for value in values.tolist()]
    return pa.array(texts, pa.string())

"""A validated, labelled data set, before it is partitioned among sites."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedmend.arrays import Array, Floats, Ints
from fedmend.errors import InvalidError, LimitError
from fedmend.study.label_task import UNKNOWN
from fedmend.study.spec import MAX_CLASSES, StudySpec


@dataclass(frozen=True)
class Samples:
    """`features` of shape (rows, *input_shape), and `labels` of shape (rows, *label_shape)."""

    features: Floats
    labels: Ints


@dataclass(frozen=True)
class Corpus:
    """The training and test samples of a scenario. Their labels are taken to be true."""

    classes: tuple[str, ...]
    train: Samples
    test: Samples | None
    given_labels: Ints | None = None
    """The training labels with their real errors, if the data records them."""
    row_sites: Array | None = None
    """The number or name of each training row's site, if the data records it."""
    study: StudySpec | None = None
    """The study file that describes the data, if there is one."""
    patients: Ints | None = None
    """Integers that are equal for the training rows of one patient, if the data has groups."""


def hash_arrays(arrays: Iterable[Array]) -> str:
    """Return the SHA-256 hex digest of the dtypes, shapes and values of `arrays`."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(repr((array.dtype, array.shape)).encode())
        hasher.update(np.ascontiguousarray(array).view(np.uint8).data)
    return hasher.hexdigest()


def validate_labels(labels: Array, row_count: int, source: str) -> Ints:
    """Return `labels` as int64: (row_count,) class indices, or (row_count, labels) of 0 and 1.

    Raise InvalidError, with `source` as the array's name, if the shape or a value is invalid.
    """
    if labels.ndim == 2 and len(labels) == row_count and labels.shape[1] > 1:
        return _validate_label_columns(labels, source)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise InvalidError(
            f"{source} has shape {labels.shape}; expected {row_count:,} labels, one per row"
        )
    labels = labels.ravel()
    if labels.dtype.kind not in "biuf":
        raise InvalidError(f"{source} holds {labels.dtype.name}; number the classes from 0")
    if len(invalid_rows := np.flatnonzero(~(labels >= 0) | (labels != np.round(labels)))):
        row_index = invalid_rows[0]
        raise InvalidError(
            f"{source}[{row_index}] is {labels[row_index]}; number the classes from 0"
        )
    if labels.max(initial=0) >= MAX_CLASSES:
        raise LimitError(f"{source} holds {labels.max()}; the limit is {MAX_CLASSES:,} classes")
    return labels.astype(np.int64)


def _validate_label_columns(labels: Array, source: str) -> Ints:
    if labels.shape[1] > MAX_CLASSES:
        raise LimitError(f"{source} has {labels.shape[1]:,} labels; the limit is {MAX_CLASSES:,}")
    if labels.dtype.kind == "f":
        labels = np.where(np.isnan(labels), UNKNOWN, labels)
    if len(invalid_cells := np.argwhere(~np.isin(labels, (0, 1, UNKNOWN)))):
        row_index, column = invalid_cells[0]
        raise InvalidError(
            f"{source}[{row_index}, {column}] is {labels[row_index, column]}; with a column for "
            f"each label, expected 0, 1, or {UNKNOWN} for unknown"
        )
    return labels.astype(np.int64)


def make_class_names(*label_arrays: Ints) -> tuple[str, ...]:
    """Return "0", "1", ... up to the highest class index, or label, in `label_arrays`."""
    if label_arrays[0].ndim > 1:
        return tuple(map(str, range(label_arrays[0].shape[1])))
    highest_index = max(int(labels.max(initial=0)) for labels in label_arrays)
    return tuple(map(str, range(highest_index + 1)))

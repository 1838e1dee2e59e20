"""`rank_labels`: the order in which to review labels, given any model's probabilities."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedmend.api.arguments import (
    ArgumentError,
    factorize_values,
    format_value,
    format_values,
    get_column_names,
    read_findings,
    reject_cells,
    to_floats,
)
from fedmend.arrays import Floats, Ints
from fedmend.site.label_posterior import compute_label_posterior
from fedmend.study.classes import VALUE_EXPONENT, estimate_prevalence
from fedmend.study.label_task import UNKNOWN

_SUM_TOLERANCE = 0.02
"""How far a row's sum may be from 1. It admits probabilities that were rounded in a file."""


def rank_labels(
    labels: ArrayLike,
    probabilities: ArrayLike,
    *,
    sites: ArrayLike | None = None,
    classes: Iterable[Any] | None = None,
    error_values: Mapping[Any, float] | None = None,
) -> Ints:
    """Return all row indices, the most worth reviewing first.

    A review's worth is the probability that the label is wrong, times the value of an error in its
    true class. Arguments are matched by position, and a data frame's index is ignored.

    Args:
        labels: (rows,) class indices or names. For several findings per row, (rows, classes) of 0
            and 1, with NaN or -1 where a finding is unknown.
        probabilities: (rows, classes), from a model that did not train on the row. With two
            classes, the second one's (rows,) probabilities are enough.
        sites: (rows,) the hospital or annotator of each label. Each gets its own error rates.
        classes: The class of each column. By default, a data frame's column names, or else the
            column indices, or else the sorted distinct labels, as in scikit-learn.
        error_values: The value of an error by its true class, and 1 for classes not listed. By
            default it is 1 / √prevalence. Pass {} to find the most errors of any kind.

    Raises:
        ValueError: A shape or value is invalid, or a label has no column. It is also a
            `fedmend.errors.InvalidError`.
    """
    values = _read_probabilities(probabilities)
    row_count = len(values)
    site_indices = None if sites is None else factorize_values(sites, "sites", row_count)[1]
    if values.ndim == 2 and values.shape[1] > 1 and np.shape(labels) == values.shape:
        names = _get_class_names(classes, get_column_names(labels), values.shape[1])
        _check_column_order(names, get_column_names(probabilities))
        priority = _rank_findings(labels, values, site_indices, names, error_values)
    else:
        values = _to_distributions(values)
        distinct_labels, label_indices = factorize_values(labels, "labels", row_count)
        if not row_count:
            return np.zeros(0, np.int64)
        if classes is None:
            classes = _infer_classes(distinct_labels, get_column_names(probabilities), values)
        names = _get_class_names(classes, None, values.shape[1])
        column_indices = _find_columns(distinct_labels, names, "labels")[label_indices]
        class_values = _get_class_values(error_values, names)
        priority = _compute_priority(column_indices, values, site_indices, class_values)
    return _argsort_stably(-priority)


def _argsort_stably(keys: Floats) -> Ints:
    """Return `np.argsort(keys, kind="stable")` by two vectorized sorts, which is thrice as fast."""
    order = np.argsort(keys)
    sorted_keys = keys[order]
    offsets = len(keys) * (sorted_keys != np.roll(sorted_keys, 1)).cumsum()
    return np.sort(offsets + order) - offsets


def _compute_priority(
    labels: Ints, probabilities: Floats, site_indices: Ints | None, class_values: Floats | None
) -> Floats:
    if class_values is None:
        label_counts = np.bincount(labels, minlength=probabilities.shape[1])
        prevalence = estimate_prevalence(label_counts[None])
        class_values = (prevalence / prevalence.max()) ** -VALUE_EXPONENT
    posterior = compute_label_posterior(labels, probabilities, site_indices)
    return posterior.compute_priority(class_values)


def _rank_findings(
    labels: ArrayLike,
    probabilities: Floats,
    site_indices: Ints | None,
    names: list[Any],
    error_values: Mapping[Any, float] | None,
) -> Floats:
    """Return each row's priority when every column is a problem of two classes."""
    findings = read_findings(labels, "labels")
    is_known = findings != UNKNOWN
    missed_values = _get_class_values(error_values, names)
    priority = np.full(len(findings), -np.inf)
    for column in np.flatnonzero(is_known.any(0)):
        rows = np.flatnonzero(is_known[:, column])
        column_priority = _compute_priority(
            findings[rows, column],
            _to_distributions(probabilities[rows, column]),
            None if site_indices is None else site_indices[rows],
            None if missed_values is None else np.array([1, missed_values[column]]),
        )
        priority[rows] = np.logaddexp(priority[rows], column_priority)
    return priority


def _read_probabilities(probabilities: ArrayLike) -> Floats:
    values = to_floats(probabilities, "probabilities")
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise ArgumentError(f"probabilities has shape {values.shape}; expected (rows, classes)")
    max_value = 1 + 1e-6
    if not (values.min(initial=0) >= 0 and values.max(initial=0) <= max_value):
        is_valid = (values >= 0) & (values <= max_value)
        reject_cells(~is_valid, values, "probabilities", "a probability from 0 to 1")
    return values


def _to_distributions(values: Floats) -> Floats:
    """Return (rows, classes) probabilities, after checking that each row sums to 1."""
    if values.ndim == 1:
        return np.column_stack([1 - values.clip(max=1), values])
    sums = np.einsum("rc->r", values, dtype=np.promote_types(values.dtype, np.float32))
    if len(invalid_rows := np.flatnonzero(np.abs(sums - 1) > _SUM_TOLERANCE)):
        raise ArgumentError(
            f"each row of probabilities must sum to 1, but row {invalid_rows[0]} sums to "
            f"{sums[invalid_rows[0]]:.4g} ({len(invalid_rows):,} such rows); give a column for "
            "every class"
        )
    if values.shape[1] == 1:
        raise ArgumentError("probabilities has 1 column; expected one for each class")
    return values


def _infer_classes(labels: list[Any], columns: list[Any] | None, values: Floats) -> list[Any]:
    """Return the class of each column of `values`, given the sorted distinct `labels`."""
    class_count = values.shape[1]
    are_numbers = not isinstance(labels[0], str | bytes)
    if columns and (not are_numbers or _index_names(columns).keys() & map(format_value, labels)):
        return columns
    if len(labels) == class_count and 0 not in labels:
        return labels
    if are_numbers:
        return list(range(class_count))
    raise ArgumentError(
        f"labels has {len(labels)} classes ({format_values(labels)}), but probabilities has "
        f"{class_count} columns; give a column for every class, and name them with `classes`"
    )


def _get_class_names(
    classes: Iterable[Any] | None, columns: list[Any] | None, class_count: int
) -> list[Any]:
    names = (columns or list(range(class_count))) if classes is None else list(classes)
    if not len(names) == len(set(map(format_value, names))) == class_count:
        raise ArgumentError(
            f"expected {class_count} distinct classes, one for each column of probabilities, "
            f"got {format_values(names)}"
        )
    return names


def _check_column_order(names: list[Any], columns: list[Any] | None) -> None:
    index_by_name = _index_names(columns or [])
    for index, name in enumerate(names):
        if (found_index := index_by_name.get(format_value(name), index)) != index:
            raise ArgumentError(
                f"{name!r} is column {index} of labels, but column {found_index} of probabilities"
            )


def _index_names(names: list[Any]) -> dict[str, int]:
    """Map each name to its index, and also CLASS for a name such as "p_CLASS" or "p(CLASS)"."""
    indices = {format_value(name): index for index, name in enumerate(names)}
    matches = filter(None, (re.fullmatch(r"p_(.+)|p\((.+)\)", name) for name in indices))
    return {match[1] or match[2]: indices[match[0]] for match in matches} | indices


def _find_columns(classes: list[Any], names: list[Any], argument: str) -> Ints:
    """Return the index in `names` of each of `classes`, which come from `argument`."""
    index_by_name = {name: index for index, name in enumerate(names)} | _index_names(names)
    indices = [index_by_name.get(name, index_by_name.get(format_value(name))) for name in classes]
    if None in indices:
        raise ArgumentError(
            f"{argument} has the class {classes[indices.index(None)]!r}, which has no column in "
            f"probabilities; the columns are {format_values(names)}, unless `classes` renames them"
        )
    return np.array(indices, np.int64)


def _get_class_values(error_values: Mapping[Any, float] | None, names: list[Any]) -> Floats | None:
    if error_values is None:
        return None
    for name, value in error_values.items():
        if not 1e-3 <= value <= 1e3:
            raise ArgumentError(f"error_values[{name!r}] is {value}; expected 0.001 to 1,000")
    values = np.ones(len(names))
    values[_find_columns(list(error_values), names, "error_values")] = list(error_values.values())
    return values

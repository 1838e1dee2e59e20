"""The labelled rows of several sites, from a caller's arrays or data frames."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fedmend.api.arguments import (
    ArgumentError,
    factorize_values,
    format_value,
    get_column_names,
    read_findings,
)
from fedmend.api.samples import infer_data_settings, read_samples
from fedmend.arrays import Floats, Ints
from fedmend.study.spec import StudySpec


@dataclass(frozen=True)
class LabelledRows:
    """Validated rows, in the caller's order."""

    spec: StudySpec
    """A study of these rows' task, classes and columns, with no review stages."""
    classes: list[Any]
    """The caller's value for each of `spec.classes`."""
    features: Floats
    labels: Ints
    sites: list[Any]
    """The sorted distinct sites. It is empty if the caller gave none."""
    site_indices: Ints
    patients: Ints | None
    given_labels: Ints | None
    """A second set of labels, with the classes of `labels`."""

    @classmethod
    def from_arguments(
        cls,
        names: tuple[str, str],
        samples: Any,
        labels: ArrayLike | str,
        sites: ArrayLike | str | None,
        groups: ArrayLike | str | None,
        given_labels: ArrayLike | str | None = None,
    ) -> Self:
        """Read `samples`. A string stands for one of its columns, which is then not a feature.

        `names` are the caller's names for `samples` and `labels`, for error messages.
        """
        samples_name, labels_name = names
        arguments = labels, sites, groups, given_labels
        label_values, site_values, group_values, given_values = (
            _get_column(samples, samples_name, value) if isinstance(value, str) else value
            for value in arguments
        )
        other_columns = [value for value in arguments if isinstance(value, str)]
        data = infer_data_settings(samples, samples_name, other_columns)
        row_count = len(samples)
        classes, label_indices = _index_labels(label_values, labels_name, row_count)
        settings = {
            "task": "multilabel" if label_indices.ndim > 1 else "multiclass",
            "classes": list(map(format_value, classes)),
            "data": data | {"holdout": 0},
            "budget": {"stages": 0},
        }
        spec = StudySpec.from_dict(settings, f"{samples_name} and {labels_name}")
        distinct_sites: list[Any] = []
        site_indices, patients = np.zeros(row_count, np.int64), None
        if site_values is not None:
            distinct_sites, site_indices = factorize_values(site_values, "sites", row_count)
        if group_values is not None:
            # As in a study, equal ids at different sites are different patients.
            group_indices = factorize_values(group_values, "groups", row_count)[1]
            patients = site_indices * row_count + group_indices
        return cls(
            spec,
            classes,
            read_samples(spec, samples, samples_name),
            label_indices,
            distinct_sites,
            site_indices,
            patients,
            None if given_values is None else _index_like(given_values, classes, label_indices),
        )


def _get_column(samples: Any, name: str, column: str) -> Any:
    if column not in (get_column_names(samples) or ()):
        raise ArgumentError(f"{name} has no column {column!r}")
    return samples[column]


def _index_labels(labels: Any, name: str, row_count: int) -> tuple[list[Any], Ints]:
    """Return the classes, and (rows,) indices into them or (rows, classes) findings."""
    if len(shape := np.shape(labels)) == 2 and shape[0] == row_count and shape[1] > 1:
        return get_column_names(labels) or list(range(shape[1])), read_findings(labels, name)
    classes, indices = factorize_values(labels, name, row_count)
    if len(classes) < 2:
        raise ArgumentError(f"{name} needs at least 2 classes, got {classes}")
    if getattr(dtype := getattr(labels, "dtype", None), "ordered", False):  # pandas's Categorical.
        ordered = [value for value in dtype.categories if value in classes]  # type: ignore[union-attr]
        return ordered, np.array([ordered.index(value) for value in classes])[indices]
    return classes, indices


def _index_like(given_labels: Any, classes: list[Any], labels: Ints) -> Ints:
    """Index `given_labels` by the `classes` of the true `labels`."""
    if labels.ndim > 1:
        given_classes, findings = _index_labels(given_labels, "given_labels", len(labels))
        if findings.shape != labels.shape or (
            given_classes != classes and {*given_classes} & {*classes}
        ):
            raise ArgumentError("given_labels must have the columns of labels, in the same order")
        return findings
    given_classes, indices = factorize_values(given_labels, "given_labels", len(labels))
    if unknown_classes := [value for value in given_classes if value not in classes]:
        raise ArgumentError(f"given_labels has the class {unknown_classes[0]!r}; labels does not")
    return np.array([classes.index(value) for value in given_classes])[indices]

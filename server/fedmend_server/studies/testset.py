"""Validation of the trusted test set that an operator uploads with a study."""

import numpy as np

from fedmend.arrays import Array, Arrays
from fedmend.errors import InvalidError
from fedmend.study.label_task import UNKNOWN, LabelTask
from fedmend.study.spec import StudySpec


def validate_test_set(spec: StudySpec, arrays: Arrays) -> None:
    """Raise InvalidError unless `arrays` is a valid test set for `spec`.

    It must be empty if `spec.data.test` is unset. Otherwise it must hold "features", of shape
    (rows, *input_shape) and without infinities, and int64 "labels" of shape (rows, *label_shape).
    It may hold "patients", an int64 patient index from 0 for each row.
    """
    if bool(arrays) != bool(spec.data.test):
        raise InvalidError("a test set is sent if, and only if, the study file has `data.test`")
    if not arrays:
        return
    if arrays.keys() - {"patients"} != {"features", "labels"}:
        raise InvalidError(
            "a test set holds exactly the arrays `features` and `labels`, and optionally `patients`"
        )
    features, labels = arrays["features"], arrays["labels"]
    _validate_labels(spec.label_task, labels)
    expected_shape = (len(labels), *spec.data.input_shape)
    if features.shape != expected_shape:
        raise InvalidError(
            f"the test set's features are {[*features.shape]}, not {[*expected_shape]}"
        )
    if np.isinf(features).any():
        raise InvalidError("the test set's features hold infinity")
    patients = arrays.get("patients")
    if patients is not None and not (
        (patients.dtype, patients.shape) == (labels.dtype, labels.shape[:1])
        and 0 <= patients.min() <= patients.max() < len(labels)
    ):
        raise InvalidError(
            f"the test set's patients must be {len(labels)} int64 indices from 0 to "
            f"{len(labels) - 1}, got {patients.dtype} of shape {[*patients.shape]}"
        )


def _validate_labels(task: LabelTask, labels: Array) -> None:
    has_rows = labels.ndim and len(labels)
    if labels.dtype != np.int64 or not has_rows or labels.shape[1:] != task.label_shape:
        raise InvalidError(
            f"the test set's labels must be int64 of shape "
            f"[{', '.join(map(str, ('rows', *task.label_shape)))}] with at least one row, "
            f"got {labels.dtype} of shape {[*labels.shape]}"
        )
    min_label, max_label = UNKNOWN if task.label_shape else 0, task.class_count - 1
    if labels.min() < min_label or labels.max() > max_label:
        raise InvalidError(
            f"the test set's labels must be from {min_label} to {max_label}, "
            f"got {labels.min()} to {labels.max()}"
        )
    if labels.max() == UNKNOWN:
        raise InvalidError(f"all the test set's labels are {UNKNOWN}, which means unknown")

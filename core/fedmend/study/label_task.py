"""What a row's label is, and what a model's outputs mean: the study file's `task`.

A label has the shape `label_shape`, and each of its entries is one of `class_count` classes. Arrays
of labels are (rows, *label_shape), and log probabilities are (rows, *label_shape, class_count), so
code that works along the last axis serves every task. Nothing here imports torch until it is used.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
lazy import torch
lazy from torch import Tensor
lazy from torch.nn import functional

from fedmend.arrays import Array, Bools, Floats, Ints
from fedmend.names import normalize_name

UNKNOWN = -1
"""An entry of a label that is blank or uncertain. It is left out of every loss and count."""
_MIN_RELATIVE_LOGIT = -20
"""The floor on a logit minus its row's maximum. It avoids denormals, which are 100 times slower."""


@dataclass(frozen=True)
class LabelTask(ABC):
    """A kind of prediction problem. A network has one output for each of `classes`."""

    classes: tuple[str, ...]
    is_ordered: ClassVar[bool] = False

    @property
    @abstractmethod
    def label_shape(self) -> tuple[int, ...]:
        """The shape of one row's label."""

    @property
    @abstractmethod
    def class_count(self) -> int:
        """The number of values that one entry of a label can have."""

    # Labels.

    @abstractmethod
    def format_label(self, label: ArrayLike) -> str:
        """Return one row's `label` as the text that sites store, which names its classes."""

    @abstractmethod
    def parse_label(self, text: str) -> Ints:
        """Invert `format_label`. A class that this task lacks gives `UNKNOWN`."""

    def describe_label(self, text: str) -> str:
        """Return the result of `format_label` in words for a reviewer."""
        return text

    def find_changes(self, old_labels: Array, new_labels: Array) -> Bools:
        """Mask the entries that were wrong. Supplying an `UNKNOWN` one is not a change."""
        is_known = (old_labels != UNKNOWN) & (new_labels != UNKNOWN)
        return np.asarray(is_known & (old_labels != new_labels))

    def find_changed_rows(self, old_labels: Array, new_labels: Array) -> Bools:
        """Return the (rows,) mask of rows in which `find_changes` marks any entry."""
        changes = self.find_changes(old_labels, new_labels)
        return np.asarray(changes.any(tuple(range(1, changes.ndim))))

    @abstractmethod
    def count_by_class(self, mask: Bools, labels: Ints) -> Ints:
        """Count the entries in `mask` for each of `classes`. Both are (rows, *label_shape)."""

    # Reviews, each of which reads one row.

    @property
    @abstractmethod
    def review_classes(self) -> tuple[str, ...]:
        """The groups of rows by which evidence, grants and tallies are split."""

    @abstractmethod
    def get_review_classes(self, labels: Ints) -> Ints:
        """Return each row's (rows,) index into `review_classes`."""

    @cached_property
    def distances(self) -> Floats:
        """(class_count, class_count) factors on the value of correcting one class to another."""
        return 1 - np.eye(self.class_count)

    # The model's outputs. Logits have one column for each of `classes`.

    @abstractmethod
    def to_log_probabilities(self, logits: Tensor) -> Tensor:
        """Convert (rows, classes) `logits` to (rows, *label_shape, class_count)."""

    @abstractmethod
    def to_probabilities(self, logits: Floats) -> Floats:
        """Like `to_log_probabilities`, but in NumPy and without the logarithm."""

    @abstractmethod
    def to_logits(self, log_probabilities: Array) -> Floats:
        """Return (..., classes) logits that give `log_probabilities`."""

    @abstractmethod
    def select_outputs(self, values: Array) -> Array:
        """Return the (..., classes) entries of (..., *label_shape, class_count) `values`.

        For probabilities, these are the probability of each of `classes`.
        """

    @abstractmethod
    def expand_outputs(self, probabilities: Array) -> Array:
        """Invert `select_outputs`, for (rows, classes) `probabilities`."""

    @abstractmethod
    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the (rows,) cross-entropy of (rows, classes) `logits`, in nats."""

    @abstractmethod
    def compute_residuals(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the gradient of `compute_losses` at (..., classes, rows) `logits`."""


class MulticlassTask(LabelTask):
    """Each row has exactly one of `classes`."""

    @property
    def label_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def class_count(self) -> int:
        return len(self.classes)

    def format_label(self, label: ArrayLike) -> str:
        return self.classes[int(np.asarray(label))]

    def parse_label(self, text: str) -> Ints:
        return np.array(self._index_by_name.get(normalize_name(text), UNKNOWN))

    def count_by_class(self, mask: Bools, labels: Ints) -> Ints:
        return np.bincount(labels[mask], minlength=len(self.classes))

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {normalize_name(name): index for index, name in enumerate(self.classes)}

    @property
    def review_classes(self) -> tuple[str, ...]:
        return self.classes

    def get_review_classes(self, labels: Ints) -> Ints:
        return labels

    def to_log_probabilities(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def to_probabilities(self, logits: Floats) -> Floats:
        odds = np.exp(np.maximum(logits - logits.max(1, keepdims=True), _MIN_RELATIVE_LOGIT))
        odds /= odds.sum(1, keepdims=True)
        return np.asarray(odds)

    def to_logits(self, log_probabilities: Array) -> Floats:
        return log_probabilities

    def select_outputs(self, values: Array) -> Array:
        return values

    def expand_outputs(self, probabilities: Array) -> Array:
        return probabilities

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")

    def compute_residuals(self, logits: Tensor, labels: Tensor) -> Tensor:
        residuals = logits.softmax(-2)
        residuals[..., labels, torch.arange(len(labels))] -= 1
        return residuals


class OrdinalTask(MulticlassTask):
    """`classes` are in ascending order, so a wrong one matters by its distance."""

    is_ordered = True

    @cached_property
    def distances(self) -> Floats:
        grades = np.arange(self.class_count, dtype=np.float64)
        return np.asarray(np.abs(grades[:, None] - grades))


class MultilabelTask(LabelTask):
    """Each of `classes` is absent (0) from a row, present (1), or `UNKNOWN`."""

    @property
    def label_shape(self) -> tuple[int, ...]:
        return (len(self.classes),)

    @property
    def class_count(self) -> int:
        return 2

    def format_label(self, label: ArrayLike) -> str:
        entries = zip(self.classes, np.asarray(label, np.int64).tolist(), strict=True)
        known = {name: value for name, value in entries if value != UNKNOWN}
        return json.dumps(known, ensure_ascii=False, separators=(",", ":"))

    def parse_label(self, text: str) -> Ints:
        values = {normalize_name(name): value for name, value in json.loads(text).items()}
        return np.array([values.get(normalize_name(name), UNKNOWN) for name in self.classes])

    def describe_label(self, text: str) -> str:
        return ", ".join(name for name, value in json.loads(text).items() if value) or "none"

    def count_by_class(self, mask: Bools, labels: Ints) -> Ints:
        return np.asarray(mask.sum(0))

    @property
    def review_classes(self) -> tuple[str, ...]:
        return "no finding", "some finding"

    def get_review_classes(self, labels: Ints) -> Ints:
        return np.asarray((labels == 1).any(1), np.int64)

    def to_log_probabilities(self, logits: Tensor) -> Tensor:
        return functional.logsigmoid(torch.stack([-logits, logits], 2))

    def to_probabilities(self, logits: Floats) -> Floats:
        signed = np.stack([logits, -logits], 2).clip(_MIN_RELATIVE_LOGIT, -_MIN_RELATIVE_LOGIT)
        return np.asarray(1 / (1 + np.exp(signed)))

    def to_logits(self, log_probabilities: Array) -> Floats:
        return np.asarray(log_probabilities[..., 1] - log_probabilities[..., 0])

    def select_outputs(self, values: Array) -> Array:
        return values[..., 1]

    def expand_outputs(self, probabilities: Array) -> Array:
        return np.stack([1 - probabilities, probabilities], -1)

    def compute_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.softplus(torch.where(labels == 1, -logits, logits))
        return (losses * (labels != UNKNOWN)).sum(-1)

    def compute_residuals(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.sigmoid() - labels.mT) * (labels.mT != UNKNOWN)


LABEL_TASKS: dict[str, type[LabelTask]] = {
    "multiclass": MulticlassTask,
    "ordinal": OrdinalTask,
    "multilabel": MultilabelTask,
}
"""By the value of the study file's `task`."""

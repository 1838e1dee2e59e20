"""The evaluation of a model. `fedmend.evaluation` computes it. Field names are a stored format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

CONFIDENCE = 0.95
MEASURE_TITLES = {
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "accuracy": "Accuracy",
    "weighted_kappa": "Weighted kappa",
    "brier": "Brier score",
    "mean_risk": "Mean risk",
}
"""The title of each key of `Metrics.measures`, in display order."""
MAX_BALANCED_RATIO = 2.0
"""Classes count as balanced if the largest is at most this multiple of the mean class size."""


class Estimate(NamedTuple):
    """A value with its `CONFIDENCE` interval."""

    value: float
    low: float
    high: float


class CalibrationPoint(NamedTuple):
    """The mean `predicted` probability of some `rows`, and the `observed` frequency among them."""

    predicted: float
    observed: float
    low: float
    high: float
    rows: float


@dataclass(frozen=True)
class SiteMetrics:
    """The evaluation on one site's held-out rows."""

    rows: int
    version: int
    """Equal in two stages only if the site's held-out rows and their labels are the same. It is 0
    in a private study, whose sites do not report it."""
    measures: dict[str, Estimate]


@dataclass(frozen=True)
class Metrics:
    """The evaluation of one stage's model. Format version 1 has only the fields with no default."""

    stage: int
    """The number of review stages completed before the model was trained."""
    rows: int
    accuracy: float
    balanced_accuracy: float | None
    """The mean recall of the classes that could be measured."""
    recall: tuple[float | None, ...]
    trusted: bool
    """True on the coordinator's test file; false on sites' held-out rows."""
    measures: dict[str, Estimate] = field(default_factory=dict)
    """By key of `MEASURE_TITLES`, omitting those that do not apply or have too few rows."""
    positive_class: int | None = None
    threshold: float | None = None
    """With two classes, the model predicts `positive_class` from this probability of it upward."""
    prevalence: float | None = None
    """The fraction of the rows whose label is `positive_class`."""
    constant_accuracy: float | None = None
    """The accuracy of always predicting the most frequent class."""
    constant_brier: float | None = None
    """The Brier score of always predicting the class frequencies."""
    roc: tuple[tuple[float, float], ...] = ()
    """Points of (false positive rate, sensitivity)."""
    calibration: tuple[CalibrationPoint, ...] = ()
    sites: dict[str, SiteMetrics] = field(default_factory=dict)
    checked: Metrics | None = None
    """The evaluation on the held-out rows that have been reviewed, with their reviewed labels."""
    version: int | None = None
    """A checksum of the trusted test rows."""
    labels: dict[str, Metrics] = field(default_factory=dict)
    """In a multi-label study, each label that has rows, evaluated as a two-class problem. The
    other fields then hold means over these, and `recall` has each label's sensitivity."""

    @property
    def headline(self) -> str:
        """The key of `MEASURE_TITLES` that best summarizes this task."""
        if self.labels and "auroc" in self.measures:
            return "auroc"
        if "weighted_kappa" in self.measures:
            return "weighted_kappa"
        return select_headline(
            len(self.recall), self.constant_accuracy, has_auroc="auroc" in self.measures
        )

    def get_value(self, name: str) -> float | None:
        """Return the value of the measure `name`, or None if it was not measured."""
        if name in self.measures:
            return self.measures[name].value
        return {"accuracy": self.accuracy, "balanced_accuracy": self.balanced_accuracy}.get(name)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Metrics:
        """Parse `values`, the JSON form of `dataclasses.asdict` in this or an earlier release."""
        return _get_adapter().validate_python(values)


def select_headline(class_count: int, constant_accuracy: float | None, *, has_auroc: bool) -> str:
    """Return the key of `MEASURE_TITLES` to display first for a task with `class_count` classes."""
    if class_count == 2 and has_auroc:
        return "auroc"
    is_balanced = (constant_accuracy or 0) * class_count <= MAX_BALANCED_RATIO
    return "accuracy" if is_balanced else "balanced_accuracy"


@cache
def _get_adapter() -> TypeAdapter[Metrics]:
    return TypeAdapter(Metrics)

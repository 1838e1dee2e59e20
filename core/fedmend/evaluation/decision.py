"""The rule that turns a two-class model's probabilities into a class."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.study.label_task import LabelTask
from fedmend.study.spec import StudySpec

RULE_KEYS = ("positive_class", "threshold")
"""The arrays, with a value for each entry of a label, that store rules beside the weights."""
MAX_RARE_PREVALENCE = 0.4
"""Below this prevalence, the first of two classes is the positive one by default."""


@dataclass(frozen=True)
class DecisionRule:
    """Predicts the class index `positive_class` if its probability is at least `threshold`."""

    positive_class: int
    threshold: float

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self | None:
        """Return the rule that `to_arrays` added to `arrays`, or None if they have none."""
        if "threshold" not in arrays:
            return None
        return cls(int(arrays["positive_class"][0]), float(arrays["threshold"][0]))

    def to_arrays(self) -> Arrays:
        """Return the arrays named by `RULE_KEYS`."""
        return {
            "positive_class": np.array([self.positive_class], np.int64),
            "threshold": np.array([self.threshold], np.float64),
        }


def get_rules(task: LabelTask, arrays: Arrays) -> list[DecisionRule | None]:
    """Return the rule of the model `arrays` for each entry of a label; None above two classes.

    A two-class model of format version 1 has no rule, and predicts the more probable class.
    """
    if task.class_count > 2:
        return [None]
    if "threshold" not in arrays:
        return [DecisionRule(1, 0.5)]
    classes, thresholds = (arrays[key].tolist() for key in RULE_KEYS)
    return [*map(DecisionRule, classes, thresholds, strict=True)]


def pack_rules(rules: Iterable[DecisionRule | None]) -> Arrays:
    """Return the arrays from which `get_rules` gives `rules`."""
    parts = [rule.to_arrays() for rule in rules if rule]
    return {key: np.concatenate([part[key] for part in parts]) for key in RULE_KEYS if parts}


def create_rule_arrays(spec: StudySpec, prevalence: Floats, previous_model: Arrays) -> Arrays:
    """Return the rules that maximize a calibrated model's balanced accuracy, with two classes.

    A threshold is the positive class's entry in the (*label_shape, classes) `prevalence`. For a
    single label, that class is the one that `spec` names, or else that of `previous_model`, or else
    the second one unless the first is clearly rarer.
    """
    if spec.label_task.label_shape:
        return pack_rules(DecisionRule(1, threshold) for threshold in prevalence[:, 1].tolist())
    if len(spec.classes) > 2:
        return {}
    if spec.evaluation.positive_class:
        positive_class = spec.classes.index(spec.evaluation.positive_class)
    elif previous_rule := DecisionRule.from_arrays(previous_model):
        positive_class = previous_rule.positive_class
    else:
        positive_class = int(prevalence[0] >= MAX_RARE_PREVALENCE)
    return DecisionRule(positive_class, float(prevalence[positive_class])).to_arrays()


def predict_labels(task: LabelTask, probabilities: Array, arrays: Arrays) -> Ints:
    """Return the (rows, *label_shape) labels for the (rows, classes) `probabilities` of a model.

    `arrays` are the model's, and hold its rules.
    """
    entries = zip(np.ndindex(task.label_shape), get_rules(task, arrays), strict=True)
    probabilities = task.expand_outputs(probabilities)
    labels = [predict_classes(probabilities[:, *index], rule) for index, rule in entries]
    return np.stack(labels, 1).reshape(len(probabilities), *task.label_shape)


def predict_classes(probabilities: Array, rule: DecisionRule | None) -> Ints:
    """Return the class index of each row of `probabilities`: by `rule`, or the most probable."""
    if rule is None:
        return np.asarray(probabilities.argmax(1))
    is_positive = probabilities[:, rule.positive_class].astype(np.float64) >= rule.threshold
    return np.where(is_positive, rule.positive_class, 1 - rule.positive_class)

"""The prevalence of a study's classes, and the value of correcting an error in each."""

import numpy as np

from fedmend.arrays import Array, Arrays, Floats
from fedmend.robust_statistics import clip_row_counts
lazy from fedmend.study.spec import StudySpec

MAX_STRATIFIED_CLASSES = 8
"""Up to this many classes, evidence, grants and tallies are split by label. With more, the
counts of a single class would be too small to use, so all labels form one stratum."""
VALUE_EXPONENT = 0.5
"""By default an error is worth the prevalence of its true class to the power of minus this."""
_PRIOR_ROWS = 2
"""A pseudo-count per class, so that no prevalence is zero."""


def get_stratum_count(class_count: int) -> int:
    """Return the number of label strata. A label's stratum is `label % stratum_count`."""
    return class_count if class_count <= MAX_STRATIFIED_CLASSES else 1


def estimate_prevalence(class_counts: Array) -> Floats:
    """Pool (sites, ..., classes) counts into fractions of the classes, bounding a site's weight."""
    # Noisy counts can be negative.
    row_counts = np.abs(class_counts).sum(-1).reshape(len(class_counts), -1).max(1)
    site_weights = clip_row_counts(row_counts) / row_counts.clip(1)
    pooled = np.tensordot(site_weights, class_counts, 1).clip(0) + _PRIOR_ROWS
    return np.asarray(pooled / pooled.sum(-1, keepdims=True))


def estimate_label_prevalence(site_counts: Arrays) -> Floats:
    """Return the (*label_shape, classes) prevalence, from the counts that begin a stage."""
    return estimate_prevalence(site_counts.get("label_counts", site_counts["class_counts"]))


def build_uniform_counts(spec: StudySpec, row_counts: Array) -> Arrays:
    """Return the class and label counts of sites with `row_counts`, if no class were rarer."""
    task = spec.label_task
    counts = {"class_counts": np.full(task.class_count, 1 / task.class_count)}
    if task.label_shape:
        counts["label_counts"] = np.tile(counts["class_counts"], (*task.label_shape, 1))
    return {name: np.multiply.outer(row_counts, values) for name, values in counts.items()}


def describe_classes(spec: StudySpec, site_counts: Arrays) -> Arrays:
    """Return the arrays with which sites rank their labels.

    Those named "class.…" are by review class. A multi-label study also has "label.…", by label.
    """
    prevalence = estimate_prevalence(site_counts["class_counts"])
    if not spec.label_task.label_shape:
        values = compute_error_values(spec, prevalence)
        return {"class.prevalence": prevalence, "class.error_values": values}
    return {
        "class.prevalence": prevalence,
        "class.error_values": np.ones(len(prevalence)),
        "label.prevalence": estimate_label_prevalence(site_counts),
        "label.error_values": compute_error_values(spec, np.ones(len(spec.classes))),
    }


def compute_error_values(spec: StudySpec, prevalence: Floats) -> Floats:
    """Return the (classes,) value of correcting an error, by its true class."""
    if spec.budget.error_values is None:
        return np.asarray((prevalence / prevalence.max()) ** -VALUE_EXPONENT)
    return np.array([spec.budget.error_values.get(name, 1.0) for name in spec.classes])

"""The evaluation counts that a site sends in a private study: one small table over patients."""

import math

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.evaluation.counts import ScoreBins, count_confusions, sum_one_hot
from fedmend.evaluation.decision import DecisionRule, get_rules
from fedmend.privacy.plan import PrivacyPlan
from fedmend.site import holdout
from fedmend.site.task_context import TaskContext
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Field, Fields, Mechanism

BIN_COUNT = 10
"""Each bin adds noise to every measure, while fewer would underestimate AUROC."""


def get_score_bins(rule: DecisionRule | None) -> ScoreBins:
    """Return the bins of a two-class study's table."""
    return ScoreBins(rule, 1, BIN_COUNT, 3.5)


def get_reply_fields(plan: PrivacyPlan) -> Fields:
    """Return the fields of `compute_sums`, which share one stage's held-out budget."""
    subjects, task = holdout.get_subjects(plan.spec), plan.spec.label_task
    axes = "label and predicted probability" if task.class_count == 2 else "prediction and label"
    sensitivity = math.sqrt(math.prod(task.label_shape))
    return {
        f"{prefix}_table": Field(
            (*task.label_shape, *_get_table_shape(task.class_count, task.is_ordered)),
            "float64",
            f"{subject} by {axes}; a patient's rows count as one.",
            mechanism=Mechanism(
                sensitivity, 1 / (plan.stage_count * len(subjects)), is_holdout=True
            ),
        )
        for prefix, subject in subjects.items()
    }


def compute_sums(spec: StudySpec, context: TaskContext) -> Arrays:
    """Return the arrays of `get_reply_fields` before noise, with a leading site axis."""
    task = spec.label_task
    rules = get_rules(task, context.task.arrays)
    tables: dict[str, list[Floats]] = {prefix: [] for prefix in holdout.get_subjects(spec)}
    for site_index in context.site_indices if tables else ():
        for prefix, rows in holdout.predict_held_out_rows(spec, context, site_index).items():
            parts = [
                count_patients(
                    rule, part.probabilities, part.labels, part.patients, task.is_ordered
                )
                for rule, part in zip(rules, rows.split_labels(), strict=True)
            ]
            tables[prefix].append(np.reshape(parts, (*task.label_shape, *parts[0].shape)))
    return {f"{prefix}_table": np.stack(values) for prefix, values in tables.items()}


def count_patients(
    rule: DecisionRule | None,
    probabilities: Array,
    labels: Ints,
    patients: Ints,
    is_ordered: bool = False,
) -> Floats:
    """Return the table of some rows. A patient's entries sum to 1, which bounds their L2 norm.

    With two classes its axes are (negative or positive, bins). With more they are (wrong or
    correct, labels), and above `holdout.MAX_STRATA` classes all labels share one column. Ordered
    classes have (predictions, labels).
    """
    shape = _get_table_shape(probabilities.shape[1], is_ordered)
    _, patient_indices, row_counts = np.unique(patients, return_inverse=True, return_counts=True)
    weights = 1 / row_counts[patient_indices]
    if rule:
        bins = get_score_bins(rule)
        table = sum_one_hot(bins.find_cells(probabilities, labels), bins.table_shape, weights)
        return table[0, :, :-1]
    if is_ordered:
        return count_confusions(probabilities, labels, weights)
    is_correct = probabilities.argmax(1) == labels
    return sum_one_hot(is_correct * shape[1] + labels % shape[1], shape, weights)


def _get_table_shape(class_count: int, is_ordered: bool) -> tuple[int, int]:
    if is_ordered:
        return class_count, class_count
    if class_count == 2:
        return 2, BIN_COUNT
    return 2, class_count if class_count <= holdout.MAX_STRATA else 1

"""The evaluation counts that a site sends: of its held-out rows, and of its training scores."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedmend.arrays import Array, Arrays, Ints
from fedmend.evaluation.counts import ScoreBins, count_confusions, sum_one_hot
from fedmend.evaluation.decision import DecisionRule, get_rules, predict_classes
from fedmend.evaluation.multilabel import split_labels
from fedmend.site import worklist
from fedmend.site.output_filter import round_counts
from fedmend.site.site_data import SiteData
from fedmend.site.task_context import TaskContext
from fedmend.study.label_task import UNKNOWN
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Field, Fields

BIN_COUNT = 48
MAX_STRATA = 16
"""With more classes than this, a site pools their one-versus-rest histograms into one."""
PREFIXES = HELD_OUT, CHECKED = "held_out", "checked"
"""The field name prefixes of all held-out rows, and of those that have been reviewed."""
TRAINING_FIELD = "training_scores"
VERSION_FIELD = "held_out_version"


class PredictedRows(NamedTuple):
    """Some held-out rows of one site, with (rows, *label_shape, classes) `probabilities`."""

    row_indices: Ints
    probabilities: Array
    labels: Ints
    patients: Ints

    def split_labels(self) -> Iterator[PredictedRows]:
        """Yield, for each entry of a label, the rows that know it as a single-label problem."""
        for mask, probabilities, labels in split_labels(self.probabilities, self.labels):
            yield PredictedRows(self.row_indices[mask], probabilities, labels, self.patients[mask])


def get_subjects(spec: StudySpec) -> dict[str, str]:
    """Return a description of each set of held-out rows that `spec` evaluates, by prefix."""
    if not spec.data.holdout_fraction:
        return {}
    checked = {CHECKED: "Reviewed held-out rows"} if spec.budget.holdout_reviews else {}
    return {HELD_OUT: "Held-out rows", **checked}


def get_score_bins(class_count: int, rule: DecisionRule | None) -> ScoreBins:
    """Return the bins of the score histograms that sites send."""
    return ScoreBins(rule, class_count if 2 < class_count <= MAX_STRATA else 1, BIN_COUNT, 10)


def get_reply_fields(spec: StudySpec) -> Fields:
    """Return the fields of `count_evaluation_rows`. A multi-label study has counts by label."""
    task = spec.label_task

    def declare_field(
        shape: tuple[int, ...], description: str, support: str | None = None
    ) -> Field:
        return Field((*task.label_shape, *shape), "int64", description, support)

    class_shape = (task.class_count + 1,)
    score_shape = get_score_bins(task.class_count, None).table_shape
    fields = {}
    if task.class_count == 2:
        description = "Training rows by label and predicted probability, rounded."
        fields[TRAINING_FIELD] = declare_field(score_shape, description)
    if not spec.data.holdout_fraction:
        return fields
    for prefix, subject in get_subjects(spec).items():
        support = f"{prefix}_rows"
        fields |= {
            support: declare_field(
                class_shape, f"{subject} by class, small classes pooled.", support
            ),
            f"{prefix}_correct": declare_field(
                class_shape, "How many of those the model gets right.", support
            ),
            f"{prefix}_scores": declare_field(
                score_shape, f"{subject} by label and predicted probability, rounded."
            ),
            f"{prefix}_repeats": declare_field(
                (), f"{subject} beyond the first of each patient, rounded."
            ),
        }
        if task.is_ordered:
            fields[f"{prefix}_confusion"] = declare_field(
                (task.class_count,) * 2, f"{subject} by predicted and given class, rounded."
            )
    description = "The stage in which the held-out rows last changed."
    return fields | {VERSION_FIELD: Field((), "int64", description)}


def count_evaluation_rows(spec: StudySpec, context: TaskContext) -> Arrays:
    """Compute the arrays of `get_reply_fields` for the model in `context.task`."""
    if not get_reply_fields(spec):
        return {}
    replies = [_count_site_rows(spec, context, index) for index in context.site_indices]
    return {name: np.stack([reply[name] for reply in replies]) for name in replies[0]}


def _count_site_rows(spec: StudySpec, context: TaskContext, site_index: int) -> Arrays:
    site_data, task = context.site_data, spec.label_task
    site, min_rows = site_data.sites[site_index], site_data.min_rows
    rules = get_rules(task, context.task.arrays)
    entry_bins = [get_score_bins(task.class_count, rule) for rule in rules]
    counts = defaultdict[str, list[Array]](list)
    if task.class_count == 2:
        row_indices = site_data.get_training_row_indices(np.array([site_index]))
        probabilities = _predict_probabilities(context, row_indices)
        entries = split_labels(probabilities, site_data.labels[row_indices])
        for bins, (_, probabilities, labels) in zip(entry_bins, entries, strict=True):
            counts[TRAINING_FIELD].append(count_scores(bins, probabilities, labels, site, min_rows))
    subsets = predict_held_out_rows(spec, context, site_index) if spec.data.holdout_fraction else {}
    for prefix, rows in subsets.items():
        for bins, entry_rows in zip(entry_bins, rows.split_labels(), strict=True):
            # The reviewed rows grow by a few at a time, which exact counts would reveal.
            for name, values in count_predictions(
                bins, entry_rows, site, min_rows, rounds_decisions=prefix == CHECKED
            ).items():
                counts[f"{prefix}_{name}"].append(values)
        if task.is_ordered:
            table = count_confusions(rows.probabilities, rows.labels) * (
                len(rows.labels) >= min_rows
            )
            counts[f"{prefix}_confusion"].append(_round_table(table, site, min_rows))
    reply = {
        name: np.reshape(values, (*task.label_shape, *values[0].shape))
        for name, values in counts.items()
    }
    if subsets:
        version = _update_version(site_data, site_index, subsets[HELD_OUT], context.task.stage)
        reply[VERSION_FIELD] = np.array(version)
    return reply


def predict_held_out_rows(
    spec: StudySpec, context: TaskContext, site_index: int
) -> dict[str, PredictedRows]:
    """Return the rows of `site_index` for each key of `get_subjects`, with their predictions."""
    site_data = context.site_data
    rows = np.flatnonzero(site_data.held_out & (site_data.row_site_indices == site_index))
    probabilities = _predict_probabilities(context, rows)
    patients = site_data.patient_indices[rows]
    labels = _get_unchecked_labels(site_data, rows)
    subsets = {HELD_OUT: PredictedRows(rows, probabilities, labels, patients)}
    if spec.budget.holdout_reviews:
        # A reviewer could otherwise recognize a held-out case by its missing prediction.
        worklist.store_predicted_classes(site_data, rows, probabilities.argmax(-1))
        mask = site_data.reviewed[rows]
        subsets[CHECKED] = PredictedRows(
            rows[mask], probabilities[mask], site_data.labels[rows[mask]], patients[mask]
        )
    return subsets


def _predict_probabilities(context: TaskContext, row_indices: Ints) -> Array:
    network, model = context.network, context.task.arrays
    return np.exp(network.predict_log_probabilities(model, context.inputs, row_indices))


def count_predictions(
    bins: ScoreBins,
    rows: PredictedRows,
    site: str,
    min_rows: int,
    *,
    rounds_decisions: bool = False,
) -> Arrays:
    """Return the counts "rows", "correct", "scores" and "repeats" of some `rows` of `site`.

    Classes with fewer than `min_rows` rows are pooled in the last entry of "rows" and "correct",
    because a separate total would reveal them by subtraction.
    """
    _, probabilities, labels, patients = rows
    class_count = probabilities.shape[1]
    is_small = np.bincount(labels, minlength=class_count) < min_rows
    columns = np.where(is_small[labels], class_count, labels)
    is_correct = predict_classes(probabilities, bins.rule) == labels
    decisions: Array = sum_one_hot(is_correct * (class_count + 1) + columns, (2, class_count + 1))
    decisions[:, decisions.sum(0) < min_rows] = 0
    if rounds_decisions:
        decisions = _round_table(decisions, site, min_rows)
    _, patient_indices, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    repeat_count = sum_one_hot(np.zeros_like(labels), (1,), 1 - 1 / sizes[patient_indices])
    return {
        "rows": decisions.sum(0),
        "correct": decisions[1],
        "scores": count_scores(bins, probabilities, labels, site, min_rows),
        "repeats": _round_table(repeat_count * (len(labels) >= min_rows), site, min_rows)[0],
    }


def count_scores(
    bins: ScoreBins, probabilities: Array, labels: Ints, site: str, min_rows: int
) -> Ints:
    """Return the rounded score histograms of some rows of `site`, of shape `bins.table_shape`.

    A histogram of fewer than `min_rows` rows is moved to its last bin, which has no score.
    """
    if len(labels) < min_rows:
        return np.zeros(bins.table_shape, np.int64)
    table = sum_one_hot(bins.find_cells(probabilities, labels), bins.table_shape)
    totals = table.sum(2)
    is_small = totals < min_rows
    table[is_small] = 0
    table[is_small, -1] = totals[is_small]
    return _round_table(table, site, min_rows)


def _round_table(table: Array, site: str, min_rows: int) -> Ints:
    return np.asarray(round_counts(table[None].round().astype(np.int64), [site], min_rows)[0])


def _get_unchecked_labels(site_data: SiteData, rows: Ints) -> Ints:
    """Return the labels that `rows` had before this study reviewed them.

    Otherwise a correction of a test label would appear as an improvement of the model.
    """
    unknown = np.full(site_data.labels.shape[1:], UNKNOWN, np.int16)
    labels = site_data.get_row_memory("history_holdout_label", unknown)
    is_new = (labels[rows] == UNKNOWN).all(tuple(range(1, labels.ndim)))
    updated_rows = rows[is_new | ~site_data.reviewed[rows]]
    labels[updated_rows] = site_data.labels[updated_rows]
    return labels[rows].astype(np.int64)


def _update_version(site_data: SiteData, site_index: int, rows: PredictedRows, stage: int) -> int:
    """Return the stage since which `rows` are unchanged. Their checksum stays at the site."""
    checksum = sum(
        zlib.crc32(site_data.features[row].tobytes() + label.tobytes())
        for row, label in zip(rows.row_indices.tolist(), rows.labels, strict=True)
    )
    history = site_data.get_site_memory("history_holdout", [-1, 0])
    if history[site_index, 0] != checksum:
        history[site_index] = checksum, stage
    return int(history[site_index, 1])

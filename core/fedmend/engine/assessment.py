"""The coordinator's evaluation of a stage's model, from sites' counts or a test file."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.evaluation.counts import EvaluationCounts, ScoreBins
from fedmend.evaluation.decision import DecisionRule, get_rules, pack_rules
from fedmend.evaluation.denoising import denoise_table
from fedmend.evaluation.measures import compute_measures, compute_metrics
from fedmend.evaluation.multilabel import merge_metrics, split_labels
from fedmend.evaluation.threshold import select_balanced_rule, select_sensitive_rule
from fedmend.models.export import ExportedModel
from fedmend.robust_statistics import MAX_ROW_RATIO, clip_row_counts, compute_lower_median
from fedmend.site import holdout, private_holdout
from fedmend.site.output_filter import MIN_ROWS
from fedmend.study.metrics import Estimate, Metrics, SiteMetrics
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import MAX_COUNT, Replies

_ROUNDING_VARIANCE = (MIN_ROWS**2 - 1) / 12
"""The variance of one site's rounded cumulative count."""
_MIN_Z_SCORE = 3.0
"""A noisy total below this many standard deviations is read as zero."""


@dataclass(frozen=True)
class _SiteCounts:
    """The counts of one set of held-out rows at `sites`."""

    sites: tuple[str, ...]
    sizes: Floats
    """(sites,) the largest row count that each site's reply claims, or 0 if it has no rows."""
    versions: Ints
    sum_counts: Callable[[Ints, Floats], EvaluationCounts]
    """Sums the counts of some site indices, with a weight for each."""

    def pool_counts(self) -> EvaluationCounts:
        indices = np.flatnonzero(self.sizes)
        return self.sum_counts(indices, compute_site_weights(self.sizes[indices]))

    def compute_metrics(self, stage: int, rule: DecisionRule | None) -> Metrics | None:
        sites = {}
        for index in np.flatnonzero(self.sizes):
            counts = self.sum_counts(index[None], np.ones(1))
            measures = {
                name: Estimate(*(round(value, 4) for value in estimate))
                for name, estimate in compute_measures(counts.apply_rule(rule)).items()
            }
            row_count, version = round(counts.row_counts.sum()), int(self.versions[index])
            sites[self.sites[index]] = SiteMetrics(row_count, version, measures)
        metrics = compute_metrics(stage, self.pool_counts(), rule, trusted=False)
        return metrics and replace(metrics, sites=sites)


def evaluate_model(
    stage: int,
    model: ExportedModel,
    replies: Replies,
    test_set: tuple[Array, Ints] | None,
    test_patients: Ints | None = None,
    noise_stds: dict[str, float] | None = None,
) -> tuple[Metrics | None, Arrays]:
    """Return the metrics of `model`, and the arrays of the final rules at which they are computed.

    Args:
        stage: The value of `Metrics.stage`.
        model: The model with the rules that the sites were sent.
        replies: The sites' assessments.
        test_set: Trusted features and labels. If None, the sites' held-out counts are used.
        test_patients: The (rows,) patient of each row of `test_set`.
        noise_stds: In a private study, the standard deviation of one site's noise by field name.
    """
    task = model.spec.label_task
    rules = get_rules(task, model.arrays)
    results = []
    test_counts = count_test_rows(model, *test_set, test_patients) if test_set else repeat(None)
    for index, rule, counts in zip(np.ndindex(task.label_shape), rules, test_counts, strict=False):
        arrays = {
            name: values if name == holdout.VERSION_FIELD else values[:, *index]
            for name, values in replies.arrays.items()
            if name == holdout.TRAINING_FIELD or name.startswith(holdout.PREFIXES)
        }
        entry_replies = replace(replies, arrays=arrays)
        results.append(_evaluate_entry(stage, model.spec, rule, entry_replies, counts, noise_stds))
    parts, final_rules = zip(*results, strict=True)
    metrics = merge_metrics(task, parts)
    if metrics and test_set:
        features, labels = test_set
        checksum = zlib.crc32(labels.tobytes())
        for row in features:
            checksum = zlib.crc32(row.tobytes(), checksum)
        metrics = replace(metrics, version=checksum)
    return metrics, pack_rules(final_rules)


def count_test_rows(
    model: ExportedModel, features: Array, labels: Ints, patients: Ints | None
) -> Iterator[EvaluationCounts]:
    """Yield the exact counts of the predictions of `model`, for each entry of a label."""
    task = model.spec.label_task
    entries = split_labels(task.expand_outputs(model.predict_probabilities(features)), labels)
    for rule, (mask, probabilities, entry_labels) in zip(
        get_rules(task, model.arrays), entries, strict=True
    ):
        entry_patients = None if patients is None else patients[mask]
        yield EvaluationCounts.from_predictions(
            probabilities, entry_labels, rule, entry_patients, is_ordered=task.is_ordered
        )


def _evaluate_entry(
    stage: int,
    spec: StudySpec,
    rule: DecisionRule | None,
    replies: Replies,
    test_counts: EvaluationCounts | None,
    noise_stds: dict[str, float] | None,
) -> tuple[Metrics | None, DecisionRule | None]:
    """Return the metrics and the final rule of one entry of a label."""
    class_count, sensitivity = spec.label_task.class_count, spec.evaluation.sensitivity
    if noise_stds is None:
        bins = holdout.get_score_bins(class_count, rule)
        rule = _select_rule(bins, replies, sensitivity)
        held_out, checked = (
            _read_rounded_counts(bins, replies, prefix) for prefix in holdout.PREFIXES
        )
    else:
        bins = private_holdout.get_score_bins(rule)
        held_out, checked = (
            _read_noisy_counts(bins, class_count, replies, f"{prefix}_table", noise_stds)
            for prefix in holdout.PREFIXES
        )

    def adjust_rule(counts: EvaluationCounts, *, interpolates: bool) -> DecisionRule | None:
        # A private study sends no training scores, so only the evaluation's rows can set it.
        if noise_stds is None or not sensitivity:
            return rule
        scores = counts.score_counts
        return (
            select_sensitive_rule(counts.bins, scores, sensitivity, interpolates=interpolates)
            or rule
        )

    if test_counts:
        rule = adjust_rule(test_counts, interpolates=False)
        return compute_metrics(stage, test_counts, rule, trusted=True), rule
    if held_out is None:
        return None, rule
    rule = adjust_rule(held_out.pool_counts(), interpolates=True)
    metrics = held_out.compute_metrics(stage, rule)
    checked_metrics = checked.compute_metrics(stage, rule) if checked else None
    return metrics and replace(metrics, checked=checked_metrics), rule


def _select_rule(
    bins: ScoreBins, replies: Replies, sensitivity: float | None
) -> DecisionRule | None:
    if bins.rule is None:
        return None
    tables = replies.arrays[holdout.TRAINING_FIELD]
    score_counts = np.tensordot(compute_site_weights(tables.sum((1, 2, 3))), tables, 1)
    rule = select_sensitive_rule(bins, score_counts, sensitivity) if sensitivity else None
    return rule or select_balanced_rule(bins, score_counts)


def _read_rounded_counts(bins: ScoreBins, replies: Replies, prefix: str) -> _SiteCounts | None:
    if f"{prefix}_rows" not in replies.arrays:
        return None
    rows, correct, scores, repeats = (
        replies.arrays[f"{prefix}_{name}"] for name in ("rows", "correct", "scores", "repeats")
    )
    correct, confusions = np.minimum(correct, rows), replies.arrays.get(f"{prefix}_confusion")
    negatives, positives = scores.sum((1, 3)).T
    # With more than two classes, a row is a positive of one and a negative of each other.
    other_class_count = rows.shape[1] - 2
    scored_counts = (
        negatives + positives if bins.rule else np.maximum(positives, negatives / other_class_count)
    )
    sizes = np.maximum(rows.sum(1), scored_counts) * rows.any(1)
    repeats = np.minimum(repeats, np.maximum(sizes - 1, 0))

    def sum_counts(indices: Ints, weights: Floats) -> EvaluationCounts:
        row_count = weights @ sizes[indices]
        variance = _ROUNDING_VARIANCE * float(weights @ weights)
        return EvaluationCounts(
            bins,
            weights @ rows[indices],
            weights @ correct[indices],
            np.tensordot(weights, scores[indices], 1),
            float(row_count / (row_count - weights @ repeats[indices])),
            variance,
            variance if prefix == holdout.CHECKED else 0.0,
            confusion_counts=None
            if confusions is None
            else np.tensordot(weights, confusions[indices], 1),
        )

    versions = replies.arrays[holdout.VERSION_FIELD]
    return _SiteCounts(replies.sites, sizes, versions, sum_counts) if sizes.any() else None


def _read_noisy_counts(
    bins: ScoreBins, class_count: int, replies: Replies, name: str, noise_stds: dict[str, float]
) -> _SiteCounts | None:
    if name not in replies.arrays:
        return None
    tables, noise_std = replies.arrays[name].clip(-MAX_COUNT, MAX_COUNT), noise_stds[name]
    # Before any held-out review, the table of checked rows holds only noise.
    if (
        name.startswith(holdout.CHECKED)
        and tables.sum() < _MIN_Z_SCORE * noise_std * tables.size**0.5
    ):
        return None

    def sum_counts(indices: Ints, weights: Floats) -> EvaluationCounts:
        table = np.tensordot(weights, tables[indices], 1)
        return denoise_table(bins, class_count, table, noise_std**2 * float(weights @ weights))

    sizes = np.abs(tables).sum((1, 2)).clip(1)
    return _SiteCounts(replies.sites, sizes, np.zeros(len(sizes), np.int64), sum_counts)


def compute_site_weights(row_counts: Array) -> Floats:
    """Return the (sites,) weight of one row: 1, unless the site's reported count is an outlier.

    Outliers lie above the first gap larger than MAX_ROW_RATIO in the sorted `row_counts`, from the
    median up, and are clipped as in training. Counts that increase gradually are accepted however
    large they become, because real consortia have such distributions.
    """
    row_counts = np.maximum(row_counts, 1)
    upper_counts = np.sort(row_counts[row_counts >= compute_lower_median(row_counts)])
    is_gap = upper_counts[1:] > MAX_ROW_RATIO * upper_counts[:-1]
    max_accepted_count = upper_counts[is_gap.argmax() if is_gap.any() else -1]
    clipped_weights = clip_row_counts(row_counts) / row_counts
    return np.asarray(np.where(row_counts > max_accepted_count, clipped_weights, 1.0))

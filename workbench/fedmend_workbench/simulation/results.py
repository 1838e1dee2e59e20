"""The JSON that `fedmend simulate` and `fedmend demo` print. docs/simulate.md lists its keys."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedmend.arrays import Ints
from fedmend.study.estimates import CountEstimate, ErrorEstimate
from fedmend.study.ledger import Grant
from fedmend.study.metrics import Metrics
from fedmend_workbench.scenario.instance import ScenarioInstance

StageRecord = dict[str, Any]
Run = list[StageRecord]
"""One arm on one seed: a record for each stage, starting with stage 0, before any review."""
_MEASURE_KEYS = ("auroc", "brier", "mean_risk", "sensitivity", "specificity", "weighted_kappa")
_CLEAN_KEYS = ("accuracy", "balanced_accuracy", "auroc", "weighted_kappa")


def build_stage_record(
    instance: ScenarioInstance,
    metrics: Metrics,
    errors: ErrorEstimate | None,
    labels: Ints,
    grants: Iterable[Grant],
) -> StageRecord:
    """Combine a stage's `metrics` and estimated `errors` with the truth.

    The model was trained on `labels`. Only the `grants` up to its stage count.
    """
    unreliable_sites = instance.unreliable_sites
    charged_grants = [grant for grant in grants if grant.stage <= metrics.stage]
    stage_reviews = {
        grant.site: grant.reviewed for grant in charged_grants if grant.stage == metrics.stage
    }
    honest_count = len(stage_reviews.keys() - unreliable_sites)
    task = instance.base_study.label_task
    was_wrong = task.find_changes(instance.given_labels, instance.true_labels)
    is_wrong = task.find_changes(labels, instance.true_labels)
    is_last = metrics.stage == instance.base_study.budget.stages
    return {
        "accuracy": metrics.accuracy,
        "balanced_accuracy": metrics.balanced_accuracy,
        "recall": list(metrics.recall),
        **{key: metrics.get_value(key) for key in _MEASURE_KEYS},
        "positive_class": metrics.positive_class,
        "threshold": metrics.threshold,
        "constant_accuracy": metrics.constant_accuracy,
        "constant_brier": metrics.constant_brier,
        "roc": [list(point) for point in metrics.roc] if is_last else None,
        "calibration": [list(point) for point in metrics.calibration] if is_last else None,
        "reviewed": sum(grant.reviewed for grant in charged_grants),
        "fixed": int((was_wrong & ~is_wrong).sum()),
        "fixed_by_class": task.count_by_class(was_wrong & ~is_wrong, instance.true_labels).tolist(),
        "auroc_by_class": [
            metrics.labels[name].get_value("auroc") if name in metrics.labels else None
            for name in task.classes
        ],
        "errors_by_class": task.count_by_class(is_wrong, labels).tolist(),
        "errors_estimate_by_class": errors
        and [[count.estimate, count.low, count.high] for count in errors.by_class],
        "broken": int((~was_wrong & is_wrong).sum()),
        "errors": int(is_wrong.sum()),
        "errors_estimate": errors and errors.total.estimate,
        "errors_low": errors and errors.total.low,
        "errors_high": errors and errors.total.high,
        "site_coverage": errors
        and _compute_coverage(
            errors.by_site.values(),
            [int(is_wrong[instance.get_row_slice(site)].sum()) for site in errors.by_site],
        ),
        "class_coverage": errors
        and _compute_coverage(errors.by_class, task.count_by_class(is_wrong, labels)),
        "unreliable_reviews": sum(
            grant.reviewed for grant in charged_grants if grant.site in unreliable_sites
        ),
        "grants": stage_reviews,
        "honest_share": honest_count / len(stage_reviews) if stage_reviews else None,
    }


def _compute_coverage(estimates: Iterable[CountEstimate], true_counts: Iterable[int]) -> float:
    """Return the fraction of `estimates` whose interval holds the matching true count."""
    pairs = zip(estimates, true_counts, strict=True)
    return float(np.mean([estimate.low <= count <= estimate.high for estimate, count in pairs]))


def compute_correlations(
    instance: ScenarioInstance, labels: Ints, scores: Mapping[str, Mapping[str, float]]
) -> dict[str, float]:
    """Return Pearson's r between each score and the sites' error rates in `labels`, by score name.

    `scores` maps site to score name to value. Scores that are constant or that a site lacks are
    omitted.
    """
    error_rates = instance.compute_error_rates(labels)
    scores_by_site = [scores.get(site, {}) for site in instance.sites]
    values_by_name = {
        name: np.array([site_scores[name] for site_scores in scores_by_site])
        for name in scores_by_site[0]
        if all(name in site_scores for site_scores in scores_by_site)
    }
    return {
        name: float(np.corrcoef(values, error_rates)[0, 1])
        for name, values in values_by_name.items()
        if np.ptp(values) > 1e-12 and np.ptp(error_rates)
    }


def summarize_runs(
    clean_runs: Sequence[Run], runs_by_arm: Mapping[str, Sequence[Run]]
) -> dict[str, Any]:
    """Return the JSON summary, indexed as `["arms"][arm][key][seed][stage]`.

    `clean_runs`, on true labels, and each value of `runs_by_arm` have one run per seed.
    """
    return {
        **{f"clean_{key}": [run[0][key] for run in clean_runs] for key in _CLEAN_KEYS},
        "arms": {
            name: {key: [[record[key] for record in run] for run in runs] for key in runs[0][0]}
            for name, runs in runs_by_arm.items()
        },
    }

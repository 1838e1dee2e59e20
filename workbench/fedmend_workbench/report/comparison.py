"""Comparison of each arm of a simulation with a baseline arm."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from fedmend.arrays import Floats
from fedmend.study.estimates import INTERVAL_PROBABILITY
from fedmend.study.metrics import select_headline
from fedmend_workbench.report.series import MIN_SEED_COUNT, SIGNIFICANCE_LEVEL, Series


@dataclass(frozen=True)
class ReportMetric:
    """A `key` of an arm's JSON results, and how it is displayed."""

    key: str
    label: str
    decimals: int = 0
    scale: int = 1
    is_tested: bool = False
    """Whether higher is better, so that differences from the baseline are tested."""

    @property
    def title(self) -> str:
        """The capitalized label, without its unit."""
        return self.label[0].upper() + self.label[1:].removesuffix(" (%)")

    @property
    def unit(self) -> str:
        return "%" if self.label.endswith("(%)") else ""


ACCURACY = ReportMetric("accuracy", "accuracy (%)", 2, 100, is_tested=True)
FIXED = ReportMetric("fixed", "errors fixed", is_tested=True)
ERRORS = ReportMetric("errors", "wrong labels")
REVIEWED = ReportMetric("reviewed", "reviews")
UNRELIABLE_REVIEWS = ReportMetric("unreliable_reviews", "at unreliable sites")
BROKEN = ReportMetric("broken", "errors made")
HONEST_FRACTION = ReportMetric("honest_share", "honest sites chosen (%)", 1, 100)
BALANCED_ACCURACY = ReportMetric(
    "balanced_accuracy", "balanced accuracy (%)", 2, 100, is_tested=True
)
SECONDS = ReportMetric("seconds", "CPU seconds", 1)
AUROC = ReportMetric("auroc", "AUROC", 3, is_tested=True)
WEIGHTED_KAPPA = ReportMetric("weighted_kappa", "weighted kappa", 3, is_tested=True)
SENSITIVITY = ReportMetric("sensitivity", "sensitivity (%)", 1, 100)
SPECIFICITY = ReportMetric("specificity", "specificity (%)", 1, 100)
BRIER = ReportMetric("brier", "Brier score", 4)
MEAN_RISK = ReportMetric("mean_risk", "mean risk (%)", 1, 100)
CONSTANT_ACCURACY = ReportMetric("constant_accuracy", "constant guess (%)", 2, 100)
CONSTANT_BRIER = ReportMetric("constant_brier", "constant guess", 4)
ERRORS_ESTIMATE = ReportMetric("errors_estimate", "estimate")
ERRORS_LOW = ReportMetric("errors_low", "low")
ERRORS_HIGH = ReportMetric("errors_high", "high")

type Table = tuple[list[str], list[list[str]]]
"""Column names, and rows of text."""

_VERDICT_TEXTS = {"better": "better", "worse": "worse", "unclear": "no clear difference"}


@dataclass(frozen=True)
class Comparison:
    """The `summary` that `Sweep.run` returns, viewed relative to the arm named `baseline`."""

    summary: dict[str, Any]
    baseline: str
    _series_cache: dict[tuple[str, ReportMetric], Series] = field(default_factory=dict)

    @property
    def arms(self) -> list[str]:
        return list(self.summary["arms"])

    @property
    def compared_arms(self) -> list[str]:
        """All arms except the baseline."""
        return [arm for arm in self.arms if arm != self.baseline]

    @property
    def seed_count(self) -> int:
        return len(self.summary["clean_accuracy"])

    @property
    def stage_count(self) -> int:
        """The number of review stages. Each series has one more entry, for stage 0."""
        return len(self.summary["arms"][self.baseline]["accuracy"][0]) - 1

    @property
    def is_multilabel(self) -> bool:
        return bool(self.summary["setting"]["task"] == "multilabel")

    @property
    def headline(self) -> ReportMetric:
        """The measure of the model that suits the task, by which arms are compared."""
        if self._is_measured(self.baseline, WEIGHTED_KAPPA):
            return WEIGHTED_KAPPA
        if self.is_multilabel and self._is_measured(self.baseline, AUROC):
            return AUROC
        key = select_headline(
            self.summary["setting"]["classes"],
            float(self.get_series(self.baseline, CONSTANT_ACCURACY).mean[-1]) / 100,
            has_auroc=self._is_measured(self.baseline, AUROC),
        )
        return next(metric for metric in (AUROC, BALANCED_ACCURACY, ACCURACY) if metric.key == key)

    @property
    def clean_headline(self) -> Series:
        """The `headline` after training on true labels, as a series of one entry."""
        metric = self.headline
        values = np.array(self.summary[f"clean_{metric.key}"], float)[:, None] * metric.scale
        return Series.from_values(values, values)

    @property
    def estimating_arms(self) -> list[str]:
        """The arms whose selector estimates the wrong labels that remain."""
        return [arm for arm in self.arms if self._is_measured(arm, ERRORS_ESTIMATE)]

    @property
    def table_metrics(self) -> list[ReportMetric]:
        """The columns of the last stage's table. Counts of waste that are all 0 are omitted."""
        if not self.stage_count:
            return [self.headline, SECONDS]
        nonzero_metrics = [
            metric
            for metric in (UNRELIABLE_REVIEWS, BROKEN)
            if any(self._get_values(arm, metric).any() for arm in self.arms)
        ]
        return [REVIEWED, *nonzero_metrics, FIXED, self.headline]

    @property
    def outcome_metrics(self) -> list[ReportMetric]:
        """The metrics by which arms are compared with the baseline."""
        return [FIXED, self.headline] if self.stage_count else [self.headline]

    def get_series(self, arm: str, metric: ReportMetric) -> Series:
        """Return the statistics of `metric` for `arm`, by stage."""
        if (arm, metric) not in self._series_cache:
            self._series_cache[arm, metric] = Series.from_values(
                self._get_values(arm, metric), self._get_values(self.baseline, metric)
            )
        return self._series_cache[arm, metric]

    def average_over_stages(self, arm: str, metric: ReportMetric) -> Series:
        """Return a one-entry series of the mean of `metric` from stage 1 on, for `arm`.

        Unlike the last stage's value, the mean rewards early improvement.
        """
        values, baseline_values = (
            self._get_values(name, metric)[:, 1:].mean(axis=1, keepdims=True)
            for name in (arm, self.baseline)
        )
        return Series.from_values(values, baseline_values)

    def get_correlations(self, arm: str) -> dict[str, Series]:
        """Return the correlation of each first-stage score of `arm` with the true error rates.

        The strongest comes first.
        """
        by_seed = [stages[1] for stages in self.summary["arms"][arm]["correlations"]]
        values_by_score = {
            score: np.array([[correlations[score]] for correlations in by_seed])
            for score in by_seed[0]
            if all(score in correlations for correlations in by_seed)
        }
        ordered = sorted(values_by_score.items(), key=lambda item: -abs(item[1].mean()))
        return {score: Series.from_values(values, values) for score, values in ordered}

    def list_findings(self) -> list[str]:
        """Return sentences that say which arms differ from the baseline after the last stage."""
        if not self.compared_arms:
            return []
        if self.seed_count < MIN_SEED_COUNT:
            subject = "One seed is" if self.seed_count == 1 else "Two seeds are"
            return [f"{subject} too few for a significance test. Run more with --seeds."]
        return [self._format_finding(metric) for metric in self.outcome_metrics]

    def build_table(self) -> Table:
        """Return the column names, and a row of text for each arm, after the last stage."""
        rows = [self._build_row(arm) for arm in self.arms]
        return [column for column, _ in rows[0]], [[cell for _, cell in row] for row in rows]

    def build_model_table(self) -> Table:
        """Return the last models' other measures, and the constant guess's if there is one."""
        metrics = [
            metric
            for metric in (SENSITIVITY, SPECIFICITY, BALANCED_ACCURACY, ACCURACY, BRIER, MEAN_RISK)
            if self._is_measured(self.baseline, metric)
        ]
        constants = {ACCURACY: CONSTANT_ACCURACY, BRIER: CONSTANT_BRIER}
        rows = [[arm, *(self._format_last(arm, metric) for metric in metrics)] for arm in self.arms]
        constant_cells = (
            self._format_last(self.baseline, constants[metric]) if metric in constants else ""
            for metric in metrics
        )
        if not self.is_multilabel:
            rows.append(["constant guess", *constant_cells])
        return ["arm", *(metric.label for metric in metrics)], rows

    def build_error_table(self, stages: Iterable[int]) -> Table:
        """Return the true and estimated wrong labels of `estimating_arms` after `stages`."""
        rows = []
        for arm, stage in product(self.estimating_arms, stages):
            truth, estimate, low, high = (
                self._get_values(arm, metric)[:, stage]
                for metric in (ERRORS, ERRORS_ESTIMATE, ERRORS_LOW, ERRORS_HIGH)
            )
            rows.append(
                [
                    arm,
                    str(stage),
                    f"{truth.mean():,.0f}",
                    f"{estimate.mean():,.0f}" + ("" if stage else " (the model's guess)"),
                    f"{low.mean():,.0f} to {high.mean():,.0f}",
                    f"{((low <= truth) & (truth <= high)).sum()} of {self.seed_count}",
                ]
            )
        interval = f"{INTERVAL_PROBABILITY:.0%} interval"
        return [
            "arm",
            "stage",
            ERRORS.label,
            ERRORS_ESTIMATE.label,
            interval,
            "seeds covered",
        ], rows

    def build_label_table(self) -> Table:
        """Return each label's results after the last stage of a multi-label study, as means."""
        rows = []
        for (index, label), arm in product(
            enumerate(self.summary["setting"]["class_names"]), self.arms
        ):
            auroc, fixed, remaining = (
                Series.from_values(*[self._get_last_by_class(arm, key)[:, [index]]] * 2)
                for key in ("auroc_by_class", "fixed_by_class", "errors_by_class")
            )
            estimate = "-"
            if arm in self.estimating_arms:
                estimates = self._get_last_by_class(arm, "errors_estimate_by_class")[:, index]
                estimate = "{:,.0f} ({:,.0f} to {:,.0f})".format(*estimates.mean(0))
            counts = fixed.format_mean(0, 0), remaining.format_mean(0, 0)
            rows.append([label, arm, auroc.format_mean(0, AUROC.decimals), *counts, estimate])
        interval = f"estimate ({INTERVAL_PROBABILITY:.0%} interval)"
        return ["label", "arm", AUROC.label, FIXED.label, "wrong labels left", interval], rows

    def get_curves(self, arm: str, key: str) -> list[Floats]:
        """Return the last model's "roc" or "calibration" points on each seed that has them."""
        return [np.array(stages[-1]) for stages in self.summary["arms"][arm][key] if stages[-1]]

    def _get_last_by_class(self, arm: str, key: str) -> Floats:
        """Return the (seeds, classes, ...) values of `key` after the last stage."""
        return np.array([stages[-1] for stages in self.summary["arms"][arm][key]], float)

    def _format_last(self, arm: str, metric: ReportMetric) -> str:
        return self.get_series(arm, metric).format_mean(-1, metric.decimals)

    def _is_measured(self, arm: str, metric: ReportMetric) -> bool:
        return not np.isnan(self._get_values(arm, metric)).any()

    def _get_values(self, arm: str, metric: ReportMetric) -> Floats:
        """Return the scaled values, of shape (seeds, stages + 1)."""
        values: Floats = np.array(self.summary["arms"][arm][metric.key], float) * metric.scale
        return values

    def _format_finding(self, metric: ReportMetric) -> str:
        verdicts = {arm: self.get_series(arm, metric).get_verdict(-1) for arm in self.compared_arms}
        clauses = "; ".join(
            f"{text} for {', '.join(arms)}"
            for verdict, text in _VERDICT_TEXTS.items()
            if (arms := [arm for arm in verdicts if verdicts[arm] == verdict])
        )
        return f"{metric.title}, against {self.baseline} at p < {SIGNIFICANCE_LEVEL}: {clauses}."

    def _build_row(self, arm: str) -> list[tuple[str, str]]:
        row = [("arm", arm)]
        for metric in self.table_metrics:
            series = self.get_series(arm, metric)
            row.append((metric.label, series.format_mean(-1, metric.decimals)))
            if metric in self.outcome_metrics and self.compared_arms:
                difference = series.format_difference(-1, metric.decimals)
                row.append((f"against {self.baseline}", difference))
        return row

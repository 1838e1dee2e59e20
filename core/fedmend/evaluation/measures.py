"""Measures with intervals, from `EvaluationCounts`. docs/evaluation.md defines each."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from fedmend.arrays import Floats
from fedmend.evaluation.counts import EvaluationCounts, impute_withheld_scores
from fedmend.evaluation.decision import DecisionRule
from fedmend.evaluation.kappa import estimate_weighted_kappa
from fedmend.study.metrics import CONFIDENCE, MEASURE_TITLES, CalibrationPoint, Estimate, Metrics

ROC_POINT_COUNT = 65
MAX_CALIBRATION_POINTS = 10
MIN_CALIBRATION_ROWS = 30
"""The calibration curve has at most one point for this many rows."""
_MAX_ROUNDING_EFFECT = 5.0
"""Rounding to multiples of 5 is at worst a sample of every fifth row."""
_MACRO_VARIANCE_FACTOR = 2.0
"""A confusion of two classes lowers the measures of both, so their errors are correlated."""
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


def compute_metrics(
    stage: int, counts: EvaluationCounts, rule: DecisionRule | None, *, trusted: bool
) -> Metrics | None:
    """Evaluate the model with `rule` on `counts`, or return None if they cover no row."""
    counts = counts.apply_rule(rule)
    if not counts.row_counts.any():
        return None
    recall = tuple(
        float(correct / total) if total else None
        for correct, total in zip(counts.correct_counts[:-1], counts.row_counts[:-1], strict=True)
    )
    measured = [value for value in recall if value is not None]
    row_counts, correct_counts = _impute_withheld_rows(counts)
    frequencies = row_counts[:-1] / row_counts.sum()
    # Rows whose label was withheld belong to small classes, so they are not the majority.
    has_frequencies = row_counts[-1] < row_counts[:-1].sum()
    return Metrics(
        stage,
        round(row_counts.sum()),
        float(correct_counts.sum() / row_counts.sum()),
        float(np.mean(measured)) if measured else None,
        recall,
        trusted,
        compute_measures(counts),
        positive_class=rule.positive_class if rule else None,
        threshold=rule.threshold if rule else None,
        prevalence=float(frequencies[rule.positive_class]) if rule and has_frequencies else None,
        constant_accuracy=float(frequencies.max()) if has_frequencies else None,
        constant_brier=_compute_constant_brier(counts),
        roc=_compute_roc(counts),
        calibration=_compute_calibration(counts),
    )


def compute_measures(counts: EvaluationCounts) -> dict[str, Estimate]:
    """Return the measures that `counts` support, by key of `MEASURE_TITLES`."""
    measures = _measure_decisions(counts) | _measure_ranking(counts) | _measure_risks(counts)
    if kappa := estimate_weighted_kappa(counts, _Z):
        measures["weighted_kappa"] = kappa
    return {name: measures[name] for name in MEASURE_TITLES if name in measures}


def _estimate_proportion(value: float, sample_size: float) -> Estimate:
    """Return `value` with its Wilson score interval."""
    value = min(max(float(value), 0.0), 1.0)
    ratio = _Z**2 / float(sample_size)
    centre = (value + ratio / 2) / (1 + ratio)
    radius = math.sqrt(ratio * value * (1 - value) + ratio**2 / 4) / (1 + ratio)
    return Estimate(value, min(max(centre - radius, 0), value), max(min(centre + radius, 1), value))


def _estimate_mean(value: float, variance: float, sample_size: float) -> Estimate:
    """Return the Wilson interval of a proportion that has this `value` and `variance`.

    `sample_size` applies if the variance is zero, as with a perfect ranking.
    """
    unit_variance = value * (1 - value)
    has_variance = min(variance, unit_variance) > 1e-12
    return _estimate_proportion(value, unit_variance / variance if has_variance else sample_size)


def _get_sample_sizes(
    counts: EvaluationCounts,
    row_counts: ArrayLike,
    rounding_variance: float,
    label_count: int = 1,
    proportions: ArrayLike = 0.5,
) -> Floats:
    """Return the number of independent, exact rows that are as informative as `row_counts`.

    A patient's rows are assumed to be perfectly correlated. Privacy noise grows with `label_count`,
    the number of labels that the rows have, and matters more to extreme `proportions`.
    """
    totals = np.maximum(row_counts, 1e-9)
    rounding_effect = np.minimum(4 * rounding_variance / totals, _MAX_ROUNDING_EFFECT - 1)
    cell_count = label_count * (counts.bins.bin_count // 2 if counts.bins.rule else 1)
    clipped = np.clip(proportions, 0.1, 0.9)
    noise_effect = cell_count * counts.noise_variance / (totals * clipped * (1 - clipped))
    return np.asarray(totals / (counts.rows_per_patient + rounding_effect + noise_effect))


def _impute_withheld_rows(counts: EvaluationCounts) -> tuple[Floats, Floats]:
    """Return the row and correct counts, with withheld rows restored if there are two classes.

    Sites withhold the rare class more often, which would bias accuracy and predictive values.
    """
    rule, row_counts = counts.bins.rule, counts.row_counts
    if rule is None or not row_counts[:2].all():
        return row_counts, counts.correct_counts
    withheld = counts.score_counts[0, :, -1][:: 1 if rule.positive_class else -1]
    factors = np.r_[1 + withheld / row_counts[:2], 0]
    return factors * row_counts, factors * counts.correct_counts


def _measure_decisions(counts: EvaluationCounts) -> dict[str, Estimate]:
    row_counts, correct_counts = _impute_withheld_rows(counts)
    is_measured, rounding_variance = row_counts[:-1] > 0, counts.decision_variance
    recall = correct_counts[:-1] / np.where(is_measured, row_counts[:-1], 1)
    sizes = _get_sample_sizes(counts, counts.row_counts[:-1], rounding_variance, 1, recall)

    def estimate_ratio(numerator: float, denominator: float, label_count: int = 1) -> Estimate:
        value = numerator / denominator
        observed_count = denominator * min(float(counts.row_counts.sum() / row_counts.sum()), 1)
        size = _get_sample_sizes(counts, observed_count, rounding_variance, label_count, value)
        return _estimate_proportion(value, float(size))

    measures = {}
    if row_counts.any():
        label_count = len(row_counts) - 1 if row_counts[:-1].any() else 1
        measures["accuracy"] = estimate_ratio(
            float(correct_counts.sum()), float(row_counts.sum()), label_count
        )
    if (class_count := is_measured.sum()) > 1:
        smoothed = (recall * sizes + 1) / (sizes + 2)
        variance = (smoothed * (1 - smoothed) / sizes)[is_measured].sum() / class_count**2
        measures["balanced_accuracy"] = _estimate_mean(
            recall[is_measured].mean(), variance, float(sizes.sum())
        )
    if rule := counts.bins.rule:
        positive, negative = rule.positive_class, 1 - rule.positive_class
        for label, other, recall_name, precision_name in (
            (positive, negative, "sensitivity", "ppv"),
            (negative, positive, "specificity", "npv"),
        ):
            if is_measured[label]:
                measures[recall_name] = _estimate_proportion(recall[label], sizes[label])
            predicted_count = correct_counts[label] + row_counts[other] - correct_counts[other]
            if is_measured.all() and predicted_count > 1e-9:
                measures[precision_name] = estimate_ratio(correct_counts[label], predicted_count)
    return measures


def _get_rankable_strata(counts: EvaluationCounts) -> Floats:
    """Return the part of `score_counts` whose strata have both negative and positive scores."""
    return np.asarray(counts.score_counts[counts.score_counts[..., :-1].any(2).all(1)])


def _measure_ranking(counts: EvaluationCounts) -> dict[str, Estimate]:
    """Return AUROC, with DeLong's variance, and average precision. Rows in one bin are ties."""
    strata = _get_rankable_strata(counts)
    if not len(strata):
        return {}
    known_counts = strata[..., :-1].sum(2)
    sizes = _get_sample_sizes(counts, known_counts, counts.score_variance)
    densities = strata[..., :-1] / known_counts[..., None]
    midranks = densities.cumsum(2) - densities / 2
    # A row's placement is the fraction of the other label's rows that it is ranked correctly with.
    placements = np.stack([1 - midranks[:, 1], midranks[:, 0]], 1)
    areas = (densities[:, 1] * placements[:, 1]).sum(1)
    variances = (densities * (placements - areas[:, None, None]) ** 2).sum(2)
    factor = 1 if len(strata) == 1 else _MACRO_VARIANCE_FACTOR
    variance = factor * (variances / np.maximum(sizes - 1, sizes / 2)).sum() / len(strata) ** 2
    detected = densities[..., ::-1].cumsum(2)[..., ::-1] * strata.sum(2, keepdims=True)
    precisions = detected[:, 1] / np.maximum(detected.sum(1), 1e-12)
    positive_size = len(strata) ** 2 / (1 / sizes[:, 1]).sum() / factor
    return {
        "auroc": _estimate_mean(areas.mean(), variance, float(sizes.min(1).sum())),
        "average_precision": _estimate_proportion(
            (densities[:, 1] * precisions).sum(1).mean(), float(positive_size)
        ),
    }


def _measure_risks(counts: EvaluationCounts) -> dict[str, Estimate]:
    """Return the Brier score, and with two classes the mean risk."""
    histograms = impute_withheld_scores(counts.score_counts)
    if histograms is None:
        return {}
    histogram, risks = histograms.sum(0), counts.bins.midpoints
    squared_errors = np.stack([risks, 1 - risks]) ** 2
    known_counts = counts.score_counts[..., :-1].sum((0, 2))
    row_count = known_counts.sum() if counts.bins.rule else known_counts[1]
    if not row_count:
        return {}
    size = float(_get_sample_sizes(counts, row_count, counts.score_variance, 0))
    if not counts.bins.rule:
        # The sum over classes is between 0 and 2, and its variance is at most a proportion's.
        half = (histogram * squared_errors).sum() / histogram[1].sum() / 2
        return {"brier": Estimate(*(2 * value for value in _estimate_proportion(half, size)))}
    measures = {}
    for name, values in (("brier", squared_errors), ("mean_risk", np.stack([risks, risks]))):
        mean = float(np.average(values, weights=histogram))
        variance = float(np.average((values - mean) ** 2, weights=histogram))
        noise_variance = counts.noise_variance * ((values - mean) ** 2).sum()
        # Rounding cumulative counts moves rows between the opposite ends of the two histograms.
        rounding_variance = counts.score_variance * np.ptp(values[histogram > 0]) ** 2
        added_variance = float((noise_variance + rounding_variance) / row_count**2)
        measures[name] = _estimate_mean(mean, variance / size + added_variance, size)
    return measures


def _compute_constant_brier(counts: EvaluationCounts) -> float | None:
    totals = counts.score_counts.sum(2)
    if not totals.any():
        return None
    if counts.bins.rule:
        return float(totals.prod() / totals.sum() ** 2)
    if len(totals) > 1 and totals[:, 1].any():
        return float(1 - ((totals[:, 1] / totals[:, 1].sum()) ** 2).sum())
    return float(1 - ((counts.row_counts[:-1] / counts.row_counts.sum()) ** 2).sum())


def _compute_roc(counts: EvaluationCounts) -> tuple[tuple[float, float], ...]:
    """Return the strata's mean ROC curve, sampled at equal steps of the sum of its coordinates."""
    histograms = _get_rankable_strata(counts)[..., -2::-1]
    if not len(histograms):
        return ()
    rates = np.pad(histograms.cumsum(2), ((0, 0), (0, 0), (1, 0)))
    rates = rates / rates[..., -1:]
    steps = np.linspace(0, 2, ROC_POINT_COUNT)
    sensitivities = np.mean([np.interp(steps, curve.sum(0), curve[1]) for curve in rates], 0)
    points = np.stack([steps - sensitivities, sensitivities], 1).clip(0, 1).round(4)
    return tuple((x, y) for x, y in points.tolist())


def _compute_calibration(counts: EvaluationCounts) -> tuple[CalibrationPoint, ...]:
    """Merge adjacent bins: by quantile with two classes, and otherwise by tenths of probability."""
    histograms = impute_withheld_scores(counts.score_counts)
    if histograms is None:
        return ()
    histogram, risks = histograms.sum(0), counts.bins.midpoints
    totals = histogram.sum(0)
    positions = (totals.cumsum() - totals / 2) / totals.sum() if counts.bins.rule else risks
    point_count = int(np.clip(totals.sum() // MIN_CALIBRATION_ROWS, 1, MAX_CALIBRATION_POINTS))
    groups = np.minimum(positions * point_count, point_count - 1).astype(int)
    sums = [np.bincount(groups, values) for values in (totals, totals * risks, histogram[1])]
    sizes = _get_sample_sizes(counts, sums[0], counts.score_variance)
    return tuple(
        CalibrationPoint(
            *np.round(
                [risk / total, *_estimate_proportion(events / total, size), total], 4
            ).tolist()
        )
        for total, risk, events, size in zip(*sums, sizes, strict=True)
        if total
    )

"""The choice of a two-class model's threshold from histograms of its scores."""

from dataclasses import replace

import numpy as np

from fedmend.arrays import Floats
from fedmend.evaluation.counts import ScoreBins, impute_withheld_scores
from fedmend.evaluation.decision import DecisionRule

CALIBRATION_TOLERANCE = 0.2
"""The distance in logits between mean risk and prevalence up to which a model is calibrated."""


def select_balanced_rule(bins: ScoreBins, score_counts: Floats) -> DecisionRule:
    """Return the rule with the best balanced accuracy, given the training rows' `score_counts`.

    For a calibrated model that threshold is the prevalence, which `bins.rule` holds. If the mean
    risk is far from it, the model's scores are shifted, and the threshold moves to the mean risk.
    Unlike the argmax of the empirical balanced accuracy, a mean is stable on few rows.
    """
    assert bins.rule
    histograms = impute_withheld_scores(score_counts)
    if histograms is None:
        return bins.rule
    mean_risk = np.average(bins.midpoints, weights=histograms.sum((0, 1)))
    edges = bins.edges[1:-1]
    distances = np.abs(np.log(edges * (1 - mean_risk) / ((1 - edges) * mean_risk)))
    if distances[len(edges) // 2] <= CALIBRATION_TOLERANCE:
        return bins.rule
    return replace(bins.rule, threshold=float(edges[distances.argmin()]))


def select_sensitive_rule(
    bins: ScoreBins, score_counts: Floats, sensitivity: float, *, interpolates: bool = False
) -> DecisionRule | None:
    """Return the rule with the highest threshold that reaches `sensitivity` on `score_counts`.

    It is a bin edge, unless `interpolates` is set for wide bins. Return None if no row is positive.
    """
    assert bins.rule
    positives = score_counts[0, 1, :-1]
    if not positives.any():
        return None
    detected_counts = positives[::-1].cumsum()[::-1]
    index = np.flatnonzero(detected_counts >= sensitivity * detected_counts[0])[-1]
    surplus = (detected_counts[index] - sensitivity * detected_counts[0]) / positives[index]
    low, high = bins.edges[index : index + 2]
    return replace(bins.rule, threshold=float(low + interpolates * surplus * (high - low)))

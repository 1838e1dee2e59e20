"""Predictions of a calibrated two-class model, whose prevalence is about 0.2."""

from functools import cache

import numpy as np
from scipy.special import expit
from sklearn import metrics


def draw_predictions(rng, row_count):
    """Return (rows, 2) probabilities, and labels drawn from them."""
    risks = expit(rng.normal(-1.7, 1.2, row_count))
    return np.stack([1 - risks, risks], 1), (rng.random(row_count) < risks).astype(np.int64)


def compute_reference_measures(probabilities, labels, threshold=0.2):
    """Return every measure as scikit-learn computes it."""
    risks = probabilities[:, 1]
    predicted = risks >= threshold
    return {
        "auroc": metrics.roc_auc_score(labels, risks),
        "average_precision": metrics.average_precision_score(labels, risks),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "sensitivity": metrics.recall_score(labels, predicted),
        "specificity": metrics.recall_score(labels, predicted, pos_label=0),
        "ppv": metrics.precision_score(labels, predicted),
        "npv": metrics.precision_score(labels, predicted, pos_label=0),
        "accuracy": metrics.accuracy_score(labels, predicted),
        "brier": metrics.brier_score_loss(labels, risks),
        "mean_risk": risks.mean(),
    }


@cache
def compute_population_measures():
    return compute_reference_measures(*draw_predictions(np.random.default_rng(99), 100_000))

"""Cohen's kappa with quadratic weights, for ordered classes."""

import math

import numpy as np

from fedmend.evaluation.counts import EvaluationCounts
from fedmend.study.metrics import Estimate


def estimate_weighted_kappa(counts: EvaluationCounts, z_score: float) -> Estimate | None:
    """Return kappa ± `z_score` standard errors, or None if `counts` do not define it.

    The variance is the delta method's (Fleiss, Cohen and Everitt, 1969), plus that of rounding and
    of privacy noise.
    """
    table = counts.confusion_counts
    if table is None or not (row_count := table.sum()):
        return None
    fractions, grades = table / row_count, np.arange(len(table))
    weights = (grades[:, None] - grades) ** 2
    row_means, column_means = weights @ fractions.sum(0), fractions.sum(1) @ weights
    if (chance := fractions.sum(1) @ row_means) <= 0:
        return None
    ratio = (fractions * weights).sum() / chance
    gradient = (ratio * (row_means[:, None] + column_means) - weights) / chance
    gradient -= (fractions * gradient).sum()
    variance = counts.rows_per_patient * row_count * (fractions * gradient**2).sum()
    variance += counts.noise_variance * (gradient**2).sum()
    variance += counts.score_variance * (np.diff(gradient.ravel(), append=0) ** 2).sum()
    kappa, radius = float(1 - ratio), z_score * math.sqrt(variance) / float(row_count)
    return Estimate(kappa, max(kappa - radius, -1), min(kappa + radius, 1))

"""Scores and review priorities of labels.

Under the noise model, a label is kept with probability 1 - ε, and otherwise drawn from the class
prevalence π. For a row with label y and predicted probabilities p, the posterior odds of an error
are then proportional to the odds of 1 - p[y]. A label's *score* is the logarithm of those odds
relative to an uninformative model's:

    score = logit(π[y]) - logit(p[y])

It is zero where the features say nothing, however rare the class is. The model *disputes* a label
whose score is positive. A score depends only on its own row and on values that all sites receive.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, log_softmax, logit

from fedmend.arrays import Array, Floats, Ints

BIN_SCORES = 1.5 * np.sinh(np.linspace(2.3, -2.3, 24))
"""The score that represents each bin of a score histogram, highest first. The bins are narrowest
near zero, where all the scores of a weak model lie."""
_SCORE_BIN_EDGES = (BIN_SCORES[1:] + BIN_SCORES[:-1]) / 2
BIN_MARGINS = np.array([7, 5, 3.5, 2.5, 1.75, 1.25, 0.75, 0.25, -0.25, -0.75, -1.5, -2.5, -4.5])
"""The margin that represents each bin of a margin histogram, highest first."""
_MARGIN_BIN_EDGES = np.array([6, 4, 3, 2, 1.5, 1, 0.5, 0, -0.5, -1, -2, -3])

EARLY_MODEL_WEIGHT = 0.3
"""The weight of the early model's log probabilities, if a task has them. A network fits general
patterns before exceptions, so the early model still disputes labels that were memorized later."""
REFERENCE_NOISE_RATE = 0.2
"""The ε at which a site converts scores to probabilities. It matters only for very high scores."""
_SAMPLING_PROBABILITY_RANGE = (0.004, 0.5)
"""The clip on the error probabilities that weight a random slice. No row's chance of being drawn
is then less than an eleventh of any other's."""


@dataclass(frozen=True)
class LabelRanking:
    """The result of `rank_labels`. Each array has shape (rows,)."""

    score: Floats
    margin: Floats
    """The log-odds of the most probable other class against the label."""
    predicted_class: Ints
    confidence: Floats
    """The log probability of `predicted_class`."""
    priority: Floats
    """The logarithm of a review's expected value. Rows are reviewed by descending priority."""


def rank_labels(
    labels: Ints,
    logits: Floats,
    prevalence: Floats,
    error_values: Floats,
    distances: Floats | None = None,
) -> LabelRanking:
    """Score (rows,) `labels` under a model's (rows, classes) `logits`.

    `prevalence` and `error_values` have shape (classes,). A row's priority is its probability of
    an error times the expected value of its true class, which the (classes, classes) `distances`
    from the label multiply if given.
    """
    log_probabilities = log_softmax(logits, axis=1)
    predicted_class, confidence = log_probabilities.argmax(1), log_probabilities.max(1)
    label_cells = np.arange(len(labels)), labels
    log_label = log_probabilities[label_cells]
    log_probabilities[label_cells] = -np.inf
    log_best_other = log_probabilities.max(1)
    other_weights = np.exp(log_probabilities - log_best_other[:, None])
    other_total = other_weights.sum(1)
    margin = log_best_other - log_label
    score = margin + np.log(other_total) + logit(prevalence)[labels]
    log_error_probability = log_expit(
        score + np.log(REFERENCE_NOISE_RATE * (1 - prevalence))[labels]
    )
    if distances is not None:
        other_weights *= distances[labels]
    log_value = np.log(other_weights @ error_values / other_total)
    return LabelRanking(
        score, margin, predicted_class, confidence, log_error_probability + log_value
    )


def compute_sampling_weights(scores: Array, label_prevalence: Array) -> Floats:
    """Return the relative chances that a random slice draws rows with `scores`.

    The square root of the error probability minimizes the variance of the estimated total (Neyman
    allocation). `label_prevalence` is the prevalence of each row's label.
    """
    probabilities = expit(scores + np.log1p(-label_prevalence))
    return np.asarray(np.sqrt(probabilities.clip(*_SAMPLING_PROBABILITY_RANGE)))


def get_score_bins(scores: Floats) -> Ints:
    """Return the index into BIN_SCORES of each of `scores`."""
    return np.searchsorted(-_SCORE_BIN_EDGES, -scores, "right")


def get_margin_bins(margins: Floats) -> Ints:
    """Return the index into BIN_MARGINS of each of `margins`."""
    return np.searchsorted(-_MARGIN_BIN_EDGES, -margins, "right")

"""The posterior of each label's true class, given a fixed model's probabilities.

The noise model is that of `fedmend.learning.site_noise`: with probability ε a label passes through
a confusion matrix R that all sites share, and each site has its own class prevalence. For a row of
site s with label y and probabilities p, the posterior of the true class is

    q(c) ∝ p(c)^β · w[s, c] · ((1 - ε[s, c])·[c = y] + ε[s, c]·R[c, y]).

That learner trains p along with the noise. Here p is given, so the exponent β and the class weights
w also calibrate it: a model trained on wrong labels is underconfident, and others are
overconfident. Expectation-maximization (EM) fits all parameters to the labels.

A row's result depends on the other rows, so it may order a site's worklist but must not be sent.
Arrays are (classes, rows) or (classes, sites), because a sum over a few classes is slow on the last
axis. The module imports only NumPy.
"""

import operator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

import numpy as np

from fedmend.arrays import Array, Floats, Ints

_INITIAL_ERROR_RATE = 0.2
_ERROR_RATE_RANGE = (0.005, 0.95)
"""The bounds on ε. EM could leave neither 0 nor 1."""
_INITIAL_EXPONENT = 1.3
_EXPONENT_RANGE = (0.05, 8.0)
_EXPONENT_STEP_SIZE = 1.5
"""The multiple of a Newton step. It exceeds 1 because EM overstates the curvature."""

# The weights, in rows, of the priors that shrink each estimate towards a more pooled one.
_SITE_RATE_PSEUDO_COUNT = 10
_CLASS_RATE_PSEUDO_COUNT = 20
_PREVALENCE_PSEUDO_COUNT_PER_CLASS = 3
_CONFUSION_PSEUDO_COUNT_PER_CLASS = 10

_ITERATION_COUNT = 20
_SAMPLE_VALUE_COUNT = 1 << 18
"""All iterations but the last use a sample of rows with about this many probabilities."""
_MIN_SAMPLE_ROWS_PER_CLASS = 20
_BLOCK_VALUE_COUNT = 1 << 17
"""All rows are processed in blocks of about this many probabilities, which fit in a CPU cache."""
_ZERO_PROBABILITY_RANGE = (1e-30, 0.01)
"""A probability of 0 is replaced by half the smallest positive one, within these bounds."""
_MIN_LOGIT = -50
"""The lower bound on β·log(p / max p), which keeps products within the range of float32."""


@dataclass(frozen=True)
class LabelPosterior:
    """The result of `compute_label_posterior`."""

    error_log_odds: Floats
    """(rows,) log-odds that the label is wrong."""
    true_class_probabilities: Floats
    """(classes, rows) probabilities of the true class, given that the label is wrong."""

    def compute_priority(self, error_values: Floats) -> Floats:
        """Return the (rows,) logarithm of a review's expected value.

        `error_values` is the (classes,) value of correcting an error, by its true class.
        """
        relative_values = (error_values / error_values.min() - 1).astype(np.float32)
        # log1p is exactly 0 if all values are equal, so rounding cannot reorder certain errors.
        log_values = np.log1p(relative_values @ self.true_class_probabilities, dtype=np.float64)
        log_values += np.log(error_values.min())
        return np.asarray(log_values - np.log1p(np.exp(-self.error_log_odds)))


def compute_label_posterior(
    labels: Ints, probabilities: Floats, site_indices: Ints | None = None
) -> LabelPosterior:
    """Fit the noise model, and return the posterior of each label. The result is deterministic.

    Args:
        labels: (rows,) class indices, of at least one row.
        probabilities: (rows, classes), ideally from a model that did not train on the row.
        site_indices: (rows,) integers from 0. None: all rows belong to one site.
    """
    row_count, class_count = probabilities.shape
    if site_indices is None:
        site_indices = np.zeros(row_count, np.int64)
    site_count = int(site_indices.max()) + 1
    min_probability = _get_min_probability(probabilities)

    def select_rows(index: Ints | slice) -> _Rows:
        logits = _compute_logits(probabilities[index], min_probability)
        return _Rows(labels[index], logits, site_indices[index])

    # A block's statistics have a column for each site, so they must not outgrow the block.
    block_size = max(_BLOCK_VALUE_COUNT // class_count, site_count, class_count)
    blocks = [select_rows(np.s_[i : i + block_size]) for i in range(0, row_count, block_size)]
    sample_size = max(_SAMPLE_VALUE_COUNT // class_count, _MIN_SAMPLE_ROWS_PER_CLASS * class_count)
    rng = np.random.default_rng(0)
    sample = select_rows(np.sort(rng.choice(row_count, min(sample_size, row_count), replace=False)))

    model = _NoiseModel(np.bincount(labels, minlength=class_count), site_count)
    for _ in range(_ITERATION_COUNT - 1):
        model.update_noise(model.count_classes(sample, calibrates=True))
    model.update_noise(reduce(operator.add, map(model.count_classes, blocks)))
    log_odds, class_probabilities = zip(*map(model.compute_posterior, blocks), strict=True)
    return LabelPosterior(np.concatenate(log_odds), np.concatenate(class_probabilities, axis=1))


@dataclass(frozen=True)
class _Rows:
    labels: Ints
    logits: Floats
    """(classes, rows) log probabilities, less the largest of each row."""
    site_indices: Ints

    @cached_property
    def label_cells(self) -> Ints:
        """The flat index of each row's label in a (classes, rows) array."""
        return self.labels * len(self.labels) + np.arange(len(self.labels))


@dataclass(frozen=True)
class _Counts:
    """EM's sufficient statistics: expected numbers of rows, with the true class on axis 0."""

    direct_by_site: Floats
    confused_by_site: Floats
    """The rows whose label passed through R."""
    confused_by_label: Floats

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(np.add, vars(self).values(), vars(other).values(), strict=True))


def _get_min_probability(probabilities: Floats) -> float:
    if not (smallest := probabilities.min()):
        smallest = probabilities.min(where=probabilities > 0, initial=1)
    return float(np.clip(float(smallest) / 2, *_ZERO_PROBABILITY_RANGE))


def _compute_logits(probabilities: Floats, min_probability: float) -> Floats:
    logits = np.array(probabilities.T, np.float32, order="C")
    np.maximum(logits, min_probability, out=logits)
    logits /= logits.max(0)
    return np.log(logits, out=logits)


class _NoiseModel:
    """The parameters of the module's formula. w is `class_weights` times `class_mix`."""

    def __init__(self, label_counts: Ints, site_count: int) -> None:
        class_count = len(label_counts)
        self.label_prevalence = (label_counts + 1) / (label_counts.sum() + class_count)
        self.exponent = _INITIAL_EXPONENT
        self.class_weights = np.ones((class_count, 1), np.float32)
        self.class_mix = np.ones((class_count, site_count), np.float32)
        self.error_rates = np.full((class_count, site_count), _INITIAL_ERROR_RATE, np.float32)
        self.confusion = np.tile(self.label_prevalence, (class_count, 1)).astype(np.float32)

    def compute_posterior(self, rows: _Rows) -> tuple[Floats, Floats]:
        """Return the fields of the `LabelPosterior` of `rows`."""
        confused, direct = self._compute_joint(rows, self._compute_class_weights(rows))
        correct = direct + confused.take(rows.label_cells)
        confused.put(rows.label_cells, 0)
        wrong = confused.sum(0)
        confused /= wrong
        return np.log(np.divide(wrong, correct, dtype=np.float64)), confused

    def count_classes(self, rows: _Rows, *, calibrates: bool = False) -> _Counts:
        """Run the E-step on `rows` and, if it `calibrates`, update β and `class_weights`."""
        weights = self._compute_class_weights(rows)
        confused, direct = self._compute_joint(rows, weights)
        normalizer = direct + confused.sum(0)
        confused /= normalizer
        direct /= normalizer
        class_count, site_count = self.class_mix.shape
        site_cells = rows.labels * site_count + rows.site_indices
        counts = _Counts(
            np.bincount(site_cells, direct, self.class_mix.size).reshape(class_count, site_count),
            _sum_columns(confused, rows.site_indices, site_count),
            _sum_columns(confused, rows.labels, class_count),
        )
        if calibrates:
            confused.ravel()[rows.label_cells] += direct
            self._update_calibration(rows, weights, posterior=confused)
        return counts

    def update_noise(self, counts: _Counts) -> None:
        """Run the M-step for ε, R and `class_mix`."""
        class_counts = counts.direct_by_site + counts.confused_by_site
        self._update_error_rates(counts.confused_by_site, class_counts)
        self._update_confusion(counts.confused_by_label)
        self._update_class_mix(class_counts)

    def _compute_class_weights(self, rows: _Rows) -> Floats:
        """Return the (classes, rows) calibrated probabilities at no particular site, unscaled."""
        weights = rows.logits * np.float32(self.exponent)
        np.exp(np.maximum(weights, _MIN_LOGIT, out=weights), out=weights)
        weights *= self.class_weights
        return weights

    def _compute_joint(self, rows: _Rows, weights: Floats) -> tuple[Floats, Floats]:
        """Return q's unnormalized terms: (classes, rows) through R, and (rows,) direct."""
        confused = (self.class_mix * self.error_rates).take(rows.site_indices, axis=1)
        confused *= self.confusion.take(rows.labels, axis=1)
        confused *= weights
        direct = (self.class_mix * (1 - self.error_rates))[rows.labels, rows.site_indices]
        return confused, direct * weights.take(rows.label_cells)

    def _update_error_rates(self, confused_counts: Floats, class_counts: Floats) -> None:
        pooled_rate = _shrink_rate(
            confused_counts.sum(), class_counts.sum(), _INITIAL_ERROR_RATE, _SITE_RATE_PSEUDO_COUNT
        )
        site_rates = _shrink_rate(
            confused_counts.sum(0), class_counts.sum(0), pooled_rate, _SITE_RATE_PSEUDO_COUNT
        )
        rates = _shrink_rate(confused_counts, class_counts, site_rates, _CLASS_RATE_PSEUDO_COUNT)
        self.error_rates[:] = rates.clip(*_ERROR_RATE_RANGE)

    def _update_confusion(self, counts: Floats) -> None:
        pseudo_count = _CONFUSION_PSEUDO_COUNT_PER_CLASS * len(counts)
        totals = counts.sum(1, keepdims=True)
        self.confusion[:] = _shrink_rate(counts, totals, self.label_prevalence, pseudo_count)

    def _update_class_mix(self, class_counts: Floats) -> None:
        pooled_counts = class_counts.sum(1, keepdims=True) + 1
        prevalence = pooled_counts / pooled_counts.sum()
        pseudo_count = _PREVALENCE_PSEUDO_COUNT_PER_CLASS * len(class_counts)
        site_prevalence = _shrink_rate(class_counts, class_counts.sum(0), prevalence, pseudo_count)
        self.class_mix[:] = site_prevalence / prevalence

    def _update_calibration(self, rows: _Rows, weights: Floats, posterior: Floats) -> None:
        """Match the calibrated model's class totals and mean logit to those of `posterior`."""
        expected_counts = weights @ (1 / weights.sum(0))
        self.class_weights[:, 0] *= (posterior.sum(1) + 1) / (expected_counts + 1)

        predicted = weights * self.class_mix.take(rows.site_indices, axis=1)
        weighted_logits = predicted / predicted.sum(0) * rows.logits
        mean_logits = weighted_logits.sum(0)
        gradient = np.vdot(posterior, rows.logits) - mean_logits.sum()
        curvature = np.vdot(weighted_logits, rows.logits) - mean_logits @ mean_logits
        step = _EXPONENT_STEP_SIZE * gradient / (max(curvature, 0) + 1)
        exponent = self.exponent + np.clip(step, -self.exponent / 2, self.exponent)
        self.exponent = float(np.clip(exponent, *_EXPONENT_RANGE))


def _sum_columns(values: Floats, group_indices: Ints, group_count: int) -> Floats:
    """Return the (classes, group_count) sums of the (classes, rows) `values` in each group."""
    if group_count == 1:
        return np.asarray(values.sum(1, keepdims=True), np.float64)
    return np.array([np.bincount(group_indices, row, group_count) for row in values])


def _shrink_rate(
    counts: Any, totals: Any, prior_rate: Array | float, pseudo_count: float
) -> Floats:
    return np.asarray((counts + pseudo_count * prior_rate) / (totals + pseudo_count))

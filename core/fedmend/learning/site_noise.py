"""The per-site parameters of the site-em model, fitted by online expectation-maximization (EM).

With probability ε a site's label passes through the shared confusion matrix R, and class c is
`mix[c]` times as frequent at the site as in the consortium. For a row x with label y, the posterior
of the true class is

    q(c) ∝ p(c | x) · mix[c] · ((1 - ε)·[c = y] + ε·R[c, y]).

Arrays here are (sites, classes, rows), because a sum over a few classes is slow on the last axis.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmend.arrays import Array, Bools, Floats, Ints
from fedmend.site.task_context import TaskContext

WINDOW_ROW_COUNT = 512
"""The effective number of recent rows in the decaying sums that determine a site's ε and mix."""
ERROR_RATE_PSEUDO_COUNT = 3.0
"""The weight, in rows, of the prior that shrinks a small site's ε towards the consortium's mean."""
CLASS_MIX_PSEUDO_COUNT = 1.0
"""The weight, in rows, of the prior that shrinks a small site's mix towards 1."""
INITIAL_ERROR_RATE = 0.3
"""The consortium's ε before any site reports, and the prior of `estimate_disagreement_rate`."""
BINARY_INITIAL_ERROR_RATE = 0.05
"""The consortium's ε before any site reports, with two classes."""
MIN_ERROR_RATE = 0.005
"""The lower bound on a fitted ε. EM could never leave 0, which is a fixed point."""
MAX_ERROR_RATE = 0.99
"""The upper bound on a fitted ε. 1 is a fixed point too."""
ERROR_RATE_PENALTY = 1.0
"""The penalty on ε with two classes. See `compute_error_rate_penalty`."""
FEW_CLASS_COUNT = 10
"""Above this many classes, a round holds too few rows to fit a site's mix and R without priors."""
CLASS_MIX_PSEUDO_COUNT_PER_CLASS = 5.0
"""Added to `CLASS_MIX_PSEUDO_COUNT` for each class above `FEW_CLASS_COUNT`. Otherwise a noisy
site's mix amplifies the model's own bias, until one class absorbs all uncertain rows."""
COMMONNESS_EXPONENT = 2
"""How fast a rare class's commonness falls with its prior."""

# The parameters of `estimate_disagreement_rate`.
DISAGREEMENT_PSEUDO_COUNT = 1
"""The weight, in rows, of `INITIAL_ERROR_RATE` in a batch's disagreement rate."""
MAX_CONFIDENT_DISAGREEMENT_RATIO = 2
"""The upper bound on the estimate, as a multiple of the disagreement rate in the more confident
half of the batch. A model that is merely undertrained disagrees with few labels there."""
MAX_DISAGREEMENT_RATE = 0.45
"""The absolute upper bound on the estimate. Below 0.5, labels still favour the true class."""
MAX_CHANCE_DISAGREEMENT_FRACTION = 0.6
"""The upper bound on the estimate, as a fraction of random labels' error rate, 1 - 1 / classes."""

_MIN_CONFUSION = 1e-8
"""Added to R, so that no label has zero likelihood."""

# Indices along axis 1 of the sufficient statistics. Each holds a row count per class.
_POSTERIOR = 0
"""The rows that the posterior assigns to the class."""
_CONFUSED = 1
"""Those of them whose label passed through R, discounted by `compute_error_rate_penalty`."""
_EXPECTED = 2
"""The rows expected in the class if the site's mix were 1."""


def compute_commonness(prior: Floats, rare_below: float) -> Floats:
    """Return 1 for each common class, and a value that falls to 0 with a rare class's `prior`.

    A class is rare if its prior is below `rare_below` times the mean prior.
    """
    return np.asarray((prior / np.maximum(rare_below / len(prior), prior)) ** COMMONNESS_EXPONENT)


def compute_error_rate_penalty(class_count: int) -> float:
    """Return α, where the M-step divides an unreviewed row's expected error by 1 + α·(1 - ε).

    Overlapping classes with correct labels fit almost as well as separable classes with wrong ones.
    The penalty selects the former, which keeps the model calibrated. It falls with `class_count`,
    because an error then tends to name a class that the features exclude, and with ε, so
    that a site with mostly wrong labels is still detected.
    """
    return ERROR_RATE_PENALTY / (class_count - 1) ** 2


@dataclass(frozen=True)
class BatchLabels:
    """The labels of a batch, before and after review."""

    original: Floats
    """One-hot labels from before any review; all zero for a row where that label is unknown."""
    current: Floats
    """One-hot labels, including corrections."""
    reviewed: Bools
    """(sites, 1, rows)."""

    @classmethod
    def from_context(cls, context: TaskContext, row_indices: Ints) -> Self:
        """Look up the labels of the (sites, batch) `row_indices`."""
        site_data, row_indices = context.site_data, row_indices[:, None, :]
        class_indices = np.arange(context.network.class_count)[:, None]
        reviewed = site_data.reviewed[row_indices]
        original = current = (site_data.labels[row_indices] == class_indices).astype(np.float32)
        if reviewed.any():
            stored_labels = _get_original_labels(context)[row_indices]
            original = np.where(reviewed, stored_labels == class_indices, current)
        return cls(original, current, reviewed)


def store_original_labels(context: TaskContext) -> None:
    """Copy the unreviewed labels of the sites in `context` to site memory, once per stage.

    A later review then yields a direct observation: the original label and the true class.
    """
    site_data = context.site_data
    is_stored = site_data.get_site_memory("site_em.remembered", False)
    if len(site_indices := context.site_indices[~is_stored[context.site_indices]]):
        row_indices = site_data.get_training_row_indices(site_indices)
        row_indices = row_indices[~site_data.reviewed[row_indices]]
        _get_original_labels(context)[row_indices] = site_data.labels[row_indices]
        is_stored[site_indices] = True


def _get_original_labels(context: TaskContext) -> Array:
    """Return the row memory, kept across stages, of each row's label before review, or -1."""
    return context.site_data.get_row_memory("history.site_em.label", np.int16(-1))


def estimate_disagreement_rate(predictions: Floats, labels: BatchLabels) -> Floats:
    """Return a high estimate of ε, (sites, 1, 1): how often `predictions` disagree with `labels`.

    It is bounded by the rate among confident predictions, and by the rate of random labels.
    """
    _, class_count, batch_size = predictions.shape
    confidence = predictions.max(1)
    is_disagreement = (predictions * labels.current).sum(1) < confidence
    is_confident = confidence >= np.sort(confidence)[:, batch_size // 2, None]
    overall_rate = _smooth_rate(is_disagreement.sum(1), batch_size)
    confident_rate = _smooth_rate((is_disagreement & is_confident).sum(1), is_confident.sum(1))
    rates = np.minimum(overall_rate, MAX_CONFIDENT_DISAGREEMENT_RATIO * confident_rate)
    max_rate = min(MAX_DISAGREEMENT_RATE, MAX_CHANCE_DISAGREEMENT_FRACTION * (1 - 1 / class_count))
    return np.asarray(rates.clip(max=max_rate), np.float32)[:, None, None]


def _smooth_rate(disagreement_counts: Array, row_counts: Array | int) -> Floats:
    smoothed_counts = disagreement_counts + DISAGREEMENT_PSEUDO_COUNT * INITIAL_ERROR_RATE
    return np.asarray(smoothed_counts / (row_counts + DISAGREEMENT_PSEUDO_COUNT))


class SiteNoise:
    """ε and the class mix of each site in a block, estimated from decaying sufficient statistics.

    The statistics stay in site memory and are never sent.
    """

    error_rate: Floats
    """ε, (sites, 1, 1)."""
    class_mix: Floats
    """(sites, classes, 1), normalized so that its mean under the consortium's prior is 1."""

    def __init__(
        self, context: TaskContext, batch_size: int, rare_below: float, penalty: float = 0
    ) -> None:
        """Load the statistics of the sites in `context`, for batches of `batch_size` rows.

        `penalty` is the α of `compute_error_rate_penalty`.
        """
        task_arrays, prior = context.task.arrays, context.task.arrays["prior"]
        self._confusion, self._prior = task_arrays["confusion"] + _MIN_CONFUSION, prior[:, None]
        commonness = compute_commonness(prior, rare_below)[:, None]
        self._feature_evidence = task_arrays["feature_evidence"] * commonness
        self._mean_error_rate = task_arrays["rate"]
        self._penalty = penalty
        excess_class_count = max(len(prior) - FEW_CLASS_COUNT, 0)
        self._mix_pseudo_count = (
            CLASS_MIX_PSEUDO_COUNT + CLASS_MIX_PSEUDO_COUNT_PER_CLASS * excess_class_count
        )
        row_counts = context.row_counts.astype(np.float32)[:, None, None, None]
        self._decay = np.maximum(1 - batch_size / np.minimum(row_counts, WINDOW_ROW_COUNT), 0)
        # A site with fewer rows than `batch_size` repeats them.
        self._distinct_fraction = np.minimum(row_counts / batch_size, 1)
        initial_statistics = np.zeros((3, len(prior), 1), np.float32)
        self._memory = context.site_data.get_site_memory("site_em.sums", initial_statistics)
        self._site_indices = context.site_indices
        self._statistics = self._memory[self._site_indices]
        self._update_parameters()

    def save_statistics(self) -> None:
        """Write the statistics back to site memory."""
        self._memory[self._site_indices] = self._statistics

    def fit_batch(
        self,
        predictions: Floats,
        labels: BatchLabels,
        iteration_count: int,
        fixed_error_rate: Floats | None = None,
    ) -> Floats:
        """Add one batch to the statistics, and return its (sites, classes, rows) posterior q.

        Args:
            predictions: (sites, classes, rows) probabilities p(c | x).
            labels: The batch's labels.
            iteration_count: The number of EM iterations, at least 1.
            fixed_error_rate: A (sites, 1, 1) ε to use instead of the fitted one.
        """
        decayed_statistics = self._decay * self._statistics
        expected_by_prior = predictions.shape[2] * self._prior
        direct_likelihood, confused_likelihood = self._compute_likelihoods(predictions, labels)
        for _ in range(iteration_count):
            error_rate = self.error_rate if fixed_error_rate is None else fixed_error_rate
            class_mix = self.class_mix
            confused_joint = error_rate * class_mix * confused_likelihood
            joint = (1 - error_rate) * class_mix * direct_likelihood + confused_joint
            normalizer = 1 / joint.sum(1, keepdims=True)
            # Given the features, labels determine the mix only if they are correct. The noisier the
            # site, the more its rows count as a sample of its classes (Saerens et al., 2002).
            expected = predictions @ (1 / (class_mix.mT @ predictions)).mT
            prior_weight = error_rate * self._feature_evidence
            expected = expected + prior_weight * (expected_by_prior - expected)
            discount = 1 / (1 + self._penalty * (1 - error_rate))
            error_weights = np.where(labels.reviewed, 1, discount)
            confused = confused_joint @ (error_weights * normalizer).mT
            batch_statistics = np.stack([joint @ normalizer.mT, confused, expected], 1)
            self._statistics = decayed_statistics + self._distinct_fraction * batch_statistics
            self._update_parameters()
        if fixed_error_rate is not None:
            self.error_rate = fixed_error_rate
        return np.asarray(joint * normalizer)

    def _update_parameters(self) -> None:
        """Run the M-step: set `error_rate` and `class_mix` from the statistics."""
        totals = self._statistics.sum(2, keepdims=True)
        confused_count = totals[:, _CONFUSED] + ERROR_RATE_PSEUDO_COUNT * self._mean_error_rate
        error_rate = confused_count / (totals[:, _POSTERIOR] + ERROR_RATE_PSEUDO_COUNT)
        self.error_rate = np.minimum(np.maximum(error_rate, MIN_ERROR_RATE), MAX_ERROR_RATE)
        smoothed = self._statistics + self._mix_pseudo_count * self._prior
        class_mix = smoothed[:, _POSTERIOR] / smoothed[:, _EXPECTED]
        self.class_mix = class_mix / (self._prior.T @ class_mix)

    def _compute_likelihoods(
        self, predictions: Floats, labels: BatchLabels
    ) -> tuple[Floats, Floats]:
        """Return p(c | x)·[c = y] and p(c | x)·R[c, y], where y is the original label.

        For a reviewed row, p(c | x) is its current label. If y is unknown, both likelihoods are 1.
        """
        direct, confused = labels.original, self._confusion @ labels.original
        if labels.reviewed.any():
            predictions = np.where(labels.reviewed, labels.current, predictions)
            is_unknown = ~labels.original.any(1, keepdims=True)
            direct, confused = direct + is_unknown, confused + is_unknown
        return predictions * direct, predictions * confused

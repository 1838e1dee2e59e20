"""A one-dimensional mixture of two Gaussians, used to separate clean from noisy rows or sites."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmend.arrays import Array, Floats

EM_ITERATION_COUNT = 10
"""Fixed, so that a site's fit does not depend on when the others in its block converge."""
VARIANCE_REGULARIZATION = 5e-4
"""Added to each variance, as a fraction of the squared range of the values."""


@dataclass(frozen=True)
class Mixture:
    """A batch of two-component mixtures. Each field is (..., 2, 1)."""

    weights: Floats
    means: Floats
    variances: Floats

    @classmethod
    def fit(cls, values: Array) -> Self:
        """Fit one mixture along the last axis of `values` by EM, from a split at the mean."""
        points = values[..., None, :].astype(np.float64)
        floor = VARIANCE_REGULARIZATION * np.ptp(points, axis=-1, keepdims=True) ** 2 + 1e-12
        is_high = points > points.mean(-1, keepdims=True)
        posterior: Floats = np.concatenate([~is_high, is_high], -2).astype(np.float64)
        for _ in range(EM_ITERATION_COUNT):
            counts = posterior.sum(-1, keepdims=True) + 1e-12
            means = (posterior * points).sum(-1, keepdims=True) / counts
            variances = (posterior * (points - means) ** 2).sum(-1, keepdims=True) / counts + floor
            mixture = cls(counts / points.shape[-1], means, variances)
            posterior = mixture._compute_posterior(points)
        return mixture

    def predict_low_probability(self, values: Array) -> Floats:
        """Return the probability that each of `values` belongs to the lower-mean component."""
        posterior = self._compute_posterior(values[..., None, :])
        is_first_lower = self.means[..., 0, :] <= self.means[..., 1, :]
        is_second_empty = self.weights[..., 1, :] < 1e-9  # All the fitted values were equal.
        is_first_low = is_first_lower | is_second_empty
        return np.where(is_first_low, posterior[..., 0, :], posterior[..., 1, :])

    def _compute_posterior(self, points: Array) -> Floats:
        """Return the (..., 2, n) component probabilities of (..., 1, n) `points`."""
        squared_distances = (points - self.means) ** 2 / self.variances
        log_joint = np.log(self.weights) - (np.log(self.variances) + squared_distances) / 2
        joint = np.exp(log_joint - log_joint.max(-2, keepdims=True))
        return np.asarray(joint / joint.sum(-2, keepdims=True))

"""Approximate inference in a logistic regression with shared and per-site coefficients.

In cell c of site s, the log-odds of an error are

    offset[s, c] + shared_features[s, c] · θ + site_features[c] · u[s]

with standard normal priors on θ and u, except that u[s, 0] has a Student's t prior. An observation
is binomial in the mean probability of its cells. The posterior is approximated by a Gaussian,
fitted by damped Gauss-Newton steps on the expected log-likelihood. Sites are independent given θ,
so each step eliminates u by a Schur complement, and time is linear in the number of sites.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit

from fedmend.arrays import Array, Floats, Ints

DEGREES_OF_FREEDOM = 3
"""Of the prior on a site's level. Its heavy tails let one pilot clear a site with clean labels."""
_ITERATION_COUNT, _STEP_SIZE = 20, 0.6
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_NODE_WEIGHTS /= _NODE_WEIGHTS.sum()
_MAX_RESIDUAL_STEP = 2.0
"""The most, in log-odds, by which one observation can pull a step. Newton's method overshoots in
the tails of the logistic function."""


@dataclass(frozen=True)
class Observations:
    """Binomial observations, each with the regression's inputs at its site."""

    site_indices: Ints
    """(observations,) consecutive indices, from 0, of the sites that have observations."""
    compositions: Floats
    """(observations, cells) fractions of the rows."""
    trial_counts: Floats
    success_counts: Floats
    noise_variances: Floats
    """Of Gaussian noise in `success_counts`."""
    offsets: Floats
    """(observations, cells)."""
    shared_features: Floats
    """(observations, cells, shared coefficients)."""


@dataclass(frozen=True)
class Posterior:
    """θ ~ N(shared_mean, shared_covariance), and u[s] | θ ~ N(site_means[s] - couplings[s] θ,
    site_covariances[s])."""

    shared_mean: Floats
    shared_covariance: Floats
    site_means: Floats
    couplings: Floats
    site_covariances: Floats

    @classmethod
    def fit(cls, data: Observations, site_features: Floats) -> Self:
        """Fit the posterior to `data`. `site_features` is (cells, per-site coefficients)."""
        sites = data.site_indices
        shared = np.zeros(data.shared_features.shape[2])
        by_site = np.zeros((sites.max(initial=-1) + 1, site_features.shape[1]))
        precisions, variances = np.ones_like(by_site), np.zeros(len(sites))
        for _ in range(_ITERATION_COUNT):
            cells, means = _predict_probabilities(data, site_features, shared, by_site)
            # Linearize the log-odds of each observation's mean probability in the coefficients.
            slopes = data.compositions * cells * (1 - cells) / (means * (1 - means))[:, None]
            x, z = np.vecmat(slopes, data.shared_features), slopes @ site_features
            nodes = expit(logit(means)[:, None] + np.sqrt(variances)[:, None] * _NODES)
            residuals = data.success_counts - data.trial_counts * (nodes @ _NODE_WEIGHTS)
            weights = data.trial_counts * ((nodes * (1 - nodes)) @ _NODE_WEIGHTS)
            signal_fractions = weights / (weights + data.noise_variances)
            residuals, weights = signal_fractions * residuals, signal_fractions * weights
            weights = np.maximum(weights, np.abs(residuals) / _MAX_RESIDUAL_STEP)
            targets = residuals + weights * (x @ shared + np.vecdot(z, by_site[sites]))
            posterior = cls._solve(sites, x, z, weights, targets, precisions)

            couplings = posterior.couplings
            shared += _STEP_SIZE * (posterior.shared_mean - shared)
            by_site += _STEP_SIZE * (
                posterior.site_means - couplings @ posterior.shared_mean - by_site
            )
            marginal_x = x - np.vecmat(z, couplings[sites])
            variances = np.vecdot(marginal_x @ posterior.shared_covariance, marginal_x)
            variances += np.vecdot(np.vecmat(z, posterior.site_covariances[sites]), z)
            # The t prior is a Gaussian whose precision is inferred for each site.
            level_variances = posterior.site_covariances[:, 0, 0] + np.vecdot(
                couplings[:, 0] @ posterior.shared_covariance, couplings[:, 0]
            )
            precisions[:, 0] = (DEGREES_OF_FREEDOM + 1) / (
                DEGREES_OF_FREEDOM + by_site[:, 0] ** 2 + level_variances
            )
        return posterior

    def compute_log_evidence(self, data: Observations, site_features: Floats) -> float:
        """Return Laplace's approximation of the log marginal likelihood, up to a constant."""
        shared = self.shared_mean
        by_site = self.site_means - self.couplings @ shared
        _, means = _predict_probabilities(data, site_features, shared, by_site)
        trials, successes = data.trial_counts, data.success_counts
        variances = trials * means * (1 - means) + data.noise_variances
        log_likelihoods = np.where(
            data.noise_variances > 0,
            -0.5 * ((successes - trials * means) ** 2 / variances + np.log(variances)),
            successes * np.log(means) + (trials - successes) * np.log1p(-means),
        )
        level_terms = (DEGREES_OF_FREEDOM + 1) * np.log1p(by_site[:, 0] ** 2 / DEGREES_OF_FREEDOM)
        prior_terms = shared @ shared + level_terms.sum() + (by_site[:, 1:] ** 2).sum()
        log_volume = sum(
            np.linalg.slogdet(matrix).logabsdet.sum()
            for matrix in (self.shared_covariance, self.site_covariances)
        )
        return float(log_likelihoods.sum() + (log_volume - prior_terms) / 2)

    @classmethod
    def _solve(
        cls, sites: Ints, x: Floats, z: Floats, weights: Floats, targets: Floats, precisions: Floats
    ) -> Self:
        """Return the exact posterior of the linear model `targets / weights ≈ x θ + z u[sites]`."""

        def sum_by_site(values: Array) -> Floats:
            totals = np.zeros((len(precisions), *values.shape[1:]))
            np.add.at(totals, sites, values)
            return totals

        weighted_z = (weights[:, None] * z)[:, :, None]
        prior = precisions[:, :, None] * np.eye(z.shape[1])
        site_covariances = np.linalg.inv(prior + sum_by_site(weighted_z * z[:, None]))
        cross_terms = sum_by_site(weighted_z * x[:, None])
        couplings = site_covariances @ cross_terms
        site_means = np.matvec(site_covariances, sum_by_site(targets[:, None] * z))
        precision = np.eye(x.shape[1]) + (weights * x.T) @ x
        covariance = np.linalg.inv(
            precision - np.tensordot(cross_terms, couplings, ((0, 1), (0, 1)))
        )
        mean = covariance @ (targets @ x - np.tensordot(site_means, cross_terms, 2))
        return cls(mean, covariance, site_means, couplings, site_covariances)

    def sample_coefficients(self, count: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return `count` joint draws of θ and of u, with the draws on the last axis."""
        noise = rng.standard_normal((len(self.shared_mean), count))
        shared = self.shared_mean[:, None] + np.linalg.cholesky(self.shared_covariance) @ noise
        noise = rng.standard_normal((*self.site_means.shape, count))
        by_site = self.site_means[..., None] + np.linalg.cholesky(self.site_covariances) @ noise
        return shared, by_site - self.couplings @ shared


def _predict_probabilities(
    data: Observations, site_features: Floats, shared: Floats, by_site: Floats
) -> tuple[Floats, Floats]:
    """Return the (observations, cells) probabilities, and their mean in each observation."""
    site_terms = by_site[data.site_indices] @ site_features.T
    cells = expit(data.offsets + data.shared_features @ shared + site_terms)
    return cells, np.vecdot(data.compositions, cells).clip(1e-9, 1 - 1e-9)

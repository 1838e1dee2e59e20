"""Conversion between (ε, δ) and the μ of Gaussian differential privacy.

A release with L2 sensitivity Δ and Gaussian noise of standard deviation σ has μ = Δ / σ. Releases
compose to a single one whose μ² is the sum of theirs, even if each is chosen from the results of
the earlier ones (Dong, Roth and Su 2022; Smith and Thakurta 2022).
"""

from functools import cache

lazy from prv_accountant import GaussianMechanism, PRVAccountant
lazy from scipy.optimize import brentq

_RELATIVE_ERROR = 1e-3
"""The accountant's numerical error in δ, and ten times that in ε per unit of μ."""


@cache
def compute_epsilon(mu: float, delta: float) -> float:
    """Return an upper bound on the ε that `mu` gives at `delta`."""
    if mu == 0:
        return 0.0
    accountant = PRVAccountant(
        [GaussianMechanism(noise_multiplier=1 / mu)],
        eps_error=10 * _RELATIVE_ERROR * mu,
        delta_error=_RELATIVE_ERROR * delta,
        max_self_compositions=[1],
    )
    _, _, upper_bound = accountant.compute_epsilon(delta, [1])
    return max(float(upper_bound), 0.0)


@cache
def compute_mu(epsilon: float, delta: float) -> float:
    """Return the largest μ, to four digits, whose `compute_epsilon` is at most `epsilon`."""
    mu = brentq(
        lambda mu: compute_epsilon(mu, delta) - epsilon, epsilon / 20, 1.5 * epsilon, rtol=1e-5
    )
    return float(mu) * (1 - 1e-4)

"""Estimation of a quantity that cannot be negative from a release with Gaussian noise."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erfcx

from fedmend.arrays import Floats


def estimate_positive_mean(values: Floats, noise_stds: ArrayLike) -> Floats:
    """Return the posterior mean of each of `values`, under a flat prior on the positive numbers.

    Clipping at zero would instead claim that a value which noise has hidden is exactly zero.
    """
    stds = np.asarray(noise_stds)
    mills_ratios = math.sqrt(2 / math.pi) / erfcx(-values / stds / math.sqrt(2))
    return np.asarray(values + stds * mills_ratios)

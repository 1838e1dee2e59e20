"""The choice between a linear model and an MLP, for a study whose `model.kind` is "auto"."""

import math

from scipy.special import entr

from fedmend.arrays import Floats

MIN_NATS_PER_INPUT = 200
"""The label information, per model input, below which hidden layers only add variance."""


def prefers_linear_model(
    row_count: float, prevalence: Floats, input_shape: tuple[int, ...]
) -> bool:
    """Return whether `row_count` rows with (classes,) `prevalence` are too few for an MLP."""
    return bool(row_count * entr(prevalence).sum() < MIN_NATS_PER_INPUT * math.prod(input_shape))

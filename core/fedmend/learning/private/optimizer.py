"""The coordinator's optimizer: Nesterov momentum, a decaying rate, and a mean of the iterates.

Its state carries over between stages, so that later stages average out the noise of earlier ones.
"""

import math

import numpy as np

from fedmend.arrays import Arrays, Floats
from fedmend.learning.private.hyperparameters import Hyperparameters
from fedmend.models.layout import Layout

RATE_DECAY_EXPONENT = 0.5
"""The learning rate is divided by (1 + stages completed) to this power, continuously."""
AVERAGE_WINDOW = 0.4
"""The time constant of the mean of the iterates, as a fraction of all steps so far."""

# The largest stable rate depends on the correlations of the inputs, which are not released.
INITIAL_RATE = 0.2
INITIAL_GROWTH = 1.3
"""Multiplies the rate in each step before the first oscillation, up to the scheduled rate."""
OSCILLATION_COSINE = 0.3
"""The rate is unstable if the cosine of consecutive gradients is below minus this."""
OSCILLATION_STDS = 3.0
"""The reversal must also exceed this many standard deviations of the noise."""
BACKOFF_FACTOR = 0.6
"""Multiplies the rate and the velocity after an oscillation."""
RECOVERY_GROWTH = 1.05
"""Replaces `INITIAL_GROWTH` after the first oscillation."""
MAX_STEP_NORM = 0.4
"""The upper bound on the rate times the gradient's norm, less its noise. One long step could
deactivate a whole layer of ReLUs."""
MAX_DECAY_PER_STEP = 0.5


def initialize_optimizer(weights: Floats) -> Arrays:
    """Return the state before the first step. "rate" holds the last rate and its growth factor."""
    zeros = np.zeros_like(weights)
    state = {"iterate": weights, "average": weights, "velocity": zeros, "last_gradient": zeros}
    return state | {
        "step_count": np.zeros(1, np.int64),
        "rate": np.array([INITIAL_RATE, INITIAL_GROWTH]),
    }


def apply_gradient(
    state: Arrays,
    gradient: Floats,
    noise_std: float,
    layout: Layout,
    values: Hyperparameters,
    steps_per_stage: int,
) -> Arrays:
    """Return `state` after one step along the mean `gradient` at its "iterate".

    `noise_std` is that of each entry of `gradient`.
    """
    step, last_gradient = state["step_count"].item() + 1, state["last_gradient"]
    last_rate, growth = state["rate"].tolist()
    scheduled_rate = values.learning_rate / (1 + step / steps_per_stage) ** RATE_DECAY_EXPONENT
    velocity = values.momentum * state["velocity"]
    reversal = max(OSCILLATION_COSINE * np.linalg.norm(gradient), OSCILLATION_STDS * noise_std)
    if gradient @ last_gradient < -reversal * np.linalg.norm(last_gradient):
        velocity *= BACKOFF_FACTOR
        growth = RECOVERY_GROWTH
        rate = min(BACKOFF_FACTOR * last_rate, scheduled_rate)
    else:
        rate = min(growth * last_rate, scheduled_rate)
    signal_norm = math.sqrt(max(float(gradient @ gradient) - gradient.size * noise_std**2, 0))
    if rate * signal_norm > MAX_STEP_NORM:
        rate = MAX_STEP_NORM / signal_norm
    delta = -rate * gradient
    decay = min(rate * values.weight_decay, MAX_DECAY_PER_STEP)
    for name, weight_slice in layout.slices.items():
        if len(layout.shapes[name]) > 1:  # Decay of a bias would shift the mean prediction.
            delta[weight_slice] -= decay * state["iterate"][weight_slice]
    velocity += delta
    iterate = state["iterate"] + delta + values.momentum * velocity
    return state | {
        "iterate": iterate,
        "average": state["average"] + (iterate - state["average"]) / (1 + AVERAGE_WINDOW * step),
        "velocity": velocity,
        "last_gradient": gradient,
        "step_count": np.array([step]),
        "rate": np.array([rate, growth]),
    }

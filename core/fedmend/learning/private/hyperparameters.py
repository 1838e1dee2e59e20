"""The defaults of private training, as functions of the noise and the network's input width.

*Noise* here is the standard deviation, in each weight, of the mean clipped gradient over all of a
stage's rounds, in units of the clipping norm. Gaussian mechanisms compose exactly, so it does not
depend on the round count.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmend.learning.private.base import StageStart
from fedmend.learning.private.options import PrivateOptions
from fedmend.models.dense import DenseNetwork
from fedmend.models.network import Network

DENSE_ROUND_COUNT = 40
MODULE_ROUND_COUNT = 80
MODULE_INPUT_WIDTH = 32
"""The input width of the MLP whose defaults a convolutional or custom network gets."""
MOMENTUM = 0.8

MIN_CLIP_RATIO = 0.33
"""The lower bound on the clipping norm, as a fraction of the typical norm of a row's inputs."""
ROWS_EXPONENT = 0.75
"""The clipping norm falls with this power of the rows per patient, whose gradients are averaged."""
LINEAR_DRIFT = 0.9
"""The standard deviation that a stage's noise would add to a logit at the initial learning rate,
if no gradient opposed it, over log(classes). This sets the learning rate of a linear model."""
HIDDEN_DRIFT = 0.5
"""The same for a unit of a hidden layer."""
MAX_LEARNING_RATE = 10.0
NOISE_DECAY = 0.15
"""The fraction of the weights that decay removes in a stage, and so of the earlier noise."""
ROW_DECAY_SCALE = 24
"""Weight decay also includes this over (classes × rows), up to `MAX_ROW_DECAY`."""
HIDDEN_DECAY_FACTOR = 4
"""Multiplies that with one hidden layer, whose units that hold only noise then vanish. A deeper
network would vanish whole."""
MAX_ROW_DECAY = 0.03


@dataclass(frozen=True)
class Hyperparameters:
    """The values that one stage trains with."""

    noise: float
    clip_ratio: float
    """The default clipping norm over the norm of a row's inputs. At 1, few rows are clipped."""
    clip_norm: float
    momentum: float
    learning_rate: float
    weight_decay: float

    @classmethod
    def for_stage(
        cls, start: StageStart, network: Network, options: PrivateOptions, step_count: int
    ) -> Self:
        """Return `options`, with defaults for a stage of `step_count` gradient steps."""
        patient_count, class_count = max(start.patient_count, 1), network.label_task.class_count
        rows_per_patient = max(start.rows_per_patient, 1)
        noise = start.noise_multiplier / patient_count
        width = math.prod(network.input_shape) if network.is_dense else MODULE_INPUT_WIDTH
        input_norm = math.sqrt(width + 1)
        # A rare class's rows have errors near 1. Clipping them would leave only the common class.
        # With several labels, clipping less would cost every label more noise than bias.
        label_count = math.prod(network.label_task.label_shape)
        clip_ratio = max(MIN_CLIP_RATIO, float(np.max(start.prevalence)) / math.sqrt(label_count))
        clip_norm = options.clip_norm or clip_ratio * input_norm / rows_per_patient**ROWS_EXPONENT
        momentum = MOMENTUM if options.momentum is None else options.momentum
        drift_per_rate = step_count / (1 - momentum) * clip_norm * noise * input_norm
        drift = LINEAR_DRIFT if is_linear(network) else HIDDEN_DRIFT
        drift *= math.log(class_count)  # More classes need larger logits.
        default_rate = drift / max(drift_per_rate, drift / MAX_LEARNING_RATE)
        row_count = patient_count * rows_per_patient
        decay_scale = ROW_DECAY_SCALE * (
            HIDDEN_DECAY_FACTOR if has_one_hidden_layer(network) else 1
        )
        weight_decay = min(decay_scale / (class_count * row_count), MAX_ROW_DECAY)
        weight_decay += NOISE_DECAY * clip_norm * noise * input_norm / drift
        return cls(
            noise,
            clip_ratio,
            clip_norm,
            momentum,
            learning_rate=options.learning_rate or default_rate,
            weight_decay=weight_decay if options.weight_decay is None else options.weight_decay,
        )


def get_round_count(network: Network, options: PrivateOptions) -> int:
    """Return the `rounds` option, or its default for `network`."""
    return options.rounds or (DENSE_ROUND_COUNT if network.is_dense else MODULE_ROUND_COUNT)


def has_one_hidden_layer(network: Network) -> bool:
    """Return whether `network` is a dense network of two layers."""
    return isinstance(network, DenseNetwork) and len(network.layer_names) == 2


def is_linear(network: Network) -> bool:
    """Return whether `network` is a dense network without hidden layers."""
    return isinstance(network, DenseNetwork) and len(network.layer_names) == 1

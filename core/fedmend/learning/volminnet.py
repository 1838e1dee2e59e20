"""VolMinNet (Li et al., ICML 2021): forward correction with the minimum-volume transition."""

import math

import numpy as np
from pydantic import Field as Option
lazy import torch
lazy from torch import Tensor

from fedmend.arrays import Arrays, Ints
from fedmend.learning.noise_layer import NOISE_LAYER_KEY, NoiseLayer, NoiseLayerOptions


class VolMinNetOptions(NoiseLayerOptions):
    """The options of `volminnet`."""

    layer_rate: float = Option(100.0, gt=0)
    volume: float = Option(1e-4, ge=0)
    """The weight of the penalty log |det T|."""


class VolMinNet(NoiseLayer):
    """A noise layer whose diagonal is its rows' maximum, with a penalty on its determinant."""

    Options = VolMinNetOptions
    options: VolMinNetOptions

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        class_count = self.network.class_count
        # The authors start at -2 for 10 classes and -4.5 for 100: an error rate of about one half.
        initial_value = -2 - 2.5 * math.log10(class_count / 10)
        layer = np.full((class_count, class_count), initial_value, np.float32)
        return super().initialize_state(seed, row_counts) | {NOISE_LAYER_KEY: layer}

    def compute_transition(self, layer: Tensor) -> Tensor:
        is_diagonal = torch.eye(layer.shape[-1], dtype=torch.bool, device=layer.device)
        odds = torch.where(is_diagonal, 1, layer.sigmoid())
        return odds / odds.sum(-1, keepdim=True)

    def compute_penalty(self, transition: Tensor) -> Tensor:
        # Sigmoids that round to 1 would make T singular, and the gradient infinite.
        ridge = 1e-5 * torch.eye(transition.shape[-1], device=transition.device)
        return self.options.volume * torch.slogdet(transition + ridge).logabsdet

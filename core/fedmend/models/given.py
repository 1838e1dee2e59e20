"""The network of a study whose sites supply their own predictions."""

import numpy as np
lazy from torch import Tensor

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.models.inputs import ModelInputs
from fedmend.models.layout import Layout
from fedmend.models.network import Network, NetworkOutput

MIN_PROBABILITY = 1e-12
"""Replaces a given probability of zero, whose logarithm is infinite."""


class GivenNetwork(Network):
    """The identity on (rows, classes) probabilities. It has no weights, and predicts without torch.

    The engine therefore treats given predictions as those of a model that needs no training.
    """

    max_batch_rows = 1 << 16

    def __init__(self, sample_shape: tuple[int, ...], class_count: int) -> None:
        super().__init__((class_count,), class_count, Layout({}))
        self.set_scaling(None, sample_shape)

    def forward(
        self, tensors: dict[str, Tensor], inputs: Tensor, *, training: bool
    ) -> NetworkOutput:
        log_probabilities = self._to_log_probabilities(inputs.numpy(force=True))
        return NetworkOutput(self.to_tensor(self.label_task.to_logits(log_probabilities)), inputs)

    def predict_log_probabilities(
        self, model: Arrays, inputs: ModelInputs, row_indices: Ints
    ) -> Floats:
        return self._to_log_probabilities(inputs[row_indices])

    def _to_log_probabilities(self, probabilities: Floats) -> Floats:
        if self.label_task.label_shape:
            probabilities = np.stack([1 - probabilities, probabilities], -1)
        probabilities = probabilities.clip(MIN_PROBABILITY, 1)
        return np.asarray(np.log(probabilities / probabilities.sum(-1, keepdims=True)))

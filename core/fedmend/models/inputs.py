"""The rows that a network computes on. `Network.prepare_inputs` derives them from a site's."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedmend.arrays import Array, Arrays, Floats, Ints


class ModelInputs(Protocol):
    """A network's inputs, by row index."""

    def __getitem__(self, row_indices: Ints) -> Floats:
        """Return a new float32 array of shape (*row_indices.shape, *network.input_shape)."""


@dataclass(frozen=True)
class UnscaledInputs:
    """A view of `features` in which only the missing values change, to 0."""

    features: Array

    def __getitem__(self, row_indices: Ints) -> Floats:
        inputs: Floats = self.features.take(row_indices, axis=0).astype(np.float32, copy=False)
        inputs[np.isnan(inputs)] = 0
        return inputs


def create_identity_scaling(sample_shape: tuple[int, ...]) -> Arrays:
    """Return the "centre" and "spread" that leave samples of `sample_shape` unchanged."""
    shape = sample_shape[:1]
    return {"centre": np.zeros(shape, np.float32), "spread": np.ones(shape, np.float32)}

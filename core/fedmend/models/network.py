"""The `Network` interface: an architecture as a function of flat arrays.

A network holds no trained values. Those form a *model*, a dict of three flat arrays: "weights"
(the trainable parameters), "buffers" (floating-point state, such as BatchNorm's running statistics)
and "counters" (integer state). A dense network does not import torch until it computes.
"""

from __future__ import annotations  # Otherwise defining `NetworkOutput` would import torch.

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy import torch
lazy from torch import Tensor, nn

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.models.device import select_device
from fedmend.models.inputs import ModelInputs, UnscaledInputs, create_identity_scaling
from fedmend.models.layout import Layout
from fedmend.models.scaling import ScaledInputs
from fedmend.study.label_task import LabelTask, MulticlassTask

BLOCK_VALUE_COUNT = 1 << 20
"""The target size of a working tensor. It sets `sites_per_block` and `max_batch_rows`."""
MIN_BATCH_ROWS = 8
"""The lower bound on `max_batch_rows`, however wide the network is."""
MODEL_KEYS = ("weights", "buffers", "counters")


class NetworkOutput(NamedTuple):
    """The result of a forward pass."""

    logits: Tensor
    hidden: Tensor
    """The input of the last linear layer."""


class Network(ABC):
    """An architecture. `weights`, `buffers` and `counters` are the layouts of a model's arrays."""

    is_dense = False
    """Whether this is a `DenseNetwork`, whose `forward` accepts a leading site axis."""
    head_name: str | None = None
    """The name of the trainable linear layer that outputs the logits, if one is known."""
    sites_per_block = 1
    """The number of sites that train together in one `TaskContext`."""
    max_batch_rows: int
    """The number of rows per forward pass during inference."""
    fixed_scaling: Arrays | None = None
    """The "centre" and "spread" that the network requires. None: the sites measure them."""
    clips_inputs = True
    """Whether `prepare_inputs` scales and clips. If not, `fixed_scaling` is the identity."""
    is_pretrained = False
    offset_names: Collection[str] = ()
    """The tensors in `weights` that hold offsets from pretrained values, not the values."""

    def __init__(self, input_shape: tuple[int, ...], class_count: int, weights: Layout) -> None:
        self.input_shape, self.class_count = input_shape, class_count
        self.weights, self.weight_count = weights, weights.size
        self.buffers = self.counters = Layout({})
        self.label_task: LabelTask = MulticlassTask(tuple(map(str, range(class_count))))
        """The meaning of the `class_count` outputs. `build_network` sets the study's."""

    @abstractmethod
    def forward(
        self, tensors: dict[str, Tensor], inputs: Tensor, *, training: bool
    ) -> NetworkOutput:
        """Apply the named `tensors` from `unpack_model` to (rows, *input_shape) `inputs`."""

    @cached_property
    def device(self) -> torch.device:
        return select_device()

    def to_tensor(self, values: ArrayLike) -> Tensor:
        """Convert `values` to a tensor on `device`, sharing memory where possible.

        A read-only array is copied, because torch has no read-only tensors.
        """
        return torch.from_numpy(np.require(values, requirements="W")).to(self.device)

    def set_scaling(self, scaling: Arrays | None, sample_shape: tuple[int, ...]) -> None:
        """Require the "centre" and "spread" of `scaling` or, if it is None, unscaled samples."""
        self.fixed_scaling = scaling or create_identity_scaling(sample_shape)
        self.clips_inputs = scaling is not None

    def prepare_inputs(
        self, features: Array, scaling: Arrays, *, is_constant: bool = False
    ) -> ModelInputs:
        """Return the inputs of `forward` for unscaled `features`, given "centre" and "spread".

        `is_constant` promises that the array is never modified, so results for it may be cached.
        """
        return ScaledInputs(features, scaling) if self.clips_inputs else UnscaledInputs(features)

    def initialize_weights(self, seed: int) -> Floats:
        """Return (weight_count,) initial weights for `seed`, bit-identical on every machine.

        Matrices and filters are uniform with variance 1 / fan-in, biases are 0, and other vectors
        are 1. They derive from PCG64's raw stream, the only output that NumPy guarantees is stable.
        """
        word_count = -(-self.weight_count // 2)
        words = np.random.PCG64(seed).random_raw(word_count).astype("<u8", copy=False)
        # Signed 24-bit integers, which float32 represents exactly.
        weights: Floats = (words.view("<i4")[: self.weight_count] >> 8).astype(np.float32)
        for name, shape in self.weights.shapes.items():
            values = weights[self.weights.slices[name]]
            if len(shape) > 1:
                values *= np.float32(math.sqrt(3 / math.prod(shape[1:])) / (1 << 23))
            else:
                values[:] = 0 if "bias" in name.rpartition(".")[2] else 1
        return weights

    def initialize_model(self, seed: int) -> Arrays:
        """Return an untrained model: the weights for `seed`, and initial buffers and counters."""
        state: Arrays = {"buffers": np.empty(0, np.float32), "counters": np.empty(0, np.int64)}
        return {"weights": self.initialize_weights(seed), **state}

    def unpack_model(self, model: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return every named parameter and buffer as a view of the flat tensors in `model`."""
        return {
            **self.weights.unpack_tensors(model["weights"]),
            **self.buffers.unpack_tensors(model["buffers"]),
            **self.counters.unpack_tensors(model["counters"]),
        }

    def resolve_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the `tensors` of `unpack_model` with a value in place of each offset."""
        return tensors

    def create_module(self) -> nn.Module:
        """Return a new torch module of this architecture, whose trainable values are arbitrary."""
        raise InvalidError("the study has no model: its sites supply their own predictions")

    def build_module(self, model: Arrays) -> nn.Module:
        """Return `model` as a module on the CPU, in eval mode, from scaled samples to logits.

        Its `state_dict` has every tensor by name, frozen ones included.
        """
        tensors = self.unpack_model({key: self.to_tensor(model[key]) for key in MODEL_KEYS})
        module = self.create_module().cpu().eval()
        module.load_state_dict(self.resolve_tensors(tensors), strict=False)
        return module

    def predict_log_probabilities(
        self, model: Arrays, inputs: ModelInputs, row_indices: Ints
    ) -> Floats:
        """Return `model`'s (rows, *label_shape, classes) result for `inputs[row_indices]`."""
        tensors = self.unpack_model({key: self.to_tensor(model[key]) for key in MODEL_KEYS})
        task = self.label_task
        shape = len(row_indices), *task.label_shape, task.class_count
        log_probabilities = np.empty(shape, np.float32)
        for start in range(0, len(row_indices), self.max_batch_rows):
            batch_slice = slice(start, start + self.max_batch_rows)
            batch_inputs = self.to_tensor(inputs[row_indices[batch_slice]])
            with torch.no_grad():
                output = self.forward(tensors, batch_inputs, training=False)
            log_probabilities[batch_slice] = task.to_log_probabilities(output.logits).numpy(
                force=True
            )
        return log_probabilities

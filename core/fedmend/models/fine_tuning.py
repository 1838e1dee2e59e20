"""A network that starts from pretrained weights, and trains their offsets."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch import Tensor, nn

from fedmend.arrays import Arrays
from fedmend.errors import InvalidError
from fedmend.models.module_network import ModuleNetwork
from fedmend.models.network import NetworkOutput
from fedmend.names import format_unknown_name
from fedmend.seeds import create_generator

OFFSET_SCALE = 0.2
"""A hidden layer's weights move by this multiple of their offsets. Its learning rate is therefore
the square of this, relative to a new layer's. The last layer's is not reduced."""


class FineTunedNetwork(ModuleNetwork):
    """A module whose parameters are pretrained, except for `new_names`.

    For a pretrained parameter, "weights" holds a scaled offset from the module's own value. So with
    any learner the pretrained values never travel, and weight decay pulls towards them, not towards
    zero (L²-SP; Li et al. 2018).
    """

    is_pretrained = True
    initial_offset_ratio = 0.0
    """The standard deviation of each stage's initial weights, relative to their magnitude."""

    def __init__(
        self,
        module: nn.Module,
        input_shape: tuple[int, ...],
        class_count: int,
        new_names: Collection[str],
    ) -> None:
        frozen_layers = [layer for layer in module.modules() if _has_pretrained_buffers(layer)]
        super().__init__(module, input_shape, class_count, frozen_layers)
        self._pretrained = {
            name: tensor.detach()
            for name, tensor in module.named_parameters()
            if name in self.weights.shapes and name not in new_names
        }
        self.offset_names = self._pretrained.keys()
        self._output_layer = get_layer_name([*dict(module.named_parameters())][-1])
        if f"{self.head_name}.weight" in self.offset_names:
            self.head_name = None  # Its entries in "weights" are not a linear layer's.

    def initialize_model(self, seed: int) -> Arrays:
        model, rng = super().initialize_model(seed), create_generator(seed, "offsets")
        for name, tensor in self._pretrained.items():
            magnitude = float(tensor.square().mean().sqrt()) / self._get_scale(name)
            offsets = rng.standard_normal(tensor.numel(), np.float32)
            model["weights"][self.weights.slices[name]] = (
                self.initial_offset_ratio * magnitude * offsets
            )
        return model

    def resolve_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors | {
            name: torch.add(pretrained, tensors[name], alpha=self._get_scale(name))
            for name, pretrained in self._pretrained.items()
        }

    def forward(
        self, tensors: dict[str, Tensor], inputs: Tensor, *, training: bool
    ) -> NetworkOutput:
        return super().forward(self.resolve_tensors(tensors), inputs, training=training)

    def _get_scale(self, name: str) -> float:
        return 1.0 if get_layer_name(name) == self._output_layer else OFFSET_SCALE


def get_layer_name(tensor_name: str) -> str:
    """Return the name of the submodule that holds the parameter or buffer `tensor_name`."""
    return tensor_name.rpartition(".")[0]


def select_trainable_layers(
    module: nn.Module, patterns: Sequence[str], new_names: Collection[str]
) -> None:
    """Freeze all parameters of `module` but `new_names` and those in the layers of `patterns`.

    A pattern names a submodule or a parameter, and may have wildcards. Raises InvalidError if one
    matches nothing.
    """
    parameters, trainable_names = dict(module.named_parameters()), {*new_names}
    for pattern in patterns:
        names = [
            name
            for name in parameters
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not names:
            layers = dict.fromkeys(map(get_layer_name, parameters))
            raise InvalidError(f"model.train: {format_unknown_name('layer', pattern, layers)}")
        trainable_names.update(names)
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in trainable_names)


def _has_pretrained_buffers(layer: nn.Module) -> bool:
    """Return whether `layer` has buffers, unless they are statistics that are yet to be learned."""
    running_mean = getattr(layer, "running_mean", None)
    is_trainable = all(parameter.requires_grad for parameter in layer.parameters())
    if running_mean is not None and is_trainable and not running_mean.any():
        return False
    return any(True for _ in layer.buffers(recurse=False))

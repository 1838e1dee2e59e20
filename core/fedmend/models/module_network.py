"""An adapter from any torch module to `Network`."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn

from fedmend.arrays import Array, Arrays
from fedmend.models.layout import Layout
from fedmend.models.network import BLOCK_VALUE_COUNT, MIN_BATCH_ROWS, Network, NetworkOutput

_ACTIVATION_RATIO = 8
"""The assumed size of a module's activations, as a multiple of its widest known layer."""


class ModuleNetwork(Network):
    """A network that calls a torch module. Frozen parameters stay in the module.

    Not thread-safe: a forward pass swaps tensors into the module. Sites train one at a time,
    because convolutions gain nothing from batching across sites and custom code may not allow it.
    """

    def __init__(
        self,
        module: nn.Module,
        input_shape: tuple[int, ...],
        class_count: int,
        frozen_layers: Sequence[nn.Module] = (),
    ) -> None:
        """Wrap `module`. Its `frozen_layers` stay in eval mode, and keep their own buffers."""
        self.frozen_layers = frozen_layers
        trainable = {
            name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad
        }
        super().__init__(input_shape, class_count, _build_layout(trainable))
        persistent_names = module.state_dict().keys()
        state = {
            name: tensor
            for name, tensor in module.named_buffers()
            if name in persistent_names
            and module.get_submodule(name.rpartition(".")[0]) not in frozen_layers
        }
        buffers = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
        counters = {name: tensor for name, tensor in state.items() if name not in buffers}
        self.buffers, self.counters = _build_layout(buffers), _build_layout(counters)
        self._initial_state = {
            "buffers": _pack_tensors(self.buffers, buffers, torch.float32),
            "counters": _pack_tensors(self.counters, counters, torch.int64),
        }
        self.module = module.to(self.device).eval()
        self._linear_layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        if type(module).forward is nn.Sequential.forward:
            name, last_layer = [*module.named_children()][-1]
            is_trainable = {f"{name}.weight", f"{name}.bias"} <= trainable.keys()
            if type(last_layer) is nn.Linear and is_trainable:
                self.head_name = name
        widths = [math.prod(input_shape), *(layer.out_features for layer in self._linear_layers)]
        self.max_batch_rows = max(
            BLOCK_VALUE_COUNT // max(widths) // _ACTIVATION_RATIO, MIN_BATCH_ROWS
        )

    def initialize_model(self, seed: int) -> Arrays:
        return super().initialize_model(seed) | self._initial_state

    def create_module(self) -> nn.Module:
        return deepcopy(self.module)

    def forward(
        self, tensors: dict[str, Tensor], inputs: Tensor, *, training: bool
    ) -> NetworkOutput:
        self.module.train(training)
        for layer in self.frozen_layers:
            layer.training = False
        head_inputs = [inputs]  # The fallback for a module without a linear layer.
        hooks = [
            layer.register_forward_pre_hook(lambda _, arguments: head_inputs.append(arguments[0]))
            for layer in self._linear_layers[-1:]
        ]
        try:
            logits = torch.func.functional_call(self.module, tensors, inputs)
        finally:
            for hook in hooks:
                hook.remove()
        return NetworkOutput(logits, head_inputs[-1])


def _build_layout(tensors: Mapping[str, Tensor]) -> Layout:
    return Layout({name: tuple(tensor.shape) for name, tensor in tensors.items()})


def _pack_tensors(layout: Layout, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> Array:
    flat = torch.empty(layout.size, dtype=dtype)
    for name, view in layout.unpack_tensors(flat).items():
        view.copy_(tensors[name])
    return flat.numpy()

"""The refusal of networks that cannot be trained with differential privacy."""

from itertools import product

import numpy as np
lazy import torch
lazy from torch import Tensor, nn

from fedmend.errors import InvalidError
from fedmend.models.given import GivenNetwork
from fedmend.models.network import MODEL_KEYS, Network
lazy from fedmend.models.module_network import ModuleNetwork

_PROBE_ROW_COUNT = 4
_TOLERANCE = 2e-3
"""The change in a row's logits, relative to the largest, that rounding on a GPU may cause."""


def check_private_network(network: Network) -> None:
    """Raise InvalidError if `network` mixes rows, keeps running statistics or is random.

    Known layers are refused by type. Custom code is tested on synthetic rows, which finds mistakes
    but proves nothing, so a site must still trust the model code that it installs.
    """
    if network.is_dense or isinstance(network, GivenNetwork):
        return
    if isinstance(network, ModuleNetwork):
        for name, layer in network.module.named_modules():
            is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
            has_statistics = is_batch_norm or getattr(layer, "track_running_stats", False)
            if has_statistics and layer not in network.frozen_layers:
                raise _create_error(
                    f"its layer {name!r} ({type(layer).__name__}) uses statistics of other rows; "
                    "set `model.batch_norm = false`, or use GroupNorm in a custom model"
                )
    with (
        torch.no_grad(),
        torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"),
    ):
        _probe_network(network)


def _probe_network(network: Network) -> None:
    """Raise InvalidError if a row's logits on synthetic inputs depend on more than that row."""
    model = network.initialize_model(0)
    state = {key: network.to_tensor(model[key].copy()) for key in MODEL_KEYS}
    shape = (_PROBE_ROW_COUNT, *network.input_shape)
    inputs = network.to_tensor(np.random.default_rng(0).standard_normal(shape, np.float32))

    def compute_logits(rows: Tensor, *, training: bool = False) -> Tensor:
        return network.forward(network.unpack_model(state), rows, training=training).logits

    rng_state = torch.get_rng_state()
    logits = compute_logits(inputs)
    tolerance = _TOLERANCE * logits.abs().max()
    is_repeatable = (compute_logits(inputs) - logits).abs().max() <= tolerance
    if not (is_repeatable and torch.equal(rng_state, torch.get_rng_state())):
        raise _create_error("its output for the same rows varies between calls in eval mode")
    for training, index in product((False, True), (0, -1)):
        other_inputs = 3 * inputs + 1
        other_inputs[index] = inputs[index]
        outputs = []
        for rows in (inputs, other_inputs):
            torch.manual_seed(0)  # Dropout then gives both batches the same mask.
            outputs.append(compute_logits(rows, training=training)[index])
        if not training:
            outputs.append(compute_logits(inputs[index][None])[0])
        if (torch.stack(outputs) - outputs[0]).abs().max() > tolerance:
            raise _create_error("its output for one row depends on the other rows of the batch")
    if not all(np.array_equal(state[key].numpy(force=True), model[key]) for key in MODEL_KEYS):
        raise _create_error("it updates its buffers from the rows that it sees")


def _create_error(reason: str) -> InvalidError:
    return InvalidError(f"the model cannot be trained with differential privacy: {reason}")

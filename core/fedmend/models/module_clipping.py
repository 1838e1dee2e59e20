"""Clipping of any network's per-patient gradients, which `torch.func.vmap` computes explicitly.

Each patient has a separate forward pass, so no layer can mix patients. It runs in eval mode,
because a dropout mask would depend on how many rows were processed before.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedmend.arrays import Arrays, Floats
from fedmend.models.inputs import ModelInputs
from fedmend.models.network import BLOCK_VALUE_COUNT, MODEL_KEYS, Network
from fedmend.models.patient_batches import (
    ROUNDING_MARGIN,
    LogitGradients,
    PatientBatch,
    compute_clip_factors,
)

MAX_GRADIENT_VALUE_COUNT = 8 * BLOCK_VALUE_COUNT
"""The upper bound on the total size of a batch's gradients, unless one gradient is larger."""


class ModuleClipping:
    """Clips the gradients of `network` at `model`, for rows of `inputs`."""

    def __init__(self, network: Network, model: Arrays, inputs: ModelInputs) -> None:
        self._network, self._inputs = network, inputs
        self._tensors = network.unpack_model({k: network.to_tensor(model[k]) for k in MODEL_KEYS})

    def add_patients(
        self, total: Floats, patients: PatientBatch, logit_gradients: LogitGradients
    ) -> None:
        """Add each patient's mean gradient, clipped to norm 1, to the (weight_count,) `total`."""
        network = self._network
        batch_size = min(
            network.max_batch_rows // patients.row_indices.shape[1],
            MAX_GRADIENT_VALUE_COUNT // network.weight_count,
        )
        sums = torch.zeros(network.weight_count, device=network.device)
        views = network.weights.unpack_tensors(sums).values()
        for batch in patients.split(max(batch_size, 1) if _supports_vmap(network) else 1, axis=0):
            gradients = self._compute_gradients(batch, logit_gradients)
            # `sum` adds pairwise, so unlike `vector_norm` it stays accurate for many weights.
            squared_norms = torch.stack([g.square().sum(1) for g in gradients]).sum(0)
            factors = compute_clip_factors(squared_norms.numpy(force=True) * (1 + ROUNDING_MARGIN))
            for view, gradient in zip(views, gradients, strict=True):
                finite = gradient if factors.all() else gradient.nan_to_num(0, 0, 0)
                view += (network.to_tensor(factors) @ finite).view(view.shape)
        total += sums.numpy(force=True)

    def _compute_gradients(
        self, batch: PatientBatch, logit_gradients: LogitGradients
    ) -> list[Tensor]:
        """Return the (patients, size) gradients of each trainable tensor."""
        network, patient_count = self._network, len(batch.row_indices)
        copies = _copy_weights(network, self._tensors, patient_count)
        gradients: list[Tensor] = []
        for part in batch.split(network.max_batch_rows, axis=1):
            inputs = network.to_tensor(self._inputs[part.row_indices])
            logits = _compute_logits(network, self._tensors, copies, inputs).flatten(0, 1)
            errors = logit_gradients(logits.numpy(force=True), part.row_indices.reshape(-1))
            loss = (logits * network.to_tensor(errors * part.row_weights.reshape(-1, 1))).sum()
            terms = torch.autograd.grad(loss, [*copies.values()], materialize_grads=True)
            gradients = [*map(torch.add, gradients, terms, strict=True)] if gradients else [*terms]
        return [gradient.reshape(patient_count, -1) for gradient in gradients]


def _copy_weights(network: Network, tensors: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    """Return the trainable `tensors` as differentiable views with a leading axis of `count`."""
    return {
        name: tensors[name].expand(count, *shape).requires_grad_()
        for name, shape in network.weights.shapes.items()
    }


def _compute_logits(
    network: Network, tensors: dict[str, Tensor], copies: dict[str, Tensor], inputs: Tensor
) -> Tensor:
    """Apply each patient's `copies` of the weights to its (patients, rows, ...) `inputs`."""

    def apply_network(weights: dict[str, Tensor], rows: Tensor) -> Tensor:
        return network.forward(tensors | weights, rows, training=False).logits

    if len(inputs) == 1:
        return apply_network({name: copy[0] for name, copy in copies.items()}, inputs[0])[None]
    logits: Tensor = torch.func.vmap(apply_network)(copies, inputs)
    return logits


@lru_cache(maxsize=4)
def _supports_vmap(network: Network) -> bool:
    """Return False for a network that `vmap` rejects, such as one that branches on its input."""
    model = network.initialize_model(0)
    tensors = network.unpack_model({key: network.to_tensor(model[key]) for key in MODEL_KEYS})
    copies = _copy_weights(network, tensors, 2)
    inputs = network.to_tensor(np.zeros((2, 2, *network.input_shape), np.float32))
    try:
        loss = _compute_logits(network, tensors, copies, inputs).sum()
        torch.autograd.grad(loss, [*copies.values()], materialize_grads=True)
    except RuntimeError:
        return False
    return True

"""Selected entries of the cross-entropy gradient at several weight vectors, in eval mode.

Both classes are constructed from `probe_weights`, one flat weight vector per probe, and
`entry_indices`, (probes, entries) indices into those vectors. Both are called with chunks of rows:
`inputs` is (chunks, rows, ...), as is `labels`, and `loss_weights` is (chunks, rows). They
return the gradient of each chunk's weighted sum of losses, as (chunks, probes, entries).
"""

import math
import warnings
from collections.abc import Sequence

import numpy as np
lazy import torch
lazy from torch import Tensor

from fedmend.arrays import Floats, Ints
from fedmend.models.dense import DenseNetwork
from fedmend.models.network import Network


class FullGradients:
    """Computes each full gradient with autograd and indexes it. Works for any network."""

    def __init__(
        self, network: Network, probe_weights: Sequence[Floats], entry_indices: Ints
    ) -> None:
        self._network = network
        self._weights = [network.to_tensor(weights).requires_grad_() for weights in probe_weights]
        self._entry_indices = network.to_tensor(entry_indices)

    def __call__(self, inputs: Tensor, labels: Tensor, loss_weights: Tensor) -> Tensor:
        chunks = zip(inputs, labels, loss_weights, strict=True)
        return torch.stack([self._compute_chunk_entries(*chunk) for chunk in chunks])

    def _compute_chunk_entries(
        self, inputs: Tensor, labels: Tensor, loss_weights: Tensor
    ) -> Tensor:
        network, entries = self._network, []
        for weights, indices in zip(self._weights, self._entry_indices, strict=True):
            tensors = network.weights.unpack_tensors(weights)
            logits = network.forward(tensors, inputs, training=False).logits
            loss = network.label_task.compute_losses(logits, labels) @ loss_weights
            entries.append(torch.autograd.grad(loss, weights)[0][indices])
        return torch.stack(entries)


class SampledGradients:
    """Computes only the requested entries for a dense network, at about a forward pass's cost.

    A weight's gradient is the sum, over rows, of its input activation times its output's error.
    Activations and errors are laid out as (probes, units, rows), so each entry is the dot product
    of two contiguous vectors. A bias is treated as the weight of an extra unit with constant 1.
    """

    def __init__(
        self,
        network: DenseNetwork,
        probe_weights: Sequence[Floats],
        entry_indices: Ints,
        batch_shape: tuple[int, int],
    ) -> None:
        """Preallocate buffers for calls whose `loss_weights` have `batch_shape`, (chunks, rows)."""
        chunk_count, self._label_task = batch_shape[0], network.label_task
        self._layers = [
            _SampledLayer(network, name, probe_weights, entry_indices, chunk_count)
            for name in network.layer_names
        ]
        output_indices = np.concatenate([layer.output_indices for layer in self._layers])
        self._output_order = network.to_tensor(np.argsort(output_indices).astype(np.int32))
        self._output_shape = (chunk_count, *entry_indices.shape)
        matrices = self._layers[0].matrices
        self._inputs = matrices.new_ones(matrices.shape[2], math.prod(batch_shape))

    def __call__(self, inputs: Tensor, labels: Tensor, loss_weights: Tensor) -> Tensor:
        first_layer, *later_layers = self._layers
        self._inputs[:-1] = inputs.reshape(loss_weights.numel(), -1).T
        layer_inputs = [self._inputs]
        matrices = first_layer.matrices
        output = (matrices.flatten(0, 1) @ self._inputs).view(*matrices.shape[:2], -1)
        for layer in later_layers:
            layer_inputs.append(output.relu_())
            output = layer.matrices @ output
        errors = self._label_task.compute_residuals(output, labels.flatten(0, 1))
        errors *= loss_weights.flatten()
        entries = []
        for layer in reversed(self._layers):
            activations = layer_inputs.pop()
            entries.append(layer.compute_entries(activations, errors))
            if layer is not first_layer:
                errors = (layer.matrices.mT @ errors).mul_(activations.sign_())
        return torch.cat(entries[::-1]).index_select(0, self._output_order).view(self._output_shape)


class _SampledLayer:
    """One linear layer of every probe, and the gradient entries requested from that layer."""

    matrices: Tensor
    """The weights, (probes, outputs, inputs), with the bias as the last input."""
    output_indices: Ints
    """The flat index of each computed entry in the (chunks, probes, entries) result."""

    def __init__(
        self,
        network: DenseNetwork,
        name: str,
        probe_weights: Sequence[Floats],
        entry_indices: Ints,
        chunk_count: int,
    ) -> None:
        layer_names, slices = network.layer_names, network.weights.slices
        # The bias follows the weights, as one more row of an (inputs, outputs) matrix.
        start, stop = slices[f"{name}.weight"].start, slices[f"{name}.bias"].stop
        fan_out, fan_in = network.weights.shapes[f"{name}.weight"]
        probe_count, input_count = len(probe_weights), fan_in + 1
        output_count = fan_out + (name != layer_names[-1])
        zeros = np.zeros((probe_count, output_count, input_count), np.float32)
        self.matrices = network.to_tensor(zeros)
        for matrix, weights in zip(self.matrices, probe_weights, strict=True):
            matrix[:fan_out] = network.to_tensor(weights[start:stop]).view(input_count, fan_out).T
        self.matrices[:, fan_out:, -1] = 1  # Propagates the constant unit to the next layer.

        probe_indices, positions = np.nonzero((start <= entry_indices) & (entry_indices < stop))
        offsets = entry_indices[probe_indices, positions] - start
        input_units, output_units = np.divmod(offsets, fan_out)
        output_units += probe_indices * output_count
        if name != layer_names[0]:  # Only the first layer's inputs are shared by all probes.
            input_units += probe_indices * input_count
            input_count *= probe_count
        chunk_indices = np.arange(chunk_count)[:, None]
        column_indices = (input_units * chunk_count + chunk_indices).ravel()
        row_indices = (output_units * chunk_count + chunk_indices).ravel()
        order = np.argsort(row_indices, kind="stable")
        output_rows = chunk_indices * probe_count + probe_indices
        self.output_indices = (output_rows * entry_indices.shape[1] + positions).ravel()[order]
        shape = probe_count * output_count * chunk_count, input_count * chunk_count
        self._pattern = _build_csr_pattern(
            network, row_indices[order], column_indices[order], shape
        )

    def compute_entries(self, activations: Tensor, errors: Tensor) -> Tensor:
        """Return the requested entries, in the order of `output_indices`."""
        pattern = self._pattern
        errors = errors.view(pattern.shape[0], -1)
        activations = activations.view(pattern.shape[1], -1)
        products: Tensor = torch.sparse.sampled_addmm(
            pattern, errors, activations.T, beta=0, out=pattern
        )
        return products.values()


def _build_csr_pattern(
    network: Network, row_indices: Ints, column_indices: Ints, shape: tuple[int, int]
) -> Tensor:
    """Build a CSR matrix with explicit zeros at the given positions, which are sorted by row."""
    row_starts = np.searchsorted(row_indices, np.arange(shape[0] + 1))
    with warnings.catch_warnings(action="ignore"):  # Torch warns that CSR support is in beta.
        return torch.sparse_csr_tensor(
            network.to_tensor(row_starts.astype(np.int32)),
            network.to_tensor(column_indices.astype(np.int32)),
            network.to_tensor(np.zeros(len(row_indices), np.float32)),
            shape,
            check_invariants=True,
        )

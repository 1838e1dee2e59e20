"""Gradient sketches for a study with differential privacy: sums of clipped patients' sketches.

A patient's sketch is the mean of its rows' sketches (see `probes`), and is clipped over all probes
together. The task and its probes are those of a study without noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, groupby
from operator import itemgetter

import numpy as np
lazy import torch
lazy from torch import Tensor

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.models.dense import DenseNetwork
from fedmend.models.gradients import FullGradients, SampledGradients, _build_csr_pattern
from fedmend.models.network import Network
from fedmend.site import probes
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import PUBLIC, Fields, Mechanism

CLIP_NORM = 1.0
"""The upper bound on the L2 norm of a patient's (probes, indices) sketch. Nearly all sketches at
random weights exceed it, which maximizes the signal-to-noise ratio. Selectors ignore the scale."""
_MAX_BATCH_ROWS = 256
_MAX_BATCH_CHUNKS = 16


def get_reply_fields(network: Network, budget_fraction: float) -> Fields:
    """Return the fields of a reply to a probe task, which spends `budget_fraction` of μ²."""
    fields = probes.get_reply_fields(network)
    return {
        "sketches": replace(
            fields["sketches"],
            description="Part of each patient's gradient at ten random models, clipped and summed.",
            mechanism=Mechanism(CLIP_NORM, budget_fraction),
        ),
        "weights_digest": replace(fields["weights_digest"], mechanism=PUBLIC),
    }


def compute_sums(context: TaskContext) -> Arrays:
    """Compute the (sites, probes, indices) "sketches", before noise, and the "weights_digest".

    Raises InvalidError if the task's seeds or indices do not fit the network.
    """
    network, site_count = context.network, len(context.site_indices)
    probe_weights, indices = _load_probes(context)
    sums = np.zeros((site_count, *indices.shape))
    row_indices, row_sites = context.row_indices, context.row_site_indices
    if isinstance(network, DenseNetwork):
        is_only_row = context.site_data.patient_weights[row_indices] == 1
        sum_clipped_rows = _ClippedRowSums(network, probe_weights, indices)
        batch_size = min(_MAX_BATCH_ROWS, network.max_batch_rows)
        for site_index, site_rows in _split_by_key(
            row_sites[is_only_row], row_indices[is_only_row]
        ):
            for batch in map(context.load_batch, _split_into_chunks(site_rows, batch_size)):
                sums[site_index] += sum_clipped_rows(batch.inputs, batch.labels)
        row_indices, row_sites = row_indices[~is_only_row], row_sites[~is_only_row]
    patients = context.site_data.patient_indices[row_indices]
    site_by_patient = dict(zip(patients.tolist(), row_sites.tolist(), strict=True))
    chunk_sketches = _iterate_chunk_sketches(context, row_indices, probe_weights, indices)
    for patient, chunks in groupby(chunk_sketches, itemgetter(0)):
        sketch = sum((chunk for _, chunk in chunks), np.zeros(indices.shape))
        # A non-finite sketch counts as zero, because it would otherwise erase the whole sum.
        if math.isfinite(norm := float(np.linalg.norm(sketch))):
            sums[site_by_patient[patient]] += sketch * (CLIP_NORM / max(norm, CLIP_NORM))
    digest = probes._hash_weights(probe_weights)
    return {"sketches": sums, "weights_digest": np.tile(digest, (site_count, 1))}


def _load_probes(context: TaskContext) -> tuple[list[Floats], Ints]:
    """Return each probe's weights and the (probes, indices) sampled indices of the task."""
    network, probe_seeds = context.network, context.task.arrays["seeds"]
    indices = context.task.arrays["indices"].astype(np.int64)
    shape = probes.get_reply_fields(network)["sketches"].shape
    if (
        indices.shape != shape
        or probe_seeds.shape != shape[:1]
        or (np.diff(indices, prepend=-1, append=network.weight_count) <= 0).any()
    ):
        raise InvalidError(
            f"a probe task must have {shape[0]} seeds, each with {shape[1]} strictly increasing "
            f"indices in [0, {network.weight_count}); got seeds of shape {probe_seeds.shape} "
            f"and indices of shape {indices.shape}"
        )
    return [network.initialize_weights(int(seed)) for seed in probe_seeds], indices


def _split_by_key(keys: Ints, values: Ints) -> list[tuple[int, Ints]]:
    """Return each distinct entry of `keys`, in ascending order, with its `values`."""
    order = np.argsort(keys, kind="stable")
    unique_keys, starts = np.unique(keys[order], return_index=True)
    return list(zip(unique_keys.tolist(), np.split(values[order], starts)[1:], strict=True))


def _split_into_chunks(values: Ints, max_length: int) -> list[Ints]:
    return [values[start : start + max_length] for start in range(0, len(values), max_length)]


def _iterate_chunk_sketches(
    context: TaskContext, row_indices: Ints, probe_weights: Sequence[Floats], indices: Ints
) -> Iterator[tuple[int, Floats]]:
    """Yield (patient index, (probes, indices) term) pairs, ordered by patient.

    A patient's terms sum to its sketch. Each is computed from one chunk of its `row_indices`.
    """
    network, site_data = context.network, context.site_data
    if not (rows_by_patient := _split_by_key(site_data.patient_indices[row_indices], row_indices)):
        return
    chunk_length = min(_MAX_BATCH_ROWS, network.max_batch_rows)
    compute_gradients: FullGradients | SampledGradients
    if isinstance(network, DenseNetwork):
        chunk_length = min(chunk_length, math.ceil(len(row_indices) / len(rows_by_patient)))
        chunk_count = min(_MAX_BATCH_ROWS // chunk_length, _MAX_BATCH_CHUNKS)
        batch_shape = (chunk_count, chunk_length)
        compute_gradients = SampledGradients(network, probe_weights, indices, batch_shape)
    else:
        # A custom module may mix the rows of a batch, so a batch has only one patient's rows.
        chunk_count = 1
        compute_gradients = FullGradients(network, probe_weights, indices)
    chunks = (
        (patient, chunk)
        for patient, patient_rows in rows_by_patient
        for chunk in _split_into_chunks(patient_rows, chunk_length)
    )
    for batch_chunks in batched(chunks, chunk_count, strict=False):
        _, first_chunk = batch_chunks[0]
        shape = (chunk_count, chunk_length if network.is_dense else len(first_chunk))
        batch_rows = np.full(shape, first_chunk[0])  # Padding has a loss weight of 0.
        loss_weights = np.zeros(shape, np.float32)
        for chunk_index, (_, chunk) in enumerate(batch_chunks):
            batch_rows[chunk_index, : len(chunk)] = chunk
            loss_weights[chunk_index, : len(chunk)] = site_data.patient_weights[chunk]
        batch = context.load_batch(batch_rows)
        terms = compute_gradients(batch.inputs, batch.labels, context.to_tensor(loss_weights))
        yield from zip(map(itemgetter(0), batch_chunks), terms.numpy(force=True), strict=False)


class _ClippedRowSums:
    """Sums rows' clipped sketches for a dense network, without materializing any row's sketch.

    A gradient entry is an activation times an error, so a row's squared norm is a sparse bilinear
    form in their squares. Activations and errors are laid out as (probes, units, rows).
    """

    def __init__(
        self, network: DenseNetwork, probe_weights: Sequence[Floats], indices: Ints
    ) -> None:
        self._shape, self._label_task = indices.shape, network.label_task
        self._layers = [
            _DenseLayer(network, name, probe_weights, indices) for name in network.layer_names
        ]

    def __call__(self, inputs: Tensor, labels: Tensor) -> Floats:
        """Return the (probes, indices) sum over the rows of `inputs` and `labels`."""
        row_count = len(labels)
        inputs = torch.cat([inputs.flatten(1).T, inputs.new_ones(1, row_count)])
        matrices = self._layers[0].matrices
        output = (matrices.flatten(0, 1) @ inputs).view(*matrices.shape[:2], row_count)
        activations = [inputs]
        for layer in self._layers[1:]:
            activations.append(output.relu_())
            output = layer.matrices @ output
        errors = [self._label_task.compute_residuals(output, labels)]
        for layer, layer_inputs in zip(self._layers[:0:-1], activations[:0:-1], strict=True):
            errors.insert(0, (layer.matrices.mT @ errors[0]).mul_(layer_inputs.sign()))
        factors = [
            (layer, layer_inputs.view(-1, row_count), layer_errors.view(-1, row_count))
            for layer, layer_inputs, layer_errors in zip(
                self._layers, activations, errors, strict=True
            )
        ]
        squared_norms = inputs.new_zeros(row_count)
        for layer, layer_inputs, layer_errors in factors:
            input_sums = layer.mask @ layer_inputs.square()
            squared_norms += input_sums.mul_(layer_errors).mul_(layer_errors).sum(0)
        clip_factors = CLIP_NORM / squared_norms.sqrt_().clamp_(min=CLIP_NORM)
        sums = np.empty(math.prod(self._shape), np.float32)
        for layer, layer_inputs, layer_errors in factors:
            products = torch.sparse.sampled_addmm(
                layer.mask, layer_errors.mul_(clip_factors), layer_inputs.T, beta=0
            )
            sums[layer.output_indices] = products.values().numpy(force=True)
        return sums.reshape(self._shape)


class _DenseLayer:
    """One linear layer of every probe. Its bias is the weight of a last input with constant 1."""

    matrices: Tensor
    """(probes, outputs, inputs) weights. A hidden layer's last output is the constant."""
    mask: Tensor
    """A CSR matrix over all probes' outputs and inputs, which is 1 at the sampled weights."""
    output_indices: Ints
    """The flat index in the (probes, indices) sketch of each entry of `mask`."""

    def __init__(
        self, network: DenseNetwork, name: str, probe_weights: Sequence[Floats], indices: Ints
    ) -> None:
        slices, probe_count = network.weights.slices, len(probe_weights)
        start, stop = slices[f"{name}.weight"].start, slices[f"{name}.bias"].stop
        fan_out, fan_in = network.weights.shapes[f"{name}.weight"]
        input_count, output_count = fan_in + 1, fan_out + (name != network.head_name)
        matrices = np.zeros((probe_count, output_count, input_count), np.float32)
        for matrix, weights in zip(matrices, probe_weights, strict=True):
            matrix[:fan_out] = weights[start:stop].reshape(input_count, fan_out).T
        matrices[:, fan_out:, -1] = 1
        self.matrices = network.to_tensor(matrices)

        flat_indices = np.flatnonzero((start <= indices) & (indices < stop))
        probe_indices = flat_indices // indices.shape[1]
        input_units, output_units = np.divmod(indices.flat[flat_indices] - start, fan_out)
        output_units += probe_indices * output_count
        if name != network.layer_names[0]:  # Only the first layer's inputs are shared by probes.
            input_units += probe_indices * input_count
            input_count *= probe_count
        order = np.argsort(output_units, kind="stable")
        self.output_indices = flat_indices[order]
        shape = probe_count * output_count, input_count
        self.mask = _build_csr_pattern(network, output_units[order], input_units[order], shape)
        self.mask.values().fill_(1)

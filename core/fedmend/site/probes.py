"""Gradient sketches: a site's mean gradient at random weights (a probe), sampled at some indices.

Kim, "GPAEC" (AAAI 2026, doi 10.1609/aaai.v40i27.39419), sections 4.3 and 4.4.
"""

import hashlib
import math
from collections.abc import Iterable

import numpy as np
lazy from torch import Tensor

from fedmend import seeds
from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.models.dense import DenseNetwork
from fedmend.models.gradients import FullGradients, SampledGradients
from fedmend.models.network import Network
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Field, Fields

PROBE_COUNT = 10
"""The number of random weight vectors per stage."""
MAX_INDEX_COUNT = 2_000
"""The number of gradient entries sampled per probe, unless the network has fewer weights."""
_MAX_BATCH_ROWS = 500
"""The maximum number of rows per gradient computation, which bounds its memory."""


def get_reply_fields(network: Network) -> Fields:
    """Return the fields of a reply to a probe task for `network`."""
    shape = (PROBE_COUNT, min(MAX_INDEX_COUNT, network.weight_count))
    return {
        "sketches": Field(
            shape, "float32", "Part of the mean gradient at each of ten random models."
        ),
        "weights_digest": Field((32,), "uint8", "A digest of those models, which hold no data."),
    }


def generate_probes(network: Network, seed: int) -> tuple[Arrays, Arrays]:
    """Return the arrays of a probe task drawn from `seed`, and the digest that replies must match.

    The task's "seeds" have shape (probes,), and its "indices" (probes, indices).
    """
    rng = seeds.create_generator(seed, "probes")
    probe_seeds = rng.integers(1 << 62, size=PROBE_COUNT)
    index_count = min(MAX_INDEX_COUNT, network.weight_count)
    indices = np.sort(
        [rng.choice(network.weight_count, index_count, replace=False) for _ in probe_seeds]
    )
    digest = _hash_weights(map(network.initialize_weights, probe_seeds.tolist()))
    return {"seeds": probe_seeds, "indices": indices.astype(np.int32)}, {"weights_digest": digest}


def compute_sketches(context: TaskContext) -> Arrays:
    """Compute the (sites, probes, indices) "sketches" and the (sites, 32) "weights_digest".

    Raises InvalidError if the task's seeds or indices do not fit the network.
    """
    network, site_count = context.network, len(context.site_indices)
    probe_seeds = context.task.arrays["seeds"]
    indices = context.task.arrays["indices"].astype(np.int64)
    shape = get_reply_fields(network)["sketches"].shape
    if (
        indices.shape != shape
        or probe_seeds.shape != (PROBE_COUNT,)
        or (np.diff(indices, prepend=-1, append=network.weight_count) <= 0).any()
    ):
        raise InvalidError(
            f"a probe task must have {PROBE_COUNT} seeds, each with {shape[1]} strictly increasing "
            f"indices in [0, {network.weight_count}); got seeds of shape {probe_seeds.shape} "
            f"and indices of shape {indices.shape}"
        )
    probe_weights = [network.initialize_weights(int(seed)) for seed in probe_seeds]
    site_indices, row_indices, loss_weights = _split_into_chunks(context)
    compute_gradients = (
        SampledGradients(network, probe_weights, indices, row_indices.shape[1:])
        if isinstance(network, DenseNetwork)
        else FullGradients(network, probe_weights, indices)
    )
    # Allocated by NumPy, which requests huge pages; torch does not.
    sketches = context.to_tensor(np.zeros((site_count, *shape), np.float32))
    batches = map(context.load_batch, row_indices)
    for batch_sites, batch, batch_weights in zip(site_indices, batches, loss_weights, strict=True):
        gradients = compute_gradients(batch.inputs, batch.labels, batch_weights)
        for site_index, chunk_gradient in zip(batch_sites, gradients, strict=True):
            sketches[site_index].add_(chunk_gradient)
    return {
        "sketches": sketches.numpy(force=True),
        "weights_digest": np.tile(_hash_weights(probe_weights), (site_count, 1)),
    }


def _hash_weights(probe_weights: Iterable[Floats]) -> Array:
    digest = hashlib.sha256()
    for weights in probe_weights:
        digest.update(weights.astype("<f4", copy=False).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _split_into_chunks(context: TaskContext) -> tuple[Ints, Ints, Tensor]:
    """Split each site's rows into chunks of equal length, and group the chunks into batches.

    Returns the (batches, chunks) site index of each chunk, and the (batches, chunks, length) row
    indices and loss weights. Padding, in a site's last chunk and in the last batch, has weight 0.
    """
    row_counts = context.row_counts
    median_count = int(np.median(row_counts))
    max_length = min(_MAX_BATCH_ROWS, context.network.max_batch_rows)
    chunk_length = math.ceil(median_count / math.ceil(median_count / max_length))
    chunk_counts = -(-row_counts // chunk_length)
    chunk_sites = np.repeat(np.arange(len(row_counts)), chunk_counts)
    first_chunks = np.cumsum(chunk_counts) - chunk_counts
    indices_in_site = np.arange(len(chunk_sites)) - first_chunks[chunk_sites]
    positions = indices_in_site[:, None] * chunk_length + np.arange(chunk_length)
    site_row_counts = row_counts[chunk_sites, None]
    loss_weights = ((positions < site_row_counts) / site_row_counts).astype(np.float32)
    row_indices = context.site_data.get_cyclic_row_indices(
        context.site_indices[chunk_sites], positions
    )
    chunks_per_batch = min(_MAX_BATCH_ROWS // chunk_length, len(chunk_sites))
    padding = (0, -len(chunk_sites) % chunks_per_batch), (0, 0)
    shape = (-1, chunks_per_batch, chunk_length)
    return (
        np.pad(chunk_sites, padding[0]).reshape(-1, chunks_per_batch),
        np.pad(row_indices, padding, "edge").reshape(shape),
        context.to_tensor(np.pad(loss_weights, padding).reshape(shape)),
    )

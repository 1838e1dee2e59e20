"""The gradient of a model's head (its last linear layer), and the excess loss that it implies.

Under cross-entropy, ⟨∇θ f, θ⟩ = mean loss - mean entropy for the head's parameters θ, exactly.
"""

import numpy as np
lazy import torch
lazy from torch import nn

from fedmend.arrays import Array, Arrays, Floats
from fedmend.models.network import MODEL_KEYS, Network
from fedmend.site.task_context import TaskContext


def get_gradient_shape(network: Network) -> tuple[int, int]:
    """Return (classes, head inputs + 1). The last column is the bias.

    If `network` has no known head, an identity layer on its logits is used as the head.
    """
    name, class_count = network.head_name, network.class_count
    input_count = network.weights.shapes[f"{name}.weight"][1] if name else class_count
    return class_count, input_count + 1


def predict_with_gradient(context: TaskContext) -> tuple[Floats, Floats]:
    """Return the log probabilities and (sites, classes, inputs + 1) mean gradients.

    Both come from one forward pass, so they are consistent on any device, even under dropout.
    """
    network, row_count = context.network, len(context.row_indices)
    tensors = network.unpack_model(
        {key: context.to_tensor(context.task.arrays[key]) for key in MODEL_KEYS}
    )
    task = network.label_task
    log_probabilities = np.empty((row_count, *task.label_shape, task.class_count), np.float32)
    gradient_sums = np.zeros((len(context.site_indices), *get_gradient_shape(network)))
    for start in range(0, row_count, network.max_batch_rows):
        chunk = slice(start, start + network.max_batch_rows)
        batch = context.load_batch(context.row_indices[chunk])
        with torch.no_grad():
            logits, hidden = network.forward(tensors, batch.inputs, training=False)
        log_probabilities[chunk] = task.to_log_probabilities(logits).numpy(force=True)
        residuals = task.compute_residuals(logits.T, batch.labels).T
        inputs = nn.functional.pad(hidden if network.head_name else logits, (0, 1), value=1)
        sites = np.unique_counts(context.row_site_indices[chunk])
        row_counts = sites.counts.tolist()
        for site_index, site_residuals, site_inputs in zip(
            sites.values.tolist(),
            torch.split(residuals, row_counts),
            torch.split(inputs, row_counts),
            strict=True,
        ):
            gradient_sums[site_index] += (site_residuals.T @ site_inputs).numpy(force=True)
    return log_probabilities, gradient_sums / context.row_counts[:, None, None]


def compute_excess_loss(gradients: Array, network: Network, model: Arrays) -> Floats:
    """Return the (sites,) excess loss, in nats, that the head `gradients` at `model` imply.

    The coordinator calls this on the gradients from `predict_with_gradient`.
    """
    parameters = np.eye(*get_gradient_shape(network))
    if name := network.head_name:
        slices = (network.weights.slices[f"{name}.{kind}"] for kind in ("weight", "bias"))
        parameters = np.concatenate([model["weights"][span] for span in slices])
        parameters = parameters.reshape(-1, network.class_count).T
    return np.asarray(np.einsum("sij,ij->s", gradients, parameters, dtype=np.float64))

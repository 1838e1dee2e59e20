"""Clipped per-patient gradients, against a literal autograd loop."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch import nn

from fedmend.models.dense import DenseNetwork
from fedmend.models.module_network import ModuleNetwork
from fedmend.models.network import MODEL_KEYS
from fedmend.models.patient_gradients import ClippedGradients
from fedmend.models.scaling import ScaledInputs

SHAPE, CLASS_COUNT = (2, 4, 4), 3
IDENTITY = {"centre": np.zeros(2, np.float32), "spread": np.ones(2, np.float32)}
ROW_COUNTS = [1, 1, 1, 2, 3, 4, 5, 7, 20, 150]


class BranchingModule(nn.Module):
    """Branches on its input, which `vmap` rejects, and has a weight that it never uses."""

    def __init__(self):
        super().__init__()
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(32, CLASS_COUNT)

    def forward(self, inputs):
        return self.head(inputs.flatten(1) if inputs.isfinite().all() else inputs.flatten(1) * 0)


def build_network(kind):
    if kind in ("linear", "mlp"):
        return DenseNetwork(SHAPE, [32, *([6, 5] if kind == "mlp" else []), CLASS_COUNT])
    layers = [nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Dropout(), nn.Flatten()]
    module = nn.Sequential(*layers, nn.Linear(16, CLASS_COUNT))
    return ModuleNetwork(module if kind == "cnn" else BranchingModule(), SHAPE, CLASS_COUNT)


def create_rows(row_counts):
    rng = np.random.default_rng(0)
    patients = rng.permutation(np.repeat(np.arange(len(row_counts)), row_counts))
    features = rng.standard_normal((len(patients), *SHAPE), np.float32)
    return features, rng.integers(CLASS_COUNT, size=len(patients)), patients


def compute_clipped_sum(network, model, features, labels, patients, clip_norm):
    def compute_logit_gradients(logits, row_indices):
        one_hot = np.eye(CLASS_COUNT, dtype=np.float32)[labels[row_indices]]
        return (softmax(logits, axis=1) - one_hot) / clip_norm

    gradients = ClippedGradients(network, model, ScaledInputs(features, IDENTITY))
    return gradients.compute_sum(np.arange(len(labels)), patients, compute_logit_gradients)


def compute_literal_gradients(network, model, features, labels, patients):
    gradients = []
    for patient in np.unique(patients):
        tensors = {key: network.to_tensor(model[key].copy()) for key in MODEL_KEYS}
        weights, mask = tensors["weights"].requires_grad_(), patients == patient
        inputs = network.to_tensor(features[mask])
        logits = network.forward(network.unpack_model(tensors), inputs, training=False).logits
        loss = nn.functional.cross_entropy(logits, network.to_tensor(labels[mask]))
        gradients.append(torch.autograd.grad(loss, weights)[0].numpy(force=True))
    return np.array(gradients, np.float64)


@pytest.mark.parametrize("max_batch_rows", [8, 1000])
@pytest.mark.parametrize("kind", ["linear", "mlp", "cnn", "branching"])
def test_sum_equals_a_loop_over_patients(kind, max_batch_rows):
    network, rows = build_network(kind), create_rows(ROW_COUNTS)
    network.max_batch_rows = max_batch_rows
    model = network.initialize_model(1)
    gradients = compute_literal_gradients(network, model, *rows)
    norms = np.linalg.norm(gradients, axis=1)
    for clip_norm in (float(np.median(norms)), float(norms.min() / 2)):
        expected = (gradients / np.maximum(norms, clip_norm)[:, None]).sum(0)
        actual = compute_clipped_sum(network, model, *rows, clip_norm)
        np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("row_count", [1, 3, 150])
@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_patient_whose_gradient_overflows_counts_as_zero(kind, row_count):
    network = build_network(kind)
    model = network.initialize_model(1)
    features, labels, patients = create_rows([row_count, 1, 3, 150])
    # Only patient 0 has a value in the first input, whose weights make the logits overflow.
    model["weights"][: 3 if kind == "linear" else 6] = 3e38
    features[:, 0, 0, 0] = np.where(patients == 0, 10, 0)
    others = patients != 0
    expected = compute_clipped_sum(
        network, model, features[others], labels[others], patients[others], 1
    )
    actual = compute_clipped_sum(network, model, features, labels, patients, 1)
    assert np.linalg.norm(expected) > 0.1
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_nan_in_a_module_affects_only_its_patient():
    class Root(nn.Module):
        def forward(self, inputs):
            return (inputs.flatten(1) + 6).sqrt()

    network = ModuleNetwork(nn.Sequential(Root(), nn.Linear(32, CLASS_COUNT)), SHAPE, CLASS_COUNT)
    model, (features, labels, patients) = network.initialize_model(1), create_rows([2, 2, 2])
    others = patients != 0
    features[np.flatnonzero(~others)[0], 0, 0, 0] = -9
    expected = compute_clipped_sum(
        network, model, features[others], labels[others], patients[others], 1
    )
    assert np.linalg.norm(expected) > 0.1
    np.testing.assert_allclose(
        compute_clipped_sum(network, model, features, labels, patients, 1), expected, atol=1e-5
    )


def test_rows_whose_gradients_nearly_cancel_stay_within_the_bound():
    network, rng = build_network("linear"), np.random.default_rng(0)
    model = network.initialize_model(0) | {"weights": np.zeros(network.weight_count, np.float32)}
    for _ in range(50):
        features = rng.standard_normal(SHAPE) + 1e-4 * rng.standard_normal((3, *SHAPE))
        total = compute_clipped_sum(
            network, model, features.astype(np.float32), np.arange(3), np.zeros(3, int), 1e-6
        )
        assert np.linalg.norm(total) <= 1


def test_memory_is_bounded_for_a_patient_with_many_rows():
    network, rows = build_network("mlp"), create_rows([20_000, 1])
    network.max_batch_rows = 500
    tracemalloc.start()
    try:
        compute_clipped_sum(network, network.initialize_model(1), *rows, 1)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < rows[0].nbytes

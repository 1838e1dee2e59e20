from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedmend.errors import InvalidError
from fedmend.models.architectures import build_network
from fedmend.site import private_probes, probes
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import PUBLIC, Mechanism, Phase, Task
from tests.support.modules import build_reference_module
from tests.support.studies import make_site_data, make_study


class BatchCentering(nn.Module):
    """A custom layer whose output for one row depends on the batch's other rows."""

    def forward(self, inputs):
        return inputs - inputs.mean(0)


class SquareRoot(nn.Module):
    """A custom layer that returns NaN for negative inputs."""

    def forward(self, inputs):
        return inputs.sqrt()


CUSTOM_MODELS = {
    "centering": lambda shape, count: nn.Sequential(BatchCentering(), nn.Linear(shape[0], count)),
    "root": lambda shape, count: nn.Sequential(SquareRoot(), nn.Linear(shape[0], count)),
}


def make_context(shape, model, row_counts, patients, hold_out_every=0):
    network = build_network(make_study(shape, model=model), CUSTOM_MODELS)
    site_data = replace(make_site_data(row_counts, shape, hold_out_every), patients=patients)
    arrays, _ = probes.generate_probes(network, 0)
    arrays |= {"centre": np.full(shape[0], 100, "f"), "spread": np.full(shape[0], 60, "f")}
    task = Task(Phase.PROBE, 1, 0, 0, arrays)
    return TaskContext(task, network, site_data, np.arange(len(row_counts)))


def compute_reference_sums(context, clip_norm):
    """Sum each patient's clipped sketch, from a torch module's full gradients."""
    network, site_data, arrays = context.network, context.site_data, context.task.arrays
    module = build_reference_module(network).eval()
    patients = np.unique(site_data.patient_indices[~site_data.held_out])
    sketches = np.zeros((len(patients), *arrays["indices"].shape))
    row_indices = [np.flatnonzero(site_data.patient_indices == patient) for patient in patients]
    for probe_index, (seed, indices) in enumerate(
        zip(arrays["seeds"], arrays["indices"], strict=True)
    ):
        weights = torch.from_numpy(network.initialize_weights(int(seed)))
        module.load_state_dict(network.weights.unpack_tensors(weights), strict=False)
        for sketch, patient_rows in zip(sketches, row_indices, strict=True):
            batch = context.load_batch(patient_rows)
            loss = nn.functional.cross_entropy(module(batch.inputs), batch.labels)
            gradients = torch.autograd.grad(loss, list(module.parameters()))
            flat = torch.cat([(grad.T if grad.ndim == 2 else grad).flatten() for grad in gradients])
            sketch[probe_index] = flat[indices].numpy(force=True)
    sums = np.zeros((len(site_data.sites), *sketches.shape[1:]))
    for sketch, patient_rows in zip(sketches, row_indices, strict=True):
        factor = min(1, clip_norm / np.linalg.norm(sketch))
        sums[site_data.row_site_indices[patient_rows[0]]] += factor * sketch
    return sums


@pytest.mark.parametrize(
    ("shape", "model", "clip_norm"),
    [
        ((6,), {"kind": "linear"}, 1.0),
        ((6,), {"kind": "linear"}, 6.0),
        ((40,), {"hidden": [64, 32]}, 1.0),
        ((2, 4, 4), {"hidden": [3]}, 1e6),
        ((1, 8, 8), {"kind": "cnn", "hidden": [8]}, 1.0),
    ],
)
def test_sums_equal_the_sum_of_each_patients_clipped_mean_sketch(
    shape, model, clip_norm, monkeypatch
):
    monkeypatch.setattr(private_probes, "CLIP_NORM", clip_norm)
    monkeypatch.setattr(private_probes, "_MAX_BATCH_ROWS", 4)
    monkeypatch.setattr(probes, "PROBE_COUNT", 3)
    # Patient 0 of the first site has one row, which is held out.
    patients = np.array([0, 1, 2, 3, 4, 5, 6, 6, *[0, 1] * 2, *[0] * 9, 2])
    context = make_context(shape, model, [8, 14], patients, hold_out_every=100)
    sums = private_probes.compute_sums(context)
    expected = compute_reference_sums(context, clip_norm)
    np.testing.assert_allclose(sums["sketches"], expected, atol=1e-5)
    _, digest = probes.generate_probes(context.network, 0)
    assert (sums["weights_digest"] == digest["weights_digest"]).all()
    reversed_sums = private_probes.compute_sums(replace(context, site_indices=np.array([1, 0])))
    np.testing.assert_allclose(reversed_sums["sketches"][::-1], expected, atol=1e-5)


@pytest.mark.parametrize(("seed", "row_count"), [(0, 1), (1, 300), (2, 40)])
@pytest.mark.parametrize(
    "model",
    [
        {"kind": "linear"},
        {"hidden": [200, 8]},
        {"kind": "custom", "name": "centering"},
        {"kind": "custom", "name": "root"},
    ],
)
def test_removing_one_patient_changes_the_sum_by_at_most_the_sensitivity(model, seed, row_count):
    rng = np.random.default_rng(seed)
    patients = np.array([0, 1, 2, 2, 3, 3, 3, *[4] * row_count])
    context = make_context((6,), model, [len(patients)], patients)
    site_data = context.site_data
    site_data.features[7:] = rng.choice([-1e30, 0, 9999, np.nan, np.inf], (row_count, 6))
    if seed == 2:
        context.task.arrays["centre"][:3] = np.nan, -np.inf, -1e30
        context.task.arrays["spread"][3:] = 0, -1e-20, np.nan
    neighbour = replace(
        site_data,
        total_row_counts=np.array([7]),
        **{key: getattr(site_data, key)[:7] for key in ("features", "held_out", "patients")},
    )
    with np.errstate(all="ignore"):
        first, second = (
            private_probes.compute_sums(replace(context, site_data=data))["sketches"]
            for data in (site_data, neighbour)
        )
    fields = private_probes.get_reply_fields(context.network, 0.1)
    assert fields["sketches"].mechanism == Mechanism(1.0, 0.1)
    assert fields["weights_digest"].mechanism == PUBLIC
    assert first.shape == (1, *fields["sketches"].shape)
    assert np.linalg.norm(first - second) <= 1 + 1e-5


def test_repeated_indices_raise_invalid_error():
    context = make_context((6,), {"kind": "linear"}, [5], None)
    context.task.arrays["indices"][:] = 0
    with pytest.raises(InvalidError, match="strictly increasing indices"):
        private_probes.compute_sums(context)

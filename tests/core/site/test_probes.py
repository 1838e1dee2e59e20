from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import InvalidError
from tests.support.modules import build_reference_module
from tests.support.studies import get_first_step, make_site_data, make_study


def compute_reference_sketch(components, site_data, task, row_mask):
    """Load each probe's weights into a torch module, and sample its full mean gradient."""
    network, module = components.network, build_reference_module(components.network).eval()
    axes = (-1,) + (1,) * (site_data.features.ndim - 2)
    centre, spread = (task.arrays[name].reshape(axes) for name in ("centre", "spread"))
    inputs = network.to_tensor((site_data.features[row_mask] - centre) / spread)
    sketches = []
    for seed, indices in zip(task.arrays["seeds"], task.arrays["indices"], strict=True):
        weights = network.weights.unpack_tensors(
            torch.from_numpy(network.initialize_weights(int(seed)))
        )
        module.load_state_dict(weights, strict=False)
        module.zero_grad()
        nn.functional.cross_entropy(
            module(inputs), network.to_tensor(site_data.labels[row_mask])
        ).backward()
        gradients = [parameter.grad for parameter in module.parameters() if parameter.requires_grad]
        full_gradient = torch.cat(
            [(grad.T if grad.ndim == 2 else grad).flatten() for grad in gradients]
        )
        sketches.append(full_gradient[indices].numpy(force=True))
    return np.stack(sketches)


def build_model_with_dropout_and_frozen_layer(shape, class_count):
    frozen = nn.Linear(shape[0], 9).requires_grad_(False)
    for parameter in frozen.parameters():
        nn.init.normal_(parameter, std=0.3, generator=torch.Generator().manual_seed(0))
    return nn.Sequential(frozen, nn.Tanh(), nn.Dropout(), nn.Linear(9, class_count))


@pytest.mark.parametrize(
    ("shape", "model", "row_counts"),
    [
        ((6,), {"kind": "linear"}, [7, 30, 700]),
        ((6,), {"hidden": [8]}, [600, 700]),
        ((40,), {"hidden": [64, 32]}, [7, 30, 700]),
        ((2, 4, 4), {"hidden": [100]}, [20, 20]),
        ((6,), {"hidden": [8], "batch_norm": True}, [7, 30, 70]),
        ((6,), {"kind": "custom", "name": "dropout"}, [7, 30, 70]),
        ((1, 8, 8), {"kind": "cnn", "hidden": [8]}, [6, 9]),
    ],
)
def test_sketches_equal_sampled_entries_of_each_sites_mean_gradient(shape, model, row_counts):
    components = StudyComponents.from_spec(
        make_study(shape, model=model),
        models={"dropout": build_model_with_dropout_and_frozen_layer},
    )
    site_data = make_site_data(row_counts, shape)
    plan, (reply,) = get_first_step(Engine(components, 0), site_data, "probe")
    assert reply.arrays["sketches"].shape == (
        len(row_counts),
        10,
        min(components.network.weight_count, 2_000),
    )
    for site_index, sketch in enumerate(reply.arrays["sketches"]):
        expected = compute_reference_sketch(
            components, site_data, plan.task, site_data.row_site_indices == site_index
        )
        np.testing.assert_allclose(sketch, expected, atol=1e-5)


@pytest.mark.parametrize(
    "corrupt_indices",
    [
        lambda indices: indices[:, :5],
        lambda indices: indices + 1,
        lambda indices: indices * 0,
        lambda indices: np.tile(indices, (2, 1)),
    ],
)
def test_invalid_probe_indices_raise_invalid_error(corrupt_indices):
    components, site_data = StudyComponents.from_spec(make_study()), make_site_data([30, 30])
    task = get_first_step(Engine(components, 0), site_data, "probe")[0].task
    task = replace(task, arrays=task.arrays | {"indices": corrupt_indices(task.arrays["indices"])})
    with pytest.raises(InvalidError, match="strictly increasing indices"):
        list(execute_task(components, site_data, task, site_data.sites))

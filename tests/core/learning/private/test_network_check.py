"""The refusal of networks that cannot be made private."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from fedmend.errors import InvalidError
from fedmend.learning.private import check_private_network
from fedmend.models.module_network import ModuleNetwork


class FunctionLayer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("total", torch.zeros(()))

    def forward(self, inputs):
        return self.function(self, inputs)


def accumulate_inputs(layer, inputs):
    if layer.training:
        layer.total += inputs.sum()
    return inputs


def build_network(*layers):
    return ModuleNetwork(nn.Sequential(nn.Linear(6, 6), *layers, nn.Linear(6, 2)), (6,), 2)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(6), r"layer '1' \(BatchNorm1d\)"),
        (nn.BatchNorm1d(6, track_running_stats=False), "BatchNorm1d"),
        (nn.InstanceNorm1d(6, track_running_stats=True), "InstanceNorm1d"),
        (FunctionLayer(lambda _, x: x - x.mean(0)), "other rows"),
        (FunctionLayer(lambda _, x: x.cumsum(0)), "other rows"),
        (FunctionLayer(lambda _, x: x / len(x)), "other rows"),
        (FunctionLayer(lambda layer, x: x - layer.training * x.mean(0)), "other rows"),
        (FunctionLayer(lambda _, x: x + 1e-6 * torch.randn_like(x)), "varies between calls"),
        (FunctionLayer(accumulate_inputs), "updates its buffers"),
    ],
)
def test_layer_is_refused(layer, message):
    with pytest.raises(InvalidError, match=message):
        check_private_network(build_network(layer))


def test_layers_within_a_row_are_accepted_and_the_generator_is_unchanged():
    network = build_network(nn.LayerNorm(6), nn.Dropout(), nn.GroupNorm(2, 6))
    rng_state = torch.get_rng_state()
    check_private_network(network)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_coordinator_of_a_dense_model_does_not_import_torch():
    script = """
import sys
import numpy as np
from fedmend.learning.private import PRIVATE_LEARNERS, check_private_network
from fedmend.learning.private.base import StageStart
from fedmend.models.dense import DenseNetwork
network, learner_class = DenseNetwork((3,), [3, 4, 2]), PRIVATE_LEARNERS["site-em"]
check_private_network(network)
learner = learner_class(network, learner_class.Options())
state = learner.begin_stage(StageStart(0, 1, 2, 100, 1, np.full(2, 0.5), 1, {}))
for index in range(learner.round_count):
    learner.get_task_arrays(state, index)
    sums = {name: np.ones(field.shape) for name, field in learner.get_reply_fields(index).items()}
    state = learner.apply_sums(state, index, sums, 100)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

import numpy as np
import pytest
import torch
from torch import nn

from fedmend.engine.components import StudyComponents
from fedmend.seeds import create_generator
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Phase, Task
from tests.support.studies import make_site_data, make_study

TASK_SEED = 7
CUSTOM_MODEL = {"kind": "custom", "name": "dropout"}


def make_context(model):
    models = {"dropout": lambda *_: nn.Sequential(nn.Dropout(), nn.Linear(6, 3))}
    network = StudyComponents.from_spec(make_study(model=model), models=models).network
    task = Task(Phase.TRAIN, 1, 0, TASK_SEED)
    return TaskContext(task, network, make_site_data([10]), np.arange(1))


def test_seed_torch_rng_seeds_from_site_generator_and_restores_global_state():
    context, initial_state = make_context(CUSTOM_MODEL), torch.get_rng_state()
    with context.seed_torch_rng():
        assert torch.initial_seed() == create_generator(TASK_SEED, "site-0").integers(1 << 62)
        torch.rand(3)
    assert torch.equal(torch.get_rng_state(), initial_state)


def test_seed_torch_rng_restores_global_state_after_exception():
    context, initial_state = make_context(CUSTOM_MODEL), torch.get_rng_state()
    with pytest.raises(RuntimeError, match="training failed"), context.seed_torch_rng():
        raise RuntimeError("training failed")
    assert torch.equal(torch.get_rng_state(), initial_state)


def test_seed_torch_rng_for_dense_network_changes_no_generator():
    context, initial_state = make_context({"hidden": [8]}), torch.get_rng_state()
    with context.seed_torch_rng():
        assert torch.equal(torch.get_rng_state(), initial_state)
    assert context.generators[0].random() == create_generator(TASK_SEED, "site-0").random()

"""A site of a private study, given tasks that no honest coordinator sends."""

from dataclasses import replace

import numpy as np
import pytest

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import InvalidError
from fedmend.privacy.noise import NoiseSource
from fedmend.site import evidence
from fedmend.site.task_context import TaskContext
from fedmend.study.ledger import Ledger
from tests.support.studies import make_site_data, make_study

NOISE = NoiseSource({"site-0": bytes(32), "site-1": b"1" * 32})


@pytest.fixture(scope="module")
def components():
    spec = make_study(selector="audit", learner="site-em", privacy={"epsilon": 8})
    return StudyComponents.from_spec(spec)


@pytest.fixture(scope="module")
def tasks_by_phase(components):
    engine, site_data, tasks = Engine(components, 0), make_site_data([40, 40]), {}
    state = engine.initialize_state()
    while plan := engine.plan_step(state, site_data.sites):
        tasks.setdefault(plan.task.phase, plan.task)
        replies = list(execute_task(components, site_data, plan.task, plan.sites, NOISE))
        state = engine.apply_replies(state, replies, Ledger(20)).state
    return tasks


@pytest.mark.parametrize("phase", ["train", "assess"])
def test_array_with_an_extra_axis_is_refused(components, tasks_by_phase, phase):
    task = tasks_by_phase[phase]
    for name, values in task.arrays.items():
        reshaped = replace(task, arrays=task.arrays | {name: values[None]})
        with pytest.raises(InvalidError, match=f"needs '{name}'"):
            next(execute_task(components, make_site_data([40]), reshaped, ["site-0"], NOISE))


def test_random_slice_depends_on_the_secret(components, tasks_by_phase):
    orders = []
    for secret in (b"a" * 32, b"a" * 32, b"b" * 32):
        site_data, noise = make_site_data([40]), NoiseSource({"site-0": secret})
        next(execute_task(components, site_data, tasks_by_phase["assess"], ["site-0"], noise))
        orders.append(site_data.memory["row.lot"].argsort().tolist())
    assert orders[0] == orders[1] != orders[2]


def test_tied_confidences_keep_the_declared_sensitivity(components, tasks_by_phase):
    task, site_data = tasks_by_phase["assess"], make_site_data([400])
    task = replace(task, arrays=task.arrays | {"weights": 0 * task.arrays["weights"]})
    sums = []
    for row_count in (399, 400):
        data = replace(site_data, held_out=np.arange(400) >= row_count)
        context = TaskContext(task, components.network, data, np.array([0]))
        sums += evidence.sum_measures(context, ["confident_disagreement"]).values()
    sensitivity = evidence.MEASURES["confident_disagreement"].get_sensitivity(components.network)
    assert 0 < np.linalg.norm(sums[1] - sums[0]) <= sensitivity

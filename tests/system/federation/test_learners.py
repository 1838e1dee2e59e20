"""Every learner gives the simulator's model over gRPC, despite restarts of both sides."""

import asyncio
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedmend.engine.components import StudyComponents
from fedmend.engine.task_execution import execute_task
from fedmend.learning import LEARNERS
from fedmend.study.tasks import Phase
from fedmend_agent.work.extensions import Extensions
from fedmend_workbench.simulation.driver import Simulation
from tests.support.mock_coordinator import TIMEOUT_SECONDS
from tests.support.polling import wait_until_async
from tests.support.scenarios import make_arm, make_corpus, make_instance

pytestmark = pytest.mark.anyio


class ModelRecordingSimulation(Simulation):
    """Stores the arrays of the latest stage's model in `model`."""

    def run_stage(self, state):
        result, cpu_seconds = super().run_stage(state)
        self.model = self.engine.export_model(result.state).arrays
        return result, cpu_seconds


class BlockingTaskHook:
    """An `execute_task` hook that blocks the last of `site_count` sites to reach a round.

    The other sites have then advanced their memory beyond the coordinator's committed state.
    """

    def __init__(self, stage, round_index, site_count):
        self._step, self._remaining_count = (Phase.TRAIN, stage, round_index), site_count
        self._lock, self.is_blocking, self.released = threading.Lock(), False, threading.Event()

    def __call__(self, components, site_data, task, sites):
        with self._lock:
            self._remaining_count -= (task.phase, task.stage, task.round) == self._step
        if not self._remaining_count:
            self.is_blocking = True
            self.released.wait(TIMEOUT_SECONDS)
            raise InterruptedError
        return execute_task(components, site_data, task, sites)


def simulate_study(instance, spec):
    """Return the final model, and the number of training sites by (stage, round)."""
    simulation = ModelRecordingSimulation(instance, StudyComponents.from_spec(spec), {})
    execute_step, site_counts = simulation.sites.execute_step, {}

    def count_sites_and_execute(plan):
        if plan.task.phase is Phase.TRAIN:
            site_counts[plan.task.stage, plan.task.round] = len(plan.sites)
        return execute_step(plan)

    simulation.sites.execute_step = count_sites_and_execute
    assert simulation.run()[-1]["fixed"] > 0
    return simulation.model, site_counts


@pytest.mark.parametrize("learner", LEARNERS)
async def test_restarted_study_gives_the_simulators_model(federation, tmp_path, learner):
    instance = make_instance(
        make_corpus(row_count=300),
        sites={"count": 3},
        budget={"stages": 1, "reviews_per_stage": 30},
        model={"hidden": [8]},
        options={"rounds": 8},
        arms=[make_arm("uniform", learner)],
    )
    spec = instance.build_study_spec(instance.scenario.arms[0])
    expected, site_counts = simulate_study(instance, spec)

    await federation.start_coordinator()
    for site in instance.sites:
        row_indices = np.arange(len(instance.given_labels))[instance.get_row_slice(site)]
        features, labels = instance.features[row_indices], instance.given_labels[row_indices]
        np.savez(data_path := tmp_path / f"{site}.npz", x=features, y=labels, ids=row_indices)
        await federation.enroll_site(site, data_path)
    test_set = instance.test_set.features, instance.test_set.labels
    await federation.create_study(spec, test=test_set, seed=instance.study_seed)

    def get_true_label(sample_id, _):
        return spec.classes[instance.true_labels[int(sample_id)]]

    for stage, round_index in ((1, 2), (2, 6)):
        hook = BlockingTaskHook(stage, round_index, site_counts[stage, round_index])
        federation.start_agents(Extensions(execute_task=hook))
        review_task = asyncio.create_task(federation.complete_study(spec.name, get_true_label))
        await wait_until_async(lambda hook=hook: hook.is_blocking, TIMEOUT_SECONDS)
        review_task.cancel()
        await federation.stop()
        hook.released.set()
        await federation.start_coordinator()
    federation.start_agents()
    await federation.complete_study(spec.name, get_true_label)

    await federation.call_operator("export", spec.name, tmp_path / "model")
    actual = load_file(tmp_path / "model")
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-4, err_msg=name)

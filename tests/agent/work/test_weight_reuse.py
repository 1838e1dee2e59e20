"""Labels are fixed within a stage, and weights are never evaluated on two label versions."""

from dataclasses import replace

import numpy as np
import pytest

from fedmend.engine.components import StudyComponents
from tests.support.hospital import make_table_lines, make_table_study, make_task

pytestmark = pytest.mark.anyio
SPEC = make_table_study()


async def test_stage_labels_are_unchanged_by_corrections_and_restart(agent_harness):
    await agent_harness.join_study(SPEC)
    assert (await agent_harness.run_task(SPEC, "describe"))["reviewed"] == 0
    before = await agent_harness.run_task(SPEC, "probe")
    await agent_harness.complete_grant(SPEC)
    await agent_harness.restart_agent()
    assert (await agent_harness.run_task(SPEC, "describe"))["reviewed"] == 0
    np.testing.assert_equal(await agent_harness.run_task(SPEC, "probe"), before)
    assert (await agent_harness.run_task(SPEC, "describe", stage=2))["reviewed"] == 12


async def test_stage_restarted_with_new_seed_uses_corrections(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.run_task(SPEC, "describe")
    await agent_harness.complete_grant(SPEC)
    assert (await agent_harness.run_task(SPEC, "describe", seed=2))["reviewed"] == 12


@pytest.mark.parametrize("phase", ["probe", "train", "assess"])
async def test_reused_weights_are_refused_after_correction(agent_harness, phase):
    await agent_harness.join_study(SPEC)
    assert isinstance(await agent_harness.run_task(SPEC, phase), dict)
    await agent_harness.complete_grant(SPEC)
    await agent_harness.restart_agent()
    assert await agent_harness.run_task(SPEC, phase, stage=2) == "REPEATED_WEIGHTS"
    assert isinstance(await agent_harness.run_task(SPEC, phase, stage=2, seed=2), dict)

    other = make_table_study("other")
    assert await agent_harness.join_study(other) is True
    assert await agent_harness.run_task(other, phase) == "REPEATED_WEIGHTS"


async def test_probe_weights_reused_in_training_are_refused_after_correction(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.run_task(SPEC, "probe")
    await agent_harness.complete_grant(SPEC)
    weights = StudyComponents.from_spec(SPEC).network.initialize_weights(
        int(make_task(SPEC, "probe").arrays["seeds"][3])
    )
    train = make_task(SPEC, "train", stage=2)
    train = replace(train, arrays=train.arrays | {"weights": weights})
    assert await agent_harness.coordinator.run_task("heart", train) == "REPEATED_WEIGHTS"


async def test_reused_weights_are_refused_after_row_is_added(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.run_task(SPEC, "train")
    agent_harness.write_data(make_table_lines(61))
    # The current stage still has the old rows.
    assert isinstance(await agent_harness.run_task(SPEC, "train"), dict)
    await agent_harness.restart_agent()
    assert await agent_harness.run_task(SPEC, "train") == "REPEATED_WEIGHTS"


async def test_reused_weights_with_unchanged_labels_are_accepted_in_another_study(agent_harness):
    await agent_harness.join_study(SPEC)
    first = await agent_harness.run_task(SPEC, "train")
    await agent_harness.join_study(other := make_table_study("other"))
    np.testing.assert_equal(await agent_harness.run_task(other, "train"), first)


@pytest.mark.parametrize(
    ("learner", "phase", "name"),
    [
        ("dividemix", "train", "peer.weights"),
        ("fedavg", "assess", "early.weights"),
        ("fedavg", "train", "teacher"),
    ],
)
async def test_reused_second_network_is_refused_after_row_is_added(
    agent_harness, learner, phase, name
):
    spec = make_table_study(learner=learner)

    async def run_task(stage, second_weights):
        task = make_task(spec, phase, stage=stage, seed=stage)
        extra_arrays = {name: second_weights, "momentum": np.zeros(6, np.float32)}
        task = replace(task, arrays=task.arrays | extra_arrays)
        return await agent_harness.coordinator.run_task("heart", task)

    weights = np.arange(6, dtype=np.float32)
    await agent_harness.join_study(spec)
    assert isinstance(await run_task(1, weights), dict)
    agent_harness.write_data(make_table_lines(61))
    await agent_harness.run_task(spec, "describe", stage=2)
    assert await run_task(2, weights) == "REPEATED_WEIGHTS"
    assert isinstance(await run_task(2, weights + 1), dict)

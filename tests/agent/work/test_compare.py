"""`client_agent compare`, on a model that a mock coordinator has had the site assess."""

import json
from dataclasses import replace

import numpy as np
import pytest

from fedmend.errors import InvalidError, NotFoundError
from fedmend_agent.work import row_hashes
from tests.support.hospital import make_table_lines, make_table_study, make_task

pytestmark = pytest.mark.anyio
SPEC = make_table_study(model={}, options={"rounds": 10})


async def test_latest_shared_model_is_shown_beside_local_model(agent_harness):
    agent_harness.write_data(make_table_lines(300))
    await agent_harness.join_study(SPEC)
    with pytest.raises(NotFoundError, match="no shared model yet"):
        agent_harness.run_command("compare")
    await agent_harness.run_task(SPEC, "assess")
    # The label depends on the age alone, and this model predicts from the pulse alone.
    task = make_task(SPEC, "assess", stage=2)
    weights = np.array([0, 0, -1, 1, 0, 0], np.float32)
    task = replace(task, arrays=task.arrays | {"weights": weights})
    await agent_harness.coordinator.run_task("heart", task)
    await agent_harness.stop()
    sent_before = agent_harness.run_command("sent")

    result = json.loads(agent_harness.run_command("compare", "--json"))
    dataset = agent_harness.site_directory.load_dataset(SPEC)
    held_out = row_hashes.get_holdout_mask(SPEC, dataset)
    is_correct = (dataset.features[:, 1] > 0) == dataset.labels
    shared, local = result["shared"], result["local"]
    assert (result["stage"], shared["rows"], local["rows"]) == (2, held_out.sum(), held_out.sum())
    assert shared["accuracy"] == pytest.approx(is_correct[held_out].mean())
    assert shared["measures"]["auroc"][2] < local["measures"]["auroc"][1]
    value, low, high = shared["measures"]["auroc"]
    assert f"{value:.3f} ({low:.3f} to {high:.3f})" in agent_harness.run_command("compare", "heart")
    assert agent_harness.run_command("sent") == sent_before


async def test_study_without_holdout_raises_invalid_error(agent_harness):
    spec = make_table_study(data=SPEC.data.model_dump() | {"holdout": 0})
    await agent_harness.join_study(spec)
    await agent_harness.run_task(spec, "assess")
    with pytest.raises(InvalidError, match=r"`data\.holdout` = 0"):
        agent_harness.run_command("compare")
    with pytest.raises(NotFoundError, match="did you mean 'heart'"):
        agent_harness.run_command("compare", "hart")

from dataclasses import replace

import numpy as np
import pytest
from torch import nn

from fedmend.engine.components import StudyComponents
from fedmend.errors import InvalidError
from fedmend_agent.config import Policy
from fedmend_agent.work.disclosure import render_disclosure
from fedmend_agent.work.policy import check_model_size
from fedmend_agent.work.refusal import RefusalError
from tests.support.hospital import make_table_lines, make_table_study, make_task

pytestmark = pytest.mark.anyio
SPEC = make_table_study()
CUSTOM_SPEC = make_table_study(model={"kind": "custom", "name": "ours"})


@pytest.mark.parametrize(
    ("rule", "reason", "expected_text"),
    [
        ('studies = ["lung"]', "POLICY", "policy.studies"),
        ("studies = []", "POLICY", "policy.studies"),
        ('models = ["cnn"]', "POLICY", "policy.models"),
        ("max_weights = 5", "POLICY", "policy.max_weights"),
        ("min_rows = 100", "TOO_FEW_ROWS", "policy.min_rows"),
    ],
)
async def test_refused_study_gets_no_reply_until_policy_allows_it(
    agent_harness, caplog, rule, reason, expected_text
):
    agent_harness.write_config(f"[policy]\n{rule}")
    assert await agent_harness.join_study(SPEC) == reason
    assert expected_text in caplog.text
    agent_harness.coordinator.send_task("heart", make_task(SPEC, "describe"))
    agent_harness.write_config("")
    assert await agent_harness.coordinator.receive_response() is True


async def test_auto_model_needs_both_candidate_kinds(agent_harness, caplog):
    spec = make_table_study(model={})
    agent_harness.write_config('[policy]\nmodels = ["linear", "cnn"]')
    assert await agent_harness.join_study(spec) == "POLICY"
    assert "does not list 'mlp'" in caplog.text
    agent_harness.write_config('[policy]\nmodels = ["linear", "mlp"]')
    assert await agent_harness.coordinator.receive_response() is True
    assert (await agent_harness.run_task(spec, "train"))["weights"].shape == (6,)


@pytest.mark.parametrize(("class_count", "largest"), [(2, 38_786), (300, 90_300)])
def test_size_check_and_disclosure_cover_larger_auto_candidate(class_count, largest):
    classes = [f"class {index}" for index in range(class_count)]
    spec = make_table_study(model={}, classes=classes, data={"kind": "arrays", "shape": [300]})
    components = StudyComponents.from_spec(spec)
    check_model_size(Policy(max_weights=largest), components)
    with pytest.raises(RefusalError, match=f"{largest:,} weights"):
        check_model_size(Policy(max_weights=largest - 1), components)
    page = render_disclosure(components, Policy())
    assert f"| train | `weights` | {largest:,} |" in page
    assert f"(linear, {301 * class_count:,} weights; or mlp, " in page


async def test_stricter_policy_applies_from_next_stage(agent_harness):
    await agent_harness.join_study(SPEC)
    agent_harness.write_config("[policy]\nstudies = []")
    assert await agent_harness.run_task(SPEC, "describe", stage=2) == "POLICY"
    agent_harness.coordinator.send_task("heart", make_task(SPEC, "train"))
    agent_harness.coordinator.close_stream()
    assert await agent_harness.coordinator.receive_response() == "POLICY"


async def test_study_file_changed_after_joining_is_refused(agent_harness):
    await agent_harness.join_study(SPEC)
    await agent_harness.stop()
    agent_harness.coordinator.notices.clear()
    agent_harness.coordinator.outbox = None
    agent_harness.coordinator.announce_study(make_table_study(options={"rounds": 1000}))
    agent_harness.start()
    assert await agent_harness.coordinator.receive_response() == "POLICY"


async def test_probe_limit_persists_across_restarts_and_ignores_repeats(agent_harness):
    agent_harness.write_config("[policy]\nmax_probes = 10")
    await agent_harness.join_study(SPEC)
    assert "sketches" in await agent_harness.run_task(SPEC, "probe")
    await agent_harness.restart_agent()
    assert "sketches" in await agent_harness.run_task(SPEC, "probe")
    assert await agent_harness.run_task(SPEC, "probe", seed=2) == "POLICY"
    assert "sketches" in await agent_harness.run_task(SPEC, "probe", seed=2, stage=2)


@pytest.mark.parametrize("changes", [{"stage": 0}, {"stage": 5}, {"round": -1}, {"round": 10**6}])
async def test_task_with_out_of_range_stage_or_round_is_refused(agent_harness, changes):
    await agent_harness.join_study(SPEC)
    assert (
        await agent_harness.coordinator.run_task(
            "heart", replace(make_task(SPEC, "train"), **changes)
        )
        == "POLICY"
    )


async def test_batch_size_below_min_rows_is_raised_to_min_rows(agent_harness):
    agent_harness.write_config("[policy]\nmin_rows = 20")
    await agent_harness.join_study(SPEC)
    train = make_task(SPEC, "train")

    async def get_trained_weights(batch_size):
        resized_task = replace(train, arrays=train.arrays | {"pace": np.array([1, batch_size])})
        return (await agent_harness.coordinator.run_task("heart", resized_task))["weights"]

    np.testing.assert_equal(await get_trained_weights(1), await get_trained_weights(20))
    assert (await get_trained_weights(21) != await get_trained_weights(20)).any()


async def test_feature_statistics_below_min_rows_are_withheld(agent_harness):
    header, *rows = make_table_lines()
    rows[15:] = [",".join([row.split(",")[0], "?", *row.split(",")[2:]]) for row in rows[15:]]
    agent_harness.write_data([header, *rows])
    agent_harness.write_config("[policy]\nmin_rows = 20")
    await agent_harness.join_study(SPEC)
    reply = await agent_harness.run_task(SPEC, "describe")
    assert reply["feature_rows"].tolist() == [0, reply["rows"]]
    assert reply["feature_mean"][0] == reply["feature_spread"][0] == 0


async def test_min_rows_below_output_filter_minimum_raises_invalid_error(agent_harness):
    agent_harness.write_config("[policy]\nmin_rows = 1")
    with pytest.raises(InvalidError, match=r"policy\.min_rows"):
        agent_harness.site_directory.load_config()


async def test_custom_model_is_refused_until_site_configures_it(agent_harness):
    assert await agent_harness.join_study(CUSTOM_SPEC) == "UNSUPPORTED"
    code = "import torch\ndef build(shape, classes): return torch.nn.Linear(shape[0], classes)"
    (agent_harness.site_directory.path / "net.py").write_text(code)
    agent_harness.write_config('[models]\nours = "net.py:build"')
    assert await agent_harness.coordinator.receive_response() is True
    reply = await agent_harness.run_task(
        CUSTOM_SPEC, "train", models={"ours": lambda *_: nn.Linear(2, 2)}
    )
    assert reply["weights"].shape == (6,)
    assert reply["weights"].any()


PLUGIN_SOURCE = """
from fedmend.learning.fedavg import FedAvg
from fedmend.selection import Uniform

class PluginSelector(Uniform): ...
class PluginLearner(FedAvg): ...
"""
PLUGIN_ENTRY_POINTS = """
[fedmend.selectors]
plugin-selector = agent_test_plugin:PluginSelector
[fedmend.learners]
plugin-learner = agent_test_plugin:PluginLearner
"""


async def test_study_with_plugins_is_refused_until_they_are_installed(
    agent_harness, tmp_path, monkeypatch
):
    spec = make_table_study(selector="plugin-selector", learner="plugin-learner")
    assert await agent_harness.join_study(spec) == "UNSUPPORTED"

    dist_info = tmp_path / "packages" / "agent_test_plugin-1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: agent-test-plugin\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(PLUGIN_ENTRY_POINTS)
    (dist_info.parent / "agent_test_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(dist_info.parent)

    assert await agent_harness.coordinator.receive_response() is True
    assert (await agent_harness.run_task(spec, "train"))["weights"].any()
    assert len(await agent_harness.complete_grant(spec)) == 12

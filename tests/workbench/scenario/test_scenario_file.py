import re
from importlib import metadata
from pathlib import Path

import pytest

from fedmend.errors import InvalidError
from fedmend.selection import SELECTORS
from fedmend.settings import Settings
from fedmend_workbench.datasets.published import READERS
from fedmend_workbench.scenario.arms import build_arm_spec, build_components
from fedmend_workbench.scenario.spec import DEMO_SCENARIO_FILE, Scenario
from tests.support.scenarios import make_arm, make_instance, make_scenario

SHIPPED_SCENARIO_FILES = sorted((Path(__file__).parents[3] / "scenarios").rglob("*.toml"))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"sede": 1}, "unknown key 'sede'; did you mean 'seeds'?"),
        ({"classes": ["a", "b"]}, "this is a study file"),
        ({"data": {}}, "either `source`, or `study`"),
        ({"data": {"study": "s.toml"}}, "`study` and `sites`"),
        ({"sites": {"partition": "shards"}}, "needs `count`"),
        ({"sites": {"count": 1}}, "sites.count"),
        ({"sites": {"count": 8, "alpha": 0.1}}, 'needs partition = "dirichlet"'),
        ({"unreliable": {"behaviour": "idle"}}, "needs `share` or `sites`"),
        ({"noise": {"kind": "flip"}}, "needs `rate`"),
        ({"noise": {"rate": 0.2}}, "needs a `kind`"),
        ({"noise": {"kind": "flip", "rate": 40}}, "less than or equal to 1"),
        ({"noise": {"kind": "flip", "rate": [0.5, 0.1]}}, "lower rate comes first"),
        ({"unreliable": {"share": 0.2, "sites": 1}}, "not both"),
        ({"unreliable": {"sites": 0.2}}, "a number of sites to draw"),
        ({"unreliable": {"behaviour": "lie"}}, "'inflate', 'inflate-and-fix'"),
        ({"budget": None}, "needs a [budget]"),
        ({"arms": [make_arm("loss"), make_arm("loss")]}, "two arms are named 'loss'"),
    ],
)
def test_invalid_scenario_raises_specific_error(tables, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        make_scenario(**tables)


def test_data_paths_are_relative_to_the_scenario_file(tmp_path):
    (tmp_path / "s.toml").write_text('data = "../x.npz"\n[budget]\nstages = 0\n')
    assert Scenario.load(tmp_path / "s.toml").data.source == str(tmp_path.parent / "x.npz")


def test_shipped_scenarios_name_known_data_and_methods():
    assert len(SHIPPED_SCENARIO_FILES) >= 11
    base_spec = make_instance().base_study
    for scenario in map(Scenario.load, [DEMO_SCENARIO_FILE, *SHIPPED_SCENARIO_FILES]):
        assert scenario.data.source in ("digits", *READERS)
        for arm in scenario.arms:
            assert build_components(build_arm_spec(arm, base_spec, scenario)).selector


def test_shared_option_is_inherited_unless_the_arm_overrides_it():
    instance = make_instance(
        options={"rounds": 7, "momentum": 0.5}, arms=[make_arm("loss", rounds=2)]
    )
    assert instance.build_study_spec(instance.scenario.arms[0]).options == {
        "rounds": 2,
        "momentum": 0.5,
    }


def test_shared_option_that_nothing_accepts_is_rejected():
    instance = make_instance(options={"round": 7})
    with pytest.raises(InvalidError, match="did you mean 'rounds'"):
        build_components(instance.build_study_spec(instance.scenario.arms[0]))


class PluginSelector(SELECTORS["random"]):
    class Options(Settings):
        threshold: float = 0


def test_shared_option_of_a_plugin_reaches_only_its_arms(monkeypatch):
    entry_point = metadata.EntryPoint("plugin", f"{__name__}:PluginSelector", "fedmend.selectors")
    monkeypatch.setattr(metadata, "entry_points", metadata.EntryPoints([entry_point]).select)
    instance = make_instance(options={"threshold": 2}, arms=[make_arm("plugin"), make_arm("loss")])
    plugin_spec, loss_spec = map(instance.build_study_spec, instance.scenario.arms)
    assert (plugin_spec.options, loss_spec.options) == ({"threshold": 2}, {})
    clean_instance = instance.with_true_labels()
    assert clean_instance.build_study_spec(clean_instance.scenario.arms[0]).options == {}

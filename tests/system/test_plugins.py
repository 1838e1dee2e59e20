"""The example plug-in, installed with pip, in the simulator, the coordinator and the agents."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedmend.engine.registry import get_learner_class, get_selector_class
from fedmend.errors import InvalidError
from tests.support.scenarios import write_scenario

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "plugin"
ARM = {
    "name": "plugin",
    "selector": "least-agreement",
    "learner": "label-smoothing",
    "options": {"smoothing": 0.2},
}


@pytest.fixture(scope="module")
def installed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    install = [sys.executable, "-m", "pip", "--quiet", "install", "--no-compile", "--target"]
    subprocess.run([*install, directory, EXAMPLE_DIRECTORY], check=True)
    return directory


@pytest.fixture
def plugin_directory(installed_directory, tmp_path):
    """A copy of the installed plug-in that a test may edit."""
    return shutil.copytree(installed_directory, tmp_path / "site-packages")


def run_arm(command, scenario_path, plugin_directory):
    output = subprocess.check_output(
        [Path(sys.executable).with_name("fedmend"), command, scenario_path, "--json"],
        env=os.environ
        | {"PYTHONPATH": str(plugin_directory), "FEDMEND_CACHE": str(scenario_path.parent)},
    )
    return json.loads(output)["arms"]["plugin"]


def test_service_matches_simulator_and_editing_the_plugin_invalidates_the_run_cache(
    tmp_path, plugin_directory
):
    scenario_path = write_scenario(tmp_path, sites={"count": 4}, arms=[ARM])
    simulated = run_arm("simulate", scenario_path, plugin_directory)
    served = run_arm("demo", scenario_path, plugin_directory)
    assert served["reviewed"] == simulated["reviewed"] == [[0, 100, 200]]
    assert served["fixed"] == simulated["fixed"]

    source_path = plugin_directory / "fedmend_example_plugin.py"
    source_path.write_text(source_path.read_text().replace("1 - situation.", "situation."))
    most_agreement = run_arm("simulate", scenario_path, plugin_directory)
    assert most_agreement["fixed"][0][-1] < simulated["fixed"][0][-1]


def test_unknown_name_suggests_an_installed_plugin(plugin_directory, monkeypatch):
    monkeypatch.syspath_prepend(plugin_directory)
    with pytest.raises(InvalidError, match="did you mean 'label-smoothing'"):
        get_learner_class("label-smothing")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("missing_module:Selector", "failed to load: ModuleNotFoundError"),
        ("json:loads", "not a subclass of Selector"),
        ("fedmend.selection.base:Selector", "unimplemented abstract methods"),
        ("json:loads\nbroken = json:dumps", "registered more than once"),
    ],
)
def test_invalid_entry_point_raises_invalid_error(plugin_directory, monkeypatch, target, message):
    (entry_points_path,) = plugin_directory.glob("*.dist-info/entry_points.txt")
    entry_points_path.write_text(f"[fedmend.selectors]\nbroken = {target}\n")
    monkeypatch.syspath_prepend(plugin_directory)
    with pytest.raises(InvalidError, match=message):
        get_selector_class("broken")

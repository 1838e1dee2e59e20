"""`fedmend demo` as a command, and its orchestrator against a real coordinator."""

import json
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from fedmend.engine.components import StudyComponents
from fedmend.errors import ConflictError, InvalidError
from fedmend.study.ledger import Grant
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.demo.adversary_channel import Topic, decode_tally
from fedmend_workbench.demo.adversary_responses import AdversaryResponder
from fedmend_workbench.demo.orchestrator import DemoOrchestrator, build_demo_spec
from fedmend_workbench.scenario.build import build_instance
from fedmend_workbench.scenario.spec import Scenario
from fedmend_workbench.simulation.driver import Simulation, simulate_arm
from tests.server.harness import CoordinatorHarness
from tests.support.polling import wait_until
from tests.support.scenarios import make_arm, make_instance, write_scenario

FEDMEND = Path(sys.executable).with_name("fedmend")


@pytest.mark.parametrize(
    ("selector", "behaviour", "site_count"),
    [("gpaec", "inflate", 10), ("loss", "consistent", 4), ("audit", "forge", 4)],
)
def test_demo_and_simulator_give_the_same_results(tmp_path, selector, behaviour, site_count):
    path = write_scenario(
        tmp_path,
        sites={"count": site_count, "capacity": 70},
        unreliable={"sites": 2, "behaviour": behaviour},
        reviewers={"error_rate": 0.1},
        arms=[make_arm(selector)],
    )
    output = json.loads(subprocess.check_output([FEDMEND, "demo", path, "--json"]))
    scenario = Scenario.load(path)
    instance = build_instance(scenario, load_corpus(scenario.data, tmp_path), seed=0)
    simulated = simulate_arm(instance, scenario.arms[0])

    served = output["arms"][selector]
    assert served.keys() == simulated[0].keys() - {"correlations", "seconds"}
    for key in ("grants", "reviewed", "fixed", "fixed_by_class", "broken"):
        assert served[key] == [[stage[key] for stage in simulated]]
    assert served["reviewed"][0][-1] > 0
    for key in ("accuracy", "auroc", "brier", "constant_accuracy", "constant_brier"):
        np.testing.assert_allclose(served[key], [[stage[key] for stage in simulated]], atol=0.006)
    for key in ("errors_estimate", "errors_low", "errors_high"):
        assert served[key][0] == pytest.approx([stage[key] for stage in simulated], abs=1)
        assert (None in served[key][0]) == (selector != "audit")
    assert served["roc"][0][-1]
    assert served["calibration"][0][-1]
    assert len(output["clean_accuracy"]) == 1


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_no_child_process_outlives_the_demo(tmp_path, monkeypatch, stop_signal):
    path = write_scenario(tmp_path, sites={"count": 3}, options={"rounds": 500})
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([FEDMEND, "demo", path], stderr=subprocess.PIPE, text=True) as demo:
        assert any("training" in line for line in demo.stderr)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(stop_signal)
        assert "Traceback" not in demo.stderr.read()

    assert len(children) == 5  # The launcher, the coordinator and three agents.
    if stop_signal == signal.SIGINT:
        assert not any(map(is_alive, children))
        assert not list(tmp_path.glob("fedmend-demo-*"))
    wait_until(lambda: not any(map(is_alive, children)))


def test_unreliable_site_reports_the_simulators_noisy_tally():
    instance = make_instance(
        unreliable={"sites": [0], "behaviour": "inflate"}, privacy={"epsilon": 8}
    )
    components = StudyComponents.from_spec(build_demo_spec(instance))
    simulation = Simulation(instance, components, {})
    simulation.run_stage(simulation.engine.initialize_state())
    site, sites = instance.sites[0], simulation.sites
    grant = Grant(1, site, 30, 0, "")
    expected = sites.review_grant(grant).tally
    worklists = [np.flatnonzero(sites.site_data.reviewed[instance.get_row_slice(site)])]
    responder = AdversaryResponder(
        instance, components, lambda _: instance.given_labels, lambda *_: (worklists, grant)
    )
    response = responder.handle_request(site, Topic.TALLY, 1, {"reviewed": np.array([30])})
    assert expected.noisy_counts
    assert decode_tally(response) == expected


def test_arm_that_needs_true_labels_raises_invalid_error():
    with pytest.raises(InvalidError, match="'oracle' needs the true labels"):
        build_demo_spec(make_instance(arms=[make_arm("oracle")]))


def test_demo_on_coordinator_in_use_raises_conflict_error_without_effect(tmp_path):
    instance = make_instance(arms=[make_arm("uniform")])
    with closing(CoordinatorHarness(tmp_path / "state").start()) as harness:
        orchestrator = DemoOrchestrator(
            instance, build_demo_spec(instance), harness.operator, tmp_path / "sites"
        )
        (existing_site,) = harness.connect_sites(instance.sites[:1])
        with pytest.raises(ConflictError, match="already has a credential"):
            orchestrator.set_up_study()
        assert existing_site.call_rpc("GetMembership").site == instance.sites[0]

        harness.create_study()
        with pytest.raises(ConflictError, match="needs its own coordinator"):
            orchestrator.set_up_study()
        assert len(harness.operator.sites()) == 1


def test_cancelled_study_makes_demo_raise_conflict_error(tmp_path):
    instance = make_instance(arms=[make_arm("uniform")])
    with closing(CoordinatorHarness(tmp_path / "state").start()) as harness:
        orchestrator = DemoOrchestrator(
            instance, build_demo_spec(instance), harness.operator, tmp_path / "sites"
        )
        orchestrator.set_up_study()
        orchestrator.set_up_study()  # As after a restart.
        harness.operator.cancel("demo")
        with pytest.raises(ConflictError, match="cancelled"):
            orchestrator.run(lambda _: None, lambda: None)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

"""Studies over slow links and cut connections, through a loopback proxy."""

import re
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedmend.engine.components import StudyComponents
from fedmend.engine.task_execution import execute_task
from fedmend.wire import channels, flow_control
from fedmend_agent.connection import route
from fedmend_agent.connection.connection_check import check_connection
from fedmend_agent.work.extensions import Extensions
from fedmend_server.rpc import server
from fedmend_server.studies import round_timing
from fedmend_workbench.simulation.driver import Simulation
from tests.support.fault_proxy import FaultProxy
from tests.support.mock_coordinator import TIMEOUT_SECONDS
from tests.support.polling import wait_until_async
from tests.support.scenarios import make_arm, make_corpus, make_instance

pytestmark = pytest.mark.anyio
SPEED_UP = 5
"""Divides the times of keepalive and flow control, and multiplies the link's rate."""


class LinkedStudy:
    """A study of two sites and an MLP of `hidden` units. The first site is behind `proxy`."""

    def __init__(self, federation, hidden, round_count, **study_values):
        self.federation = federation
        self.instance = make_instance(
            make_corpus(row_count=200),
            sites={"count": 2},
            budget={"stages": 0},
            model={"hidden": hidden},
            options={"rounds": round_count},
            arms=[make_arm("uniform")],
        )
        spec = self.instance.build_study_spec(self.instance.scenario.arms[0])
        self.spec = spec.model_copy(update=study_values)
        self.components = StudyComponents.from_spec(self.spec)
        self.model_bytes = 4 * self.components.network.weight_count
        self.execution_counts = Counter()

    async def start(self, exit_stack):
        """Start the coordinator, enrol the sites and create the study."""
        federation, instance = self.federation, self.instance
        await federation.start_coordinator()
        for site in instance.sites:
            rows, path = instance.get_row_slice(site), federation.directory / f"{site}.npz"
            np.savez(path, x=instance.features[rows], y=instance.given_labels[rows])
            await federation.enroll_site(site, path)
        self.proxy = exit_stack.enter_context(FaultProxy(federation.settings["listen"]))
        self.site_directory = federation.site_directories[instance.sites[0]]
        config_file = self.site_directory.config_file
        proxy_table = f"\n[network]\nproxy = '{self.proxy.address}'"
        config_file.write_text(config_file.read_text().replace("\n[network]", proxy_table))
        test_set = instance.test_set.features, instance.test_set.labels
        await federation.create_study(self.spec, test=test_set, seed=instance.study_seed)
        return self

    def execute_task(self, components, site_data, task, sites):
        self.execution_counts[*sites, task.phase, task.round] += 1
        return execute_task(components, site_data, task, sites)

    async def assert_simulators_model(self):
        """Wait for the study to complete, and compare its model with the simulator's."""
        await self.federation.complete_study(self.spec.name, None)
        path = self.federation.directory / "model"
        await self.federation.call_operator("export", self.spec.name, path)
        simulation = Simulation(self.instance, self.components, {})
        result, _ = simulation.run_stage(simulation.engine.initialize_state())
        expected = simulation.engine.export_model(result.state).arrays
        actual = load_file(path)
        for name, values in expected.items():
            np.testing.assert_array_equal(actual[name], values, name)


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


def shorten_keepalive(options):
    return tuple(
        (key, value // SPEED_UP if key.endswith("_ms") else value) for key, value in options
    )


async def test_slow_link_stays_connected_in_both_directions(federation, exit_stack, monkeypatch):
    monkeypatch.setattr(route, "CLIENT_OPTIONS", shorten_keepalive(channels.CLIENT_OPTIONS))
    monkeypatch.setattr(server, "SERVER_OPTIONS", shorten_keepalive(channels.SERVER_OPTIONS))
    for name in ("_WINDOW_SECONDS", "_RATE_TIME_CONSTANT_SECONDS"):
        monkeypatch.setattr(flow_control, name, getattr(flow_control, name) / SPEED_UP)
    study = await LinkedStudy(federation, [380, 380], 1, compression=False).start(exit_stack)
    study.proxy.bits_per_second = SPEED_UP * 128_000
    assert study.model_bytes > 30 * 128_000 / 8  # Longer than a ping's interval and timeout.
    federation.start_agents()
    await wait_until_async(lambda: study.proxy.uploaded_bytes > study.model_bytes, TIMEOUT_SECONDS)
    study.proxy.bits_per_second = float("inf")
    await study.assert_simulators_model()
    assert study.proxy.connection_count == 1


async def test_cut_transfers_resume_in_both_directions(federation, exit_stack):
    study = await LinkedStudy(federation, [500, 500], 2, compression=False).start(exit_stack)
    proxy = study.proxy
    proxy.max_connection_bytes = study.model_bytes // 3
    federation.start_agents(Extensions(execute_task=study.execute_task))
    await study.assert_simulators_model()
    assert proxy.cut_count >= 5 * 2  # Three downloads and two uploads.
    assert set(study.execution_counts.values()) == {1}


async def test_compressed_study_survives_cuts_and_restarts(federation, exit_stack, monkeypatch):
    monkeypatch.setattr(round_timing, "TIMING_INTERVAL_SECONDS", 0)
    round_count = 16
    study = await LinkedStudy(federation, [600, 600], round_count).start(exit_stack)
    proxy, extensions = study.proxy, Extensions(execute_task=study.execute_task)
    proxy.bits_per_second = 40e6

    async def wait_for_round(round_index):
        key = study.instance.sites[0], "train", round_index
        await wait_until_async(lambda: study.execution_counts[key], TIMEOUT_SECONDS)

    proxy.cut_after_bytes = study.model_bytes // 8
    federation.start_agents(extensions)
    await wait_for_round(6)
    status = await federation.call_operator("study", study.spec.name)
    assert status.round_timing.upload_seconds > 0
    assert status.training_end_time.ToNanoseconds() > status.create_time.ToNanoseconds()
    await federation.stop()
    await federation.start_coordinator()
    federation.start_agents(extensions)
    await study.assert_simulators_model()
    assert proxy.cut_count == 1
    # The weights are sent whole at the start, after the restart and for the assessment.
    assert proxy.downloaded_bytes < (3 + round_count / 7) * study.model_bytes
    assert proxy.uploaded_bytes < round_count / 7 * study.model_bytes


async def test_check_measures_the_link(federation, exit_stack):
    study = await LinkedStudy(federation, [8], 1).start(exit_stack)
    study.proxy.bits_per_second = 2e6
    ((*_, result),) = (await check_connection(study.site_directory)).values()
    assert (result.layer, result.remedy) == ("link", "")
    rates = re.match(r"([\d.]+) (.)bit/s down, ([\d.]+) (.)bit/s up", result.detail).groups()
    assert all(unit == "k" or float(rate) < 4 for rate, unit in (rates[:2], rates[2:]))

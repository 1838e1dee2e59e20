"""Tests with a real Dask scheduler and two worker processes on loopback."""

import os
import signal
import socket

import pytest
from distributed import Client, LocalCluster

from fedmend.errors import NotFoundError
from fedmend_workbench.simulation import cluster
from fedmend_workbench.simulation.run_cache import RunCache
from fedmend_workbench.simulation.sweep import Sweep
from tests.support.scenarios import drop_timings, make_arm, make_corpus, make_scenario


@pytest.fixture(scope="module")
def client():
    dashboards = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    settings = {"host": "127.0.0.1", "memory_limit": 0, **dashboards}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


def make_sweep(row_count, seed_count, **tables):
    scenario = make_scenario(**tables)
    return Sweep.from_scenario(scenario, make_corpus(row_count), scenario.arms, seed_count)


def test_site_groups_are_scored_as_separate_tasks(client, tmp_path):
    budget = {"stages": 1, "reviews_per_stage": 100}
    sweep = make_sweep(6_000, 1, sites={"count": 1_100}, budget=budget, arms=[make_arm("gpaec")])
    remote = sweep.run(RunCache(tmp_path / "remote"), None, client.scheduler.address)
    assert drop_timings(remote) == drop_timings(sweep.run(RunCache(tmp_path / "local"), 1, None))
    scheduler = client.cluster.scheduler
    assert scheduler.task_prefixes["score_group"].state_counts["memory"] == 2


@pytest.mark.faults
def test_killed_worker_does_not_change_the_results(client, tmp_path):
    sweep = make_sweep(800, 4, arms=[make_arm("gpaec"), make_arm("oracle")], options={"rounds": 20})
    scheduler, killed_workers = client.cluster.scheduler, []

    class WorkerKillingCache(RunCache):
        def save_run(self, key, run):
            super().save_run(key, run)
            for nanny in client.cluster.workers.values():
                if not killed_workers and scheduler.workers[nanny.worker_address].processing:
                    killed_workers.append(nanny.worker_address)
                    os.kill(nanny.pid, signal.SIGKILL)

    remote = sweep.run(WorkerKillingCache(tmp_path / "remote"), None, client.scheduler.address)
    assert killed_workers[0] not in scheduler.workers
    assert drop_timings(remote) == drop_timings(sweep.run(RunCache(tmp_path / "local"), 1, None))


def test_unreachable_scheduler_raises_error_with_its_address(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        with pytest.raises(NotFoundError, match=f"cannot connect to a Dask scheduler at {address}"):
            next(cluster.run_jobs_on_cluster(address, [], make_corpus()))

"""Kills coordinators, agents and Postgres at random, and checks that no study's outcome changes.

It then times takeovers. Postgres must be installed: the benchmark starts a server of its own.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # Every fork here is followed directly by an exec.

from fedmend.client import Operator
from fedmend.v1.operator_pb2 import Study
from tests.support.consortia import Consortium, get_baseline_outcome
from tests.support.polling import wait_until
from tests.support.processes import TIMEOUT_SECONDS, reserve_address

CONSORTIUM_SETTINGS = {
    "site_count": 4,
    "row_count": 200,
    "options": {"rounds": 4},
    "budget": {"stages": 4, "reviews_per_stage": 40},
}
OVERLAP_FRACTION = 0.25
"""The fraction of kills that do not wait for recovery from the previous kill."""
POLL_INTERVAL_SECONDS = 0.05


class PostgresServer:
    """A Postgres server at `address`, with a new cluster in `data_directory`."""

    def __init__(self, data_directory, address):
        self._data_directory, self._address, self._database_count = data_directory, address, 0
        bin_directory = subprocess.check_output(["pg_config", "--bindir"], text=True)
        self._bin_directory = Path(bin_directory.strip())
        # Postgres refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(data_directory, self._user)
        if exit_code := self._spawn_program("initdb", "-A", "trust", "-U", "postgres").wait():
            sys.exit(f"initdb failed with exit code {exit_code}")

    def _spawn_program(self, program, *options):
        command = [self._bin_directory / program, "-D", self._data_directory, *options]
        return psutil.Popen(
            command, cwd="/", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, user=self._user
        )

    def _try_execute(self, statement):
        url = f"postgresql://postgres@{self._address}/postgres"
        with suppress(psycopg.OperationalError), psycopg.connect(url, autocommit=True) as session:
            return session.execute(statement)

    def start(self):
        """Start the server, and wait until it answers a query."""
        host, port = self._address.split(":")
        self._process = self._spawn_program("postgres", "-h", host, "-p", port, "-k", "")
        wait_until(lambda: self._try_execute("SELECT 1"), TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS)

    def kill(self):
        """Send SIGKILL to the server and its children, and wait for them to exit."""
        self._process.suspend()  # Otherwise it could fork after its children have been listed.
        processes = [self._process, *self._process.children()]
        for process in processes:
            process.kill()
        self._process.wait()
        wait_until(
            lambda: not any(map(_is_running, processes)), TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS
        )

    def restart(self):
        self.kill()
        self.start()

    def create_database(self):
        """Create an empty database, and return its URL."""
        self._database_count += 1
        self._try_execute(f"CREATE DATABASE soak{self._database_count}")
        return f"postgresql://postgres@{self._address}/soak{self._database_count}"


def _is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def start_postgres():
    """Yield a running PostgresServer in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory, reserve_address() as address:
        postgres = PostgresServer(Path(directory), address)
        postgres.start()
        try:
            yield postgres
        finally:
            postgres.kill()


@contextmanager
def start_consortium(postgres):
    """Yield a Consortium with a standby and a running study. Print its logs on failure."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Consortium(
            Path(directory), postgres.create_database(), **CONSORTIUM_SETTINGS
        ) as consortium,
    ):
        standby = consortium.add_standby()
        consortium.enroll_sites().start_study()
        standby.start()
        try:
            yield consortium
        except BaseException:
            print(consortium.format_logs(), file=sys.stderr)
            raise


def get_leader(consortium):
    """Return the coordinator process that most recently logged `leader.begin`."""

    def get_last_leadership_line(name):  # Log lines start with a timestamp, so they sort by time.
        lines = consortium.processes[name].output.splitlines()
        return max((line for line in lines if " leader.begin " in line), default="")

    return consortium.processes[max(["coordinator", "standby"], key=get_last_leadership_line)]


def get_study_if_recovered(operator):
    """Return the Study message if every site is online and there is no warning, else None."""
    status = operator.status()
    is_recovered = status.sites_online == CONSORTIUM_SETTINGS["site_count"] and not status.warnings
    return status.studies[0] if is_recovered else None


def kill_at_random(consortium, postgres, rng, max_kills, stop_event):
    """Kill and restart random processes. Return (target, last seen phase) for each kill."""
    kills = []
    with Operator(consortium.state_dir, patience=TIMEOUT_SECONDS) as operator:
        while len(kills) < max_kills and not stop_event.is_set():
            if not kills or rng.random() > OVERLAP_FRACTION:
                study = wait_until(
                    lambda: stop_event.is_set() or get_study_if_recovered(operator),
                    TIMEOUT_SECONDS,
                    POLL_INTERVAL_SECONDS,
                )
            time.sleep(rng.uniform(0, 0.2))
            if stop_event.is_set() or study.state == Study.COMPLETED:
                break
            targets = {
                "coordinator": get_leader(consortium),
                "agent": rng.choice(consortium.sites).agent,
                "postgres": postgres,
            }
            (target,) = rng.choices(list(targets), weights=[2, 2, 1])
            targets[target].restart()
            kills.append((target, Study.Phase.Name(study.phase).lower()))
    return kills


def run_soak_test(postgres, kill_count, seed):
    """Run studies until `kill_count` kills are done. Assert that each has the baseline outcome."""
    rng, kills, study_count, review_count = random.Random(seed), [], 0, 0
    while len(kills) < kill_count:
        expected, stop_event = get_baseline_outcome(**CONSORTIUM_SETTINGS), threading.Event()
        with start_consortium(postgres) as consortium, ThreadPoolExecutor(1) as pool:
            max_kills = kill_count - len(kills)
            future = pool.submit(kill_at_random, consortium, postgres, rng, max_kills, stop_event)
            try:
                consortium.wait_for_study(
                    lambda study: study.state == Study.COMPLETED, timeout_seconds=3600
                )
            finally:
                stop_event.set()
            kills += future.result()
            assert consortium.complete_study() == expected, "the outcome differs from the baseline"
        study_count += 1
        review_count += sum(map(len, expected.corrections.values()))
        print(f"study {study_count} matches the baseline; {len(kills)} kills", file=sys.stderr)
    return {
        "kills": len(kills),
        "kills_by_victim": Counter(target for target, _ in kills),
        "kills_by_phase": Counter(phase for _, phase in kills),
        "studies": study_count,
        "reviews": review_count,
    }


def time_takeover(postgres, signal_number):
    """Signal the leader. Return the seconds until the standby leads, and until sites reconnect."""
    with start_consortium(postgres) as consortium:
        standby = consortium.processes["standby"]
        consortium.wait_for_grants()
        standby.wait_for_output("standby.wait")
        consortium.coordinator.send_signal(signal_number)
        start_time = time.monotonic()
        standby.wait_for_output("leader.begin")
        takeover_seconds = time.monotonic() - start_time
        with Operator(consortium.state_dir, patience=TIMEOUT_SECONDS) as operator:
            wait_until(
                lambda: get_study_if_recovered(operator), TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS
            )
        return round(takeover_seconds, 1), round(time.monotonic() - start_time, 1)


def run_benchmark(kill_count, seed, takeover_count):
    """Return the soak test's counts, and the slowest of `takeover_count` takeovers per signal."""
    with start_postgres() as postgres:
        figures = run_soak_test(postgres, kill_count, seed) if kill_count else {}
        for name, signal_number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            if timings := [time_takeover(postgres, signal_number) for _ in range(takeover_count)]:
                takeover_seconds, reconnect_seconds = zip(*timings, strict=True)
                figures[f"{name}_standby_leads_seconds"] = max(takeover_seconds)
                figures[f"{name}_sites_follow_seconds"] = max(reconnect_seconds)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--takeovers", type=int, default=3, help="of each kind; the slowest counts")
    parser.add_argument(
        "--quick", action="store_true", help="10 kills, and 1 takeover of each kind"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    kill_count, takeover_count = (10, 1) if options.quick else (options.kills, options.takeovers)
    figures = run_benchmark(kill_count, options.seed, takeover_count)
    lines = (f"{name.replace('_', ' '):32}{json.dumps(value)}" for name, value in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))

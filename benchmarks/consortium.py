"""A real coordinator process and real agents on loopback, for the transport benchmarks."""

import asyncio
import json
import logging
import math
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from fedmend.access import Access
from fedmend.allocator import configure_allocator
from fedmend.client import Operator
from fedmend.learning.fedavg import FedAvg
from fedmend.study.spec import StudySpec

FEATURE_COUNT, ROWS_PER_SITE = 64, 40
WARM_UP_ROUNDS = 2
TIMEOUT_SECONDS = 900
BIN_DIRECTORY = Path(sys.executable).parent


def make_study_toml(
    megabytes, round_count, name="echo", selector="gpaec", stage_count=0, **study_values
):
    """Return a study with an MLP of about `megabytes`, and plain FedAvg as in Flower."""
    width = round(math.sqrt(megabytes * 250_000 + 34**2) - 34)
    values = {
        "name": name,
        "classes": ["0", "1"],
        "selector": selector,
        "learner": "fedavg",
        "options": {"rounds": round_count, "momentum": 0, "weight_decay": 0, "participation": 1},
        "data": {"kind": "arrays", "shape": [FEATURE_COUNT], "holdout": 0},
        "model": {"hidden": [width, width]},
        "budget": {"stages": stage_count, "reviews_per_stage": ROWS_PER_SITE},
        "privacy": {"epsilon": math.inf},
        "quorum": {"share": 1},
    }
    return StudySpec.from_dict(values | study_values, "benchmark").to_toml()


def exit_with_log(message, directory):
    """Exit with `message` and the end of the log file in `directory`."""
    sys.exit(f"{message}; the log ends:\n{(directory / 'log').read_text()[-3000:]}")


def wait_until(condition, directory):
    """Poll `condition`. After `TIMEOUT_SECONDS`, exit with the log in `directory`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            exit_with_log(f"the benchmark timed out after {TIMEOUT_SECONDS} s", directory)
        time.sleep(0.1)


class RoundLog:
    """A file of the times at which the first site started each round, on the monotonic clock."""

    def __init__(self, directory):
        self.path = directory / "round-times"

    def record_round(self):
        """Append the current time."""
        with self.path.open("a") as file:
            print(time.monotonic(), file=file)

    def read_times(self):
        """Return the recorded times, in seconds."""
        return [float(line) for line in self.path.read_text().split()] if self.path.exists() else []

    def __len__(self):
        return len(self.read_times())

    def wait_for_rounds(self, round_count):
        """Block until `round_count` rounds have started."""
        wait_until(lambda: len(self) >= round_count, self.path.parent)

    def compute_seconds_per_round(self):
        """Return the median duration of the rounds after the warm-up."""
        return float(np.median(np.diff(self.read_times()[WARM_UP_ROUNDS - 1 :])))


def get_peak_megabytes(process):
    """Return the peak resident memory of `process`."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def get_cpu_seconds(*processes):
    """Return the total user and system time of `processes`."""
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def create_echo_learner(base_class, directory):
    """Return a subclass of the learner `base_class` whose training only echoes the weights."""

    class EchoLearner(base_class):
        def train_locally(self, context):
            if context.site_data.sites == ("site-0",):
                RoundLog(directory).record_round()
            weights = context.task.arrays["weights"]
            weights *= -1e-4  # A reply is an update, so echoing unscaled weights would overflow.
            return {
                name: weights[None] if field.is_update else np.zeros((1, *field.shape))
                for name, field in self.get_reply_fields(context.task.round).items()
            }

    return EchoLearner


def run_agent_process(directory, invitations, proxy, niceness, echo_class):
    """Run an agent for each site in `invitations`, on `directory`/SITE.npz or else random rows.

    Unless `echo_class` is None, "fedavg" is that learner with `create_echo_learner`'s training.
    """
    from fedmend.wire.invitation import Invitation
    from fedmend_agent import agent
    from fedmend_agent.connection.enrolment import enroll_site
    from fedmend_agent.site_directory import SiteDirectory
    from fedmend_agent.work.extensions import Extensions

    async def set_up_site(site):
        rng, data_file = np.random.default_rng(list(site.encode())), directory / f"{site}.npz"
        if not data_file.exists():
            features = rng.random((ROWS_PER_SITE, FEATURE_COUNT), np.float32)
            np.savez(data_file, x=features, y=rng.integers(2, size=ROWS_PER_SITE))
        site_directory = SiteDirectory(directory / site)
        site_directory.create(data_file)
        site_directory.config_file.write_text(
            f"data = '{data_file}'\nnetwork.proxy = '{proxy}'\n"
            "[policy]\nstudies = ['*']\nmax_epsilon = inf\n"
        )
        # Copying a database is faster than running the migrations for each site.
        shutil.copy(directory / "empty.db", site_directory.path / "agent.db")
        await enroll_site(site_directory, Invitation.decode(invitations[site]))
        return site_directory

    async def run_agents():
        learners = {"fedavg": create_echo_learner(echo_class, directory)} if echo_class else {}
        extensions = Extensions(learners=learners)
        async with asyncio.TaskGroup() as task_group:
            for site in invitations:
                task_group.create_task(agent.run_agent(await set_up_site(site), extensions))

    configure_allocator()
    logging.basicConfig(filename=directory / "log")
    agent.INITIAL_BACKOFF_SECONDS = 0.01  # The default would add minutes over 1,000 reconnects.
    os.nice(niceness)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(run_agents())


@dataclass
class Consortium:
    """`fedmend serve` with its defaults, which are TLS and SQLite, and the agents added to it."""

    directory: Path
    operator: Operator
    coordinator: psutil.Process
    agent_processes: list[psutil.Process]
    exit_stack: ExitStack

    @property
    def round_log(self):
        return RoundLog(self.directory)

    @property
    def address(self):
        return Access.load(self.directory / "state").addresses[0]

    def add_sites(self, site_count, process_count, proxy="", niceness=0, echo_class=FedAvg):
        """Start `site_count` agents in `process_count` processes, and wait until all are online."""
        from fedmend_agent.store import Store

        Store(self.directory / "empty.db").close()
        context = multiprocessing.get_context("forkserver")
        # Agents that really train have torch loaded, so these load it too.
        context.set_forkserver_preload(["fedmend_agent.agent", "torch"])
        sites = [f"site-{index}" for index in range(site_count)]
        invitations = [(site, self.operator.invite(site)) for site in sites]
        for index in range(process_count):
            process_invitations = dict(invitations[index::process_count])
            arguments = self.directory, process_invitations, proxy, niceness, echo_class
            process = context.Process(target=run_agent_process, args=arguments)
            process.start()
            self.exit_stack.callback(process.join)
            self.exit_stack.callback(process.kill)
            self.agent_processes.append(psutil.Process(process.pid))
        wait_until(lambda: self.operator.status().sites_online == site_count, self.directory)


@contextmanager
def start_consortium():
    """Yield a `Consortium` with no sites, in a temporary directory."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        state_directory = directory / "state"
        # The `serve` command configures the coordinator's allocator.
        command = [BIN_DIRECTORY / "fedmend", "serve", "--listen", "127.0.0.1:0"]
        command += ["--state-dir", state_directory]
        coordinator = stack.enter_context(start_process(command, directory))
        operator = stack.enter_context(Operator(state_directory, patience=120))
        operator.status()
        yield Consortium(directory, operator, coordinator, [], stack)


@contextmanager
def start_process(command, directory, **popen_options):
    """Run `command` with its output in the log in `directory`. On exit, kill its process tree."""
    with (directory / "log").open("a") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, **popen_options)
    try:
        yield process
    finally:
        is_running = process.poll() is None
        for member in [process, *process.children(recursive=True)] if is_running else []:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def print_report(figures, as_json, prefix=""):
    """Print the nested dictionary `figures` as JSON, or as one line per number."""
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for name, value in figures.items():
        if isinstance(value, dict):
            print_report(value, False, f"{prefix}{name}.")
        else:
            print(f"{prefix + name:52}{value:12,.3f}")

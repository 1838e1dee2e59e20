"""The time of a training round, compared with Flower, with sites that only echo the weights.

fedmend runs with TLS and commits every round; Flower runs in plaintext. Each site is a process,
and all traffic is on loopback.
"""

import argparse
import asyncio
import os
import shutil
import socket
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import rounds_bare
from consortium import (
    WARM_UP_ROUNDS,
    RoundLog,
    exit_with_log,
    get_cpu_seconds,
    get_peak_megabytes,
    make_study_toml,
    print_report,
    start_consortium,
    start_process,
    wait_until,
)
from peers import get_peer_python

from fedmend.learning.fedavg import TrainingOptions

FLOWER_REQUIREMENT = "flwr==1.42.0"
FLOWER_SCRIPT = Path(__file__).with_name("rounds_flower.py")
SMALL_WORKLOAD = {"sites": 20, "megabytes": 1, "rounds": 60}
LARGE_WORKLOAD = {"sites": 8, "megabytes": 100, "rounds": 5}
FLOWER_PYPROJECT = """
[project]
name = "echo"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedmend"
components = {serverapp = "rounds_flower:server_app", clientapp = "rounds_flower:client_app"}
"""


def measure_rounds(round_log, round_count, server, site_processes):
    """Wait for `round_count` rounds, and return their time, CPU time and peak server memory."""

    def sample_counters(min_round_count):
        round_log.wait_for_rounds(min_round_count)
        return np.array([len(round_log), get_cpu_seconds(server), get_cpu_seconds(*site_processes)])

    before = sample_counters(WARM_UP_ROUNDS)
    after = sample_counters(max(round_count, before[0] + 1))
    elapsed_rounds, server_cpu_seconds, sites_cpu_seconds = after - before
    return {
        "seconds": round_log.compute_seconds_per_round(),
        "server_megabytes": get_peak_megabytes(server),
        "server_cpu_seconds": server_cpu_seconds / elapsed_rounds,
        "sites_cpu_seconds": sites_cpu_seconds / elapsed_rounds,
    }


def measure_fedmend(site_count, megabytes, round_count, process_count=None, compression=True):
    """Measure fedmend, with the agents in `process_count` processes (default: one each)."""
    with start_consortium() as consortium:
        consortium.add_sites(site_count, process_count or site_count)
        # The length of a stage sets its quantization, so this one is at least the default.
        stage_rounds = max(round_count + 2, TrainingOptions().rounds)
        study_toml = make_study_toml(megabytes, stage_rounds, compression=compression)
        consortium.operator.create_study(study_toml)
        return measure_rounds(
            consortium.round_log, round_count, consortium.coordinator, consortium.agent_processes
        )


def measure_bare_grpc(site_count, megabytes, round_count):
    """Measure gRPC streams that only echo bytes."""
    seconds = asyncio.run(rounds_bare.measure_seconds_per_round(site_count, megabytes, round_count))
    return {"seconds": seconds}


def find_free_address():
    """Return the host and port of an unused loopback address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()


class FlowerProcesses(ExitStack):
    """Starts programs in Flower's environment, and kills them on exit."""

    def __init__(self, site_count, megabytes, round_count):
        super().__init__()
        self.bin_directory = get_peer_python("flower", FLOWER_REQUIREMENT).parent
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.round_log, self.address = RoundLog(self.directory), find_free_address()
        self.variables = {
            "PATH": f"{self.bin_directory}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": self.directory,
            "FLWR_TELEMETRY_ENABLED": 0,
            "FLWR_DISABLE_UPDATE_CHECK": 1,
            "ROUND_LOG": self.round_log.path,
            "SITE_COUNT": site_count,
            "ROUND_COUNT": 10 * round_count,  # So the processes are still alive when measured.
            "WEIGHT_COUNT": megabytes * 250_000,
        }

    def start_program(self, program, *arguments, site_index=None):
        """Start `program` from Flower's environment, and return its process."""
        variables = self.variables | {"SITE_INDEX": site_index}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        command = [self.bin_directory / program, *map(str, arguments)]
        return self.enter_context(start_process(command, self.directory, env=environment))

    def wait_for_server(self):
        """Block until `address` accepts connections."""

        def is_listening():
            with socket.socket() as probe:
                return not probe.connect_ex(self.address)

        wait_until(is_listening, self.directory)


def measure_flower_server(site_count, megabytes, round_count):
    """Measure Flower's in-memory `start_server` mode."""
    with FlowerProcesses(site_count, megabytes, round_count) as flower:
        address = "{}:{}".format(*flower.address)
        server = flower.start_program("python", FLOWER_SCRIPT, "server", address)
        flower.wait_for_server()
        clients = [
            flower.start_program("python", FLOWER_SCRIPT, "site", address, site_index=index)
            for index in range(site_count)
        ]
        return measure_rounds(flower.round_log, round_count, server, clients)


def measure_flower_superlink(site_count, megabytes, round_count):
    """Measure Flower's SuperLink runtime. Return None if a SuperNode exits early."""
    with FlowerProcesses(site_count, megabytes, round_count) as flower:
        address, app_directory = "{}:{}".format(*flower.address), flower.directory / "app"
        app_directory.mkdir()
        shutil.copy(FLOWER_SCRIPT, app_directory)
        (app_directory / "pyproject.toml").write_text(FLOWER_PYPROJECT)
        config = f'[superlink.loopback]\naddress = "{address}"\ninsecure = true\n'
        (flower.directory / "config.toml").write_text(config)
        flower.start_program(
            *("flower-superlink", "--insecure", "--port", flower.address[1]),
            "--disable-runtime-dependency-installation",
        )
        flower.wait_for_server()
        node_command = ("flower-supernode", "--insecure", "--superlink", address)
        nodes = [
            flower.start_program(*node_command, "--port", find_free_address()[1], site_index=index)
            for index in range(site_count)
        ]
        if exit_code := flower.start_program("flwr", "run", app_directory, "loopback").wait():
            exit_with_log(f"`flwr run` exited with code {exit_code}", flower.directory)

        def is_finished():
            # A node exits if the database is locked, and the round would then wait forever.
            has_node_exited = any(node.poll() is not None for node in nodes)
            return len(flower.round_log) >= round_count or has_node_exited

        wait_until(is_finished, flower.directory)
        if len(flower.round_log) < round_count:
            return None
        return {"seconds": flower.round_log.compute_seconds_per_round()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--quick", action="store_true", help="fewer rounds; 10 MB large model")
    parser.add_argument("--superlink", action="store_true", help="add SuperLink; takes minutes")
    arguments = parser.parse_args()
    get_peer_python("flower", FLOWER_REQUIREMENT)
    small, large = SMALL_WORKLOAD, LARGE_WORKLOAD
    if arguments.quick:
        small, large = small | {"rounds": 20}, large | {"megabytes": 10}
    systems = {
        "bare": measure_bare_grpc,
        "fedmend": measure_fedmend,
        "fedmend_uncompressed": partial(measure_fedmend, compression=False),
        "flower": measure_flower_server,
    }
    results = {}
    for name, workload in {"small": small, "large": large}.items():
        size = workload["sites"], workload["megabytes"], workload["rounds"]
        results[name] = workload | {system: measure(*size) for system, measure in systems.items()}

    def compute_ratio(workload_name, metric, numerator, denominator):
        by_system = results[workload_name]
        return round(by_system[numerator][metric] / by_system[denominator][metric], 3)

    ratios = {
        "small_speedup": compute_ratio("small", "seconds", "flower", "fedmend"),
        "large_speedup": compute_ratio("large", "seconds", "flower", "fedmend"),
        "large_memory_ratio": compute_ratio("large", "server_megabytes", "fedmend", "flower"),
        "small_over_bare": compute_ratio("small", "seconds", "fedmend_uncompressed", "bare"),
        "large_over_bare": compute_ratio("large", "seconds", "fedmend_uncompressed", "bare"),
    }
    if arguments.superlink:
        if figures := measure_flower_superlink(small["sites"], small["megabytes"], round_count=4):
            results["small"]["superlink"] = figures
            ratios["superlink_speedup"] = compute_ratio("small", "seconds", "superlink", "fedmend")
        else:
            print("A SuperNode exited, so SuperLink has no result", file=sys.stderr)
    print_report(ratios | results, arguments.json)


if __name__ == "__main__":
    main()

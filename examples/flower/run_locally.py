"""Run the whole example on loopback: Flower and fedmend, with three sites and simulated reviewers.

Run it in fedmend's environment. The data is scikit-learn's copy of the Breast Cancer Wisconsin set
(Wolberg, Mangasarian, Street and Street; CC BY 4.0), with made-up sites and errors.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import tomli_w
from sklearn.datasets import load_breast_cancer

from fedmend import SiteClient
from fedmend.access import ACCESS_FILE
from fedmend.client import Operator
from fedmend.study.spec import StudySpec

APP_DIRECTORY = Path(__file__).resolve().parent
STUDY_FILE = APP_DIRECTORY / "study.toml"
STUDY = StudySpec.load(STUDY_FILE)
ERROR_RATE_BY_SITE = {"north": 0.0, "south": 0.1, "west": 0.3}
FEDMEND_BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 600


class Processes(ExitStack):
    """Runs programs in `directory`, logs them to run.log there, and stops them on exit."""

    def __init__(self, directory, flower_bin):
        super().__init__()
        self.directory, self._services = directory, []
        self.log_path = directory / "run.log"
        environment = {
            "PATH": f"{flower_bin}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(directory),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
        }
        log = self.enter_context(self.log_path.open("a"))
        self._options = {"cwd": directory, "env": os.environ | environment}
        self._options |= {"stdout": log, "stderr": log}

    def run_command(self, *command):
        """Run `command` to its end."""
        subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS, **self._options)

    def start_service(self, *command):
        """Start `command` in a process group of its own, which is stopped on exit."""
        process = self.enter_context(subprocess.Popen(command, process_group=0, **self._options))
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGTERM))
        self._services.append(process)

    def wait_until(self, is_ready):
        """Poll `is_ready`. Exit if a service stops first, or after `TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not is_ready():
            has_stopped = any(process.poll() is not None for process in self._services)
            if has_stopped or time.monotonic() > deadline:
                sys.exit(f"a process stopped or timed out; see {self.log_path}")
            time.sleep(0.2)


def write_site_tables(directory):
    """Write SITE.csv for each site, with some labels flipped. Return the true labels by id."""
    dataset, rng = load_breast_cancer(as_frame=True), np.random.default_rng(0)
    table = dataset.data[list(STUDY.data.features)].rename_axis("id").rename("case-{}".format)
    targets = dataset.target.to_numpy()
    sites = rng.choice(list(ERROR_RATE_BY_SITE), len(table))
    is_flipped = rng.random(len(table)) < [ERROR_RATE_BY_SITE[site] for site in sites]
    table["diagnosis"] = dataset.target_names[targets ^ is_flipped]
    for site, rows in table.groupby(sites):
        rows.to_csv(directory / f"{site}.csv")
    return dict(zip(table.index, dataset.target_names[targets].tolist(), strict=True))


def find_free_port():
    """Return a loopback port that was free a moment ago."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    """Return whether the loopback `port` accepts connections."""
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def start_fedmend(processes):
    """Start a coordinator, and enrol and start an agent for each site. Return the operator."""
    port, state_directory = find_free_port(), processes.directory / "coordinator"
    processes.start_service(
        *(FEDMEND_BIN / "fedmend", "serve", "--state-dir", state_directory),
        *("--listen", f"127.0.0.1:{port}", "--dashboard", "off"),
    )
    processes.wait_until((state_directory / ACCESS_FILE).exists)
    operator = processes.enter_context(Operator(state_directory))
    for site in ERROR_RATE_BY_SITE:
        (invitation := processes.directory / f"{site}.invitation").write_text(operator.invite(site))
        processes.run_command(
            *(FEDMEND_BIN / "client_agent", "enroll", invitation, "--home", site),
            *("--data", f"{site}.csv", "--study", STUDY_FILE),
        )
        config_path = processes.directory / site / "site.toml"
        config = tomllib.loads(config_path.read_text())
        config["predictions"] = {STUDY.name: str(config_path.with_name("predictions.csv"))}
        config_path.write_text(tomli_w.dumps(config))
        processes.start_service(FEDMEND_BIN / "client_agent", "run", "--home", site)
    return operator


def start_flower(processes):
    """Start a SuperLink, and a SuperNode for each site."""
    directory, port = processes.directory, find_free_port()
    address = f"127.0.0.1:{port}"
    connection = {"address": address, "insecure": True}
    (directory / "config.toml").write_text(tomli_w.dumps({"superlink": {"loopback": connection}}))
    processes.start_service(
        *("flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(port)),
        "--disable-runtime-dependency-installation",
    )
    processes.wait_until(lambda: is_listening(port))
    for site in ERROR_RATE_BY_SITE:
        node_config = (
            f"data='{directory / site}.csv' home='{directory / site}' "
            f"client-agent='{FEDMEND_BIN / 'client_agent'}'"
        )
        processes.start_service(
            *("flower-supernode", "--insecure", "--superlink", address),
            *("--host", "127.0.0.1", "--port", str(find_free_port()), "--node-config", node_config),
        )


def train_with_flower(processes):
    """Run the Flower app, and wait until every site has new predictions."""
    start_time = time.time()
    processes.run_command("flwr", "run", APP_DIRECTORY, "loopback", "--stream")
    for site in ERROR_RATE_BY_SITE:
        path = processes.directory / site / "predictions.csv"
        if not path.exists() or path.stat().st_mtime < start_time:
            sys.exit(f"Flower wrote no predictions for {site}; see {processes.log_path}")


def review_stage(processes, operator, clients, stage, true_labels):
    """Answer the grants of `stage` with `true_labels`, and leave the study paused."""

    def list_offers():
        grants = operator.grants(STUDY.name, stage=stage).grants
        return [grant for grant in grants if grant.reviews]

    def has_open_grant(site):
        return clients[site].list_grants()["open"].any()

    processes.wait_until(list_offers)
    for grant in list_offers():
        processes.wait_until(partial(has_open_grant, grant.site))
    operator.pause(STUDY.name)  # Otherwise the next stage would begin with the old predictions.
    for grant in list_offers():
        worklist = clients[grant.site].read_worklist()
        worklist["answer"] = worklist["id"].map(true_labels)
        clients[grant.site].submit_answers(worklist, reader="simulated")
        print(f"Stage {stage}: {grant.site} reviewed {len(worklist)} cases.")


def print_error_counts(clients, true_labels):
    """Print how many of each site's current labels differ from `true_labels`."""
    tables = {site: client.get_labels() for site, client in clients.items()}
    counts = (f"{site} {sum(t.label != t.id.map(true_labels))}" for site, t in tables.items())
    print(f"Wrong labels: {', '.join(counts)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flower_environment", type=Path, help="a virtual environment with flwr")
    parser.add_argument("directory", type=Path, help="a new directory for the sites and the log")
    options = parser.parse_args()
    flower_bin, directory = (
        options.flower_environment.resolve() / "bin",
        options.directory.resolve(),
    )
    if not (flower_bin / "flwr").exists():
        parser.error(f"{flower_bin} has no flwr")
    if directory.exists():
        parser.error(f"{directory} exists")
    directory.mkdir(parents=True)
    true_labels = write_site_tables(directory)
    with Processes(directory, flower_bin) as processes:
        operator = start_fedmend(processes)
        start_flower(processes)
        clients = {
            s: processes.enter_context(SiteClient(directory / s)) for s in ERROR_RATE_BY_SITE
        }
        print_error_counts(clients, true_labels)
        train_with_flower(processes)
        operator.create_study(STUDY_FILE.read_text())
        for stage in range(1, STUDY.budget.stages + 1):
            review_stage(processes, operator, clients, stage, true_labels)
            print_error_counts(clients, true_labels)
            train_with_flower(processes)
            operator.resume(STUDY.name)
        operator.wait(STUDY.name, timeout=TIMEOUT_SECONDS)
        print(f"The study is complete, after {operator.grants(STUDY.name).budget.spent} reviews.")


if __name__ == "__main__":
    main()

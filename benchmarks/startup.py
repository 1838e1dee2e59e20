"""Time the lightweight commands end to end, relative to importing grpc and SQLAlchemy."""

import argparse
import os
import statistics
import subprocess
import sys
import time

from consortium import BIN_DIRECTORY, make_study_toml, print_report, start_consortium

BASELINE_CODE = "import grpc, sqlalchemy"
COMMANDS = {
    "baseline": [sys.executable, "-c", BASELINE_CODE],
    "fedmend_help": [BIN_DIRECTORY / "fedmend", "--help"],
    "fedmend_status": [BIN_DIRECTORY / "fedmend", "status"],
    "client_agent_grants": [BIN_DIRECTORY / "client_agent", "grants"],
}


def time_command(command, environment):
    """Return the wall-clock seconds that `command` takes."""
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--quick", action="store_true", help="3 runs of each instead of 15")
    arguments = parser.parse_args()
    with start_consortium() as consortium:
        consortium.add_sites(2, process_count=1)
        study_toml = make_study_toml(0.02, 1, selector="uniform", stage_count=1)
        consortium.operator.create_study(study_toml)
        consortium.operator.wait("echo", lambda study: study.budget.reserved)
        path_variables = {
            "FEDMEND_ACCESS": consortium.directory / "state",
            "FEDMEND_AGENT_HOME": consortium.directory / "site-0",
        }
        # The first run is discarded. It writes the bytecode that pip would compile on install.
        environment = os.environ | path_variables | {"PYTHONDONTWRITEBYTECODE": ""}
        _, *runs = [
            {name: time_command(command, environment) for name, command in COMMANDS.items()}
            for _ in range(4 if arguments.quick else 16)
        ]
    medians = {name: statistics.median(run[name] for run in runs) for name in COMMANDS}
    ratios = {name: median / medians["baseline"] for name, median in medians.items()}
    del ratios["baseline"]
    print_report({"over_baseline": ratios, "seconds": medians}, arguments.json)


if __name__ == "__main__":
    main()

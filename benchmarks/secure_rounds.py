"""The time of a round with secure aggregation, beside a plain one and Flower's SecAgg+.

The setting is that of rounds.py: each site is a process that only echoes the weights, on loopback.
"""

import argparse
import math
from pathlib import Path

import rounds
from consortium import exit_with_log, make_study_toml, print_report, start_consortium, wait_until

from fedmend.learning import LEARNERS
from fedmend.learning.private import PRIVATE_LEARNERS

PRIVACY_TABLES = {
    "plain": {"epsilon": math.inf},
    "secure": {"epsilon": math.inf, "secure_aggregation": True},
    "noisy": {"epsilon": 8},
    "secure_noisy": {"epsilon": 8, "secure_aggregation": True},
}
FLOWER_SCRIPT = Path(__file__).with_name("secure_rounds_flower.py")
FLOWER_ROUND_COUNT = 5


def measure_fedmend(privacy, site_count, megabytes, round_count):
    """Measure a study with the `privacy` table. Masks do not compress, so no study does."""
    values, learners = {"privacy": privacy, "compression": False}, LEARNERS
    if privacy != PRIVACY_TABLES["plain"]:
        values["options"], learners = {"rounds": round_count + 6}, PRIVATE_LEARNERS
    with start_consortium() as consortium:
        consortium.add_sites(site_count, site_count, echo_class=learners["fedavg"])
        consortium.operator.create_study(make_study_toml(megabytes, round_count + 2, **values))
        return rounds.measure_rounds(
            consortium.round_log, round_count, consortium.coordinator, consortium.agent_processes
        )


def measure_flower(site_count, megabytes):
    """Measure SecAgg+ with no network, TLS or storage."""
    with rounds.FlowerProcesses(site_count, megabytes, FLOWER_ROUND_COUNT) as flower:
        server = flower.start_program("python", FLOWER_SCRIPT)
        wait_until(lambda: len(flower.round_log) or server.poll() is not None, flower.directory)
        if server.poll() is not None:
            exit_with_log("Flower exited", flower.directory)
        log, sites = flower.round_log, server.children()
        figures = rounds.measure_rounds(log, FLOWER_ROUND_COUNT, server, sites)
        if "Secure aggregation completed" not in (flower.directory / "log").read_text():
            exit_with_log("SecAgg+ did not complete a round", flower.directory)
        return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--flower", action="store_true", help="add SecAgg+")
    for name, default in rounds.SMALL_WORKLOAD.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()
    results = {
        name: measure_fedmend(privacy, arguments.sites, arguments.megabytes, arguments.rounds)
        for name, privacy in PRIVACY_TABLES.items()
    }
    pairs = [("secure", "plain"), ("secure_noisy", "noisy"), ("secure_noisy", "plain")]
    if arguments.flower:
        results["flower"] = measure_flower(arguments.sites, arguments.megabytes)
        pairs.append(("flower", "secure"))
    ratios = {
        f"{first}_over_{second}": round(results[first]["seconds"] / results[second]["seconds"], 3)
        for first, second in pairs
    }
    workload = {name: getattr(arguments, name) for name in rounds.SMALL_WORKLOAD}
    print_report(ratios | workload | results, arguments.json)


if __name__ == "__main__":
    main()

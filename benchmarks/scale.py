"""The coordinator with many sites, large models and long studies, and the size of probe traffic.

All parts run with real agents, TLS and SQLite. A site's training step only echoes the weights.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from consortium import (
    get_cpu_seconds,
    get_peak_megabytes,
    make_study_toml,
    print_report,
    start_consortium,
    wait_until,
)
from rounds import measure_fedmend

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fedmend.v1.operator_pb2 import Study
from tests.support.fault_proxy import FaultProxy

SMALL_MODEL_MEGABYTES = 0.02
"""Just enough weights for a full-size probe."""
SITES_NICENESS = 19
"""Real sites have their own machines, so here they have a lower priority than the coordinator."""
SKETCH_BYTES = 10 * 2_000 * 4


def is_reviewing(study):
    """Return whether `study` has reached its review phase."""
    return study.phase == Study.CORRECT


def measure_status_latencies(operator):
    """Poll the status at 20 Hz until the study is in review. Return each call's seconds."""
    latencies = []
    while True:
        start_time = time.perf_counter()
        study = operator.status().studies[0]
        latencies.append(time.perf_counter() - start_time)
        if is_reviewing(study):
            return latencies
        time.sleep(max(0.05 - latencies[-1], 0))


def measure_first_stage(site_count):
    """Run two studies' first stages: one to measure status latency, one to measure CPU time."""
    with start_consortium() as consortium:
        operator, coordinator = consortium.operator, consortium.coordinator
        idle_cpu = get_cpu_seconds(coordinator)
        consortium.add_sites(site_count, process_count=2, niceness=SITES_NICENESS)
        enrollment_cpu = get_cpu_seconds(coordinator) - idle_cpu

        operator.create_study(make_study_toml(SMALL_MODEL_MEGABYTES, 10, "polled", stage_count=1))
        latencies = measure_status_latencies(operator)
        operator.cancel("polled")

        start_time, start_cpu = time.perf_counter(), get_cpu_seconds(coordinator)
        operator.create_study(make_study_toml(SMALL_MODEL_MEGABYTES, 10, "timed", stage_count=1))
        wait_until(lambda: is_reviewing(operator.study("timed")), consortium.directory)
        stage_seconds, end_cpu = time.perf_counter() - start_time, get_cpu_seconds(coordinator)
        assert len(operator.decision("timed", replay=True).verdicts) == site_count
        scoring_cpu = get_cpu_seconds(coordinator) - end_cpu
        sites_cpu = enrollment_cpu + end_cpu - start_cpu - scoring_cpu
        return {
            "stage_seconds": stage_seconds,
            "scoring_cpu_seconds": scoring_cpu,
            "cpu_ms_a_site": 1e3 * sites_cpu / site_count,
            "status_calls": len(latencies),
            "status_median_ms": 1e3 * np.median(latencies),
            "status_p99_ms": 1e3 * np.quantile(latencies, 0.99),
            "status_longest_ms": 1e3 * max(latencies),
            "server_megabytes": get_peak_megabytes(coordinator),
        }


def measure_site_scaling(is_quick):
    """Compare the coordinator's cost per site at two site counts."""
    few, many = map(measure_first_stage, (30, 300) if is_quick else (100, 1000))
    return {"cost_growth": many["cpu_ms_a_site"] / few["cpu_ms_a_site"], "few": few, "many": many}


def measure_memory_scaling(is_quick):
    """Compare the coordinator's peak memory at 8 and 32 sites, with a large model."""
    megabytes = 10 if is_quick else 100
    few, many = (
        measure_fedmend(site_count, megabytes, round_count=4, process_count=4)["server_megabytes"]
        for site_count in (8, 32)
    )
    return {"growth": many / few, "megabytes_8_sites": few, "megabytes_32_sites": many}


def sample_resource_usage(consortium):
    """Return the current memory, file descriptors and stored files of `consortium`."""
    coordinator, agents = consortium.coordinator, consortium.agent_processes[0]
    stored_files = list((consortium.directory / "state" / "arrays").glob("*/*"))
    return {
        "server_megabytes": coordinator.memory_info().rss / 1e6,
        "server_descriptors": coordinator.num_fds(),
        "stored_files": len(stored_files),
        "agents_megabytes": agents.memory_info().rss / 1e6,
        "agents_descriptors": agents.num_fds(),
    }


def measure_endurance(is_quick):
    """Sample resource usage while a proxy cuts each site's upload about every 16 rounds."""
    site_count, round_count = 8, 400 if is_quick else 2000
    with start_consortium() as consortium, FaultProxy(consortium.address) as proxy:
        consortium.add_sites(site_count, process_count=1, proxy=proxy.address)
        consortium.operator.create_study(make_study_toml(SMALL_MODEL_MEGABYTES, 2 * round_count))
        samples = []
        while True:
            completed_rounds = consortium.operator.study("echo").round
            if completed_rounds >= round_count and proxy.cut_count >= round_count / 2:
                break
            proxy.cut_after_bytes = 300_000 if proxy.cut_count < completed_rounds / 2 else None
            samples.append(sample_resource_usage(consortium))
            time.sleep(0.02)
    quarters = np.array_split(samples, 4)
    return {"rounds": completed_rounds, "reconnects": proxy.cut_count} | {
        name: {
            "second_quarter": np.median([sample[name] for sample in quarters[1]]),
            "last_quarter": np.median([sample[name] for sample in quarters[3]]),
        }
        for name in samples[0]
    }


def measure_probe_traffic(is_quick):
    """Return the bytes that a site uploads in a stage with probes, minus those in one without."""
    site_count, bytes_per_site = 2, {}
    with start_consortium() as consortium, FaultProxy(consortium.address) as proxy:
        consortium.add_sites(site_count, process_count=1, proxy=proxy.address)
        for selector in ("gpaec", "random"):
            initial_bytes = proxy.uploaded_bytes
            consortium.operator.create_study(
                make_study_toml(SMALL_MODEL_MEGABYTES, 1, selector, selector, stage_count=1)
            )
            consortium.operator.wait(selector, is_reviewing)
            bytes_per_site[selector] = (proxy.uploaded_bytes - initial_bytes) / site_count
    probe_bytes = bytes_per_site["gpaec"] - bytes_per_site["random"]
    return {"bytes_a_site": probe_bytes, "over_raw": probe_bytes / SKETCH_BYTES}


PARTS = {
    "crowd": measure_site_scaling,
    "memory": measure_memory_scaling,
    "endurance": measure_endurance,
    "probes": measure_probe_traffic,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--quick", action="store_true", help="smaller sizes")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    figures = {name: PARTS[name](arguments.quick) for name in arguments.only or PARTS}
    print_report(figures, arguments.json)


if __name__ == "__main__":
    main()

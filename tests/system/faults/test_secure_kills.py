"""A SIGKILL in any exchange of secure aggregation does not change the model."""

import math

import pytest

from tests.support.consortia import Consortium
from tests.support.processes import supervise_processes

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]

SETTINGS = {
    "selector": "uniform",
    "budget": {"stages": 0},
    "options": {"rounds": 1},
    "privacy": {"epsilon": math.inf, "secure_aggregation": True},
}


def enroll_sites_without_noise(consortium):
    for site in consortium.enroll_sites().sites:
        config = f"data = '{site.data_path}'\npolicy.max_epsilon = inf\n"
        (site.directory / "site.toml").write_text(config)
    return consortium


def test_crashes_around_every_commit_give_the_baseline_model(make_consortium, tmp_path_factory):
    with Consortium(tmp_path_factory.mktemp("baseline"), **SETTINGS) as baseline:
        expected = enroll_sites_without_noise(baseline).start_study().complete_study()
    consortium = enroll_sites_without_noise(make_consortium(**SETTINGS))
    processes = consortium.coordinator, consortium.sites[0].agent
    log_paths = [consortium.directory / f"{name}-crashes" for name in ("coordinator", "agent")]
    for process, log_path in zip(processes, log_paths, strict=True):
        process.injections["crash_at_commits"] = log_path
    consortium.coordinator.restart()
    with supervise_processes(consortium.coordinator):
        consortium.start_study()
    with supervise_processes(*processes):
        assert consortium.complete_study() == expected

    for log_path in log_paths:
        lines = [line for line in log_path.read_text().splitlines() if "train" in line]
        for timing in ("before", "after"):
            assert sum(line.startswith(f'["{timing}"') for line in lines) >= 4

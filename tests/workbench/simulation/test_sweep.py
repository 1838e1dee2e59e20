import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import typer
from threadpoolctl import threadpool_info, threadpool_limits
from typer.testing import CliRunner

from fedmend.errors import ConflictError, InvalidError
from fedmend_workbench.commands.simulate import run_simulation
from fedmend_workbench.simulation import jobs, source_digest
from fedmend_workbench.simulation.jobs import Job
from tests.support.scenarios import (
    drop_timings,
    make_arm,
    make_blob_arrays,
    make_corpus,
    make_instance,
    write_scenario,
)

ARMS = [make_arm("loss", "fedsgd"), make_arm("random")]


@pytest.fixture
def invoke_simulate(tmp_path):
    app = typer.Typer()
    app.command()(run_simulation)

    def invoke_app(path, *options):
        arguments = [path, "--cache", tmp_path / "cache", "--jobs", 1, *options]
        output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
        return json.loads(output) if "--json" in options else output

    return invoke_app


@pytest.fixture
def started_runs(monkeypatch):
    """The arm name and seed of each run that starts in this process."""
    runs, original_simulate_arm = [], jobs.simulate_arm

    def record_and_simulate(instance, arm, *arguments):
        runs.append((arm.name, instance.seed))
        return original_simulate_arm(instance, arm, *arguments)

    monkeypatch.setattr(jobs, "simulate_arm", record_and_simulate)
    return runs


def test_json_is_indexed_by_seed_and_stage(invoke_simulate, tmp_path):
    output = invoke_simulate(write_scenario(tmp_path, arms=ARMS), "--json", "--seeds", 2)
    assert list(output["arms"]) == ["loss", "random"]
    assert len(output["clean_accuracy"]) == 2
    assert output["arms"]["loss"]["reviewed"] == [[0, 100, 200]] * 2
    assert np.shape(output["arms"]["loss"]["recall"]) == (2, 3, 4)


def test_clean_accuracy_uses_first_arms_learner_even_if_that_arm_is_not_run(
    invoke_simulate, tmp_path
):
    first_arm = make_arm("loss", "fedsgd", learning_rate=1e-3) | {"selector": "not-written-yet"}
    output = invoke_simulate(
        write_scenario(tmp_path, arms=[first_arm, ARMS[1]]), "--json", "--arm", "random"
    )
    assert list(output["arms"]) == ["random"]
    noiseless_scenario = write_scenario(tmp_path, noise={}, arms=[first_arm | {"selector": "loss"}])
    [[expected, *_]] = invoke_simulate(noiseless_scenario, "--json")["arms"]["loss"]["accuracy"]
    assert output["clean_accuracy"] == [expected] != output["arms"]["random"]["accuracy"][0][:1]


def test_interrupted_sweep_reruns_only_missing_and_corrupt_runs(
    invoke_simulate, started_runs, tmp_path
):
    path = write_scenario(tmp_path, arms=ARMS, seeds=2)
    complete_output = invoke_simulate(path, "--json")
    assert len(started_runs) == 6
    assert invoke_simulate(path, "--json") == complete_output
    deleted_file, truncated_file, *_ = (tmp_path / "cache" / "runs").iterdir()
    deleted_file.unlink()
    truncated_file.write_bytes(truncated_file.read_bytes()[:50])
    assert drop_timings(invoke_simulate(path, "--json")) == drop_timings(complete_output)
    assert len(started_runs) == 8


def test_process_count_does_not_change_results(invoke_simulate, tmp_path):
    path = write_scenario(
        tmp_path,
        make_blob_arrays(800, feature_count=400),
        arms=[make_arm("gpaec"), make_arm("oracle")],
    )
    parallel_output = invoke_simulate(path, "--json", "--jobs", 2, "--cache", tmp_path / "other")
    assert drop_timings(parallel_output) == drop_timings(invoke_simulate(path, "--json"))


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ({"arms": [*ARMS, make_arm("gpaek")]}, [], "arm 'gpaek': unknown selector"),
        ({"arms": [*ARMS, make_arm("oracle", rounds=0)]}, [], "arm 'oracle': options: rounds"),
        ({}, ["--arm", "randon"], "did you mean 'random'"),
        ({}, ["--baseline", "uniform"], "--baseline must be among the arms run"),
        ({}, ["--report", "absent/report.html"], "not a file in an existing directory"),
    ],
)
def test_invalid_input_raises_error_before_any_run(
    invoke_simulate, started_runs, tmp_path, tables, options, message
):
    with pytest.raises(InvalidError, match=message):
        invoke_simulate(write_scenario(tmp_path, **tables), *options)
    assert not started_runs


def test_table_and_report_show_each_arm(invoke_simulate, tmp_path):
    path = write_scenario(tmp_path, arms=ARMS, seeds=2)
    header, *rows = invoke_simulate(path, "--report", tmp_path / "r.html").splitlines()[:3]
    assert "against random" in header
    assert [row.split()[:2] for row in rows] == [["loss", "200"], ["random", "200"]]
    assert "Errors fixed by stage" in (tmp_path / "r.html").read_text()


def compute_key(corpus=None, **tables):
    instance = make_instance(corpus, **tables)
    return Job.from_instance(instance, instance.scenario.arms[0]).key


def test_every_input_of_a_run_changes_its_key():
    corpus = make_corpus()
    corpus.test.features[-1, -1] += 1
    keys = [
        compute_key(),
        compute_key(corpus),
        compute_key(seed=1),
        compute_key(sites={"count": 8, "capacity": 9}),
        compute_key(noise={}),
        compute_key(unreliable={"sites": 1}),
        compute_key(unreliable={"sites": 1, "behaviour": "forge"}),
        compute_key(reviewers={"error_rate": 0.1}),
        compute_key(model={}),
        compute_key(options={"rounds": 5}),
        compute_key(budget={"stages": 1, "reviews_per_stage": 100}),
        compute_key(arms=[make_arm("loss")]),
        compute_key(arms=[make_arm("random", "fedsgd")]),
    ]
    assert len(set(keys)) == len(keys)
    assert compute_key(seeds=9, arms=[make_arm("random") | {"name": "renamed"}]) == keys[0]


@pytest.mark.parametrize("package", source_digest.HASHED_PACKAGES)
def test_changed_package_digest_changes_the_key(monkeypatch, package):
    original_key = compute_key()
    monkeypatch.setitem(source_digest.PACKAGE_DIGESTS, package, "edited")
    assert compute_key() != original_key


def test_changed_library_version_changes_the_key(monkeypatch):
    original_key = compute_key()
    monkeypatch.setitem(source_digest.LIBRARY_VERSIONS, "torch", "99.0")
    assert compute_key() != original_key


def test_package_digest_depends_on_python_files_but_not_on_location(monkeypatch, tmp_path):
    def hash_files(directory_name, files):
        for name, content in files.items():
            (tmp_path / directory_name / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / directory_name / name).write_text(content)
        package = SimpleNamespace(__path__=[tmp_path / directory_name])
        monkeypatch.setitem(sys.modules, "example_package", package)
        return source_digest.hash_package_files("example_package")

    files = {"__init__.py": "", "nested/module.py": "VALUE = 1"}
    digest = hash_files("original", files)
    assert hash_files("moved", files | {"notes.txt": "text"}) == digest
    assert hash_files("edited", files | {"nested/module.py": "VALUE = 2"}) != digest
    assert hash_files("extended", files | {"extra.py": ""}) != digest


@pytest.mark.parametrize(("selector", "learner"), [("gpaec", "fedsgd"), ("audit", "site-em")])
def test_every_module_that_runs_is_in_a_hashed_package(selector, learner):
    instance = make_instance(arms=[make_arm(selector, learner)], unreliable={"sites": 1})
    modules = set()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals.get("__name__", "")))
    try:
        jobs.simulate_arm(instance, instance.scenario.arms[0])
    finally:
        sys.setprofile(None)
    fedmend_modules = {name for name in modules if name.startswith("fedmend")}
    assert "fedmend.engine.state_machine" in fedmend_modules
    prefixes = tuple(f"{package}." for package in source_digest.HASHED_PACKAGES)
    assert {name for name in fedmend_modules if not f"{name}.".startswith(prefixes)} == set()


def test_job_restores_thread_limits_after_running_on_one_thread(monkeypatch):
    def get_thread_counts(*_):
        return [torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())]

    monkeypatch.setattr(jobs, "simulate_arm", get_thread_counts)
    job, torch_thread_count = Job.from_instance(make_instance(), None), torch.get_num_threads()
    try:
        with threadpool_limits(2):
            torch.set_num_threads(2)
            counts_before = get_thread_counts()
            _, counts_during = job.run(make_corpus())
            assert set(counts_during) == {1}
            assert get_thread_counts() == counts_before != counts_during
    finally:
        torch.set_num_threads(torch_thread_count)


def test_job_with_mismatched_key_raises_conflict_error():
    job = replace(Job.from_instance(make_instance(), None), key="made by another version")
    with pytest.raises(ConflictError, match="install the same versions"):
        job.run(make_corpus())

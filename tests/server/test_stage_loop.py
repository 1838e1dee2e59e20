"""Complete studies over real sockets, on SQLite and Postgres."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.errors import ConflictError, NotFoundError
from fedmend.study.spec import StudySpec
from fedmend.v1.operator_pb2 import Study
from fedmend.v1.site_pb2 import Join, StudyNotice
from tests.server.harness import make_study_toml
from tests.support import studies
from tests.support.polling import wait_until


def are_arrays_equal(left, right):
    return left.keys() == right.keys() and all(
        np.array_equal(left[name], right[name]) for name in left
    )


def test_study_runs_every_phase_of_every_stage_and_spends_its_budget(harness):
    sites = harness.run_until_first_grants("abc", selector="gpaec")
    study = harness.complete_study(sites)

    stage_phases = ["describe", "probe", "train", "train", "assess"]
    final_phases = ["describe", "train", "train", "assess"]
    for site in sites:
        assert [task.step[0] for task in site.tasks] == [
            *stage_phases,
            *stage_phases,
            *final_phases,
        ]
        wait_until(lambda site=site: site.notices["study"].state == StudyNotice.ENDED)
    assert [(result.stage, result.spent) for result in study.results] == [(1, 0), (2, 12), (3, 24)]
    assert {state for state, _, _ in harness.get_ledger().values()} == {"completed"}
    assert not any(result.trusted for result in study.results)
    assert harness.list_audit_actions(study="study")[-1] == "study.complete"


def test_model_equals_that_of_the_in_memory_engine(sqlite_harness):
    budget = {"stages": 0}
    sqlite_harness.connect_sites("ab")
    sqlite_harness.create_study(seed=7, budget=budget)
    sqlite_harness.wait_for_study()

    site_data = studies.make_site_data([40], hold_out_every=4)
    doubled_fields = {
        name: np.concatenate([getattr(site_data, name)] * 2)
        for name in ("total_row_counts", "features", "labels", "reviewed", "held_out", "capacity")
    }
    engine = Engine(
        StudyComponents.from_spec(StudySpec.from_toml(make_study_toml(budget=budget), "test")), 7
    )
    *_, (_, _, last_result) = studies.run_engine(
        engine, replace(site_data, sites=("a", "b"), **doubled_fields)
    )
    expected = load(engine.export_model(last_result.state).to_bytes())
    actual = load(sqlite_harness.export_model())
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, atol=1e-5)


def test_trusted_test_set_survives_restart_and_is_used_for_metrics(harness):
    features, labels = studies.make_blobs(90, seed=5)
    data = {"kind": "arrays", "shape": [6], "test": "test.npz"}
    harness.create_study(data=data, test=(features, labels), options={"rounds": 5})
    harness.restart()
    harness.connect_sites("ab")

    (result,) = harness.wait_for_grants(1).results
    assert (result.trusted, result.rows) == (True, 90)
    assert result.accuracy > 0.8
    assert [recall.name for recall in result.recalls] == ["a", "b", "c"]


def test_studies_that_share_sites_are_independent(harness):
    site_a, site_b, site_c = harness.connect_sites("abc")
    site_a.should_hold = lambda task: task.study == "stuck"
    harness.create_study(name="stuck", sites=["a", "b"])
    harness.create_study(name="left", sites=["a", "b"])
    harness.create_study(name="right", sites=["b", "c"])

    harness.complete_study([site_b, site_c], "right")
    harness.complete_study([site_a, site_b], "left")
    assert harness.wait_until_blocked_on("a", study="stuck").phase == Study.DESCRIBE
    assert {site for _, site in harness.get_ledger("right")} == {"b", "c"}
    assert site_c.notices.keys() == {"right"}
    assert "right" not in site_a.notices


@pytest.mark.parametrize("phase", ["describe", "probe", "train", "assess"])
def test_restart_in_any_phase_changes_neither_grants_nor_model(harness, phase):
    sites = harness.run_until_first_grants(
        "abc", selector="gpaec", budget={"stages": 2, "reviews_per_stage": 9}
    )
    harness.complete_study(sites)
    sites[0].hold_task(phase, stage=2)
    harness.create_study(
        name="again", selector="gpaec", budget={"stages": 2, "reviews_per_stage": 9}
    )
    harness.wait_for_grants(1, "again")
    for stage, name in harness.get_ledger("again"):
        site = sites["abc".index(name)]
        site.report_grant(site.wait_for_grant(stage, "again"), study="again")
    sites[0].wait_for_held_task()

    harness.restart()
    harness.complete_study([site.open_stream() for site in sites], "again")
    assert harness.get_ledger("again") == harness.get_ledger()
    assert are_arrays_equal(load(harness.export_model("again")), load(harness.export_model()))


def test_restart_preserves_stored_state(harness):
    site_a, _ = harness.run_until_first_grants()
    site_a.report_grant(site_a.wait_for_grant(), "ACCEPTED", reviewed=2)
    state_before, decision = harness.get_stored_state(), harness.operator.decision("study")
    results = harness.operator.study("study").results

    harness.restart()
    assert harness.get_stored_state() == state_before
    assert harness.operator.decision("study") == decision
    assert harness.operator.study("study").results == results


def test_unreferenced_array_files_are_deleted(sqlite_harness):
    sqlite_harness.complete_study(sqlite_harness.run_until_first_grants())
    (array_directory,) = (sqlite_harness.state_dir / "arrays").iterdir()
    referenced_names = sqlite_harness.call_on_loop(
        lambda coordinator: coordinator.get_runner("study").study.get_file_names()
    )
    wait_until(lambda: {path.name for path in array_directory.iterdir()} == referenced_names)

    (array_directory / "left-by-a-crash").touch()
    sqlite_harness.restart()
    assert {path.name for path in array_directory.iterdir()} == referenced_names


def test_starting_with_stale_database_deletes_no_files(sqlite_harness):
    site_a, site_b = sqlite_harness.run_until_first_grants()
    sqlite_harness.stop()
    database_path = sqlite_harness.state_dir / "fedmend.db"
    old_bytes = database_path.read_bytes()
    sqlite_harness.start().complete_study([site_a.open_stream(), site_b.open_stream()])
    sqlite_harness.stop()
    current_bytes = database_path.read_bytes()

    database_path.write_bytes(old_bytes)
    sqlite_harness.start().stop()
    database_path.write_bytes(current_bytes)
    assert load(sqlite_harness.start().export_model())


def test_decision_is_explained_and_replays_identically(harness):
    harness.run_until_first_grants("abc", selector="gpaec")
    decision = harness.operator.decision("study")

    selected, *others = decision.verdicts
    assert harness.get_ledger() == {(1, selected.site): ("offered", 12, 0)}
    assert selected.reason
    assert [(verdict.reviews, "inconsistency" in verdict.scores) for verdict in others] == [
        (0, True)
    ] * 2
    assert harness.operator.decision("study", 1, replay=True) == decision
    with pytest.raises(NotFoundError, match="no choice in stage 2"):
        harness.operator.decision("study", 2)


def test_paused_study_sends_no_tasks_and_stays_paused_after_restart(harness):
    site_a, site_b = harness.connect_sites("ab")
    site_a.hold_task("train")
    harness.create_study()
    task = site_a.wait_for_held_task()
    assert harness.operator.pause("study").state == Study.PAUSED
    site_a.send_reply(task)

    harness.restart()
    task_count = len(site_a.tasks)
    for site in (site_a, site_b):
        site.open_stream().send_message(join=Join(study="unknown"))
        site.wait_for_rejection()  # Any task would have arrived before this rejection.
    assert harness.operator.study("study").state == Study.PAUSED
    assert len(site_a.tasks) == task_count
    harness.operator.resume("study")
    harness.complete_study([site_a, site_b])


def test_cancelling_closes_grants_and_keeps_the_model(harness):
    site_a, _ = harness.run_until_first_grants()
    site_a.report_grant(site_a.wait_for_grant(), "ACCEPTED", reviewed=4)
    model = harness.export_model()

    assert harness.operator.cancel("study", "no funds").state == Study.CANCELLED
    assert harness.get_ledger() == {(1, "a"): ("cancelled", 6, 4), (1, "b"): ("cancelled", 6, 0)}
    wait_until(lambda: site_a.notices["study"].state == StudyNotice.ENDED)
    assert are_arrays_equal(load(harness.restart().export_model()), load(model))
    for apply_change in (
        harness.operator.resume,
        harness.operator.pause,
        harness.operator.restart_stage,
    ):
        with pytest.raises(ConflictError, match="study is cancelled"):
            apply_change("study")


def test_export_before_first_training_raises_conflict_error(sqlite_harness):
    sqlite_harness.create_study()
    with pytest.raises(ConflictError, match="no model until"):
        sqlite_harness.export_model()
    assert not list(sqlite_harness.state_dir.parent.glob("*model*"))


def test_restarted_stage_uses_new_initial_weights(harness):
    site_a, site_b = harness.connect_sites("ab")
    site_a.hold_task("train")
    harness.create_study()
    first_task = site_a.wait_for_held_task()
    site_a.hold_task("train")
    harness.operator.restart_stage("study", "labels were replaced")

    second_task = site_a.wait_for_held_task()
    assert second_task.serial > first_task.serial
    assert not np.array_equal(second_task.task.arrays["weights"], first_task.task.arrays["weights"])
    site_a.send_reply(second_task)
    harness.wait_for_grants(1)
    with pytest.raises(ConflictError, match="under review"):
        harness.operator.restart_stage("study")
    harness.complete_study([site_a, site_b])

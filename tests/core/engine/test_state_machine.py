from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

from fedmend.engine.components import StudyComponents
from fedmend.engine.state import State
from fedmend.engine.state_machine import Engine
from fedmend.errors import ConflictError, InvalidError
from fedmend.study.tasks import Replies
from tests.support.studies import get_first_step, make_blobs, make_site_data, make_study, run_engine


def make_engine(seed=0, test_set=None, **changes):
    return Engine(StudyComponents.from_spec(make_study(**changes)), seed, test_set)


def collect_results(*arguments, **keywords):
    return [result for _, _, result in run_engine(*arguments, **keywords)]


def list_phases(engine):
    steps = run_engine(engine, make_site_data([30, 30]))
    return [
        key for key, _ in groupby(plan.task.phase if plan else "correct" for plan, _, _ in steps)
    ]


def test_each_stage_runs_its_phases_and_the_last_only_trains():
    stage = ["describe", "probe", "train", "assess", "correct"]
    assert list_phases(make_engine()) == [*stage, *stage, "describe", "train", "assess"]


def test_sites_are_not_probed_for_a_selector_that_needs_no_sketches():
    assert "probe" not in list_phases(make_engine(selector="random"))


def test_restored_state_ends_with_the_same_model_from_any_step():
    uninterrupted = collect_results(make_engine(), make_site_data([30, 40, 50]))
    for result in uninterrupted[:-1]:
        restored = State.from_header(result.state.serialize_header(), result.state.groups)
        final = collect_results(make_engine(), make_site_data([30, 40, 50]), restored)[-1].state
        assert final.serial == uninterrupted[-1].state.serial
        np.testing.assert_array_equal(
            final.groups["model"]["weights"], uninterrupted[-1].state.groups["model"]["weights"]
        )


def test_no_two_stages_or_studies_share_weights_or_probes():
    tasks = [
        plan.task
        for seed in (0, 1)
        for plan, _, _ in run_engine(make_engine(seed), make_site_data([30, 30]))
        if plan
    ]
    starts = [
        task.arrays["weights"].tobytes()
        for task in tasks
        if task.phase == "train" and not task.round
    ]
    probes = [seed for task in tasks if task.phase == "probe" for seed in task.arrays["seeds"]]
    assert len(set(starts)) == len(starts) == 6
    assert len(set(probes)) == len(probes) == 40


@pytest.mark.parametrize("phase", ["describe", "probe", "assess"])
def test_site_absent_from_any_phase_has_no_scores(phase):
    site_data = make_site_data([30, 30, 30])
    run = collect_results(
        make_engine(),
        site_data,
        get_responders=lambda state: state.phase == phase and site_data.sites[:2],
    )
    decided = next(result for result in run if result.selection)
    assert decided.situation.sites == ("site-0", "site-1")
    assert "site-2" not in decided.selection.scores


def test_unused_reviews_roll_over_and_capacity_limits_room():
    site_data = replace(make_site_data([30, 30]), capacity=np.array([4, 100]))
    situations = [
        result.situation for result in collect_results(make_engine(), site_data) if result.situation
    ]
    assert [situation.reviews for situation in situations] == [10, 20]
    assert situations[0].room.tolist() == [4, 30]


def test_trusted_test_set_measures_the_exported_model():
    features, labels = make_blobs(200, seed=1)
    engine = make_engine(test_set=(features, labels))
    last = collect_results(engine, make_site_data([60, 60]))[-1]
    is_correct = engine.export_model(last.state).predict_probabilities(features).argmax(1) == labels
    recall = [is_correct[labels == label].mean() for label in range(3)]
    assert (last.metrics.trusted, last.metrics.stage, last.metrics.rows) == (True, 2, 200)
    assert last.metrics.accuracy == pytest.approx(is_correct.mean())
    assert last.metrics.recall == pytest.approx(recall)
    assert last.metrics.balanced_accuracy == pytest.approx(np.mean(recall))
    assert last.metrics.accuracy > 0.9


def test_held_out_rows_measure_the_model_and_are_marked_untrusted():
    metrics = collect_results(make_engine(), make_site_data([100, 100], hold_out_every=4))[
        -1
    ].metrics
    assert (metrics.trusted, metrics.rows) == (False, 50)
    assert metrics.accuracy > 0.9


def test_single_class_and_identical_sites_receive_grants():
    site_data = make_site_data([20, 20, 20])
    site_data.features[20:40], site_data.labels[:] = site_data.features[:20], 0
    assert any(
        result.selection and result.selection.grants
        for result in collect_results(make_engine(), site_data)
    )


def test_export_before_training_raises_conflict_error():
    with pytest.raises(ConflictError, match="no model"):
        make_engine().export_model(State())


@pytest.mark.parametrize(
    ("phase", "name", "corrupt", "message"),
    [
        ("train", "weights", lambda values: values * np.nan, "NaN or infinity"),
        ("train", "weights", lambda values: values[:, 1:], r"must be float32\["),
        ("train", "weights", lambda values: values.astype(float), "is float64"),
        ("probe", "sketches", lambda values: values + np.inf, "NaN or infinity"),
        ("probe", "weights_digest", lambda values: values ^ 1, "differs from the coordinator's"),
        ("describe", "rows", lambda values: -values, "count outside"),
        ("describe", "rows", lambda values: values << 50, "count outside"),
    ],
)
def test_invalid_reply_raises_error_naming_the_field(phase, name, corrupt, message):
    plan, (reply, *_) = get_first_step(make_engine(), make_site_data([30, 30]), phase)
    with pytest.raises(InvalidError, match=f"{name}.*{message}"):
        plan.validate_replies(
            Replies(reply.sites, reply.arrays | {name: corrupt(reply.arrays[name])})
        )


def test_undeclared_array_raises_invalid_error():
    plan, (reply,) = get_first_step(make_engine(), make_site_data([30, 30]), "train")
    with pytest.raises(InvalidError, match="holds exactly"):
        plan.validate_replies(Replies(reply.sites, reply.arrays | {"ids": np.zeros((2, 30))}))

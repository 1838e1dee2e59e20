"""Evaluation, the decision rule and held-out reviews, through the whole engine."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, brier_score_loss, roc_auc_score

from fedmend.engine.components import StudyComponents
from fedmend.engine.holdout_reviews import allocate_holdout_reviews
from fedmend.engine.local_comparison import compare_with_local_model
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import InvalidError
from fedmend.evaluation.comparison import compare_stages
from fedmend.models.export import ExportedModel
from fedmend.privacy.noise import NoiseSource
from fedmend.site import worklist
from fedmend.study.ledger import Grant, GrantState, Ledger, Tally, remove_holdout_reviews
from fedmend.study.tasks import Replies
from tests.support.studies import get_first_step, make_site_data, make_study, run_engine

HOLDOUT_BUDGET = {"stages": 2, "reviews_per_stage": 40, "holdout_reviews": 30}


def make_rows(row_count, seed=0):
    """Return overlapping classes. The class with index 0 has a prevalence of 0.2."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(row_count) > 0.2).astype(np.int64)
    return (rng.normal(size=(row_count, 6)) + 0.5 * labels[:, None]).astype(np.float32), labels


def make_sites(sizes=(600, 600, 600)):
    features, labels = make_rows(sum(sizes))
    return replace(make_site_data(sizes, hold_out_every=4), features=features, labels=labels)


def make_engine(test_set=None, **changes):
    settings = {
        "classes": ["ill", "well"],
        "selector": "uniform",
        "model": {"kind": "linear"},
        "budget": {"stages": 0},
        "options": {"rounds": 10},
    }
    return Engine(StudyComponents.from_spec(make_study(**settings | changes)), 0, test_set)


def run_to_end(engine, site_data):
    *_, (_, _, result) = run_engine(engine, site_data)
    return result.metrics, engine.export_model(result.state)


def test_trusted_metrics_match_scikit_learn_at_the_exported_threshold(tmp_path):
    features, labels = make_rows(1000, seed=1)
    metrics, model = run_to_end(make_engine((features, labels)), make_sites())
    (path := tmp_path / "model").write_bytes(model.to_bytes())
    model = ExportedModel.load(path)
    probabilities = model.predict_probabilities(features)
    predicted = model.predict_classes(probabilities)
    assert (metrics.positive_class, metrics.headline) == (0, "auroc")
    assert metrics.threshold == model.decision_rule.threshold == pytest.approx(0.2, abs=0.1)
    assert metrics.accuracy == pytest.approx((predicted == labels).mean())
    assert metrics.balanced_accuracy == pytest.approx(balanced_accuracy_score(labels, predicted))
    assert metrics.balanced_accuracy > balanced_accuracy_score(labels, probabilities.argmax(1))
    for name, score in (("auroc", roc_auc_score), ("brier", brier_score_loss)):
        expected = score(labels == 0, probabilities[:, 0])
        assert metrics.get_value(name) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("evaluation", [{}, {"positive_class": "well", "sensitivity": 0.9}])
def test_held_out_metrics_are_close_to_those_of_the_rows(evaluation):
    site_data = make_sites()
    metrics, model = run_to_end(make_engine(evaluation=evaluation), site_data)
    labels = site_data.labels[site_data.held_out]
    probabilities = model.predict_probabilities(site_data.features[site_data.held_out])
    is_correct = model.predict_classes(probabilities) == labels
    # Counts are exact at the threshold that the sites were sent. At another they are rounded, by
    # up to 4 rows for each of 2 classes at 3 sites.
    tolerance = 24 / len(labels) if evaluation else 1e-9
    assert metrics.accuracy == pytest.approx(is_correct.mean(), abs=tolerance)
    assert metrics.get_value("auroc") == pytest.approx(
        roc_auc_score(labels, probabilities[:, 1]), abs=0.02
    )
    assert list(metrics.sites) == list(site_data.sites)
    if evaluation:
        assert metrics.positive_class == 1
        assert is_correct[labels == 1].mean() == pytest.approx(0.9, abs=0.04)


def test_comparison_omits_sites_that_were_absent_or_changed_their_rows():
    site_data = make_sites()
    engine = make_engine(budget={"stages": 2, "reviews_per_stage": 5})
    stages = []
    for _, _, result in run_engine(
        engine, site_data, get_responders=lambda state: state.stage == 2 and site_data.sites[:2]
    ):
        if result.metrics:
            stages.append(result.metrics)
            site_data.features[0] += len(stages) == 2
    assert compare_stages(stages[0], stages[1]).sites == ("site-0", "site-1")
    assert compare_stages(stages[0], stages[2]).sites == ("site-1", "site-2")


def test_holdout_reviews_are_granted_hidden_from_the_selector_and_evaluated_apart():
    site_data, engine = make_sites(), make_engine(budget=HOLDOUT_BUDGET)
    steps = (result for _, _, result in run_engine(engine, site_data) if result.metrics)
    first = next(steps)
    assert (first.situation.reviews, first.situation.later_reviews) == (10, 10)
    assert first.metrics.checked is None
    assert [grant.holdout_reviews for grant in first.selection.grants] == [10, 10, 10]
    assert sum(grant.reviews for grant in first.selection.grants) == 40
    for index, grant in enumerate(first.selection.grants):
        eligible = site_data.held_out & (site_data.row_site_indices == index)
        rows = worklist.select_holdout_rows(eligible, grant, seed=0)
        assert len(set(rows)) == eligible[rows].sum() == 10
        site_data.reviewed[rows], site_data.labels[rows] = True, 0
    second = next(steps)
    assert (second.metrics.checked.rows, second.metrics.checked.prevalence) == (30, 1)
    assert second.metrics.prevalence == first.metrics.prevalence
    assert compare_stages(first.metrics, second.metrics).note == ""


@pytest.mark.parametrize(
    ("review_count", "capacity", "expected"),
    [(40, 99, {"a": 10, "b": 30}), (40, 12, {"a": 12, "b": 12}), (500, 99, {"a": 12, "b": 60})],
)
def test_holdout_reviews_follow_rows_within_capacity_and_unreviewed_rows(
    review_count, capacity, expected
):
    replies = Replies(("a", "b", "c"), {"held_out_rows": np.array([[20], [60], [0]])})
    earlier = Grant(1, "a", 8, 0, "", GrantState.COMPLETED, reviewed=8, holdout_reviews=8)
    counts = allocate_holdout_reviews(
        review_count, replies, np.full(3, capacity), Ledger(0, (earlier,)), np.random.default_rng(0)
    )
    assert counts == expected


def test_private_study_evaluates_held_out_patients_and_grants_holdout_reviews():
    site_data, engine = make_sites(), make_engine(budget=HOLDOUT_BUDGET, privacy={"epsilon": 8})
    noise = NoiseSource({site: site.encode().ljust(32) for site in site_data.sites})
    state = engine.initialize_state()
    while plan := engine.plan_step(state, site_data.sites):
        replies = list(execute_task(engine.components, site_data, plan.task, plan.sites, noise))
        result = engine.apply_replies(state, replies, Ledger(80))
        state = result.state
    model, rows = engine.export_model(state), site_data.held_out
    risks = model.predict_probabilities(site_data.features[rows])[:, 1]
    _, low, high = result.metrics.measures["auroc"]
    assert 0.5 < low < roc_auc_score(site_data.labels[rows], risks) < high
    assert result.metrics.checked is None
    assert sum(grant.holdout_reviews for grant in result.selection.grants) == 30


def test_selector_sees_only_the_training_part_of_grants():
    mixed = Grant(1, "a", 15, 0, "", GrantState.COMPLETED, reviewed=12, holdout_reviews=5)
    grants = [mixed.with_tally(Tally(3)), mixed.with_tally(Tally(9)), replace(mixed, reviews=5)]
    assert [(g.reviews, g.reviewed) for g in remove_holdout_reviews(grants)] == [(10, 7), (10, 9)]
    with pytest.raises(InvalidError, match="does not fit the 10 reviews"):
        mixed.with_tally(Tally(11))


@pytest.mark.parametrize(
    ("learner", "epsilon"), [("fedavg", math.inf), ("site-em", math.inf), ("site-em", 8)]
)
def test_local_comparison_evaluates_both_models_and_leaves_the_site_unchanged(learner, epsilon):
    engine = make_engine(learner=learner, model={"kind": "auto"}, privacy={"epsilon": epsilon})
    plan, _ = get_first_step(make_engine(model={"kind": "auto"}), make_sites(), "assess")
    site_data = make_sites([200])
    site_data.labels[~site_data.held_out] ^= 1
    original = deepcopy(site_data)
    comparison = compare_with_local_model(engine.components, site_data, plan.task.arrays)
    assert comparison.shared.rows == comparison.local.rows == 50
    assert comparison.shared.positive_class == comparison.local.positive_class == 0
    assert comparison.shared.get_value("auroc") > 0.7 > 0.4 > comparison.local.get_value("auroc")
    assert site_data.memory == {}
    np.testing.assert_array_equal(site_data.labels, original.labels)
    assert compare_with_local_model(engine.components, make_site_data([30]), {}) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluation": {"sensitivity": 0.9}}, "evaluation.sensitivity needs 2 classes, got 3"),
        ({"evaluation": {"sensitivity": 90}}, "evaluation.sensitivity: .* less than 1"),
        ({"classes": ["a", "b"], "evaluation": {"positive_class": "c"}}, "positive_class: .*'c'"),
        ({"budget": HOLDOUT_BUDGET | {"holdout_reviews": 41}}, "= 41 exceeds"),
        (
            {"budget": HOLDOUT_BUDGET, "data": {"kind": "arrays", "shape": [6], "test": "t.npz"}},
            "needs held-out rows, but data.test = 't.npz'",
        ),
    ],
)
def test_invalid_evaluation_settings_are_named(changes, message):
    with pytest.raises(InvalidError, match=message):
        make_study(**changes)

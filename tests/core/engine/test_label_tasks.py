"""Multi-label and ordered studies, through the whole engine."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, recall_score, roc_auc_score

from fedmend.engine.components import StudyComponents
from fedmend.engine.local_comparison import compare_with_local_model
from fedmend.engine.state_machine import Engine
from fedmend.errors import InvalidError
from fedmend.evaluation.counts import EvaluationCounts
from fedmend.evaluation.measures import compute_measures
from fedmend.learning import LEARNERS
from fedmend.learning.task_learners import MULTILABEL_LEARNERS
from fedmend.site.label_ranking import rank_labels
from fedmend.study.label_task import UNKNOWN, OrdinalTask
from tests.support.studies import make_findings, make_site_data, make_study, run_engine

SIZES = (400, 500, 300)


def make_components(**changes):
    settings = {"model": {"kind": "linear"}, "budget": {"stages": 0}, "options": {"rounds": 12}}
    return StudyComponents.from_spec(make_study(**settings | changes))


def make_sites(features, labels):
    return replace(make_site_data(SIZES, hold_out_every=3), features=features, labels=labels)


def train_model(components, site_data, test_set=None):
    """Return the exported model and the metrics of a study without reviews."""
    engine = Engine(components, 0, test_set)
    *_, (_, _, result) = run_engine(engine, site_data)
    return engine.export_model(result.state), result.metrics


def draw_grades(row_count, seed=0):
    rng = np.random.default_rng(seed)
    grades = rng.integers(4, size=row_count)
    return (0.5 * grades[:, None] + rng.normal(size=(row_count, 6))).astype(np.float32), grades


@pytest.mark.parametrize("has_test_set", [False, True])
def test_metrics_and_thresholds_are_by_label(has_test_set):
    features, labels = make_findings(sum(SIZES))
    features += np.random.default_rng(1).normal(0, 2, features.shape).astype(np.float32)
    labels[::5, 1] = UNKNOWN
    site_data = make_sites(features, labels)
    features, labels = features[site_data.held_out], labels[site_data.held_out]
    components = make_components(task="multilabel")
    model, metrics = train_model(
        components, site_data, (features, labels) if has_test_set else None
    )
    probabilities = model.predict_probabilities(features)
    predicted = model.predict_classes(probabilities)
    for index, part in enumerate(metrics.labels.values()):
        known = labels[:, index] != UNKNOWN
        auroc = roc_auc_score(labels[known, index], probabilities[known, index])
        assert part.rows == known.sum()
        assert part.get_value("auroc") == pytest.approx(auroc, abs=1e-3 if has_test_set else 0.05)
        assert part.recall[1] == pytest.approx(
            recall_score(labels[known, index], predicted[known, index])
        )
        assert part.threshold == pytest.approx([0.4, 0.2, 0.1][index], abs=0.05)
    aurocs = [part.get_value("auroc") for part in metrics.labels.values()]
    assert metrics.get_value(metrics.headline) == pytest.approx(np.mean(aurocs))
    assert min(aurocs) > 0.8
    comparison = compare_with_local_model(components, site_data, model.arrays)
    assert comparison.shared.labels.keys() == {"a", "b", "c"}


@pytest.mark.parametrize("learner", MULTILABEL_LEARNERS)
def test_unknown_labels_are_left_out_of_the_loss(learner):
    """If blanks counted as absent, half of the positives would be lost."""
    features, labels = make_findings(sum(SIZES))
    labels[np.random.default_rng(1).random(labels.shape) < 0.5] = UNKNOWN
    components = make_components(task="multilabel", learner=learner, options={"rounds": 30})
    model, _ = train_model(components, make_sites(features, labels))
    assert model.predict_probabilities(features).mean(0) == pytest.approx([0.4, 0.2, 0.1], abs=0.05)


def test_site_em_resists_wrong_labels_better_than_fedavg():
    features, true_labels = make_findings(sum(SIZES))
    is_redrawn = np.random.default_rng(1).random(true_labels.shape) < 0.4
    site_data = make_sites(features, np.where(is_redrawn, true_labels[::-1], true_labels))
    briers = {
        learner: train_model(
            make_components(task="multilabel", learner=learner, options={"rounds": 30}),
            site_data,
            make_findings(1000, seed=2),
        )[1].get_value("brier")
        for learner in ("site-em", "fedavg")
    }
    assert briers["site-em"] < 0.8 * briers["fedavg"]


@pytest.mark.parametrize("learner", sorted(LEARNERS.keys() - MULTILABEL_LEARNERS.keys()))
def test_other_learners_refuse_several_labels_by_name(learner):
    with pytest.raises(InvalidError, match=f'{learner}\' does not support task = "multilabel"'):
        make_components(task="multilabel", learner=learner)


@pytest.mark.parametrize("has_test_set", [False, True])
def test_weighted_kappa_matches_scikit_learn(has_test_set):
    site_data = make_sites(*draw_grades(sum(SIZES)))
    test_set = site_data.features[site_data.held_out], site_data.labels[site_data.held_out]
    components = make_components(task="ordinal", classes=list("abcd"))
    model, metrics = train_model(components, site_data, test_set if has_test_set else None)
    predicted = model.predict_probabilities(test_set[0]).argmax(1)
    expected = cohen_kappa_score(test_set[1], predicted, weights="quadratic")
    kappa = metrics.measures[metrics.headline]
    assert kappa.value == pytest.approx(expected, abs=1e-9 if has_test_set else 0.08)
    assert kappa.low <= expected <= kappa.high


def test_interval_of_weighted_kappa_has_the_width_of_its_sampling_error():
    estimates = []
    for seed in range(200):
        features, grades = draw_grades(150, seed)
        predicted = np.eye(4)[features[:, :2].sum(1).round().clip(0, 3).astype(int)]
        counts = EvaluationCounts.from_predictions(predicted, grades, None, is_ordered=True)
        estimates.append(
            compute_measures(replace(counts, score_counts=0 * counts.score_counts))[
                "weighted_kappa"
            ]
        )
    values, lows, highs = np.transpose(estimates)
    assert np.mean(highs - lows) == pytest.approx(2 * 1.96 * values.std(), rel=0.15)


def test_a_wrong_grade_matters_by_its_distance():
    logits = np.log([[0.1, 0.88, 0.01, 0.01], [0.1, 0.01, 0.01, 0.88]])
    arguments = np.zeros(2, int), logits, np.full(4, 0.25), np.ones(4)
    plain = rank_labels(*arguments).priority
    ordered = rank_labels(*arguments, OrdinalTask(tuple("abcd")).distances).priority
    assert plain[0] == pytest.approx(plain[1])
    assert np.exp(ordered - plain) == pytest.approx([0.93 / 0.9, 2.67 / 0.9])

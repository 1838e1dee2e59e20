from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit, softmax
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, brier_score_loss, roc_auc_score

from fedmend.evaluation.comparison import compare_stages
from fedmend.evaluation.counts import EvaluationCounts, sum_one_hot
from fedmend.evaluation.decision import DecisionRule
from fedmend.evaluation.measures import compute_metrics
from fedmend.evaluation.threshold import select_balanced_rule, select_sensitive_rule
from fedmend.study.metrics import Estimate, Metrics, SiteMetrics
from tests.support.predictions import compute_reference_measures, draw_predictions

RULE = DecisionRule(1, 0.2)


def evaluate_rows(probabilities, labels, rule=RULE):
    counts = EvaluationCounts.from_predictions(probabilities, labels, rule)
    return compute_metrics(0, counts, rule, trusted=True)


def test_measures_and_curves_match_scikit_learn():
    probabilities, labels = draw_predictions(np.random.default_rng(0), 2000)
    metrics = evaluate_rows(probabilities, labels)
    values = {name: estimate.value for name, estimate in metrics.measures.items()}
    assert values == pytest.approx(compute_reference_measures(probabilities, labels), abs=1e-3)
    assert metrics.constant_accuracy == pytest.approx(1 - labels.mean())
    assert metrics.constant_brier == pytest.approx(labels.var())
    x, y = np.transpose(metrics.roc)
    assert np.trapezoid(y, x) == pytest.approx(values["auroc"], abs=0.002)
    deciles = np.array_split(probabilities[:, 1].argsort(), 10)
    for point, rows in zip(metrics.calibration, deciles, strict=True):
        expected = probabilities[rows, 1].mean(), labels[rows].mean()
        assert point[:2] == pytest.approx(expected, abs=0.01)


def test_intervals_match_wilson_and_delong():
    probabilities, labels = draw_predictions(np.random.default_rng(0), 2000)
    measures, risks = evaluate_rows(probabilities, labels).measures, probabilities[:, 1]
    test = binomtest(int((risks[labels == 1] >= 0.2).sum()), int(labels.sum()))
    assert measures["sensitivity"][1:] == pytest.approx(tuple(test.proportion_ci(method="wilson")))
    pairs = risks[labels == 1, None] > risks[labels == 0]
    variance = sum(means.var(ddof=1) / len(means) for means in (pairs.mean(0), pairs.mean(1)))
    width = measures["auroc"].high - measures["auroc"].low
    assert width == pytest.approx(2 * 1.96 * np.sqrt(variance), rel=0.01)


@pytest.mark.parametrize("class_count", [3, 70])
def test_many_classes_match_scikit_learn(class_count):
    rng, labels = np.random.default_rng(0), np.arange(700) % class_count
    probabilities = softmax(rng.normal(size=(700, class_count)) + np.eye(class_count)[labels], 1)
    metrics = evaluate_rows(probabilities, labels, None)
    expected = roc_auc_score(labels, probabilities, multi_class="ovr")
    assert metrics.get_value("auroc") == pytest.approx(expected, abs=1e-3)
    expected = brier_score_loss(labels, probabilities)
    assert metrics.get_value("brier") == pytest.approx(expected, abs=1e-3)
    assert "sensitivity" not in metrics.measures


@pytest.mark.filterwarnings("error")
def test_one_class_has_no_auroc_and_a_perfect_ranking_keeps_an_interval():
    probabilities = np.eye(2)[[0] * 10 + [1] * 10]
    assert "auroc" not in evaluate_rows(probabilities, np.zeros(20, np.int64)).measures
    value, low, high = evaluate_rows(probabilities, probabilities.argmax(1)).measures["auroc"]
    assert 0.5 < low < 0.9 < value == pytest.approx(high)


def test_rows_are_summed_with_their_weights():
    sums = sum_one_hot(np.array([[0, 3], [0, 2]]), (2, 2), np.array([0.5, 2]))
    assert sums.tolist() == [[2.5, 0], [2, 0.5]]


@pytest.mark.parametrize("shift", [0, -1.5, 1.5])
def test_threshold_is_near_the_best_even_if_scores_are_shifted(shift):
    probabilities, labels = draw_predictions(np.random.default_rng(0), 5000)
    risks = expit(logit(probabilities[:, 1]) + shift)
    counts = EvaluationCounts.from_predictions(np.stack([1 - risks, risks], 1), labels, RULE)
    rule = select_balanced_rule(counts.bins, counts.score_counts)
    best = balanced_accuracy_score(labels, probabilities[:, 1] >= 0.2)
    assert balanced_accuracy_score(labels, risks >= rule.threshold) > best - 0.015
    assert (rule == RULE) == (shift == 0)
    rule = select_sensitive_rule(counts.bins, counts.score_counts, 0.9)
    assert 0.9 <= (risks[labels == 1] >= rule.threshold).mean() < 0.905


def make_metrics(accuracy, **sites):
    """Each of `sites` is (rows, version, accuracy)."""
    sites = {
        site: SiteMetrics(rows, version, {"accuracy": Estimate(value, 0, 1)})
        for site, (rows, version, value) in sites.items()
    }
    return Metrics(0, 100, accuracy, None, (None, None), trusted=False, sites=sites)


def test_absent_site_does_not_appear_as_a_gain():
    before = make_metrics(0.7, a=(10, 1, 0.8), b=(30, 1, 0.9), c=(60, 1, 0.5))
    comparison = compare_stages(before, make_metrics(0.85, a=(10, 1, 0.7), b=(30, 1, 0.9)))
    assert comparison.changes == pytest.approx({"accuracy": -0.025})
    assert (comparison.sites, comparison.rows) == (("a", "b"), 40)
    assert "2 of 3 sites" in comparison.note


def test_stages_without_common_rows_are_not_compared():
    before = make_metrics(0.7, a=(10, 1, 0.7))
    trusted = replace(make_metrics(0.7), trusted=True, version=1)
    for pair in (
        (before, make_metrics(0.9, a=(10, 2, 0.9))),
        (make_metrics(0.7), before),
        (trusted, replace(trusted, version=2)),
    ):
        comparison = compare_stages(*pair)
        assert comparison.changes == {}
        assert comparison.note.startswith("Not comparable")


def test_released_metrics_load_and_compare_on_a_test_file():
    stored = {"stage": 0, "rows": 9, "accuracy": 0.5, "balanced_accuracy": None, "trusted": True}
    metrics = Metrics.from_dict(stored | {"recall": [0.5, None]})
    assert (metrics.recall, metrics.headline) == ((0.5, None), "accuracy")
    assert compare_stages(metrics, replace(metrics, accuracy=0.75)).changes == {"accuracy": 0.25}

import json
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, roc_auc_score

from fedmend.engine.assessment import evaluate_model
from fedmend.evaluation.decision import DecisionRule
from fedmend.site import holdout
from fedmend.study.metrics import Metrics
from fedmend.study.tasks import MAX_COUNT, Replies
from tests.support.predictions import compute_population_measures, draw_predictions
from tests.support.studies import make_study

RULE = DecisionRule(1, 0.2)


def count_rows(probabilities, labels, site="site", patients=None):
    """Return the reply of a site whose training rows are also its held-out rows."""
    class_count, row_indices = probabilities.shape[1], np.arange(len(labels))
    bins = holdout.get_score_bins(class_count, RULE if class_count == 2 else None)
    patients = row_indices if patients is None else patients
    rows = holdout.PredictedRows(row_indices, probabilities, labels, patients)
    counts = holdout.count_predictions(bins, rows, site, 5)
    reply = {f"held_out_{name}": np.asarray(values, np.int64) for name, values in counts.items()}
    return reply | {"training_scores": counts["scores"], "held_out_version": np.array(1)}


def evaluate_replies(replies):
    arrays = {name: np.stack([reply[name] for reply in replies]) for name in replies[0]}
    classes = list(map(str, range(arrays["held_out_rows"].shape[1] - 1)))
    model = SimpleNamespace(spec=make_study(classes=classes), arrays=RULE.to_arrays())
    return evaluate_model(0, model, Replies(tuple(map(str, range(len(replies)))), arrays), None)[0]


def compute_metrics(row_counts, correct_counts):
    """Return the metrics of sites whose rows all belong to the first of two classes."""
    empty = count_rows(np.zeros((0, 2)), np.zeros(0, np.int64))
    return evaluate_replies(
        [
            empty | {"held_out_rows": np.r_[rows, 0, 0], "held_out_correct": np.r_[correct, 0, 0]}
            for rows, correct in zip(row_counts, correct_counts, strict=True)
        ]
    )


@pytest.mark.parametrize(
    "row_counts",
    [[70], [20, 80], [61, 59, 25, 40], [0, 0, 0, 30, 90], [5, 200, 300], [9, 10, 12, 40, 150, 500]],
)
def test_counts_without_outliers_are_summed_unweighted(row_counts):
    correct_counts = [count // (index + 1) for index, count in enumerate(row_counts)]
    metrics = compute_metrics(row_counts, correct_counts)
    assert (metrics.rows, metrics.accuracy) == (
        sum(row_counts),
        sum(correct_counts) / sum(row_counts),
    )


@pytest.mark.parametrize("outlier_count", [1, 2])
@pytest.mark.parametrize(
    ("reported_count", "clipped_count"), [(401, 400), (100_000, 400), (MAX_COUNT, 100)]
)
def test_outlier_row_count_is_clipped_as_in_training(outlier_count, reported_count, clipped_count):
    metrics = compute_metrics(
        [100] * 20 + [reported_count] * outlier_count, [80] * 20 + [0] * outlier_count
    )
    assert metrics.rows == 2000 + outlier_count * clipped_count
    assert metrics.accuracy == metrics.recall[0] == pytest.approx(1600 / metrics.rows)


def test_no_rows_give_no_metrics_and_correct_count_is_capped_at_row_count():
    assert compute_metrics([0, 0], [0, 0]) is None
    assert compute_metrics([10, 10], [0, 1000]).accuracy == 0.5


def test_outlier_histogram_is_clipped_although_its_row_count_is_ordinary():
    rng = np.random.default_rng(0)
    replies = [count_rows(*draw_predictions(rng, 100), site=str(index)) for index in range(20)]
    honest = evaluate_replies(replies)
    replies[0]["held_out_scores"] = replies[0]["held_out_scores"].copy()
    replies[0]["held_out_scores"][0, 0, -2] = MAX_COUNT
    assert evaluate_replies(replies).get_value("auroc") > honest.get_value("auroc") - 0.06


@given(
    st.integers(2, 3),
    st.lists(st.tuples(st.integers(0, 2), st.floats(0, 1), st.integers(0, 20)), max_size=30),
)
def test_counts_have_no_small_cell_and_ignore_the_scores_of_a_class_that_is_withheld(
    class_count, rows
):
    labels, risks, patients = np.array(rows, float).reshape(-1, 3).T
    labels = labels.astype(np.int64) % class_count
    probabilities = np.stack([1 - risks, risks, 0 * risks][:class_count], 1)
    reply = count_rows(probabilities, labels, patients=patients)
    for name in ("held_out_rows", "held_out_scores", "held_out_repeats"):
        assert not ((reply[name] > 0) & (reply[name] < 5)).any()
    assert 0 <= len(rows) - reply["held_out_rows"].sum() < 5
    if class_count == 2:
        is_withheld = np.bincount(labels, minlength=2)[labels] < 5
        probabilities[is_withheld] = 0.5
        scores = count_rows(probabilities, labels)["held_out_scores"]
        np.testing.assert_array_equal(scores, reply["held_out_scores"])


@pytest.mark.parametrize("rows_per_patient", [1, 6])
def test_intervals_cover_the_population_despite_rounding_and_repeated_patients(rows_per_patient):
    rng, patients = np.random.default_rng(0), np.arange(60).repeat(rows_per_patient)

    def draw_reply():
        probabilities, labels = draw_predictions(rng, 60)
        return count_rows(probabilities[patients], labels[patients], str(rng.random()), patients)

    runs = [evaluate_replies([draw_reply() for _ in range(4)]).measures for _ in range(100)]
    for name, value in compute_population_measures().items():
        assert np.mean([run[name].low <= value <= run[name].high for run in runs]) >= 0.88, name


def test_many_small_sites_give_unbiased_measures_of_modest_size():
    rng = np.random.default_rng(0)
    metrics = evaluate_replies(
        [count_rows(*draw_predictions(rng, 25), site=str(index)) for index in range(300)]
    )
    for name, value in compute_population_measures().items():
        assert metrics.get_value(name) == pytest.approx(value, abs=0.04), name
    assert metrics.prevalence == pytest.approx(0.2, abs=0.015)
    text = json.dumps(asdict(metrics), allow_nan=False)
    assert len(text) < 450 * len(metrics.sites)
    assert Metrics.from_dict(json.loads(text)) == metrics


@pytest.mark.parametrize(("class_count", "average"), [(4, "macro"), (40, "micro")])
def test_many_classes_are_evaluated_one_versus_rest(class_count, average):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=2000)
    probabilities = softmax(
        rng.normal(size=(2000, class_count)) + 2 * np.eye(class_count)[labels], 1
    )
    metrics = evaluate_replies([count_rows(probabilities, labels)])
    auroc = roc_auc_score(labels, probabilities, multi_class="ovr", average=average)
    assert metrics.get_value("auroc") == pytest.approx(auroc, abs=0.005)
    assert metrics.get_value("brier") == pytest.approx(
        brier_score_loss(labels, probabilities), abs=0.02
    )
    assert metrics.constant_brier == pytest.approx(1 - 1 / class_count, abs=0.005)

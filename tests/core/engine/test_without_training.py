"""Studies whose sites supply their own predictions, in the engine and in the simulator."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.errors import InvalidError
from fedmend.study.tasks import Phase
from fedmend_workbench.datasets.corpus import Corpus, Samples
from fedmend_workbench.simulation.driver import simulate_arm
from tests.support.scenarios import make_instance
from tests.support.studies import make_site_data, make_study, run_engine

GIVEN = {"model": {"kind": "given"}, "selector": "audit", "options": {}}
SCENARIO = {
    "model": {"kind": "given"},
    "sites": {"count": 4},
    "noise": {"kind": "symmetric", "rate": 0.3},
    "options": {},
    "arms": [{"name": "audit"}],
}


def make_probabilities(labels, class_count):
    noise = np.random.default_rng(0).normal(size=(len(labels), class_count))
    return softmax(4 * np.eye(class_count)[labels] + noise, axis=1).astype(np.float32)


def make_probability_corpus():
    labels = np.arange(2_000) % 4
    samples = Samples(make_probabilities(labels, 4), labels)
    return Corpus(tuple("abcd"), samples, samples)


def test_sites_send_measures_of_their_predictions_and_nothing_of_their_features():
    site_data = make_site_data([60, 60])
    predictions = make_probabilities(site_data.labels, 3)
    predictions[0] = np.eye(3)[site_data.labels[0]]
    site_data = replace(site_data, predictions=predictions, features=site_data.features * np.nan)
    engine = Engine(StudyComponents.from_spec(make_study(**GIVEN)), 0)
    steps = [(plan, replies) for plan, replies, _ in run_engine(engine, site_data) if plan]
    assert [plan.task.phase for plan, _ in steps] == [Phase.DESCRIBE, Phase.ASSESS] * 3
    names = {name for plan, _ in steps for name in plan.fields}
    assert not [name for name in names if "feature" in name or "gradient" in name]
    losses = -np.log(predictions[np.arange(120), site_data.labels]).reshape(2, 60)
    np.testing.assert_allclose(steps[1][1][0].arrays["loss"], losses.mean(1), rtol=1e-4)


def test_evidence_gets_the_privacy_budget_of_training_and_scaling():
    data = {"kind": "table", "features": ["age"]}
    components = StudyComponents.from_spec(make_study(**GIVEN, data=data, privacy={"epsilon": 8}))
    spent_by_phase = {
        phase: sum(
            field.mechanism.budget_fraction
            for stage in (1, 2, 3)
            for round_index in range(components.count_rounds(phase, stage))
            for field in components.get_reply_fields(phase, stage, round_index).values()
        )
        for phase in Phase
    }
    tally_fraction = components.privacy_plan.tally_mechanism.budget_fraction
    assert sum(spent_by_phase.values()) + tally_fraction == pytest.approx(1)
    assert spent_by_phase[Phase.ASSESS] > 0.8


def test_no_rows_are_held_out_unless_the_study_asks():
    assert make_study(**GIVEN).data.holdout == 0
    data = {"kind": "arrays", "shape": [6], "holdout": 0.2}
    assert make_study(**GIVEN, data=data).data.holdout == 0.2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"selector": "gpaec"}, r"'gpaec' needs gradients \(sketches\)"),
        ({"privacy": {"secure_aggregation": True}}, "trains nothing"),
        ({"data": {"kind": "arrays", "shape": [6], "test": "t.npz"}}, "data.test = 't.npz'"),
        ({"model": {"kind": "given", "probability_columns": ["a", "b"]}}, "each of the 3 classes"),
        ({"model": {"probability_columns": ["a", "b", "c"]}}, "needs `kind` to be 'given'"),
    ],
)
def test_study_that_needs_a_model_is_refused(changes, message):
    with pytest.raises(InvalidError, match=message):
        StudyComponents.from_spec(make_study(**GIVEN | changes))


@pytest.mark.parametrize("epsilon", [math.inf, 8])
def test_simulated_study_finds_errors_and_estimates_the_rest(epsilon):
    instance = make_instance(make_probability_corpus(), **SCENARIO, privacy={"epsilon": epsilon})
    *_, record = simulate_arm(instance, instance.scenario.arms[0])
    assert record["reviewed"] == 200
    assert record["fixed"] > 160
    assert record["errors_low"] <= record["errors"] <= record["errors_high"]


def test_simulated_sites_predict_again_from_the_corrected_labels(tmp_path):
    (tmp_path / "own.py").write_text(
        "import pathlib\n"
        "def predict(features, labels, test_features):\n"
        "    with pathlib.Path(__file__).with_name('log').open('a') as log:\n"
        "        print(*labels, file=log)\n"
        "    return features[:, 4:], test_features[:, 4:]\n"
    )
    corpus = make_probability_corpus()
    samples = Samples(np.pad(corpus.train.features, ((0, 0), (4, 0))), corpus.train.labels)
    corpus = replace(corpus, train=samples, test=samples)
    data = {"source": "blobs.npz", "predictions": tmp_path / "own.py:predict"}
    instance = make_instance(corpus, **SCENARIO, data=data)
    run = simulate_arm(instance, instance.scenario.arms[0])
    error_counts = (np.loadtxt(tmp_path / "log") != instance.true_labels).sum(1)
    assert error_counts.tolist() == [record["errors"] for record in run]
    assert run[-1]["fixed"] > 160


def test_simulation_refuses_features_that_are_not_probabilities():
    instance = make_instance(**SCENARIO)
    with pytest.raises(InvalidError, match=r"x_train and x_test: .* shape \[800, 12\]"):
        simulate_arm(instance, instance.scenario.arms[0])


def test_multilabel_study_finds_wrong_findings():
    rng = np.random.default_rng(0)
    labels = (rng.random((1_000, 3)) < 0.3).astype(np.int64)
    probabilities = expit(6 * labels - 3.5 + rng.normal(size=labels.shape)).astype(np.float32)
    samples = Samples(probabilities, labels)
    given_labels = labels ^ (rng.random(labels.shape) < 0.1)
    corpus = Corpus(tuple("abc"), samples, samples, given_labels)
    instance = make_instance(corpus, **SCENARIO | {"noise": {"kind": "file"}})
    assert simulate_arm(instance, instance.scenario.arms[0])[-1]["fixed"] > 150

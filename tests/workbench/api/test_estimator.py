import math

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_predict

from fedmend import FederatedClassifier, load_model
from fedmend.errors import InvalidError

QUICK = {"model": "linear", "epsilon": math.inf, "options": {"rounds": 10}, "random_state": 0}


def make_patients(row_count=600):
    """Return features and outcomes that need both the numeric and the categorical column."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": rng.normal(60, 10, row_count),
            "smoker": rng.choice(["no", "yes"], row_count),
            "site": rng.choice(["St Mary's", "Zürich", "north"], row_count),
            "unit": "years",
        }
    )
    outcomes = np.where(frame["age"] + 20 * (frame["smoker"] == "yes") > 70, "ill", "well")
    frame.loc[:5, ["age", "smoker"]] = np.nan
    return frame, outcomes


def test_default_fit_is_private_accurate_and_can_be_saved(tmp_path):
    frame, outcomes = make_patients()
    estimator = FederatedClassifier(random_state=0).fit(frame, outcomes)
    assert estimator.classes_.tolist() == ["ill", "well"]
    assert estimator.score(frame.drop(columns="site"), outcomes) > 0.9
    estimator.model_.save(path := tmp_path / "model.safetensors")
    model = load_model(path)
    assert_array_equal(model.predict(frame), estimator.predict(frame))
    assert model.card["privacy"]["epsilon"] == 8
    assert "no guarantee" in model.card["privacy"]["note"]
    assert [column["name"] for column in model.card["samples"]["columns"]] == ["age", "smoker"]


def test_cross_validation_gives_out_of_sample_probabilities():
    frame, outcomes = make_patients()
    estimator = FederatedClassifier(**QUICK)
    probabilities = cross_val_predict(estimator, frame, outcomes, cv=2, method="predict_proba")
    assert ((probabilities[:, 0] > 0.5) == (outcomes == "ill")).mean() > 0.9
    with pytest.raises(NotFittedError):
        estimator.predict(frame)


def test_fit_depends_on_its_seed_alone_and_leaves_global_generators_unchanged():
    frame, outcomes = make_patients(200)
    ages, labels = frame[["age"]].to_numpy(), np.where(outcomes == "ill", 7, -3)
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1]  # noqa: NPY002
    estimator = FederatedClassifier(**QUICK | {"epsilon": 8})
    first, repeated, other = (
        clone(estimator).set_params(random_state=seed).fit(ages, labels, sites=frame["site"])
        for seed in (0, 0, 1)
    )
    assert set(first.predict(ages)) == {7, -3}
    assert_allclose(first.predict_proba(ages), repeated.predict_proba(ages), atol=0)
    assert not np.allclose(first.predict_proba(ages), other.predict_proba(ages))
    assert torch.equal(torch_state, torch.get_rng_state())
    assert_array_equal(numpy_state, np.random.get_state()[1])  # noqa: NPY002


def test_columns_of_findings_are_a_multilabel_task():
    frame, _ = make_patients()
    findings = pd.DataFrame({"old": frame["age"] > 60, "smokes": frame["smoker"] == "yes"})
    estimator = FederatedClassifier(**QUICK).fit(
        frame, findings.astype(float).mask(frame["age"].isna(), axis=0)
    )
    assert (estimator.predict(frame) == findings).to_numpy().mean() > 0.9
    predictions = estimator.model_.predict_frame(frame.assign(age=90, smoker="yes"))["prediction"]
    assert predictions[0] == ["old", "smokes"]


@pytest.mark.parametrize(
    ("change_frame", "parameters", "message"),
    [
        (lambda frame: frame.drop(columns="site"), {}, "X has no column 'site'"),
        (lambda frame: frame.assign(site=range(200)), {}, "the site 0 has 1 rows"),
        (lambda frame: frame.assign(id=frame.index.astype(str)), {}, "X.'id'. is not numeric"),
        (lambda frame: frame[:100], {}, r"y has shape \(200,\); expected 100"),
        (lambda frame: frame, {"group_column": "patient"}, "X has no column 'patient'"),
        (lambda frame: frame, {"epsilon": 0}, "privacy.epsilon"),
        (lambda frame: frame, {"learner": "fedavgg"}, "did you mean 'fedavg'"),
    ],
)
def test_invalid_argument_is_named(change_frame, parameters, message):
    frame, outcomes = make_patients(200)
    with pytest.raises(InvalidError, match=message):
        FederatedClassifier(**parameters).fit(change_frame(frame), outcomes)

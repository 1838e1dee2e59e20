"""Multi-label scenarios."""

import math

import numpy as np
import pytest

from fedmend.errors import InvalidError
from fedmend_workbench.datasets.archive import read_npz_corpus
from fedmend_workbench.simulation.driver import simulate_arm
from tests.support.scenarios import make_arm, make_instance
from tests.support.studies import make_findings


@pytest.fixture
def write_corpus(tmp_path):
    def write_corpus(**changes):
        features, labels = make_findings(3000)
        np.savez(tmp_path / "data.npz", **{"x_train": features, "y_train": labels} | changes)
        return read_npz_corpus(tmp_path / "data.npz")

    return write_corpus


def simulate_selector(corpus, selector, **tables):
    instance = make_instance(
        corpus,
        sites={"count": 4},
        noise={"kind": "symmetric", "rate": [0.02, 0.06]},
        budget={"stages": 2, "reviews_per_stage": 80},
        options={"rounds": 15},
        arms=[make_arm(selector, "site-em")],
        **tables,
    )
    return instance, simulate_arm(instance, instance.scenario.arms[0])


@pytest.mark.parametrize("epsilon", [8, math.inf])
def test_audit_fixes_and_estimates_wrong_labels(write_corpus, epsilon):
    instance, run = simulate_selector(write_corpus(), "audit", privacy={"epsilon": epsilon})
    error_count, last = (instance.given_labels != instance.true_labels).sum(), run[-1]
    assert last["reviewed"] == 160
    assert last["fixed"] == sum(last["fixed_by_class"]) == error_count - last["errors"]
    assert last["fixed"] > 5 * error_count * 160 / len(instance.true_labels)
    assert last["errors_low"] <= last["errors"] <= last["errors_high"]
    assert last["auroc"] > 0.97


@pytest.mark.parametrize("selector", ["gpaec", "uniform"])
def test_other_selectors_correct_labels(write_corpus, selector):
    _, run = simulate_selector(write_corpus(), selector, unreliable={"sites": 1})
    assert run[-1]["fixed"] > 0
    assert run[-1]["broken"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_given": np.zeros(3000)}, r"y_given has shape \(3000,\), but y_train \(3000, 3\)"),
        ({"y_given": np.full((3000, 3), 2)}, r"y_given\[0, 0\] is 2"),
    ],
)
def test_invalid_label_columns_are_refused(write_corpus, changes, message):
    with pytest.raises(InvalidError, match=message):
        write_corpus(**changes)


def test_task_must_fit_the_labels(write_corpus):
    with pytest.raises(InvalidError, match='task = "ordinal" does not fit labels of shape'):
        make_instance(write_corpus(), task="ordinal")

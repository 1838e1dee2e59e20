"""Multi-label and ordered studies, from the test file to the commands' output."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from fedmend import load_model
from fedmend.errors import InvalidError
from tests.server.harness import make_study_toml
from tests.support.studies import make_blobs

DATA_WITH_TEST_FILE = {"kind": "arrays", "shape": [6], "test": "test.npz"}
BUDGET = {"stages": 1, "reviews_per_stage": 80}
FEATURES, CLASS_INDICES = make_blobs(90, seed=5)
FINDINGS = np.eye(3, dtype=np.int64)[CLASS_INDICES]


@pytest.mark.parametrize("epsilon", [math.inf, 8])
def test_multilabel_results_are_by_label_and_survive_a_restart(
    sqlite_harness, run_command, epsilon
):
    labels = FINDINGS.copy()
    labels[:10, 2] = -1
    np.savez("test.npz", x=FEATURES, y=labels, group=np.arange(90) // 2)
    definition = make_study_toml(
        task="multilabel",
        selector="audit",
        model={"kind": "auto"},
        data=DATA_WITH_TEST_FILE,
        budget=BUDGET,
        privacy={"epsilon": epsilon},
    )
    Path("study.toml").write_text(definition)
    sites = sqlite_harness.connect_sites("ab", row_count=200)
    assert run_command("study create study.toml --seed 0").startswith("study: ")
    sqlite_harness.complete_study(sites)
    result = sqlite_harness.operator.stage_result("study")

    assert sqlite_harness.restart().operator.stage_result("study") == result
    by_label = result.evaluation.labels
    expected_rows = [("a", 90), ("b", 90), ("c", 80)]
    assert [(label.positive_class, label.rows) for label in by_label] == expected_rows
    assert [part.name for part in result.errors.by_class] == ["a", "b", "c"]
    run_command("study export study model.safetensors")
    is_correct = load_model("model.safetensors").predict(FEATURES) == labels
    accuracies = is_correct.sum(0) / (labels >= 0).sum(0)
    assert result.accuracy == pytest.approx(accuracies.mean())
    assert re.search(
        r"\nlabel threshold rows AUROC .*\na 0\.\d+ 90 ", run_command("study show study")
    )
    assert "the scores are the same" in run_command("grant why study --replay")


def test_multilabel_tally_counts_changes_by_label(sqlite_harness, run_command):
    site_a, _ = sqlite_harness.connect_sites("ab", row_count=200)
    sqlite_harness.create_study(task="multilabel", selector="audit", budget=BUDGET)
    grant = site_a.wait_for_grant()
    with pytest.raises(InvalidError, match="`label_changes` has 2 entries, but study takes 3"):
        site_a.report_grant(grant, tally={"changed": 3, "label_changes": [3, 1]})
    site_a.report_grant(grant, tally={"changed": 3, "label_changes": [3, 0, 1]})

    (listed,) = sqlite_harness.restart().operator.grants("study", site="a").grants
    assert (listed.changed, dict(listed.label_changes)) == (3, {"a": 3, "b": 0, "c": 1})
    assert [label.name for label in listed.labels] == ["no finding", "some finding"]
    assert "3 changed in a, 1 changed in c" in run_command("grant list study")


def test_multilabel_test_set_is_validated(sqlite_harness):
    for labels, expected_error in [
        (CLASS_INDICES, r"shape \[rows, 3\] with at least one row, got int64 of shape \[90\]"),
        (2 * FINDINGS, "from -1 to 1, got 0 to 2"),
        (np.full_like(FINDINGS, -1), "all the test set's labels are -1"),
    ]:
        with pytest.raises(InvalidError, match=expected_error):
            sqlite_harness.create_study(
                task="multilabel", data=DATA_WITH_TEST_FILE, test=(FEATURES, labels)
            )


def test_ordered_study_leads_with_weighted_kappa(sqlite_harness, run_command):
    grades = np.where(np.arange(90) % 5, CLASS_INDICES, 0)
    sites = sqlite_harness.connect_sites("ab")
    sqlite_harness.create_study(task="ordinal", data=DATA_WITH_TEST_FILE, test=(FEATURES, grades))
    sqlite_harness.complete_study(sites)

    run_command("study export study model.safetensors")
    predicted = load_model("model.safetensors").predict_proba(FEATURES).argmax(1)
    kappa = cohen_kappa_score(grades, predicted, weights="quadratic")
    assert f"model Weighted kappa {kappa:.3f} (" in run_command("status")

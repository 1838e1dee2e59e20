"""A stage's measures and error estimates in the API, the commands and the report."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from fedmend.errors import InvalidError, NotFoundError
from fedmend.v1.site_pb2 import Refusal
from fedmend_server.studies.testset import validate_test_set
from tests.server.harness import extract_text
from tests.support.polling import wait_until
from tests.support.studies import make_study

CLASSES = ["no", "<yes>"]


def read_report(harness, site=""):
    return extract_text(harness.operator.report("study", site))


def format_count(count):
    return f"{count.estimate:.0f} ({count.low:.0f} to {count.high:.0f})"


def test_error_estimates_are_shown_before_any_review_and_after_the_last_stage(
    sqlite_harness, run_command
):
    operator, sites = sqlite_harness.operator, sqlite_harness.connect_sites("ab", row_count=200)
    budget = {"stages": 1, "reviews_per_stage": 70, "holdout_reviews": 10}
    sqlite_harness.create_study(selector="audit", classes=CLASSES, budget=budget)
    sqlite_harness.wait_for_grants(1)
    first = operator.stage_result("study")
    assert first.errors.review_count == 0
    for command in ("status", "study show study", "grant why study --replay"):
        assert "the model's guess is" in run_command(command)
    assert "The model's guess: no review has checked it yet" in read_report(sqlite_harness)
    assert re.search(r"\na, \d+ reviews, 5 held out: ", run_command("grant why study"))
    for text in (run_command("grant list study"), read_report(sqlite_harness)):
        assert re.search(r"5 held out,? \d+ random,? \d+ labelled ", text)

    for site in sites:
        site.report_grant(site.wait_for_grant(), tally={"changed": 4})
    assert sqlite_harness.wait_for_study().results[-1].errors.review_count > 0
    final = operator.stage_result("study")
    assert (final.stage, operator.stage_result("study", 1)) == (2, first)
    assert [part.name for part in final.errors.by_site] == ["a", "b"]
    assert [part.name for part in final.errors.by_class] == CLASSES
    output, report = run_command("study show study"), read_report(sqlite_harness)
    assert final.errors.description in run_command("status")
    assert final.errors.description in report
    for part in (*final.errors.by_site, *final.errors.by_class):
        assert f"\n{part.name} {format_count(part.count)}\n" in output
    count = final.errors.by_site[1].count
    expected = f"{count.estimate:.0f} labels, {count.low:.0f} to {count.high:.0f} after the last"
    assert expected in read_report(sqlite_harness, "b")
    first_scores, final_scores = sites[1].call_rpc("ListOwnScores", study="study").stages
    assert "the model's guess" in first_scores.errors_description
    assert (final_scores.stage, final_scores.errors) == (2, count)
    assert f"about {count.estimate:.0f} wrong labels" in final_scores.errors_description
    results = json.loads(run_command("study show study --stage 1 --json"))["results"]
    assert [len(result["errors"]["by_site"]) for result in results] == [2, 0]
    with pytest.raises(NotFoundError, match="no result for stage 3"):
        operator.stage_result("study", 3)


@pytest.mark.parametrize("has_site_left", [False, True])
def test_two_classes_lead_with_auroc_and_changes_cover_only_the_same_rows(
    sqlite_harness, run_command, has_site_left
):
    operator = sqlite_harness.operator
    sites = sqlite_harness.connect_sites("ab", 200) + sqlite_harness.connect_sites("c", 300)
    sqlite_harness.create_study(classes=CLASSES, budget={"stages": 1, "reviews_per_stage": 12})
    sqlite_harness.wait_for_grants(1)
    if has_site_left:
        operator.remove_member("study", "c")
    sqlite_harness.complete_study(sites)

    first, final = (operator.stage_result("study", stage) for stage in (1, 2))
    evaluation = final.evaluation
    assert (evaluation.headline, final.rows) == ("auroc", 100 if has_site_left else 175)
    assert len(evaluation.roc) > 2
    assert evaluation.calibration
    before, after = (
        {measure.name: measure.value for measure in measures}
        for measures in (
            result.evaluation.sites[0].measures if has_site_left else result.evaluation.measures
            for result in (first, final)
        )
    )
    # Sites a and b have equal rows, so their mean change is that of a.
    change = after["auroc"] - before["auroc"]
    assert final.comparison.changes["auroc"] == pytest.approx(change)
    status, report = run_command("status"), read_report(sqlite_harness)
    assert re.search(
        r"model AUROC .*\n Sensitivity .*, for the class .*\n Specificity .*\n .*constant guess",
        status,
    )
    assert f"AUROC {change:+z.3f} since stage 1" in status
    auroc = evaluation.measures[0]
    figure = f"{auroc.value:.3f} {auroc.low:.3f} to {auroc.high:.3f} {change:+z.3f} since stage 1"
    assert report.index(f"AUROC {figure}") < report.index("Constant guess")
    assert ("2 of 3 sites" in status) == ("2 of 3 sites" in report) == has_site_left
    assert ("The line breaks" in report) == has_site_left
    assert "ROC curve" in report
    assert "Calibration" in report
    site_auroc = evaluation.sites[1].measures[0]
    assert f"b 50 {site_auroc.value:.3f} {site_auroc.low:.3f} to" in report
    assert f"\nb 50 {site_auroc.value:.3f} ({site_auroc.low:.3f} to" in run_command(
        "study show study"
    )
    assert "<yes>" not in operator.report("study")


def test_figures_on_checked_labels_are_shown_beside_the_others(sqlite_harness, run_command):
    sites = sqlite_harness.connect_sites("ab", row_count=200)
    budget = {"stages": 1, "reviews_per_stage": 70, "holdout_reviews": 60}
    sqlite_harness.create_study(classes=CLASSES, budget=budget)
    sqlite_harness.wait_for_grants(1)
    for site in sites:
        components, site_data = site.inputs_by_study["study"]
        is_reviewed = site_data.held_out & (np.arange(200) < 120)
        site.inputs_by_study["study"] = components, replace(site_data, reviewed=is_reviewed)
    checked = sqlite_harness.complete_study(sites).results[-1].checked_evaluation

    assert checked.rows == 60
    assert f"checked AUROC {checked.measures[0].value:.3f}" in run_command("status")
    assert "60 checked rows" in run_command("study show study")
    assert "60 rows with checked labels" in read_report(sqlite_harness)
    assert "30 rows with checked labels" in read_report(sqlite_harness, "a")


def test_study_waits_for_site_that_has_yet_to_approve(sqlite_harness, run_command):
    *_, site = sqlite_harness.connect_sites("abc")
    site.auto_join = False
    sqlite_harness.create_study()
    site.wait_for_notice()
    site.send_message(refusal=Refusal(study="study", reason=Refusal.NOT_APPROVED))
    expected = "waits for c (it has yet to run `client_agent approve`)\n"
    wait_until(lambda: expected in run_command("status"))
    assert "study: joining" in run_command("status")

    site.send_message(join={"study": "study"})
    sqlite_harness.wait_for_grants(1)
    assert (1, "c") in sqlite_harness.get_ledger()


@pytest.mark.parametrize("patients", [[0, 1], [0, 0, 3], [0, -1, 1], [0.0, 0.0, 1.0]])
def test_invalid_test_patients_raise_invalid_error(patients):
    spec = make_study(data={"kind": "arrays", "shape": [6], "test": "test.npz"})
    arrays = {"features": np.zeros((3, 6)), "labels": np.arange(3), "patients": np.array(patients)}
    with pytest.raises(InvalidError, match="3 int64 indices from 0 to 2"):
        validate_test_set(spec, arrays)

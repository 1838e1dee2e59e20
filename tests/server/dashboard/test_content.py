"""The content of the pages, the report and the metrics, compared with the operator API."""

import json
import math
import re
from dataclasses import replace
from unittest.mock import patch

import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.stats import binomtest
from typer.testing import CliRunner

from fedmend.errors import NotFoundError
from fedmend_server.dashboard import charts
from fedmend_server.dashboard.app import PAGES
from fedmend_server.studies.runner import StudyRunner
from fedmend_workbench import cli
from tests.server.harness import extract_text
from tests.support.histories import create_study_in_progress


def test_every_page_renders_in_every_study_state(dashboard_harness, viewer_client):
    def assert_pages_render(expected_text, *missing_parameters):
        """Expect 404 for paths with any of `missing_parameters`, and 200 for the others."""
        for path in PAGES:
            response = viewer_client.get(path.format(study_name="study", site="a", stage=1))
            is_missing = any(parameter in path for parameter in missing_parameters)
            assert response.status_code == (404 if is_missing else 200), path
        assert expected_text in extract_text(viewer_client.get("/studies/study").text)

    assert "no study yet" in viewer_client.get("/").text
    dashboard_harness.create_study(needs_approval=True)
    assert_pages_render("Not started", "{stage}", "{site}")
    sites = [dashboard_harness.invite_site(name) for name in "ab"]
    assert_pages_render("a: not enrolled", "{stage}")
    sites[0].hold_task("train", round_index=1)
    for site in sites:
        site.enroll()
        site.open_stream()
    task = sites[0].wait_for_held_task()
    dashboard_harness.wait_until_blocked_on("a")
    assert_pages_render("Train, round 2 of 2 Assess Correct ", "{stage}")
    text = extract_text(viewer_client.get("/studies/study").text)
    assert "Waiting for a " in text
    assert "Deadline" not in text  # Without a quorum, the study waits indefinitely.
    sites[0].send_reply(task)
    dashboard_harness.wait_for_grants(1)
    assert_pages_render("fedmend grant approve study")
    assert "None was offered" in dashboard_harness.operator.report("study", "a")
    dashboard_harness.operator.approve("study", 1)
    dashboard_harness.operator.pause("study")
    assert_pages_render("paused")
    dashboard_harness.operator.cancel("study")
    assert_pages_render("cancelled")


@pytest.mark.parametrize(
    ("path", "expected_status", "expected_text"),
    [
        ("/nowhere", 404, "no such page"),
        ("/studies/other", 404, "No study is named"),
        ("/studies/study/sites/nobody", 404, "is not a site of study"),
        ("/studies/study/stages/9", 404, "has made no choice in stage 9"),
        ("/studies/study/stages/one", 400, "must be a number"),
        (f"/audit?page={'9' * 30}", 400, "must be a number"),
        ("/sites?page=0", 400, "must be a number"),
        ("/audit?page=7", 200, "Nothing to show"),
    ],
)
def test_invalid_url_returns_status_and_explanation(
    dashboard_harness, viewer_client, path, expected_status, expected_text
):
    dashboard_harness.create_study()
    response = viewer_client.get(path)
    assert response.status_code == expected_status
    assert expected_text in response.text


def test_selector_without_estimate_falls_back_to_wilson_interval(dashboard_harness, viewer_client):
    site_a, site_b = dashboard_harness.run_until_first_grants(
        selector="random", budget={"stages": 1, "reviews_per_stage": 60}
    )
    site_a.report_grant(
        site_a.wait_for_grant(), tally={"changed": 9, "random_reviewed": 30, "random_changed": 9}
    )
    low, high = binomtest(9, 30).proportion_ci(0.9, method="wilson")
    site_b.report_grant(site_b.wait_for_grant(), tally={"changed": 0})
    text = extract_text(viewer_client.get("/studies/study/sites").text)
    assert f"a online 30.0% {low:.0%} to {high:.0%} stage 1, sampled 30 30 9" in text
    assert text.endswith("b online no estimate 30 30 0")  # A clean site gets no warning.


@pytest.mark.parametrize(
    "scores", [{}, {"novelty": 0.5}, {"error_rate": 0.5}], ids=["none", "other", "no interval"]
)
def test_uninstalled_selector_with_other_score_names_renders_every_page(
    dashboard_harness, viewer_client, scores
):
    dashboard_harness.run_until_first_grants()

    def replace_selector(study):
        (result,) = study.results
        selection = replace(result.selection, scores={"a": scores, "b": scores})
        spec = study.spec.model_copy(update={"selector": "uninstalled"})
        return replace(study, spec=spec, results=(replace(result, selection=selection),))

    runner = dashboard_harness.coordinator.get_runner("study")
    with patch.object(StudyRunner, "study", replace_selector(runner.study)):
        for path in (*PAGES, "/metrics"):
            response = viewer_client.get(path.format(study_name="study", site="a", stage=1))
            assert response.status_code == 200, path
        text = extract_text(viewer_client.get("/studies/study").text)
    assert "Selector uninstalled" in text
    assert "a online no estimate" in text


def test_report_and_statements_match_ledger(dashboard_harness, tmp_path):
    with create_study_in_progress(dashboard_harness, 4, stage_count=2, current_stage=3):
        study = dashboard_harness.operator.study("study")
        grants = dashboard_harness.operator.grants("study").grants
        command = ["report", "study", str(tmp_path / "out")]
        command += ["--access", str(dashboard_harness.state_dir)]
        assert "4 statements" in CliRunner().invoke(cli.app, command).output

    pages = {file.stem: file.read_text(encoding="utf-8") for file in (tmp_path / "out").iterdir()}
    assert not any(re.search(r'<script|(href|src)="(?!data:)', page) for page in pages.values())
    report = extract_text(pages.pop("report"))
    assert "final report" in report
    assert f"Accuracy {study.results[-1].accuracy:.1%}" in report
    totals = [
        sum(getattr(grant, name) for grant in grants) for name in ("reviews", "reviewed", "changed")
    ]
    assert totals[1] == study.budget.spent > 0
    assert "Total {} {} {} ".format(*totals) in report
    for member in study.members:
        statement = extract_text(pages[f"statement-{member.site}"])
        site_grants = [grant for grant in grants if grant.site == member.site]
        assert f"Reviews charged {sum(grant.reviewed for grant in site_grants)} of" in statement
        assert all(grant.reason in statement and grant.reason in report for grant in site_grants)
        assert set(re.findall(r"site-\d", statement)) == {member.site}
    with pytest.raises(NotFoundError):
        dashboard_harness.operator.report("study", "../site-1")


def test_dashboard_command_prints_valid_sign_in_url(dashboard_harness, make_client):
    command = ["dashboard", "--access", str(dashboard_harness.state_dir)]
    (url,) = re.findall(r"https://\S+", CliRunner().invoke(cli.app, command).output)
    assert make_client().get(url, follow_redirects=True).status_code == 200
    assert json.loads(CliRunner().invoke(cli.app, [*command, "--json"]).output)["urls"] != [url]


def test_metrics_match_operator_api(dashboard_harness, viewer_client):
    with create_study_in_progress(dashboard_harness, 5, current_stage=2):
        study = dashboard_harness.operator.study("study")
        families = text_string_to_metric_families(viewer_client.get("/metrics").text)
    values = {
        " ".join(
            [sample.name.removeprefix("fedmend_"), *sorted(sample.labels.values())]
        ): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        "sites": 5,
        "sites_online": 3,
        "database_up": 1,
        "study_state running study": 1,
        "study_state paused study": 0,
        "study_phase correct study": 1,
        "study_stage study": 2,
        "study_sites late study": 1,
        "study_sites offline study": 1,
        "study_awaited_sites study": study.waiting_count,
        "study_reviews spent study": study.budget.spent,
        "study_reviews reserved study": study.budget.reserved,
        "study_reviews free study": study.budget.free,
        "study_accuracy_ratio study": study.results[-1].accuracy,
        "study_measure accuracy study": study.results[-1].accuracy,
        "study_wrong_labels estimate study": study.results[-1].errors.total.estimate,
        "study_wrong_labels high study": study.results[-1].errors.total.high,
    }
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(
    "fractions", [[0], [1], [0.8], [0.7, 0.7], [0.741, 0.748], [0, 1], [0.29, 0.57]]
)
@pytest.mark.parametrize("max_count", [0, 1, 7, 180, 2_000_000_000])
def test_chart_contains_all_points_and_has_distinct_tick_labels(max_count, fractions):
    chart = charts.Chart.from_data(max_count, fractions)
    assert charts.LEFT == chart.x(0) <= chart.x(max_count) <= charts.RIGHT
    assert all(charts.TOP <= chart.y(fraction) <= charts.BOTTOM for fraction in fractions)
    assert 2 <= len({f"{tick:.0%}" for tick in chart.y.ticks}) == len(chart.y.ticks) <= 8
    assert 0 <= chart.y.ticks[0] < chart.y.ticks[-1] <= 1


def test_thousand_sites_are_paginated_and_searchable(dashboard_harness, viewer_client):
    def list_sites(path):
        table = re.search('<table id="sites".*?</table>', viewer_client.get(path).text, re.DOTALL)
        return re.findall(r">(site-\d+)<", table[0])

    with create_study_in_progress(dashboard_harness, 1000, stage_count=1, rows_per_site=24):
        assert 'aria-label="Wrong labels by site"' in viewer_client.get("/studies/study").text
        assert len(list_sites("/studies/study")) == 8
        assert list_sites("/studies/study/sites?show=late") == ["site-1000"]
        first, second = (list_sites(f"/studies/study/sites?page={number}") for number in (1, 2))
        assert len({*first, *second}) == 200
        html = viewer_client.get("/studies/study/sites?page=2&show=online").text
        assert "Page 2 of 10" in html
        assert 'href="?show=online&amp;page=3">Next' in html
        assert len(list_sites("/studies/study/sites?find=SITE-042")) == 10

        last_id = max(event.id for event in dashboard_harness.operator.audit())
        ids = re.findall(r'"No\.">(\d+)', viewer_client.get("/audit?page=2").text)
        assert ids == [str(event_id) for event_id in range(last_id - 100, last_id - 200, -1)]


@pytest.mark.parametrize("epsilon", [8, math.inf])
def test_multilabel_pages_give_measures_and_estimates_by_label(
    dashboard_harness, viewer_client, epsilon
):
    sites = dashboard_harness.connect_sites("ab", row_count=400)
    budget, privacy = {"stages": 1, "reviews_per_stage": 80}, {"epsilon": epsilon}
    dashboard_harness.create_study(
        task="multilabel", selector="audit", budget=budget, privacy=privacy
    )
    dashboard_harness.complete_study(sites)
    result = dashboard_harness.coordinator.get_runner("study").study.results[-1]
    texts = {}
    for path in PAGES:
        response = viewer_client.get(path.format(study_name="study", site="a", stage=1))
        texts[path.removeprefix("/studies/{study_name}")] = extract_text(
            response.raise_for_status().text
        )
    assert len(result.metrics.labels) == 3
    for (label, metrics), errors in zip(
        result.metrics.labels.items(), result.errors.by_class, strict=True
    ):
        cells = f"{metrics.prevalence:.1%} {metrics.threshold:.3f} {metrics.get_value('auroc'):.3f}"
        assert re.search(f"{label} ≈?{metrics.rows} {cells}", texts["/evaluation"])
        assert cells in texts["/report"]
        assert f"{label} {errors.estimate:,.0f} ({errors.low:,.0f} to" in texts[""]
    rate = result.errors.by_site["a"].estimate / (3 * result.row_counts["a"])
    assert f"a online {rate:.1%}" in texts["/sites"]
    assert "labelled some finding" in texts["/grants"]
    assert 'study_label_measure{label="c",measure="auroc"' in viewer_client.get("/metrics").text


def test_ordered_study_leads_with_weighted_kappa(dashboard_harness, viewer_client):
    dashboard_harness.run_until_first_grants(task="ordinal")
    metrics = dashboard_harness.coordinator.get_runner("study").study.results[-1].metrics
    for path in ("/", "/studies/study", "/studies/study/evaluation", "/studies/study/report"):
        text = extract_text(viewer_client.get(path).text)
        assert f"Weighted kappa {metrics.get_value('weighted_kappa'):.3f}" in text, path

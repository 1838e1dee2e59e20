"""How the pages explain grants: reasons, overrides, deadlines, site states and the audit log."""

import re
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import pytest

from fedmend.selection.explanations import explain_missing_grants, get_score_definition
from fedmend_server import clock
from fedmend_server.domain.study import Hold
from fedmend_server.studies.runner import StudyRunner
from tests.server.harness import extract_text
from tests.support.histories import create_study_in_progress


@pytest.fixture
def get_text(viewer_client):
    """Return a function from a path below the study's URL to the page's text."""

    def fetch_text(path=""):
        response = viewer_client.get(f"/studies/study/{path}".rstrip("/"))
        return extract_text(response.raise_for_status().text)

    return fetch_text


@pytest.mark.parametrize("selector", ["audit", "gpaec", "loss"])
def test_site_without_reviews_has_a_reason_and_defined_scores(
    dashboard_harness, get_text, selector
):
    with create_study_in_progress(dashboard_harness, 4, stage_count=1, selector=selector) as study:
        selection = study.results[0].selection
        reasons = explain_missing_grants(selection, selection.scores)
        site, reason = next(iter(reasons.items()))
        assert re.search(r"\d", reason), "it quotes the site's own figure"
        for path in ("stages/1", f"sites/{site}", f"sites/{site}/statement", "report"):
            assert reason in get_text(path), path
        for path in ("stages/1", f"sites/{site}"):
            text = get_text(path)
            assert all(get_score_definition(name) in text for name in selection.scores[site])
            assert get_score_definition("unknown") not in text


def test_every_page_shows_an_override_with_its_author_and_reason(dashboard_harness, get_text):
    operator, reason = dashboard_harness.operator, "site-1: on <leave>"
    with create_study_in_progress(
        dashboard_harness, 4, current_stage=1, needs_approval=True
    ) as study:
        selection = study.results[0].selection
        withheld = selection.grants[0]
        added_site = next(iter(explain_missing_grants(selection, selection.scores)))
        assert selection.advice in get_text()
        operator.approve("study", 1, {withheld.site: 0, added_site: 7}, reason)
        for path in ("", "stages/1", "report"):
            text = get_text(path)
            assert (
                f"local changed the grant to {withheld.site} from {withheld.reviews} to 0" in text
            )
            assert f"local changed the grant to {added_site} from 0 to 7 reviews" in text
            assert reason in text
            assert selection.advice not in text
        choices = get_text("stages/1?show=overridden")
        assert f"{withheld.site} none local" in choices
        assert f"{added_site} 7 local" in choices
        for path in (f"sites/{withheld.site}", f"sites/{added_site}", "grants"):
            assert reason in get_text(path), path
        assert "An operator withheld" in get_text(f"sites/{withheld.site}/statement")
        for site in (withheld.site, added_site):
            assert "leave" not in operator.report("study", site)

        operator.cancel_grant("study", 1, added_site, "no reader")
        assert re.search("local cancelled the grant of 7 .*: no reader", get_text("grants"))


def test_deadlines_follow_a_pause_and_an_extension(dashboard_harness, get_text, advance_clock):
    dashboard_harness.run_until_first_grants(deadlines={"review": "10d"})
    operator = dashboard_harness.operator
    assert "Deadline in 10 days Describe" in get_text()
    operator.extend_grant("study", 1, "a", clock.now() + timedelta(days=30))
    assert "Deadline in 30 days ; the first grant expires in 10 days" in get_text()
    operator.pause("study")
    advance_clock(days=40)
    text = get_text()
    assert "10 days left once resumed" in text
    assert "30 days left once resumed" in text
    assert not re.search("Deadline|due| ago", text)


def test_held_work_and_data_questions_are_shown(dashboard_harness, get_text):
    dashboard_harness.run_until_first_grants()
    study = dashboard_harness.coordinator.get_runner("study").study
    state = replace(study.state, questioned_sites=("b",))
    study = replace(study, state=state, holds={"a": Hold("its data shrank", clock.now())})
    with patch.object(StudyRunner, "study", study):
        assert "Waiting for a: its data shrank" in get_text()
        assert "no deadline while held" in get_text("grants")
        assert re.search("a holding .* its data shrank$", get_text("sites?show=holding"))
        for path in ("", "sites", "sites/b", "report"):
            assert "a feature is far from other sites' values, which" in get_text(path), path


def test_audit_log_is_searched_and_filtered(dashboard_harness, viewer_client):
    dashboard_harness.run_until_first_grants()
    dashboard_harness.operator.cancel("study", "100%_sure")
    for query, expected_actions in {
        "find=100%25_SURE": ["study.cancel"],
        "find=%25": ["study.cancel"],
        "find=%00nothing": [],
        "show=grant&find=cancel": ["grant.cancelled"] * 2,
        "show=member": ["member.join"] * 2,
    }.items():
        html = viewer_client.get(f"/audit?{query}").text
        assert re.findall("<code>(.*?)</code>", html) == expected_actions, query

"""The dashboard in Chromium and Firefox."""

from urllib.parse import quote

from fedmend.client import Operator
from fedmend_server.dashboard.app import PAGES
from tests.support.histories import create_study_in_progress

MARKUP = "<i id=injected>\"'&amp;"
COUNT_OVERFLOWS = """return [...document.querySelectorAll(".scroll, th, td")].filter(
  (element) => element.scrollWidth > element.clientWidth + 1).length"""


def sign_in(page, operator):
    page.open_url(operator.dashboard().urls[0])
    return page


def poll_now(page):
    page.run_script("document.dispatchEvent(new Event('visibilitychange'))")


def test_pages_match_operator_api_and_fit_every_screen(dashboard_harness, open_page):
    operator = dashboard_harness.operator
    with create_study_in_progress(
        dashboard_harness, 4, rows_per_site=120, current_stage=2, classes=["a", "b", MARKUP]
    ):
        study, decision = operator.study("study"), operator.decision("study")
        page = sign_in(open_page(), operator)
        origin = page.driver.current_url.removesuffix("/studies/study")
        assert "Stage 2 of 3" in page.get_text("#now")
        assert page.get_texts("[aria-current=step]") == ["Correct"]
        assert len(page.find_elements("[aria-label='Accuracy against reviews spent'] circle")) == 2
        for chart_name in ("ROC curve", "Calibration"):
            assert page.find_elements(f"[aria-label='{chart_name}'] polyline")
        assert f"{study.results[-1].accuracy:.1%}" in page.get_text("#leading .big")
        conditions = dict(
            zip(*map(page.get_texts, ("#sites tbody th", "#sites .badge")), strict=True)
        )
        assert [conditions[f"site-{number}"] for number in (1, 3, 4)] == [
            "online",
            "offline",
            "late",
        ]
        rates = sorted(
            (verdict.scores["error_rate"] for verdict in decision.verdicts), reverse=True
        )
        assert page.get_texts("#sites .rate:first-child") == [f"{rate:.1%}" for rate in rates]

        page.set_viewport("phone")
        verdict = decision.verdicts[0]
        for link, title in (
            ("Ledger", "#grants"),
            ("Choices", "#choice"),
            (verdict.site, "#scores"),
        ):
            page.tap_element("main a", link)
            page.wait_for_element(title)
            page.wait_for_element("main", verdict.reason)

        operator.cancel_grant("study", 2, verdict.site, MARKUP * 5)
        paths_with_markup = []
        for path in (*PAGES, f"/studies/{quote(MARKUP)}"):
            url = origin + path.format(study_name="study", site=verdict.site, stage=2)
            page.open_url(url)
            assert not page.find_elements("#injected")
            for viewport in ("desktop", "tablet", "phone"):
                page.set_viewport(viewport)
                assert not page.has_horizontal_overflow(), (path, viewport)
                assert not page.run_script(COUNT_OVERFLOWS), (path, viewport)
            if MARKUP * 5 in page.get_text("main"):
                paths_with_markup.append(path)
        assert {"/audit", "/studies/{study_name}/report"} <= {*paths_with_markup}

        page.open_url(f"{origin}/studies/study/sites?show=online&find={quote(MARKUP)}")
        assert page.wait_for_element("#find").get_property("value") == MARKUP
        page.fill_input("#find", "SITE-")
        page.tap_element("#search button")
        page.wait_for_element("#sites tbody th")
        assert sorted(page.get_texts("#sites tbody th")) == ["site-1", "site-2"]
        page.tap_element("button", "Sign out")
        page.wait_for_element("main", "fedmend dashboard")


def test_pages_stay_live_while_two_people_use_them(dashboard_harness, open_page, tmp_path):
    site, other_site = dashboard_harness.run_until_first_grants()
    operator = dashboard_harness.operator
    operator.add_user("viewer", "viewer").save(tmp_path / "viewer.json")
    with Operator(tmp_path / "viewer.json") as viewer:
        viewer_page = sign_in(open_page("tablet"), viewer)
    page = sign_in(open_page(), operator)
    page.open_url(f"{page.driver.current_url}/sites")
    page.fill_input("#find", "half typ")
    page.run_script("""document.querySelector("#sites").style.minWidth = "200vw";
      document.querySelector(".scroll").scrollLeft = 50;
      document.querySelector("#sites").removeAttribute = () => {};""")
    viewer_page.run_script("getSelection().selectAllChildren(document.querySelector('h1'))")

    site.report_grant(site.wait_for_grant(), "ACCEPTED", reviewed=4)
    other_site.close_stream()
    dashboard_harness.wait_for_online_count(1)
    poll_now(viewer_page)
    viewer_page.wait_for_element("#now", "4 of 12 done")
    assert viewer_page.run_script("return String(getSelection())") == "study"
    poll_now(page)
    page.wait_for_element("#sites .badge", "offline")
    assert page.run_script("return document.activeElement.value") == "half typ"
    assert page.run_script("return document.querySelector('.scroll').scrollLeft") == 50

    operator.revoke_user("viewer")
    poll_now(viewer_page)
    viewer_page.wait_for_element("main", "The access of viewer has been revoked")
    dashboard_harness.stop()
    poll_now(page)
    page.wait_for_element("#stale", "does not answer")

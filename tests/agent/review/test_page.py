"""Answering, undoing and resuming on the review page, in Chromium and Firefox."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from fedmend.study.ledger import GrantState
from tests.support.pages import (
    expire_leases,
    get_case_heading,
    press_keys,
    serve_review_page,
    wait_until_idle,
)
from tests.support.site_fixtures import OfflineSite, make_patient_rows, write_rows

PERSIAN_NAME = "علی\u200cرضا"


@pytest.fixture
def site(tmp_path):
    site = OfflineSite(tmp_path)
    site.offer_grant(4)
    return site


def test_keyboard_completes_grant_and_undo_then_needs_confirmation(page, open_review, tmp_path):
    site = OfflineSite(tmp_path)
    open_review(page, site, reader=None)
    page.fill_input("#reader", PERSIAN_NAME)
    site.offer_grant(4)
    page.wait_for_element(".grant", "heart-1")
    press_keys(page, "ENTER")
    assert page.get_texts("#view dl div") == ["age\n20", "pressure\n120"]
    assert "in 14 days" in page.get_text("#due")
    assert not {"no", "yes"} & set(page.get_text("#case").split())

    press_keys(page, "2")
    assert site.get_reviewed_labels() == {"001": "yes"}
    assert page.get_text("#count") == "1 of 4 done"
    press_keys(page, "ARROW_RIGHT", "?", "1")
    assert get_case_heading(page) == "Case 2"
    press_keys(page, "1")
    assert page.get_text("#verdict") == "All done. Thank you."
    assert site.describe_grant()["state"] == "completed"

    press_keys(page, "ARROW_LEFT")
    assert "grant is completed" in page.get_text("#dialog")
    press_keys(page, "ARROW_LEFT", "ENTER")
    assert site.get_reviewed_labels() == {"001": "yes", "002": "no", "004": "no"}
    press_keys(page, "ARROW_LEFT")
    page.click_element("#confirm")
    assert get_case_heading(page) == "Case 2"
    assert site.get_reviewed_labels() == {"001": "yes", "004": "no"}
    assert json.loads(site.run_command("labels", "--json"))[0]["reader"] == PERSIAN_NAME


def test_repeated_input_acts_once_and_undo_survives_reload(page, open_review, site):
    open_review(page, site)
    press_keys(page, "1")
    page.run_script("dispatchEvent(new KeyboardEvent('keydown', { key: '1', repeat: true }))")
    assert get_case_heading(page) == "Case 2"

    button = page.wait_for_element(".choice", "yes")
    button.click()
    wait_until_idle(page)
    page.run_script("arguments[0].dispatchEvent(new MouseEvent('click', { detail: 2 }))", button)
    press_keys(page, "ENTER")
    assert site.get_reviewed_labels() == {"001": "no", "002": "yes"}

    page.driver.refresh()
    assert get_case_heading(page) == "Case 3"
    page.click_element("#undo")
    wait_until_idle(page)
    press_keys(page, "ENTER", "SPACE")
    assert (get_case_heading(page), site.get_reviewed_labels()) == ("Case 2", {"001": "no"})
    press_keys(page, "CONTROL+z")
    assert (get_case_heading(page), site.get_reviewed_labels()) == ("Case 1", {})
    press_keys(page, "ARROW_LEFT")
    assert "no answer of yours" in page.get_text("#problem")


def test_reload_or_restart_returns_to_unsaved_case(page, open_review, site):
    with serve_review_page(site, reader="Reader A") as url:
        page.open_url(url.partition("#")[0])
        page.wait_for_element("#problem", "open the link")
        assert "heart" not in page.driver.page_source
        page.open_url(url)
        page.wait_for_element("#work")
        press_keys(page, "ARROW_RIGHT")
        page.driver.refresh()
        assert get_case_heading(page) == "Case 2"
    press_keys(page, "2")
    assert page.get_text("#problem").startswith("Not saved")

    open_review(page, site)
    press_keys(page, "2")
    assert site.get_reviewed_labels() == {"002": "yes"}

    site.record_answers({3: "no"}, "Reader B")
    page.driver.refresh()
    assert get_case_heading(page) == "Case 4"
    press_keys(page, "2")
    assert "Case 3, which you last had on screen" in page.get_text("#dialog")
    assert site.get_reviewed_labels() == {"002": "yes", "003": "no"}


def test_new_link_on_same_port_starts_new_session(page, site):
    with serve_review_page(site, reader="Reader A") as url:
        page.open_url(url)
        page.wait_for_element("#work")
    with serve_review_page(site, urlsplit(url).port, reader="Reader B") as new_url:
        page.open_url(new_url)
        page.wait_for_element("#change-selection", "Reader B")
        press_keys(page, "2")
        assert "#" not in page.driver.current_url
    corrections = json.loads(site.run_command("labels", "--json"))
    assert [correction["reader"] for correction in corrections] == ["Reader B"]


def test_two_people_read_blind_and_later_decision_changes_nothing(open_page, open_review, site):
    site.run_command("grants", "readers", 2)
    first, second = open_page(), open_page("tablet")
    open_review(first, site)
    press_keys(first, "2", "2", "1", "1")
    assert "Waiting for another reader: 4 cases" in first.get_text("#summary")

    open_review(second, site, "Reader B")
    assert (get_case_heading(second), second.get_texts("#hints")) == ("Case 1", [])
    press_keys(second, "2", "1", "1", "1")
    assert "002" not in site.get_reviewed_labels()
    first.click_element("#decide", "Decide 1 disagreement")
    assert get_case_heading(first) == "Case 2"
    assert first.get_texts("#hints > span") == ["Reader A: yes", "Reader B: no"]
    second.wait_for_element("#summary", "On another reader's screen: 1 case")

    expire_leases(site)
    second.tap_element("#decide")
    assert get_case_heading(second) == "Case 2"
    second.tap_element(".choice", "yes")
    second.wait_for_element("#verdict", "All done")
    press_keys(first, "1")
    assert "Case 2 was already decided by Reader B" in first.get_text("#dialog")
    assert site.get_reviewed_labels()["002"] == "yes"
    assert site.describe_grant()["state"] == "completed"

    open_review(second, site, "Reader B")
    second.tap_element(".grant")
    second.tap_element("#undo")
    second.tap_element("#confirm")
    second.wait_for_element("#saved", "Took back your decision “yes” for case 2")
    assert second.get_text("#question").startswith("Your decision")


def test_changed_data_and_expired_grant_show_explanations(page, open_review, site):
    write_rows(site.data_path, make_patient_rows(site.ids)[2:])
    grant = site.offer_grant(4)
    open_review(page, site)
    site.reconcile_grant(grant, state=GrantState.EXPIRED)
    press_keys(page, "1")
    assert "not charged" in page.get_text("#notice")

    press_keys(page, "1")
    assert "data changed after the grant was offered: 2 cases" in page.get_text("#summary")
    assert site.get_reviewed_labels() == {"003": "no", "004": "no"}


def test_other_origin_can_neither_post_answer_nor_frame_page(page, site, tmp_path):
    (tmp_path / "index.html").write_text("<iframe></iframe>")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        serve_review_page(site) as url,
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_server,
    ):
        threading.Thread(target=other_server.serve_forever, daemon=True).start()
        page.open_url(f"http://127.0.0.1:{other_server.server_port}/")
        outcomes = page.run_script(
            """return (async (url) => {
              const [address, token] = url.split("#");
              const body = '{"grant": "heart-1", "reader": "x", "number": 1, "label": "yes"}';
              const headers = { Authorization: `Bearer ${token}` };
              const post = (mode) =>
                fetch(`${address}api/answer`, { method: "POST", mode, headers, body });
              const frame = document.querySelector("iframe");
              await new Promise((onload) => Object.assign(frame, { onload, src: url }));
              const outcomes = await Promise.allSettled([post("cors"), post("no-cors")]);
              return outcomes.map(({ status }) => status);
            })(arguments[0])""",
            url,
        )
        other_server.shutdown()
        page.driver.switch_to.frame(0)
        assert not page.driver.find_elements("id", "sign-in")
        page.driver.switch_to.default_content()
    page.errors.clear()  # Firefox reports each refusal as an error.

    assert outcomes == ["rejected", "rejected"]
    assert site.describe_grant()["unread"] == 4

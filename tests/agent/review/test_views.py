"""What the review page shows, at every size and with touch, in Chromium and Firefox."""

import re
from dataclasses import replace

import numpy as np
from selenium.webdriver import ActionChains
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from fedmend.data.views import encode_png
from fedmend_agent.site_directory import SiteDirectory
from tests.support.browsers import VIEWPORTS
from tests.support.pages import configure_review, get_case_heading, press_keys, wait_until_idle
from tests.support.polling import wait_until
from tests.support.review_sites import create_image_site, create_multilabel_site
from tests.support.site_fixtures import OfflineSite, make_review_study, write_rows

CONTROLS = ".choice, #undo, #skip, .tools input, .tools button"
MARKUP = "<img src=x onerror=alert(1)>"


def assert_controls_fit_every_viewport(page, selector=CONTROLS):
    for viewport in VIEWPORTS:
        page.set_viewport(viewport)
        assert (page.list_obscured(selector), page.has_horizontal_overflow()) == ([], False), (
            viewport
        )


def get_image_style(page):
    """Return the image's x and y offsets, scale, brightness and contrast."""
    return page.run_script(
        """const { transform, filter } = document.querySelector("#view img").style;
        const { e, f, a } = new DOMMatrix(transform);
        return [e, f, a, ...(filter.match(/[0-9.]+/g) ?? [1, 1]).map(Number)]"""
    )


def test_record_fits_every_size_and_user_text_stays_text(page, open_review, tmp_path):
    features = {f"measure {index}": 123456789 + index for index in range(8)}
    rows = [{"id": f"a/{n}", "label": "no", "ward": MARKUP, "bed": n} | features for n in (1, 2)]
    data = {"kind": "table", "id": "id", "features": list(features)}
    spec = make_review_study(classes=["no", MARKUP], data=data)
    site = OfflineSite(tmp_path, spec, data_path=write_rows(tmp_path / "rows.csv", rows))
    configure_review(site, columns=["bed", "ward"], link="viewer://open?id={id}&bed={bed}")
    site.offer_grant(2)
    open_review(page, site, MARKUP, show_labels=True)

    assert page.get_texts("#view dd") == [*map(str, features.values()), "1", MARKUP]
    assert page.get_texts("#hints > span") == ["current label: no", f"model's guess: {MARKUP}"]
    assert (page.get_text("body").count(MARKUP), page.find_elements("img")) == (4, [])
    assert page.wait_for_element("#link").get_attribute("href") == "viewer://open?id=a%2F1&bed=1"
    assert_controls_fit_every_viewport(page)
    page.set_viewport("phone")
    assert page.list_obscured("#view dl div:not(:last-child) dd") == []
    wait_until(lambda: page.find_elements(".scroll-cue") or not page.list_obscured("#view dd"))


def test_touch_checks_labels_and_long_report_scrolls_from_its_start(
    open_page, open_review, tmp_path
):
    report = "\n".join(f"Line {number} of the report." for number in range(60))
    site, page = create_multilabel_site(tmp_path, report=report), open_page("phone")
    configure_review(site, columns=["report"])
    open_review(page, site)
    view = page.wait_for_element("#view")
    assert page.get_text(".paragraph dd") == report

    page.tap_element(".scroll-cue")
    assert wait_until(lambda: view.get_property("scrollTop")) > 100
    page.tap_element("[role=checkbox]", "Edema")
    page.tap_element("#save")
    page.wait_for_element("#saved", "Saved case 1: Edema")
    assert (get_case_heading(page), view.get_property("scrollTop")) == ("Case 2", 0)
    assert_controls_fit_every_viewport(page)

    press_keys(page, "ENTER", "1", "2", "3", "2")
    assert page.get_texts("[aria-checked=true] span") == ["Effusion", "Nodule"]
    press_keys(page, "-", "ENTER", "ENTER", "-", "?")
    assert "4 cases of 4 settled, and 2 labels changed" in page.get_text("#summary")
    assert site.get_labels().labels.tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 0], [1, 0, -1]]


def test_image_hides_file_name_and_responds_to_touch_and_mouse(open_page, open_review, tmp_path):
    site, page = create_image_site(tmp_path), open_page("tablet")
    open_review(page, site)
    viewport = page.wait_for_element(".viewport")
    assert page.wait_for_element("#view img").get_property("naturalWidth") == 300
    assert "healthy" not in page.get_text("body")
    page.tap_element("#reveal")
    assert page.get_text("#sample") == "id healthy-1.png"

    def reset_image():
        page.tap_element("button", "Reset")  # Chromium drops a tap that ends a fling.
        return get_image_style(page) == [0, 0, 1, 1, 1]

    for kind in ("touch", "mouse"):
        page.move_pointers(viewport, [(0, 100), (-200, -100)], kind=kind)
        assert get_image_style(page) == [0, 0, 1, 2, 0.5]
        page.move_pointers(viewport, [(0, 0)], kind=kind)
        x, y, *_ = get_image_style(page)
        page.move_pointers(viewport, [(0, 0), (30, -20)], kind=kind)
        assert get_image_style(page) == [x + 30, y - 20, 3, 2, 0.5]
        wait_until(reset_image)
    page.move_pointers(viewport, [(-50, 0), (-100, 0)], [(50, 0), (100, 0)])
    assert get_image_style(page)[2] == 2
    assert_controls_fit_every_viewport(page)

    press_keys(page, "1")
    assert "healthy" not in page.get_text("body")
    assert get_image_style(page) == [0, 0, 1, 1, 1]


def test_unreadable_image_cannot_be_answered_and_shows_no_path(page, open_review, tmp_path):
    site = create_image_site(tmp_path, image_count=4)
    open_review(page, site)
    path = tmp_path / "scans" / "no" / "healthy-4.png"
    content = path.read_bytes()
    path.write_bytes(b"damaged")
    press_keys(page, "1", "1", "1", "2", "?")
    assert "cannot be shown or answered" in page.get_text("#view")
    assert not re.search("healthy|no/", page.driver.page_source)
    assert site.describe_grant()["unread"] == 1

    path.write_bytes(content)
    press_keys(page, "ARROW_RIGHT", "2")
    assert site.get_reviewed_labels()["healthy-4.png"] == "yes"


def test_volume_scrolls_by_key_wheel_and_touch(page, open_review, tmp_path, monkeypatch):
    site = create_image_site(tmp_path)
    slices = [encode_png(np.zeros((1, 100, 100 + index))) for index in range(20)]
    dataset = replace(site.site_directory.load_dataset(site.spec), render_row=lambda _: slices)
    monkeypatch.setattr(SiteDirectory, "load_dataset", lambda *_: dataset)
    open_review(page, site)
    image = page.wait_for_element("#view img")

    def wait_for_slice(index):
        page.wait_for_element("output", f"Slice {index + 1} of 20")
        wait_until(lambda: image.get_property("naturalWidth") == 100 + index)

    wait_for_slice(10)
    press_keys(page, "PAGE_UP", "ARROW_UP", "ARROW_DOWN")
    wait_for_slice(1)
    ActionChains(page.driver).scroll_from_origin(ScrollOrigin(image, 0, 0), 0, 120).perform()
    wait_for_slice(2)
    page.tap_element("[aria-label='Next slice']")
    wait_for_slice(3)
    assert_controls_fit_every_viewport(page)
    press_keys(page, "2")
    assert site.get_reviewed_labels() == {"healthy-1.png": "yes"}


def test_more_classes_than_keys_are_selected_by_search(page, open_review, tmp_path):
    classes = [f"type {number}" for number in range(60, 0, -1)]
    site = OfflineSite(tmp_path, make_review_study(classes=classes))
    site.offer_grant(4)
    open_review(page, site)
    press_keys(page, "ENTER", *"Type 5", "ENTER", *"e 4", "ARROW_DOWN", "ENTER")
    page.set_viewport("phone-landscape")
    page.wait_for_element("#answers .scroll-cue")
    page.tap_element(".choice", "type 10")
    wait_until_idle(page)

    assert site.get_reviewed_labels() == {"001": "type 5", "002": "type 48", "003": "type 10"}

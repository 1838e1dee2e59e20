"""Helpers that serve the review page from a thread, and operate it in a browser."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime

import tomli_w
from sqlalchemy import update

from fedmend_agent.review.api import ReviewApi
from fedmend_agent.review.server import ReviewServer
from fedmend_agent.store.tables import CaseLease
from tests.support.polling import wait_until


@contextmanager
def serve_review_page(site, port=0, **options):
    """Serve the review page of the OfflineSite `site` and yield its URL, with the token.

    `options` are passed to ReviewApi.
    """
    server = ReviewServer(ReviewApi(site.site_directory, site.store, **options), port)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


def configure_review(site, **keys):
    """Replace the site.toml of `site` with one that has `keys` in `[review.STUDY]`."""
    config = {"data": str(site.data_path), "review": {site.spec.name: keys}}
    site.site_directory.config_file.write_text(tomli_w.dumps(config))


def expire_leases(site):
    """Act as if every reader of `site` had been idle for longer than a lease lasts."""
    with site.store.write() as session:
        session.execute(update(CaseLease).values(expires_at=datetime.now(UTC)))


def wait_until_idle(page):
    """Wait until the review page in `page` has finished the reader's last action."""
    wait_until(lambda: not page.run_script("return document.body.ariaBusy"), 60, 0.02)


def press_keys(page, *keys):
    """Press each of `keys` on the review page, and wait for its action."""
    for key in keys:
        page.press_key(key)
        wait_until_idle(page)


def get_case_heading(page):
    wait_until_idle(page)
    return page.get_text("#number")

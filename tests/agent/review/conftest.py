from contextlib import ExitStack

import pytest

from tests.support.pages import serve_review_page, wait_until_idle


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture
def open_review():
    """A function that serves a site's review page, opens it in a Page and returns its URL."""
    with ExitStack() as stack:

        def open_in(page, site, reader="Reader A", **options):
            url = stack.enter_context(serve_review_page(site, reader=reader, **options))
            page.open_url(url)
            wait_until_idle(page)
            return url

        yield open_in

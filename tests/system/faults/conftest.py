from contextlib import ExitStack

import pytest

from tests.support.consortia import Consortium


@pytest.fixture
def make_consortium(tmp_path):
    """A factory of a Consortium that closes with the test. Its logs are shown on failure."""
    with ExitStack() as stack:

        def create_consortium(database_url=None, **settings):
            consortium = stack.enter_context(Consortium(tmp_path, database_url, **settings))
            stack.callback(lambda: print(consortium.format_logs()))
            return consortium

        yield create_consortium


@pytest.fixture
def consortium(make_consortium, database_url):
    """Three enrolled sites, on SQLite and then on Postgres."""
    return make_consortium(database_url).enroll_sites()


@pytest.fixture
def sqlite_consortium(make_consortium):
    """Three enrolled sites on SQLite, for faults that do not involve the database."""
    return make_consortium().enroll_sites()

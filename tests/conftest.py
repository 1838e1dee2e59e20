import os
import uuid
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import HealthCheck, settings
lazy from sqlalchemy import NullPool, create_engine, make_url

lazy from tests.support import browsers

# Tests run side by side and start processes of their own, so each is limited to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that would skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def get_driver():
    """A function that returns a browser's WebDriver by name, and launches it on first use."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(browsers.launch_browser(name)))


@pytest.fixture(params=["chromium", "firefox"])
def open_page(request, get_driver):
    """Run a test in each browser. `open_page(viewport)` returns a new person's Page."""
    if missing_programs := browsers.find_missing_programs(request.param):
        pytest.skip(f"needs {' and '.join(missing_programs)}")
    driver = get_driver(request.param)
    with ExitStack() as stack:
        yield lambda viewport="desktop": stack.enter_context(browsers.open_page(driver, viewport))


@pytest.fixture
def postgres_url():
    """A new, empty database on the server that FEDMEND_TEST_POSTGRES names."""
    if not (admin_url := os.environ.get("FEDMEND_TEST_POSTGRES")):
        pytest.skip("set FEDMEND_TEST_POSTGRES to a Postgres admin's URL")
    name = f"fedmend_test_{uuid.uuid4().hex}"
    admin = create_engine(admin_url, isolation_level="AUTOCOMMIT", poolclass=NullPool)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    yield make_url(admin_url).set(database=name).render_as_string(hide_password=False)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """Run a test on each kind of database in turn."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'coordinator.db'}"

import re
import shlex
import sys
from datetime import UTC, datetime, timedelta

import pytest

from fedmend import terminal
from fedmend_server import clock, service
from fedmend_workbench import cli
from tests.server.harness import CoordinatorHarness


@pytest.fixture
def make_harness(tmp_path, monkeypatch):
    """A factory of harnesses that are not yet started, and are closed after the test."""
    monkeypatch.setattr(service, "TICK_SECONDS", 0.1)
    harnesses = []

    def create_harness(directory_name="state", **settings):
        harnesses.append(CoordinatorHarness(tmp_path / directory_name, **settings))
        return harnesses[-1]

    yield create_harness
    for harness in harnesses:
        harness.close()


@pytest.fixture
def harness(database_url, make_harness):
    """A running coordinator, on SQLite and then on Postgres."""
    return make_harness(database=database_url).start()


@pytest.fixture
def sqlite_harness(make_harness):
    """A running coordinator on its default database, for tests that do not depend on it."""
    return make_harness().start()


@pytest.fixture
def run_command(sqlite_harness, monkeypatch, capsys, tmp_path):
    """Return a function that runs `fedmend` and returns its error or its space-collapsed output."""
    monkeypatch.setenv("FEDMEND_STATE_DIR", str(sqlite_harness.state_dir))
    for name in ("FEDMEND_ACCESS", "FEDMEND_DATABASE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)

    def run_command_line(line):
        monkeypatch.setattr(sys, "argv", ["fedmend", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_info:
            terminal.run_app(cli.app)
        return exit_info.value.code or re.sub(" +", " ", capsys.readouterr().out)

    return run_command_line


@pytest.fixture
def advance_clock(monkeypatch):
    """`advance_clock(harness, days=3)` shifts every coordinator's clock.

    If a harness is given, its study runners are woken to check their deadlines.
    """
    offset = timedelta()
    monkeypatch.setattr(clock, "now", lambda: datetime.now(UTC) + offset)

    def wake_runners(coordinator):
        for runner in coordinator.runners.values():
            runner.wake()

    def add_offset(harness=None, **duration):
        nonlocal offset
        offset += timedelta(**duration)
        if harness:
            harness.call_on_loop(wake_runners)

    return add_offset

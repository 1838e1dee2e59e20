"""Patches that the fork server applies inside a child process, before its command starts."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from sqlalchemy import Engine, event
from sqlalchemy.engine.default import DefaultDialect

from fedmend_agent.work.outbound_log import OutboundLog
from fedmend_agent.work.task_executor import TaskExecutor
from fedmend_server import clock
from fedmend_server.store.database import Database


def hold_replies(hold_directory):
    """Make an agent delay a computed reply while `hold_directory` has a file STAGE-PHASE-ROUND.

    The agent creates STAGE-PHASE-ROUND.reached when it starts to wait.
    """
    execute_task = TaskExecutor.execute_task

    def execute_and_hold(executor, serial, task):
        reply = execute_task(executor, serial, task)
        hold_path = Path(hold_directory, f"{task.stage}-{task.phase}-{task.round}")
        if hold_path.exists():
            hold_path.with_suffix(".reached").touch()
        while hold_path.exists():
            time.sleep(0.05)
        return reply

    TaskExecutor.execute_task = execute_and_hold


def crash_at_commits(crash_log_path):
    """SIGKILL the process just before each commit and, after its restart, just after it.

    A commit is identified by its statements and their text values, without random hexadecimal
    ones. `crash_log_path` lists the crash points already used, so each restart makes progress.
    """
    crash_log_path, statements_by_connection = Path(crash_log_path), {}
    do_commit, record_in_transaction = DefaultDialect.do_commit, OutboundLog.record_in_transaction
    crash_log_path.touch()

    @event.listens_for(Engine, "begin")
    def reset_statements(connection):
        statements_by_connection[connection.connection.dbapi_connection] = []

    @event.listens_for(Engine, "before_cursor_execute")
    def record_statement(connection, _cursor, statement, _parameters, context, _many):
        if match := re.match(r"(INSERT INTO|UPDATE|DELETE FROM) (?!leader)\w+", statement):
            values = (value for row in context.compiled_parameters for value in row.values())
            text = " ".join(value for value in values if isinstance(value, str))
            summary = f"{match[0]} {re.sub('[0-9a-f]{8,}', '', text)}"
            statements_by_connection[connection.connection.dbapi_connection].append(summary)

    def crash_once(timing, statements):
        line = json.dumps([timing, *statements])
        if statements and line not in crash_log_path.read_text().splitlines():
            with crash_log_path.open("a") as file:
                print(line, file=file)
            os.kill(os.getpid(), signal.SIGKILL)

    def commit_with_crashes(dialect, connection):
        statements = statements_by_connection.pop(connection.dbapi_connection, [])
        crash_once("before", statements)
        do_commit(dialect, connection)
        crash_once("after", statements)

    @contextmanager
    def record_with_crashes(outbound_log, record):
        with record_in_transaction(outbound_log, record) as connection:
            yield connection
            crash_once("before", [record.kind, record.detail])
        crash_once("after", [record.kind, record.detail])

    DefaultDialect.do_commit = commit_with_crashes
    OutboundLog.record_in_transaction = record_with_crashes


def shift_clock(minutes):
    """Shift a coordinator's clock by `minutes`, which skews it against every site's clock."""
    get_real_time = clock.now
    clock.now = lambda: get_real_time() + timedelta(minutes=minutes)


def disable_leadership_check(_):
    """Keep a coordinator from detecting a takeover, so that only the epoch blocks its writes."""
    assert hasattr(Database, "confirm_leadership")
    Database.confirm_leadership = lambda database: database.lock.try_acquire()

"""The store's guarantees, on SQLite and Postgres."""

import json
import os
from contextlib import closing
from dataclasses import asdict, replace
from datetime import UTC, datetime

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import NullPool, create_engine, delete, exc, make_url, text, update

from fedmend.errors import ConflictError, InvalidError
from fedmend.selection.base import Situation
from fedmend.study.ledger import Grant, GrantState, Tally
from fedmend.wire.status import UnavailableError
from fedmend_server.domain.events import Event
from fedmend_server.errors import LeadershipLostError, StorageError
from fedmend_server.store import audit_log, schema
from fedmend_server.store.database import Database
from fedmend_server.store.engines import resolve_database_url
from fedmend_server.store.files import ArrayStore
from fedmend_server.store.situations import decode_situation, encode_situation


@pytest.fixture
def open_database(database_url, tmp_path):
    return lambda: closing(Database(resolve_database_url(database_url, tmp_path), tmp_path))


def test_migrated_schema_equals_declared_tables(open_database):
    with open_database() as database:
        database.acquire_leadership()
        with database.begin_transaction() as connection:
            assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_unknown_schema_revision_raises_conflict_error(open_database):
    with open_database() as database:
        database.acquire_leadership()
        with database.begin_transaction() as connection:
            connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
        with pytest.raises(ConflictError, match="from a newer fedmend"):
            database.acquire_leadership()


def test_conflicting_table_of_another_program_rolls_back_migration(open_database):
    with open_database() as database:
        with database.begin_transaction() as connection:
            connection.execute(text("CREATE TABLE grants (amount INTEGER)"))
        with pytest.raises(StorageError, match=r"grants.* already exists"):
            database.acquire_leadership()
        assert database.find_array_store() is None


def test_write_by_previous_leader_raises_leadership_lost_error(open_database):
    with open_database() as old_leader, open_database() as new_leader:
        old_leader.acquire_leadership()
        new_leader.acquire_leadership()
        with pytest.raises(LeadershipLostError), old_leader.begin_write():
            pass
        with new_leader.begin_write() as connection:
            audit_log.append_events(connection, [Event("new", "write")])
        with old_leader.begin_transaction() as connection:
            assert [event.actor for event in audit_log.read_events(connection, limit=9)] == ["new"]


def test_audit_log_records_actors_and_rejects_modification(harness, monkeypatch):
    monkeypatch.setattr("fedmend_server.rpc.operator.MAX_AUDIT_PAGE", 2)
    harness.operator.add_user("otto", "operator")
    harness.connect_sites("a")
    harness.operator.revoke_site("a", "one\n line")
    events = [
        (event.id, event.actor, event.action, event.site, event.detail)
        for event in harness.operator.audit()
    ]
    assert events == [
        (1, "(coordinator)", "user.add", "", "local as operator"),
        (2, "local", "user.add", "", "otto as operator"),
        (3, "local", "site.invite", "a", ""),
        (4, "a", "site.enroll", "a", ""),
        (5, "local", "site.revoke", "a", "one line"),
    ]
    assert harness.list_audit_actions(site="a", after=3) == ["site.enroll", "site.revoke"]

    engine = harness.coordinator.database.engine
    statements = [update(schema.audit_log).values(actor="nobody"), delete(schema.audit_log)]
    if engine.name != "sqlite":
        statements.append(text("TRUNCATE audit"))
    for statement in statements:
        with pytest.raises(exc.DBAPIError, match="append-only"), engine.begin() as connection:
            connection.execute(statement)


@pytest.mark.parametrize("is_committed", [False, True])
def test_retry_after_uncertain_commit_applies_change_once(harness, monkeypatch, is_committed):
    site, _ = harness.run_until_first_grants()
    database, grant = harness.coordinator.database, site.wait_for_grant()
    run_write = database.run_write

    async def fail_once(function):
        monkeypatch.setattr(database, "run_write", run_write)
        if is_committed:
            await run_write(function)
        raise StorageError("the connection broke")

    monkeypatch.setattr(database, "run_write", fail_once)
    with pytest.raises(UnavailableError, match="connection broke"):
        site.report_grant(grant)
    site.report_grant(grant)
    assert harness.get_ledger()[1, "a"] == ("completed", 6, 6)
    assert harness.list_audit_actions().count("grant.completed") == 1


def test_reading_modified_array_file_raises_storage_error(tmp_path):
    array_store = ArrayStore.create_empty(tmp_path / "arrays" / "one")
    name = array_store.write_arrays({"scalar": np.array(3), "strided": np.arange(6.0)[::2]})
    assert {key: array.tolist() for key, array in array_store.read_arrays(name).items()} == {
        "scalar": 3,
        "strided": [0, 2, 4],
    }
    path = array_store.directory / name
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")
    with pytest.raises(StorageError, match="is corrupt"):
        array_store.read_arrays(name)


def test_situation_stores_grants_as_plain_json_without_deadlines():
    deadline = datetime(2030, 1, 1, tzinfo=UTC)
    grant = Grant(1, "a", 6, 2, "reason", GrantState.COMPLETED, 6, Tally(3, 2, 1), deadline)
    row_counts = np.array([40])
    situation = Situation(2, 0, ("a",), row_counts, row_counts, {}, 12, grants=(grant,))
    arrays = encode_situation(situation, None)
    expected_grant = replace(grant, deadline=None)
    assert json.dumps([asdict(expected_grant)]).encode() in arrays["header"].tobytes()
    (decoded_grant,) = decode_situation(arrays).grants
    assert decoded_grant == expected_grant
    assert decoded_grant.state is GrantState.COMPLETED


@pytest.mark.parametrize("url", ["mysql://host/db", "sqlite://", "sqlite:///:memory:", "my.db"])
def test_unsupported_database_url_raises_invalid_error(url, tmp_path):
    with pytest.raises(InvalidError, match="must be postgresql://"):
        resolve_database_url(url, tmp_path)


def test_database_string_hides_password(tmp_path):
    url = resolve_database_url("postgres://me:secret@127.0.0.1/db?password=secret", tmp_path)
    with closing(Database(url, tmp_path)) as database:
        assert str(database) == "postgresql+psycopg://me:***@127.0.0.1/db"


def test_situation_round_trips_with_its_groups_of_arrays(tmp_path):
    counts = np.array([30, 40])
    situation = Situation(
        *(1, 7, ("a", "b"), counts, counts, {"loss": np.array([0.5, 1.5])}, 10),
        classes=("no", "yes"),
        noise_stds={"loss": np.array([0.1, 0.2])},
    )
    array_store = ArrayStore.create_empty(tmp_path / "arrays")
    file_name = array_store.write_arrays(encode_situation(situation, None))
    decoded = decode_situation(array_store.read_arrays(file_name))
    np.testing.assert_equal(vars(decoded), vars(situation))
    assert decoded.classes == situation.classes


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_database_must_be_able_to_store_all_text(make_harness, postgres_url, encoding):
    name = make_url(postgres_url).database
    admin_url = os.environ["FEDMEND_TEST_POSTGRES"]
    admin = create_engine(admin_url, isolation_level="AUTOCOMMIT", poolclass=NullPool)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"DROP DATABASE {name}")
        connection.exec_driver_sql(
            f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
        )
    harness = make_harness(database=postgres_url)
    if encoding == "LATIN1":
        with pytest.raises(InvalidError, match="encoding is LATIN1"):
            harness.start()
        return
    harness.start().run_until_first_grants(classes=["ε", "肺", "c"])
    harness.operator.cancel("study", "Łódź")
    assert "肺" in harness.restart().operator.study("study").definition
    assert "Łódź" in [event.detail for event in harness.operator.audit()]

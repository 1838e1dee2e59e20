import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from fedmend.errors import ConflictError, FedmendError
from fedmend_agent.store import Store, outbound, privacy, runs, sources


def test_migrations_match_orm_tables(tmp_path):
    with Store(tmp_path / "agent.db") as store, store.read() as session:
        context = MigrationContext.configure(session.connection())
        assert privacy.AgentTable is runs.AgentTable is sources.AgentTable is outbound.AgentTable
        assert compare_metadata(context, outbound.AgentTable.metadata) == []


def test_database_files_are_readable_only_by_owner(tmp_path):
    with Store(tmp_path / "agent.db"):
        assert {
            path.stat().st_mode & 0o777
            for path in tmp_path.glob("agent.db*")
            if path.suffix != ".lock"
        } == {0o600}


def test_newer_schema_revision_raises_conflict_error(tmp_path):
    Store(tmp_path / "agent.db").close()
    with closing(sqlite3.connect(tmp_path / "agent.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")

    with pytest.raises(ConflictError, match="newer fedmend"):
        Store(tmp_path / "agent.db")


def test_corrupt_database_raises_error_and_is_not_modified(tmp_path):
    path = tmp_path / "agent.db"
    path.write_text("not a database, " * 100)

    with pytest.raises(FedmendError, match=r"cannot use .*agent\.db"):
        Store(path)
    assert path.read_text() == "not a database, " * 100

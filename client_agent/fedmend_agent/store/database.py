"""Opens and migrates agent.db, which the agent, the review page and commands use concurrently."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from sqlalchemy import URL, create_engine, event, inspect, text
from sqlalchemy.exc import DatabaseError, IntegrityError
from sqlalchemy.orm import Session
lazy from filelock import FileLock

from fedmend.errors import ConflictError, FedmendError
from fedmend.names import normalize_name
from fedmend.sql import UnknownRevisionError, upgrade_schema

REVISION = "0002"
"""The latest migration. A database at this revision opens without importing Alembic."""
BUSY_TIMEOUT_SECONDS = 120
"""How long a transaction waits for another connection's write lock."""


class Store:
    """The site's SQLite database. Thread-safe. A database failure raises FedmendError."""

    def __init__(self, path: Path) -> None:
        """Open `path`, creating or migrating it. Raises ConflictError if its schema is newer."""
        self.path = path
        url = URL.create("sqlite", database=str(path))
        self._engine = create_engine(
            url,
            connect_args={"timeout": BUSY_TIMEOUT_SECONDS, "isolation_level": None},
            hide_parameters=True,  # They contain sample ids, and errors are logged.
        )
        event.listen(self._engine, "connect", _configure_connection)
        if not path.exists() or self._get_revision() != REVISION:
            self._migrate_schema()

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Yield a session on a consistent snapshot. It does not block writers."""
        with self._begin_transaction("BEGIN") as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Yield a session that commits durably when the block ends, or rolls back on an error.

        The write lock is taken first, so no other writer can change what the block reads.
        """
        with self._begin_transaction("BEGIN IMMEDIATE") as session:
            yield session
            session.commit()

    def close(self) -> None:
        """Close the pooled connections."""
        self._engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _begin_transaction(self, begin_statement: str) -> Iterator[Session]:
        try:
            with Session(self._engine, expire_on_commit=False) as session:
                session.connection().exec_driver_sql(begin_statement)
                yield session
        except IntegrityError:
            raise
        except DatabaseError as error:
            raise FedmendError(f"cannot use {self.path}: {error.orig}") from None

    def _get_revision(self) -> str | None:
        with self.read() as session:
            if not inspect(session.connection()).has_table("alembic_version"):
                return None
            revision: str | None = session.scalar(text("SELECT version_num FROM alembic_version"))
            return revision

    def _migrate_schema(self) -> None:
        # SQLite ignores the busy timeout when it changes the journal mode, hence the file lock.
        with FileLock(f"{self.path}.lock"):
            self.path.touch(mode=0o600)
            with self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            try:
                with self.write() as session:
                    upgrade_schema(session.connection(), "fedmend_agent.store:migrations")
            except UnknownRevisionError:
                raise ConflictError(
                    f"{self.path} was written by a newer fedmend; upgrade this one"
                ) from None


def get_driver_connection(session: Session) -> sqlite3.Connection:
    """Return the connection behind `session`, to run plain SQL in the same transaction."""
    connection = session.connection().connection.driver_connection
    assert isinstance(connection, sqlite3.Connection)
    return connection


def _configure_connection(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA synchronous = FULL")
    connection.create_function("normalize_name", 1, normalize_name, deterministic=True)

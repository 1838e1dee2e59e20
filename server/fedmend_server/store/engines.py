"""SQLAlchemy engines for SQLite and Postgres, configured to give the same guarantees."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from fedmend.errors import InvalidError
from fedmend_server.errors import StorageError

LEASE_SECONDS = 8
"""How long Postgres lets an unresponsive coordinator hold its lock or an open transaction."""


def resolve_database_url(url_text: str | None, state_dir: Path) -> URL:
    """Parse `url_text`. If it is empty, return the URL of the SQLite file in `state_dir`.

    Raises InvalidError unless it is a Postgres URL or the URL of a SQLite file.
    """
    if not url_text:
        return URL.create("sqlite", database=str(state_dir / "fedmend.db"))
    try:
        url = make_url(url_text)
    except exc.ArgumentError, ValueError:
        url = URL.create("unreadable")
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    # The value is not quoted, because it may contain a password.
    raise InvalidError("the database must be postgresql://USER@HOST/NAME or sqlite:///FILE")


def create_database_engine(url: URL) -> Engine:
    """Return an engine for a `url` from `resolve_database_url`."""
    if url.drivername == "sqlite":
        return _create_sqlite_engine(url)
    return _create_postgres_engine(url)


def check_encoding(engine: Engine) -> None:
    """Raise InvalidError if the database of `engine` cannot store every Unicode character."""
    if engine.name == "postgresql":
        with translate_database_errors(), engine.connect() as connection:
            encoding = connection.exec_driver_sql("SHOW server_encoding").scalar_one()
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise InvalidError(
                f"the database's encoding is {encoding}, which cannot store all text; "
                "create it with `createdb --encoding UTF8 --template template0`"
            )


def _create_sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": 30}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure_connection(connection: sqlite3.Connection, _: object) -> None:
        # sqlite3 opens no transaction for a read or a migration, so `begin_transaction` does.
        connection.isolation_level = None
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin_transaction(connection: Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def _create_postgres_engine(url: URL) -> Engine:
    url_options = url.query.get("options", "")
    arguments = {
        "client_encoding": "utf8",  # A SQL_ASCII database would otherwise return bytes.
        "connect_timeout": 5,
        "tcp_user_timeout": LEASE_SECONDS * 1000,
        "keepalives_idle": LEASE_SECONDS,
        "options": f"{url_options} -c idle_in_transaction_session_timeout={LEASE_SECONDS}s",
    }
    try:
        return create_engine(url, connect_args=arguments, pool_pre_ping=True, hide_parameters=True)
    except ModuleNotFoundError:
        raise InvalidError("Postgres needs a driver: pip install 'psycopg[binary]'") from None


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Raise StorageError for an outage, a full disk, corruption or a missing privilege."""
    try:
        yield
    except exc.IntegrityError, exc.DataError:
        raise  # These indicate a bug in fedmend.
    except exc.DBAPIError as error:
        cause = str(error.orig).partition("\n")[0]
        raise StorageError(f"the database failed: {cause}") from error

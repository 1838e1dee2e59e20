"""SQLAlchemy and Alembic helpers shared by the coordinator's and the agent's stores."""

from datetime import UTC, datetime

from sqlalchemy import Connection, DateTime, Dialect, TypeDecorator
lazy from alembic import command
lazy from alembic.config import Config
lazy from alembic.util import CommandError

from fedmend.errors import ConflictError


class UnknownRevisionError(ConflictError):
    """The database is at a schema revision that this release has no migration for."""


class UtcDateTime(TypeDecorator[datetime]):
    """A column type that stores naive UTC and returns timezone-aware UTC.

    SQLite does not store a time zone, so none is passed to any database.
    """

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def upgrade_schema(connection: Connection, script_location: str, revision: str = "head") -> None:
    """Run Alembic migrations up to `revision`, inside the open transaction of `connection`.

    `script_location` is "package:directory". Its `env.py` reads the connection from
    `context.config.attributes["connection"]`. Raises UnknownRevisionError if it has no migration
    for `revision` or for the database's current revision.
    """
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", script_location)
    try:
        command.upgrade(config, revision)
    except CommandError as error:
        raise UnknownRevisionError(str(error)) from None

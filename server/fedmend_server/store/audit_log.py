"""The append-only audit log. An event is written in the same transaction as its change."""

from collections.abc import Sequence
from dataclasses import asdict

from sqlalchemy import Connection, func, insert, select

from fedmend_server.domain.events import Event
from fedmend_server.store.schema import audit_log


def append_events(connection: Connection, events: Sequence[Event]) -> None:
    """Insert `events` with consecutive ids."""
    if events:
        next_id = (connection.scalar(select(func.max(audit_log.c.id))) or 0) + 1
        rows = [asdict(event) | {"id": event_id} for event_id, event in enumerate(events, next_id)]
        connection.execute(insert(audit_log), rows)


def read_events(
    connection: Connection, *, after: int = 0, limit: int, study: str = "", site: str = ""
) -> list[Event]:
    """Return the first `limit` events with an id above `after`, filtered by `study` and `site`."""
    query = select(audit_log).where(audit_log.c.id > after).order_by(audit_log.c.id).limit(limit)
    if study:
        query = query.where(audit_log.c.study == study)
    if site:
        query = query.where(audit_log.c.site == site)
    return [Event(**row) for row in connection.execute(query).mappings()]

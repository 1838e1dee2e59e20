"""An in-memory cache of stored state. It cannot become stale, since only the leader writes."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from sqlalchemy import Connection

from fedmend_server.domain.events import Event
from fedmend_server.limits import MAX_SITE_EVENTS, RateLimiter
from fedmend_server.store import audit_log
from fedmend_server.store.database import Database

type Rule[T] = Callable[[T], tuple[T, Sequence[Event]]]
"""Maps the current value to the next value and its audit log events. Raises to reject a change."""

log = logging.getLogger("fedmend.audit")


class WriteThroughCache[T](ABC):
    """Holds an immutable `value`, which is replaced only after its successor is committed."""

    def __init__(self, database: Database, value: T) -> None:
        self.value = value
        self.is_uncertain = False
        """A write failed but may have committed, so `value` is reloaded before the next change."""
        self._database = database
        self._lock = asyncio.Lock()
        self._site_event_limiter = RateLimiter(MAX_SITE_EVENTS, "changes by this site")

    @abstractmethod
    def _load_value(self, connection: Connection) -> T:
        """Read the committed value."""

    @abstractmethod
    def _save_value(self, connection: Connection, old: T, new: T) -> None:
        """Write the difference between `old` and `new`."""

    def _set_value(self, new: T) -> None:
        """Cache the committed value `new`. Subclasses override this to react to changes."""
        self.value = new

    async def apply_rule(self, rule: Rule[T]) -> T:
        """Apply `rule` to the current value, commit the result with its events, and return it.

        Rules are applied one at a time. Nothing is written if `rule` returns the same object.
        """
        # Shielded, so that a cancelled caller cannot separate the commit from the cache update.
        return await asyncio.shield(self._commit_rule(rule))

    async def reload_if_uncertain(self) -> None:
        """Reload `value` from the database if the last write failed."""
        if self.is_uncertain:
            await self.apply_rule(lambda value: (value, ()))

    async def _commit_rule(self, rule: Rule[T]) -> T:
        async with self._lock:
            if self.is_uncertain:
                # Read in a write transaction, which waits for the failed one if it is still open.
                self._set_value(await self._database.run_write(self._load_value))
                self.is_uncertain = False
            old = self.value
            new, events = rule(old)
            if new is old:
                return old
            for site in (event.site for event in events if event.actor == event.site):
                self._site_event_limiter.check_limit(site)
                self._site_event_limiter.record_event(site)

            def save_change(connection: Connection) -> None:
                self._save_value(connection, old, new)
                audit_log.append_events(connection, events)

            try:
                await self._database.run_write(save_change)
            except Exception:
                self.is_uncertain = True
                raise
            self._set_value(new)
            for event in events:
                log.info(event.action, extra={"fields": event.get_nonempty_fields()})
            return new

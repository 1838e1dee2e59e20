"""The sites' open streams. This state is in memory only, and is rebuilt as sites reconnect."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

from fedmend.errors import FedmendError, LimitError
from fedmend_server import clock
from fedmend_server.limits import MAX_STREAMS_PER_SITE

# Streams are woken in batches, so that other calls do not queue behind 1,000 tasks in gRPC.
_WAKE_BATCH_SIZE = 8
_WAKE_INTERVAL_SECONDS = 0.002

log = logging.getLogger(__name__)


@dataclass(eq=False)
class StreamSession:
    """One open stream of a site."""

    site: str
    wake_event: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when there may be new messages to send."""
    close_reason: asyncio.Future[FedmendError] = field(default_factory=asyncio.Future)
    """Resolves to the error for the site when the coordinator closes the stream."""
    warning: str = ""
    """A message for the site's log that has yet to be sent."""


class ConnectionRegistry:
    """The open streams by site. `site in registry` and `len(registry)` refer to online sites."""

    def __init__(self) -> None:
        self._sessions: dict[str, list[StreamSession]] = {}
        self._wake_queue: dict[StreamSession, None] = {}  # An ordered set.
        self.last_seen: dict[str, datetime] = {}
        """When each site's last stream closed, since this coordinator started."""

    def __contains__(self, site: str) -> bool:
        return site in self._sessions

    def __len__(self) -> int:
        return len(self._sessions)

    @contextmanager
    def open_session(self, site: str) -> Iterator[StreamSession]:
        """Register a stream of `site`. Raises LimitError above MAX_STREAMS_PER_SITE."""
        sessions = self._sessions.setdefault(site, [])
        if len(sessions) >= MAX_STREAMS_PER_SITE:
            raise LimitError(f"{site} has {len(sessions)} streams open, which is the limit")
        session = StreamSession(site)
        sessions.append(session)
        if len(sessions) == 1:
            log.info("site.online", extra={"fields": {"site": site}})
        try:
            yield session
        finally:
            sessions.remove(session)
            if not sessions:
                del self._sessions[site]
                self.last_seen[site] = clock.now()
                log.info("site.offline", extra={"fields": {"site": site}})

    def notify_sites(self, sites: Iterable[str] | None = None) -> None:
        """Wake the streams of `sites`, or of all sites if None, to send pending messages."""
        is_batch_scheduled = bool(self._wake_queue)
        self._wake_queue.update(dict.fromkeys(self._iterate_sessions(sites)))
        if not is_batch_scheduled:
            self._wake_next_batch()

    def warn_site(self, site: str, warning: str) -> None:
        """Send `warning` on the open streams of `site`."""
        for session in self._iterate_sessions([site]):
            session.warning = warning
            session.wake_event.set()

    def close_streams(self, reason: FedmendError, sites: Iterable[str] | None = None) -> None:
        """Close the streams of `sites`, or of all sites if None, with the error `reason`."""
        for session in self._iterate_sessions(sites):
            if not session.close_reason.done():
                session.close_reason.set_result(reason)

    def _wake_next_batch(self) -> None:
        for session in list(islice(self._wake_queue, _WAKE_BATCH_SIZE)):
            del self._wake_queue[session]
            session.wake_event.set()
        if self._wake_queue:
            asyncio.get_running_loop().call_later(_WAKE_INTERVAL_SECONDS, self._wake_next_batch)

    def _iterate_sessions(self, sites: Iterable[str] | None) -> Iterator[StreamSession]:
        for site in self._sessions if sites is None else sites:
            yield from self._sessions.get(site, ())

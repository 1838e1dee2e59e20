"""The state and small utilities that the agent's per-study loops share."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field

from fedmend.errors import FedmendError
from fedmend.terminal import escape_control_characters
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.work.extensions import Extensions
from fedmend_agent.work.outbound_log import OutboundLog
from fedmend_agent.work.reply_archive import ReplyArchive

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentContext:
    """The resources of one running agent."""

    site_name: str
    site_directory: SiteDirectory
    store: Store
    outbound_log: OutboundLog
    reply_archive: ReplyArchive
    extensions: Extensions
    restore_id: bytes
    """Changes when the site's directory is copied or restored."""


@dataclass
class DeduplicatingLogger:
    """Logs errors as warnings that start with `prefix`, suppressing consecutive repeats."""

    prefix: str
    _last_error: str | None = field(default=None, init=False)

    def log_error(self, error: Exception) -> None:
        """Log `error` unless it repeats the last one. An unexpected type gets a traceback."""
        if repr(error) != self._last_error:
            self._last_error = repr(error)
            is_bug = not isinstance(error, FedmendError | OSError)
            text = "\n  ".join(map(escape_control_characters, str(error).splitlines()))
            log.warning("%s: %s", self.prefix, text, exc_info=error if is_bug else None)

    def reset(self) -> None:
        """Forget the last error, so that it is logged if it recurs after a success."""
        self._last_error = None


@dataclass(frozen=True)
class WakeEvent:
    """An auto-reset asyncio event for one waiting loop."""

    _event: asyncio.Event = field(default_factory=asyncio.Event)

    def set(self) -> None:
        """End the current wait, or the next one if the loop is not waiting."""
        self._event.set()

    async def wait(self, timeout_seconds: float | None = None) -> None:
        """Return once the event is set or `timeout_seconds` have passed, and clear the event."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._event.wait()
        self._event.clear()

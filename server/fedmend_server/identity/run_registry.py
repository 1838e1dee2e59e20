"""Detection of a second copy, or an old backup, of a site's directory.

Each agent process has a random run id, and its directory records every run with the last log
position. A directory that lacks part of the site's last run is therefore not the current one.
"""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NoReturn

from sqlalchemy import Connection

from fedmend.errors import ConflictError, InvalidError
from fedmend.wire.runs import RUN_ID_KEY, RUN_ID_PATTERN
from fedmend_server import clock
from fedmend_server.domain.accounts import AgentRun
from fedmend_server.domain.events import COORDINATOR_ACTOR, Event
from fedmend_server.limits import MAX_SITE_EVENTS, RateLimiter
from fedmend_server.store import audit_log
from fedmend_server.store.agent_runs import load_runs, save_runs
from fedmend_server.store.database import Database

SECOND_AGENT_CAUSE = "a second agent was refused; stop the one in a copy of the site's directory"
OUTDATED_DIRECTORY_CAUSE = (
    "an agent was refused because its directory is a copy, an old backup or new; "
    "if the current directory is lost, run `client_agent recover` there"
)
_REFUSAL_LIFETIME = timedelta(days=1)
"""How long a refusal is shown after the refused agent's last attempt."""


@dataclass(frozen=True)
class _Refusal:
    run_id: str
    cause: str
    at: datetime


class RunRegistry:
    """The last run of each site. Changes are made in memory, and stored by `save_changes`.

    A crash can therefore lose the last second, which makes a check more lenient but never wrong.
    """

    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self._runs = load_runs(connection)
        self._unsaved_sites: set[str] = set()
        self._unsaved_events: list[Event] = []
        self._refusals: dict[str, _Refusal] = {}
        self._event_limiter = RateLimiter(MAX_SITE_EVENTS, "refusals and recoveries of this site")

    def get_last_run(self, site: str) -> AgentRun | None:
        """Return the run of `site` that was admitted last, or None."""
        return self._runs.get(site)

    def get_refusal_cause(self, site: str) -> str:
        """Return why an agent of `site` was refused recently, or an empty string."""
        refusal = self._refusals.get(site)
        return refusal.cause if refusal and clock.now() - refusal.at < _REFUSAL_LIFETIME else ""

    def list_refused_sites(self) -> list[str]:
        """Return the sites that have a refusal cause, in name order."""
        return sorted(filter(self.get_refusal_cause, self._refusals))

    def admit_run(self, site: str, run_id: str, previous_run_id: str, *, is_online: bool) -> None:
        """Make `run_id` the last run of `site`, or raise ConflictError.

        Args:
            site: The site's name.
            run_id: The agent's run. It may be empty if the site has never sent one.
            previous_run_id: The last run, if the agent's directory has all of it.
            is_online: Whether the site already has a stream open.
        """
        if run_id and not re.fullmatch(RUN_ID_PATTERN, run_id):
            raise InvalidError(f"`{RUN_ID_KEY}` must be 32 hex digits, got {run_id[:80]!r}")
        last_run = self._runs.get(site)
        if run_id == (last_run.id if last_run else ""):
            return
        if last_run and is_online:
            self._refuse_run(site, run_id, SECOND_AGENT_CAUSE)
        if last_run and not (run_id and previous_run_id == last_run.id):
            self._refuse_run(site, run_id, OUTDATED_DIRECTORY_CAUSE)
        self._set_run(site, AgentRun(run_id, 0))
        if (refusal := self._refusals.get(site)) and refusal.run_id == run_id:
            del self._refusals[site]  # The other stream was this agent's own, before a power cut.

    def record_position(self, site: str, log_position: int) -> None:
        """Raise the position of the last run of `site` to `log_position`."""
        if (run := self._runs.get(site)) and log_position > run.log_position:
            self._set_run(site, replace(run, log_position=log_position))

    async def record_recovery(self, site: str) -> None:
        """Log that `site` is replacing its directory, which ends any refusal."""
        detail = "its directory was lost, or replaced by an old backup"
        self._add_event(Event(site, "site.recover", site=site, detail=detail))
        self._refusals.pop(site, None)
        await self.save_changes()

    async def save_changes(self) -> None:
        """Store the changed runs and their events. After a failure, the next call does."""
        runs = {site: self._runs[site] for site in self._unsaved_sites}
        events = self._unsaved_events
        if not runs and not events:
            return
        self._unsaved_sites, self._unsaved_events = set(), []

        def write_changes(connection: Connection) -> None:
            save_runs(connection, runs)
            audit_log.append_events(connection, events)

        try:
            await self._database.run_write(write_changes)
        except BaseException:
            self._unsaved_sites.update(runs)
            self._unsaved_events[:0] = events
            raise

    def _set_run(self, site: str, run: AgentRun) -> None:
        self._runs[site] = run
        self._unsaved_sites.add(site)

    def _refuse_run(self, site: str, run_id: str, cause: str) -> NoReturn:
        if self.get_refusal_cause(site) != cause:
            self._add_event(Event(COORDINATOR_ACTOR, "site.refuse", site=site, detail=cause))
        self._refusals[site] = _Refusal(run_id, cause, clock.now())
        raise ConflictError(f"{site}: {cause}")

    def _add_event(self, event: Event) -> None:
        self._event_limiter.check_limit(event.site)
        self._event_limiter.record_event(event.site)
        self._unsaved_events.append(event)

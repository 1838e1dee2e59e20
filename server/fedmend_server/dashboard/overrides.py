"""Operators' changes to a selector's grants. The audit log holds who made each, and why."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from sqlalchemy import Connection, select

from fedmend.errors import FedmendError
from fedmend.study.ledger import GrantState
from fedmend_server.domain.events import COORDINATOR_ACTOR
from fedmend_server.domain.study import Study
from fedmend_server.store.database import Database
from fedmend_server.store.schema import audit_log

_READ_TIMEOUT_SECONDS = 5
_DETAIL_PATTERN = re.compile(
    r"stage (?P<stage>\d+): (?P<old>\d+)(?: -> (?P<new>\d+))? reviews(?:, \d+ done)?"
    r"(?:: (?P<reason>.*))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Override:
    """A change by `actor` to the reviews of `site` in `stage`."""

    stage: int
    site: str
    old_count: int
    new_count: int | None
    """None if the grant was cancelled."""
    actor: str
    at: datetime
    reason: str
    """It may name other sites, so it must not appear in a site's statement."""


type OverridesByGrant = dict[tuple[int, str], list[Override]]
"""By (stage, site), oldest first."""


async def load_overrides(database: Database, study: Study) -> OverridesByGrant:
    """Return the overrides in `study`, or none while `database` cannot be read."""
    if _has_changed_grants(study):
        with suppress(FedmendError, TimeoutError):
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                return await database.run_read(partial(_read_overrides, study=study))
    return {}


def list_stage_overrides(overrides: OverridesByGrant, stage: int) -> list[Override]:
    """Return the `overrides` of `stage`."""
    return [*items for (item_stage, _), items in overrides.items() if item_stage == stage]


def _has_changed_grants(study: Study) -> bool:
    """Return whether the ledger differs from the selections, so that most pages need no query."""
    selections = (result.selection for result in study.results if result.selection)
    selected = {(grant.key, grant.reviews) for item in selections for grant in item.grants}
    grants = study.ledger.grants
    is_any_cancelled = any(grant.state is GrantState.CANCELLED for grant in grants)
    return is_any_cancelled or selected != {(grant.key, grant.reviews) for grant in grants}


def _read_overrides(connection: Connection, study: Study) -> OverridesByGrant:
    events = audit_log.c
    query = select(audit_log).where(
        events.action.in_(("grant.override", "grant.cancelled")),
        events.actor != COORDINATOR_ACTOR,
        events.study == study.spec.name,
        events.at >= study.created_at,  # A cancelled study may have had the same name.
    )
    if study.cancelled_at:
        query = query.where(events.at <= study.cancelled_at)
    overrides: OverridesByGrant = {}
    for event in connection.execute(query.order_by(events.id)):
        if match := _DETAIL_PATTERN.fullmatch(event.detail):
            stage, new_count = int(match["stage"]), int(match["new"]) if match["new"] else None
            counts, reason = (int(match["old"]), new_count), match["reason"] or ""
            override = Override(stage, event.site, *counts, event.actor, event.at, reason)
            overrides.setdefault((stage, event.site), []).append(override)
    return overrides

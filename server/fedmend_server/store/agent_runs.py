"""Persistence of each site's last agent run."""

from collections.abc import Mapping
from dataclasses import asdict

from sqlalchemy import Connection, delete, insert, select

from fedmend_server.domain.accounts import AgentRun
from fedmend_server.store.schema import agent_runs


def load_runs(connection: Connection) -> dict[str, AgentRun]:
    """Return the stored runs by site."""
    rows = connection.execute(select(agent_runs))
    return {row.site: AgentRun(row.id, row.log_position) for row in rows}


def save_runs(connection: Connection, runs: Mapping[str, AgentRun]) -> None:
    """Store `runs`, replacing the earlier run of each of their sites."""
    if runs:
        connection.execute(delete(agent_runs).where(agent_runs.c.site.in_(runs)))
        rows = [asdict(run) | {"site": site} for site, run in runs.items()]
        connection.execute(insert(agent_runs), rows)

"""Recognizes a copy or an old backup of the site's directory.

Each run of the agent has a random id. The coordinator remembers the last run, and how far its
outbound log got, so a directory that lacks either is out of date. The file system gives a second
sign, which needs no trust in the coordinator but does not say whether anything is missing.
"""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import ScalarSelect, func, select, update
from sqlalchemy.orm import Session

from fedmend.v1.site_pb2 import AgentRun
from fedmend_agent.store import Store
from fedmend_agent.store.outbound import SentMessage
from fedmend_agent.store.runs import StoredRun


@dataclass(frozen=True)
class Run:
    """The agent's current run."""

    id: str
    is_copy: bool
    """Whether the directory has been copied or restored since the previous run."""
    restore_id: bytes
    """Changes with every copy, restore or recovery of the directory."""


def read_copy_id(database_path: Path) -> bytes:
    """Return a value that changes when the database or its directory is copied or restored.

    File systems reuse inodes, but no copy can keep the change time of a file that is never written.
    """
    marker_path = database_path.with_suffix(".created")
    if not marker_path.exists():
        marker_path.touch(0o600)
    return b"%d-%d" % (database_path.stat().st_ino, marker_path.stat().st_ctime_ns)


def begin_run(store: Store) -> Run:
    """Record a new run. The caller holds the directory's lock."""
    run_id = secrets.token_hex(16)
    with store.write() as session:
        is_copy = _is_copy(store, session)
        _add_run(store, session, run_id, end_position=None, is_restore=is_copy)
        restored_at = _get_last_restore_time(session)
    return Run(run_id, is_copy, str(restored_at).encode())


def adopt_run(store: Store, last_run: AgentRun) -> None:
    """Record that the directory has been brought up to date with `last_run`."""
    with store.write() as session:
        _add_run(store, session, last_run.id, end_position=last_run.log_position, is_restore=True)


def contains_run(store: Store, last_run: AgentRun) -> bool:
    """Return whether the directory holds all that the coordinator has seen of `last_run`."""
    end_position = func.coalesce(StoredRun.end_position, _select_log_position())
    query = select(StoredRun).where(
        StoredRun.id == last_run.id, end_position >= last_run.log_position
    )
    with store.read() as session:
        return session.scalar(query.limit(1)) is not None


def find_restore_time(store: Store) -> datetime | None:
    """Return when the directory was last found to be copied or restored, which may be now."""
    with store.read() as session:
        return datetime.now(UTC) if _is_copy(store, session) else _get_last_restore_time(session)


def _is_copy(store: Store, session: Session) -> bool:
    stored_id = session.scalar(select(StoredRun.copy_id).order_by(StoredRun.number.desc()).limit(1))
    return stored_id is not None and stored_id != read_copy_id(store.path)


def _get_last_restore_time(session: Session) -> datetime | None:
    query = select(StoredRun.recorded_at).filter_by(is_restore=True)
    return session.scalar(query.order_by(StoredRun.number.desc()).limit(1))


def _add_run(
    store: Store, session: Session, run_id: str, *, end_position: int | None, is_restore: bool
) -> None:
    unfinished_runs = update(StoredRun).filter_by(end_position=None)
    session.execute(unfinished_runs.values(end_position=_select_log_position()))
    session.add(
        StoredRun(
            id=run_id,
            recorded_at=datetime.now(UTC),
            copy_id=read_copy_id(store.path),
            end_position=end_position,
            is_restore=is_restore,
        )
    )


def _select_log_position() -> ScalarSelect[int]:
    return select(func.coalesce(func.max(SentMessage.id), 0)).scalar_subquery()

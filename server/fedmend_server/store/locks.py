"""The lock that allows one coordinator at a time to use a database.

Both implementations are released when the process exits, even by a crash. Postgres also releases
the lock of an unresponsive holder; if that holder resumes, the epoch in `database.py` blocks its
writes.
"""

from contextlib import suppress
from pathlib import Path
from typing import Protocol

from filelock import FileLock, Timeout
from sqlalchemy import Connection, Engine, exc, func, select

from fedmend_server.store.engines import LEASE_SECONDS, translate_database_errors

_ADVISORY_KEY = int.from_bytes(b"fedmend")


class LeaderLock(Protocol):
    """A non-blocking lock that is exclusive across processes."""

    def try_acquire(self) -> bool:
        """Acquire or renew the lock. Return False if another coordinator holds it."""

    def release(self) -> None:
        """Release the lock if it is held."""


def create_leader_lock(engine: Engine) -> LeaderLock:
    """Return a file lock for a SQLite `engine`, or an advisory lock for a Postgres one."""
    if engine.name == "sqlite":
        return _FileLock(Path(str(engine.url.database)).resolve())
    return _AdvisoryLock(engine)


class _FileLock:
    def __init__(self, database_path: Path) -> None:
        self._lock = FileLock(f"{database_path}.lock", blocking=False, thread_local=False)

    def try_acquire(self) -> bool:
        with suppress(Timeout):
            if not self._lock.is_locked:
                self._lock.acquire()
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release()


class _AdvisoryLock:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine.execution_options(isolation_level="AUTOCOMMIT")
        self._session: Connection | None = None

    def try_acquire(self) -> bool:
        if self._session is not None:
            with suppress(exc.DBAPIError):
                self._session.execute(select(1))  # Any query resets the idle timeout.
                return True
            self.release()
        with translate_database_errors():
            self._session = self._engine.connect()
            is_acquired = False
            try:
                self._session.exec_driver_sql(f"SET idle_session_timeout = '{LEASE_SECONDS}s'")
                lock_query = select(func.pg_try_advisory_lock(_ADVISORY_KEY))
                is_acquired = bool(self._session.scalar(lock_query))
            finally:
                if not is_acquired:
                    self.release()
        return is_acquired

    def release(self) -> None:
        if self._session is not None:
            # `close` alone would return the session to the pool while it still holds the lock.
            self._session.invalidate()
            self._session.close()
            self._session = None

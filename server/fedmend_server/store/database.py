"""Database access, with the same guarantees on SQLite and Postgres.

- A write is one transaction, durable when `run_write` returns. A failed write may have committed.
- Writes run one at a time, in the order of submission.
- Only the coordinator that last called `acquire_leadership` can write.
"""

import asyncio
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, insert, inspect, select, update

from fedmend.access import ACCESS_FILE
from fedmend.errors import ConflictError
from fedmend.sql import UnknownRevisionError, upgrade_schema
from fedmend_server.errors import LeadershipLostError
from fedmend_server.store.engines import (
    check_encoding,
    create_database_engine,
    translate_database_errors,
)
from fedmend_server.store.files import ArrayStore
from fedmend_server.store.locks import create_leader_lock
from fedmend_server.store.schema import leader


def migrate_database(connection: Connection, revision: str = "head") -> None:
    """Upgrade the schema to `revision`. Raises ConflictError if a revision is unknown."""
    try:
        upgrade_schema(connection, "fedmend_server.store:migrations", revision)
    except UnknownRevisionError as error:
        raise ConflictError(
            f"the database is from a newer fedmend, or from another program ({error}); "
            "upgrade fedmend, or name another database"
        ) from None


class Database:
    """The database at `url`, its leader lock, and its array store under `state_dir`."""

    def __init__(self, url: URL, state_dir: Path) -> None:
        self.engine = create_database_engine(url)
        self.lock = create_leader_lock(self.engine)
        self._state_dir = state_dir
        self._epoch = 0
        """The fencing token: writes succeed only while the `leader` row has this epoch."""
        self._write_thread = ThreadPoolExecutor(1, "database")
        self._lock_thread = ThreadPoolExecutor(1, "lock")

    def __str__(self) -> str:
        return self.engine.url.set(query={}).render_as_string(hide_password=True)

    def close(self) -> None:
        """Wait for pending writes, release the leader lock and close all connections."""
        self._write_thread.shutdown()
        self._lock_thread.shutdown()
        self.lock.release()
        self.engine.dispose()

    def find_array_store(self) -> ArrayStore | None:
        """Return the database's array store, or None if no coordinator has used the database.

        Raises ConflictError if the store is not in the state directory.
        """
        with self.begin_transaction() as connection:
            if not inspect(connection).has_table(leader.name):
                return None
            database_id = connection.execute(select(leader.c.database_id)).scalar_one()
        directory = self._get_array_directory(database_id)
        if not directory.is_dir():
            raise ConflictError(
                f"{self._state_dir} is not the state directory of the database {self}; "
                "every coordinator of a database needs the same one, on shared storage"
            )
        return ArrayStore(directory)

    def acquire_leadership(self) -> ArrayStore:
        """Migrate the schema, fence out any previous leader, and return the array store.

        The caller must hold `lock`.
        """
        array_store = self.find_array_store()
        if array_store is None and (self._state_dir / ACCESS_FILE).exists():
            # The directory's sites would fail to authenticate, and their agents would exit.
            raise ConflictError(
                f"{self._state_dir} has served another database than {self}, which is empty; "
                "name that one with --database, restore a backup, or use a new --state-dir"
            )
        with self.begin_transaction() as connection:
            migrate_database(connection)
            if array_store is None:
                array_store = self.create_array_store()
                self.register_array_store(connection, array_store)
        with self.begin_transaction() as connection:
            increment = update(leader).values(epoch=leader.c.epoch + 1).returning(leader.c.epoch)
            self._epoch = connection.execute(increment).scalar_one()
        return array_store

    def create_array_store(self) -> ArrayStore:
        """Create an empty array store in the state directory, under a new database id.

        Raises InvalidError if the new database's encoding is unsuitable.
        """
        check_encoding(self.engine)
        return ArrayStore.create_empty(self._get_array_directory(uuid.uuid4().hex))

    def register_array_store(self, connection: Connection, array_store: ArrayStore) -> None:
        """Insert the `leader` row of a new database, which links it to `array_store`."""
        connection.execute(insert(leader).values(database_id=array_store.directory.name, epoch=0))

    def confirm_leadership(self) -> None:
        """Renew the lock, or reacquire it after an outage.

        Raises LeadershipLostError if another coordinator has acquired leadership meanwhile.
        """
        with self.begin_transaction() as connection:
            if connection.scalar(select(leader.c.epoch)) != self._epoch:
                raise LeadershipLostError
        self.lock.try_acquire()

    @contextmanager
    def begin_transaction(self) -> Iterator[Connection]:
        """Open a transaction without checking leadership. Failures raise StorageError."""
        with translate_database_errors(), self.engine.begin() as connection:
            yield connection

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Open a transaction as the leader, or raise LeadershipLostError."""
        with self.begin_transaction() as connection:
            # This locks the row, so no takeover can happen between the check and the commit.
            fence = update(leader).where(leader.c.epoch == self._epoch).values(epoch=self._epoch)
            if not connection.execute(fence).rowcount:
                raise LeadershipLostError
            yield connection

    async def run_on_lock_thread[T](self, function: Callable[[], T]) -> T:
        """Call `function` on the thread reserved for the leader lock.

        Other work therefore cannot delay a renewal, and no renewal runs after `close`.
        """
        return await asyncio.get_running_loop().run_in_executor(self._lock_thread, function)

    async def run_read[T](self, function: Callable[[Connection], T]) -> T:
        """Call `function` in a transaction on a worker thread, and return its result."""

        def run() -> T:
            with self.begin_transaction() as connection:
                return function(connection)

        return await asyncio.to_thread(run)

    async def run_write[T](self, function: Callable[[Connection], T]) -> T:
        """Call `function` inside `begin_write` on the single write thread; return its result."""

        def run() -> T:
            with self.begin_write() as connection:
                return function(connection)

        return await asyncio.get_running_loop().run_in_executor(self._write_thread, run)

    def _get_array_directory(self, database_id: str) -> Path:
        # One directory per database, so that pruning never deletes another database's files.
        return self._state_dir / "arrays" / database_id

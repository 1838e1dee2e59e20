"""The log of everything sent to the coordinator. A record is committed before its message is sent.

It is written in every round, and SQLAlchemy would cost three times as much as the commit itself,
so it uses plain SQL on a dedicated connection.
"""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from blake3 import blake3
from google.protobuf.message import Message

from fedmend.errors import FedmendError
from fedmend_agent.store.database import BUSY_TIMEOUT_SECONDS, Store

_INSERT_RECORD_SQL = """
INSERT INTO sent (at, study, kind, detail, size, digest)
VALUES (strftime('%Y-%m-%d %H:%M:%f000'), ?, ?, ?, ?, ?)
"""
_SELECT_POSITION_SQL = "SELECT coalesce(max(id), 0) FROM sent"


class OutboundRecord(NamedTuple):
    """One line of `client_agent sent`, with fields in the order of the SQL parameters."""

    study: str
    kind: str
    detail: str
    size: int
    digest: bytes

    @classmethod
    def from_content(
        cls, study_name: str, kind: str, detail: str, content: Iterable[bytes | memoryview]
    ) -> Self:
        """Return a record with the byte count and BLAKE3 digest of the buffers in `content`."""
        hasher, size = blake3(), 0  # SHA-256 would take longer than encrypting the reply.
        for buffer in content:
            hasher.update(buffer)
            size += len(buffer)
        return cls(study_name, kind, detail, size, hasher.digest())


class OutboundLog:
    """Appends to the `sent` table of `store`. Thread-safe."""

    def __init__(self, store: Store) -> None:
        self._path, self._lock = store.path, threading.Lock()
        self._connection = sqlite3.connect(
            store.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._connection.execute("PRAGMA synchronous = FULL")
        self.last_position: int = self._connection.execute(_SELECT_POSITION_SQL).fetchone()[0]
        """The id of the latest committed record, or zero."""

    def close(self) -> None:
        """Close the connection, after any transaction in progress."""
        with self._lock:
            self._connection.close()

    @contextmanager
    def record_in_transaction(self, record: OutboundRecord) -> Iterator[sqlite3.Connection]:
        """Yield the connection, and commit `record` atomically with the block's own writes."""
        try:
            with self._lock:
                with self._connection as connection:
                    connection.execute("BEGIN IMMEDIATE")
                    yield connection
                    position = connection.execute(_INSERT_RECORD_SQL, record).lastrowid
                self.last_position = position or 0
        except sqlite3.DatabaseError as error:
            raise FedmendError(f"cannot use {self._path}: {error}") from None

    def record_message(self, study_name: str, kind: str, detail: str, message: Message) -> None:
        """Commit a record of the protobuf `message`, which the caller may then send."""
        content = [message.SerializeToString()]
        record = OutboundRecord.from_content(study_name, kind, detail, content)
        with self.record_in_transaction(record):
            pass

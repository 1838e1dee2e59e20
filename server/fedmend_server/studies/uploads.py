"""Incoming replies. Each is spooled completely, in memory or on disk, before it is read."""

import asyncio
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from io import FileIO
from pathlib import Path
from typing import Protocol

from fedmend.errors import InvalidError
from fedmend.study.tasks import Replies
from fedmend.v1.site_pb2 import Reply
from fedmend.wire.arrays import ArrayTransfer
from fedmend_server.errors import StorageError


class Spool(Protocol):
    """An append-only buffer for the bytes of one reply."""

    size: int

    async def write_chunk(self, offset: int, chunk: memoryview) -> None:
        """Append the part beyond `size` of `chunk`, which starts at an `offset` of at most `size`.

        A stream that is being replaced may still deliver the same bytes as its successor. Raises
        StorageError if they cannot be stored.
        """

    def get_buffer(self) -> memoryview | bytearray:
        """Return all appended bytes, without copying them."""


class MemorySpool:
    """A spool in memory. A reply that arrives in one chunk is not copied."""

    def __init__(self) -> None:
        self._buffer: memoryview | bytearray = bytearray()
        self.size = 0

    async def write_chunk(self, offset: int, chunk: memoryview) -> None:
        chunk = chunk[self.size - offset :]
        self.size += len(chunk)
        if not self._buffer:
            self._buffer = chunk
            return
        if isinstance(self._buffer, memoryview):
            self._buffer = bytearray(self._buffer)
        self._buffer += chunk

    def get_buffer(self) -> memoryview | bytearray:
        return self._buffer


class FileSpool:
    """A spool in an unnamed temporary file in `directory`, which a crash cannot leave behind.

    It holds one file descriptor from the first chunk until it is closed or garbage-collected, and
    uses memory only while a result of `get_buffer` is referenced.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: FileIO | None = None
        self.size = 0
        self._is_closed = False
        # Without the lock, `close` could free the descriptor for reuse during a write.
        self._lock = threading.Lock()

    async def write_chunk(self, offset: int, chunk: memoryview) -> None:
        try:
            await asyncio.to_thread(self._write_chunk, offset, chunk)
        except OSError as error:
            raise StorageError(f"cannot write to {self._directory}: {error.strerror}") from error

    def get_buffer(self) -> memoryview:
        if self._file is None:
            return memoryview(b"")
        # With `trackfd`, every live buffer would hold a duplicate of the descriptor.
        mapping = mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ, trackfd=False)
        return memoryview(mapping)

    def close(self) -> None:
        """Delete the file, and discard any chunk that is still in flight. Thread-safe."""
        with self._lock:
            self._is_closed = True
            if self._file is not None:
                self._file.close()

    def _write_chunk(self, offset: int, chunk: memoryview) -> None:
        with self._lock:
            if self._is_closed:
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
                weakref.finalize(self, self._file.close)  # For a rejected or abandoned reply.
            chunk = chunk[self.size - offset :]
            while chunk:
                written_bytes = os.pwrite(self._file.fileno(), chunk, self.size)
                chunk, self.size = chunk[written_bytes:], self.size + written_bytes


class Upload:
    """The reply of `site` to the step `serial`, received chunk by chunk."""

    def __init__(self, site: str, reply: Reply, max_bytes: int, spool: Spool) -> None:
        """Raise InvalidError if `reply` is malformed or announces more than `max_bytes`."""
        if not 0 <= reply.offset <= spool.size:
            raise InvalidError(
                f"the reply resumes at byte {reply.offset:,}, but {spool.size:,} have arrived"
            )
        self.site = site
        self.serial = reply.serial
        self._spool = spool
        self._transfer = ArrayTransfer(reply.arrays, max_bytes)
        self._transfer.record_chunk(reply.offset)

    @property
    def remaining_bytes(self) -> int:
        return self._transfer.missing_bytes

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self._spool, FileSpool)

    async def add_chunk(self, chunk: memoryview) -> None:
        """Spool `chunk`. Raises InvalidError if it is longer than `remaining_bytes`."""
        self._transfer.check_chunk_size(len(chunk))
        if chunk:
            await self._spool.write_chunk(self._transfer.received_bytes, chunk)
            self._transfer.record_chunk(len(chunk))

    def to_replies(self) -> Replies:
        """Return the complete reply as views of the spool, with a site axis of length 1."""
        arrays = self._transfer.view_arrays(self._spool.get_buffer())
        return Replies((self.site,), {name: array[None] for name, array in arrays.items()})


class LazyReplies(Sequence[Replies]):
    """Maps each upload only on access, so that memory use does not grow with the site count."""

    def __init__(self, uploads: Sequence[Upload]) -> None:
        self._uploads = uploads

    def __len__(self) -> int:
        return len(self._uploads)

    def __getitem__(self, index: int) -> Replies:  # type: ignore[override]
        return self._uploads[index].to_replies()

"""Copies of the replies that the site has sent, within a bound on disk space.

The outbound log is the durable record. These files are not synced, which would slow every round,
so each is verified against the log's digest when it is read.
"""

import json
import logging
import threading
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedmend.arrays import Arrays
from fedmend.errors import InvalidError, NotFoundError
from fedmend.study.tasks import Phase
from fedmend.wire.arrays import hash_payload

_BLOCK_BYTES = 4_096
"""The unit in which file systems allocate space, so that many small files respect the bound."""

log = logging.getLogger(__name__)


class ReplyArchive:
    """One safetensors file for each reply, in `directory`. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._lock = directory, threading.Lock()
        # Training replies are evicted first: they are most of the bytes, and the least legible.
        self._training_files, self._other_files = _FileQueue(), _FileQueue()
        self._has_warned = False
        stats = {path: path.stat() for path in directory.glob("*.safetensors")}
        for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
            self._get_queue(path.name.partition("-")[0]).append_file(path, stats[path].st_size)

    def save_reply(self, kind: str, digest: bytes, reply: Arrays, max_bytes: int) -> None:
        """Store `reply` if it fits, and evict the oldest files until `max_bytes` remain.

        A training reply evicts only other training replies. An I/O error is logged, not raised.
        """
        path, queue = get_reply_path(self._directory, kind, digest), self._get_queue(kind)
        min_bytes = _round_to_blocks(sum(values.nbytes for values in reply.values()) + 1)
        with self._lock:
            try:
                protected_bytes = self._other_files.total_bytes if kind == Phase.TRAIN else 0
                if min_bytes + protected_bytes <= max_bytes:
                    queue.delete_file(path)
                    self._evict_files(max_bytes - min_bytes)
                    self._write_file(path, reply)
                    queue.append_file(path, path.stat().st_size)
                self._evict_files(max_bytes)
            except (OSError, SafetensorError) as error:
                if not self._has_warned:
                    log.warning("cannot keep a copy of a reply in %s: %s", self._directory, error)
                self._has_warned = True

    def _write_file(self, path: Path, reply: Arrays) -> None:
        self._directory.mkdir(mode=0o700, exist_ok=True)
        contiguous = {name: np.asarray(values, order="C") for name, values in reply.items()}
        # Unlike `save`, this writes the arrays without first copying them twice.
        save_file(contiguous, path, {"fields": json.dumps([*reply])})

    def _get_queue(self, kind: str) -> _FileQueue:
        return self._training_files if kind == Phase.TRAIN else self._other_files

    def _evict_files(self, max_bytes: int) -> None:
        self._training_files.shrink_to(max_bytes - self._other_files.total_bytes)
        self._other_files.shrink_to(max_bytes)


class _FileQueue:
    """Files, oldest first, and the disk space that they use."""

    def __init__(self) -> None:
        self._size_by_path: dict[Path, int] = {}
        self.total_bytes = 0

    def append_file(self, path: Path, byte_count: int) -> None:
        self._size_by_path[path] = _round_to_blocks(byte_count)
        self.total_bytes += self._size_by_path[path]

    def delete_file(self, path: Path) -> None:
        if path in self._size_by_path:
            path.unlink(missing_ok=True)
            self.total_bytes -= self._size_by_path.pop(path)

    def shrink_to(self, max_bytes: int) -> None:
        while self._size_by_path and self.total_bytes > max_bytes:
            self.delete_file(next(iter(self._size_by_path)))


def _round_to_blocks(byte_count: int) -> int:
    return -(-byte_count // _BLOCK_BYTES) * _BLOCK_BYTES


def get_reply_path(directory: Path, kind: str, digest: bytes) -> Path:
    """Return the file for the reply that the outbound log lists with `kind` and `digest`."""
    return directory / f"{kind}-{digest.hex()}.safetensors"


def load_reply(path: Path, digest: bytes) -> Arrays:
    """Return the arrays in `path`, in the order in which they were sent.

    Raises NotFoundError if the file was not kept, and InvalidError unless it matches `digest`.
    """
    try:
        with safe_open(path, "numpy") as file:
            reply = {name: file.get_tensor(name) for name in json.loads(file.metadata()["fields"])}
    except FileNotFoundError:
        raise NotFoundError(
            "the values of this reply are not kept; `storage.sent_values_mb` bounds their size"
        ) from None
    except SafetensorError as error:
        raise InvalidError(f"{path} is corrupt: {error}") from None
    if hash_payload(reply) != digest:
        raise InvalidError(f"{path} does not match the digest of the reply that was sent")
    return reply

"""Crash-safe file writes, a guard for output files, and the exceptions of a corrupt zip file."""

import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from zipfile import BadZipFile

from fedmend.errors import ConflictError, InvalidError

CORRUPT_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, RuntimeError)
"""`zipfile` raises RuntimeError for an unknown compression method or an encrypted member."""


def check_output_file(path: Path, description: str, is_same_kind: Callable[[Path], bool]) -> None:
    """Raise unless writing `path` would create a file, or replace an empty one or one of its kind.

    Args:
        path: The output file that the user named.
        description: The kind of output with its article, such as "a backup".
        is_same_kind: Returns whether an existing file is such an output. It may instead raise any
            exception for a file that it cannot parse.
    """
    if not path.parent.is_dir():
        raise InvalidError(f"cannot write {path}: there is no directory {path.parent}")
    if not path.exists():
        return
    if not path.is_file():
        raise InvalidError(f"cannot write {path}: it is not a regular file; name a file")
    with suppress(Exception):
        if not path.stat().st_size or is_same_kind(path):
            return
    raise ConflictError(f"{path} exists and is not {description}; name another file, or delete it")


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file of mode 0600 that durably replaces `path` if the block ends without error."""
    descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(temporary_name).replace(path)
    finally:
        Path(temporary_name).unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a new or renamed file survives a crash."""
    if os.name == "posix":  # Other systems cannot open a directory.
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Arrays in immutable safetensors files, each synced to disk before a row references it.

A file name ends in the BLAKE3 checksum of the content, which is verified on every read.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path
from typing import IO, Self

import numpy as np
from blake3 import blake3
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from fedmend.arrays import Arrays
from fedmend.files import sync_directory, write_atomically
from fedmend_server.errors import StorageError


def verify_checksum(file: BufferedReader) -> None:
    """Raise StorageError unless `file` matches the checksum in its name, then rewind it."""
    if not Path(file.name).stem.endswith(_compute_checksum(file)):
        raise StorageError(f"{file.name} is corrupt: it does not match its checksum")
    file.seek(0)


def _compute_checksum(file: BufferedReader) -> str:
    # `file_digest` only calls `update`, but its type stub requires the whole hashlib interface.
    return hashlib.file_digest(file, blake3).hexdigest()  # type: ignore[type-var]


class ArrayStore:
    """The array files of one database, in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @classmethod
    def create_empty(cls, directory: Path) -> Self:
        """Create `directory`, and its parent if necessary, and sync both to disk."""
        directory.mkdir(parents=True)
        sync_directory(directory.parent)
        sync_directory(directory.parent.parent)
        return cls(directory)

    def write_arrays(self, arrays: Arrays) -> str:
        """Write `arrays` to a new file and return its name. Raises StorageError on failure."""
        # The random prefix gives equal content different names, so a file never has two owners.
        temporary_path = self.directory / secrets.token_hex(8)
        try:
            contiguous = {key: np.asarray(array, order="C") for key, array in arrays.items()}
            save_file(contiguous, temporary_path)
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
                checksum = _compute_checksum(file)
            path = temporary_path.rename(f"{temporary_path}-{checksum}.safetensors")
            sync_directory(self.directory)
        except (OSError, SafetensorError) as error:
            temporary_path.unlink(missing_ok=True)
            raise StorageError(f"cannot write to {self.directory}: {error}") from error
        return path.name

    def open_file(self, name: str) -> BufferedReader:
        """Open the file `name`, which then stays readable even if it is pruned."""
        try:
            return (self.directory / name).open("rb")
        except OSError as error:
            raise StorageError(f"cannot read {self.directory / name}: {error.strerror}") from error

    def import_file(self, name: str, source: IO[bytes]) -> None:
        """Copy `source` to the file `name`, and verify the copy's checksum."""
        with write_atomically(self.directory / name) as file:
            shutil.copyfileobj(source, file)
        with self.open_file(name) as copy:
            verify_checksum(copy)

    def read_arrays(self, name: str) -> Arrays:
        """Return the arrays in the file `name`. Raises StorageError if it is missing or corrupt."""
        with self.open_file(name) as file:
            verify_checksum(file)
        return load_file(self.directory / name)

    def has_array(self, name: str, key: str) -> bool:
        """Return whether the header of the file `name` is readable and lists the array `key`."""
        try:
            with safe_open(self.directory / name, "numpy") as file:
                return key in set(file.keys())
        except OSError, SafetensorError:
            return False

    def list_file_names(self) -> set[str]:
        """Return the names of all files, including partial files left by a crash."""
        return {path.name for path in self.directory.iterdir()}

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete those of the files `names` that exist."""
        for name in names:
            (self.directory / name).unlink(missing_ok=True)

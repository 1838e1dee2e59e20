"""Copies the site's directory consistently, even while the agent and reviewers write to it."""

import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from fedmend.errors import ConflictError, FedmendError, InvalidError
from fedmend.files import sync_directory, write_atomically
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store.database import get_driver_connection

_COPIED_DIRECTORIES = ("approved", "offered", "assessed", "trusted-rosters")
_OMITTED_FILES = ("agent.db*", "agent.created", "agent.refused", "*.lock", ".*")
"""The database, which is copied apart, and the files that describe one copy or one process."""


def create_backup(site_directory: SiteDirectory, destination: Path) -> None:
    """Create `destination`, a directory that can replace `site_directory`, whole or not at all."""
    if destination.exists():
        raise ConflictError(f"{destination} exists; name a new directory")
    if not destination.parent.is_dir():
        raise InvalidError(f"{destination}: the directory {destination.parent} does not exist")
    if destination.resolve().is_relative_to(site_directory.path.resolve()):
        raise InvalidError(
            f"{destination} is inside {site_directory.path}, and would be lost with it"
        )
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=destination.parent) as parent:
        (directory := Path(parent, "site")).mkdir(mode=0o700)
        _copy_database(site_directory, directory / "agent.db")
        _copy_files(site_directory.path, directory)
        for name in _COPIED_DIRECTORIES:
            if (site_directory.path / name).is_dir():
                (directory / name).mkdir(mode=0o700)
                _copy_files(site_directory.path / name, directory / name)
        sync_directory(directory)
        directory.rename(destination)
    sync_directory(destination.parent)


def _copy_database(site_directory: SiteDirectory, path: Path) -> None:
    with site_directory.open_store() as store, store.read() as session:
        path.touch(0o600)
        try:
            with closing(sqlite3.connect(path)) as copy:
                get_driver_connection(session).backup(copy)
        except sqlite3.DatabaseError as error:
            raise FedmendError(f"cannot copy {store.path}: {error}") from None


def _copy_files(source: Path, destination: Path) -> None:
    for path in source.iterdir():
        if path.is_file() and not any(map(path.match, _OMITTED_FILES)):
            with (
                suppress(FileNotFoundError),  # The agent has deleted it since the listing.
                path.open("rb") as original,
                write_atomically(destination / path.name) as copy,
            ):
                shutil.copyfileobj(original, copy)

"""Backup and restore of the database, array files and keys as one zip file.

The format does not depend on the database, so a SQLite backup can be restored into Postgres.
"""

import json
import shutil
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from alembic.migration import MigrationContext
from sqlalchemy import Connection, DateTime, MetaData, Table, insert, inspect, select, update

from fedmend.access import ACCESS_FILE
from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.files import CORRUPT_ZIP_ERRORS, check_output_file, write_atomically
from fedmend_server import clock
from fedmend_server.domain import lifecycle, restoration
from fedmend_server.domain.accounts import Role, prepare_restored_account
from fedmend_server.domain.events import COORDINATOR_ACTOR, Event
from fedmend_server.identity.certificates import AUTHORITY_FILE
from fedmend_server.store import audit_log, schema
from fedmend_server.store.accounts import load_accounts, save_account
from fedmend_server.store.database import Database, migrate_database
from fedmend_server.store.engines import resolve_database_url
from fedmend_server.store.files import ArrayStore, verify_checksum
from fedmend_server.store.studies import list_study_ids, load_studies, load_study, save_study
from fedmend_server.studies.raw_evidence import RawEvidence

BACKUP_FORMAT = "fedmend-backup-1"
_MANIFEST_ENTRY = "backup.json"
_ARRAY_ENTRY_PREFIX = "arrays/"
_KEY_FILES = (AUTHORITY_FILE, ACCESS_FILE)


def create_backup(output_path: Path, state_dir: Path, url: str | None) -> list[str]:
    """Write a backup of `state_dir` and the database at `url` to `output_path`.

    The coordinator may be running. A `url` of None means the SQLite file in `state_dir`. The arrays
    of a stage's unfinished training, its sketches included, are omitted, because a restore restarts
    that stage. Return the names of the studies whose raw evidence of format version 1 is included.
    """
    if not (state_dir / "arrays").is_dir():
        raise NotFoundError(f"{state_dir} is not a coordinator's state directory")
    check_output_file(output_path, "a backup of a coordinator", _is_backup_file)
    with ExitStack() as stack:
        database = Database(resolve_database_url(url, state_dir), state_dir)
        stack.callback(database.close)
        if (array_store := database.find_array_store()) is None:
            raise NotFoundError(f"no coordinator has used {database}; name yours with --database")
        with database.begin_transaction() as connection:
            # Blocks the coordinator's writes, and hence its pruning, until the files are open.
            connection.execute(update(schema.leader).values(epoch=schema.leader.c.epoch))
            manifest = _build_manifest(connection)
            studies = [
                replace(study, files=lifecycle.get_persistent_files(study))
                for study in load_studies(connection)
            ]
            raw_files = RawEvidence(array_store, studies).files_by_study
            prunable_files = {
                name: stack.enter_context(array_store.open_file(name))
                for study in studies
                for name in (*study.files.values(), *raw_files.get(study.name, {}).values())
            }
        output_file = stack.enter_context(write_atomically(output_path))
        archive = stack.enter_context(zipfile.ZipFile(output_file, "w"))
        manifest_json = json.dumps(manifest, default=datetime.isoformat)
        archive.writestr(_MANIFEST_ENTRY, manifest_json, zipfile.ZIP_DEFLATED)
        for name in _KEY_FILES:
            if (state_dir / name).exists():
                archive.write(state_dir / name, name)
        for name in sorted(*study.get_file_names() for study in studies):
            with prunable_files.get(name) or array_store.open_file(name) as source:
                verify_checksum(source)
                with archive.open(_ARRAY_ENTRY_PREFIX + name, "w", force_zip64=True) as entry:
                    shutil.copyfileobj(source, entry)
    return list(raw_files)


def restore_backup(backup_path: Path, state_dir: Path, url: str | None) -> list[str]:
    """Load `backup_path` into an unused `state_dir` and the empty database at `url`.

    No account has access until it is confirmed; `serve` then creates a new local operator.
    Return the names of the unfinished studies, which are paused. Raises ConflictError if the
    directory or database has been used, and InvalidError if the file is not a valid backup.
    """
    try:
        with zipfile.ZipFile(backup_path) as archive:
            manifest = _read_manifest(archive)
            keys = {name: archive.read(name) for name in _KEY_FILES if name in archive.namelist()}
            if any((state_dir / name).exists() for name in _KEY_FILES):
                # The directory's previous database could then be served again by mistake.
                raise ConflictError(f"{state_dir} has been used; restore into a new --state-dir")
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with closing(Database(resolve_database_url(url, state_dir), state_dir)) as database:
                _require_empty_database(database)
                array_store = database.create_array_store()
                _extract_arrays(archive, array_store)
                with database.begin_transaction() as connection:
                    _load_tables(connection, manifest)
                    database.register_array_store(connection, array_store)
                    _write_keys(keys, state_dir)
                    taken_at = datetime.fromisoformat(manifest["taken_at"])
                    return _pause_studies(connection, _suspend_accounts(connection), taken_at)
    except CORRUPT_ZIP_ERRORS as error:
        raise InvalidError(f"{backup_path} is damaged, or is not a backup: {error}") from None


def _is_backup_file(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return bool(_read_manifest(archive))


def _read_manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    with suppress(KeyError, ValueError):
        manifest = json.loads(archive.read(_MANIFEST_ENTRY))
        if isinstance(manifest, dict) and manifest["format"] == BACKUP_FORMAT:
            return manifest
    raise InvalidError(f"{archive.filename} is not a backup that this release of fedmend reads")


def _reflect_tables(connection: Connection) -> list[Table]:
    """Return the data tables by reflection, so that a backup of an earlier revision loads."""
    metadata = MetaData()
    metadata.reflect(connection)
    excluded_names = ("alembic_version", schema.leader.name)
    return [table for table in metadata.sorted_tables if table.name not in excluded_names]


def _build_manifest(connection: Connection) -> dict[str, Any]:
    return {
        "format": BACKUP_FORMAT,
        "taken_at": clock.now(),
        "revision": MigrationContext.configure(connection).get_current_revision(),
        "tables": {
            table.name: [dict(row) for row in connection.execute(select(table)).mappings()]
            for table in _reflect_tables(connection)
        },
    }


def _load_tables(connection: Connection, manifest: dict[str, Any]) -> None:
    """Insert the rows of `manifest` at its own schema revision, then migrate to the latest."""
    migrate_database(connection, manifest["revision"])
    for table in _reflect_tables(connection):
        time_columns = [column.name for column in table.c if isinstance(column.type, DateTime)]
        if rows := manifest["tables"][table.name]:
            connection.execute(insert(table), [_parse_times(row, time_columns) for row in rows])
    migrate_database(connection)


def _parse_times(row: dict[str, Any], column_names: Iterable[str]) -> dict[str, Any]:
    return row | {name: datetime.fromisoformat(row[name]) for name in column_names if row[name]}


def _require_empty_database(database: Database) -> None:
    with database.begin_transaction() as connection:
        table_names = inspect(connection).get_table_names()
    if table_names or not database.lock.try_acquire():
        raise ConflictError(f"{database} is not empty; restore into a new database")


def _write_keys(keys: dict[str, bytes], state_dir: Path) -> None:
    for name, content in keys.items():
        with write_atomically(state_dir / name) as file:
            file.write(content)


def _extract_arrays(archive: zipfile.ZipFile, array_store: ArrayStore) -> None:
    for entry in archive.namelist():
        if entry.startswith(_ARRAY_ENTRY_PREFIX):
            with archive.open(entry) as source:
                array_store.import_file(Path(entry).name, source)


def _suspend_accounts(connection: Connection) -> set[str]:
    """Suspend every account, and return the names of the enrolled, unrevoked sites."""
    accounts = [account for account in load_accounts(connection) if not account.revoked_at]
    for account in accounts:
        save_account(connection, prepare_restored_account(account, clock.now()))
    return {site.name for site in accounts if site.role is Role.SITE and site.credential_hash}


def _pause_studies(
    connection: Connection, enrolled_sites: set[str], taken_at: datetime
) -> list[str]:
    """Log the restore, pause every unfinished study, and return their names."""
    detail = f"from a backup of {taken_at:%Y-%m-%d %H:%M} UTC"
    restore_event = Event(COORDINATOR_ACTOR, "coordinator.restore", detail=detail)
    audit_log.append_events(connection, [restore_event])
    paused_names = []
    for study_id in list_study_ids(connection):
        old = load_study(connection, study_id)
        new, events = restoration.prepare_restored_study(old, enrolled_sites, taken_at, clock.now())
        save_study(connection, old, new)
        audit_log.append_events(connection, events)
        if not new.is_finished:
            paused_names.append(new.name)
    return paused_names

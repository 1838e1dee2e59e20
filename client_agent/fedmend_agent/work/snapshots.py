"""Snapshots of `SiteData.memory`, so that a repeated task starts from the same state."""

import sqlite3

import numpy as np
import safetensors.numpy
from sqlalchemy import select
from sqlalchemy.orm import Session

from fedmend.arrays import Array, Arrays, Bools
from fedmend_agent.store.outbound import MemorySnapshot

_ROW_KEYS_NAME = "keys"
_DELETE_ALL_BUT_PREVIOUS_SQL = """
DELETE FROM snapshots WHERE study = :study
AND serial IS NOT (SELECT max(serial) FROM snapshots WHERE study = :study AND serial < :serial)
"""
_INSERT_SQL = "INSERT INTO snapshots (study, serial, arrays) VALUES (:study, :serial, :arrays)"


def serialize_memory(memory: Arrays, row_keys: Array) -> bytes:
    """Return `memory` and the (rows,) `row_keys` as safetensors, or b"" if `memory` is empty."""
    arrays = {name: np.asarray(values, order="C") for name, values in memory.items()}
    return safetensors.numpy.save(arrays | {_ROW_KEYS_NAME: row_keys}) if memory else b""


def deserialize_memory(snapshot: bytes, row_keys: Array) -> tuple[Arrays, Bools]:
    """Return the memory in `snapshot`, reordered to match `row_keys`, and a (rows,) mask.

    The mask is false for rows that a non-empty `snapshot` lacks, whose values are arbitrary.
    """
    if not snapshot:
        return {}, np.ones(len(row_keys), bool)
    memory = safetensors.numpy.load(snapshot)
    stored_keys = memory.pop(_ROW_KEYS_NAME)
    order = np.argsort(stored_keys)
    stored_indices = order[np.searchsorted(stored_keys, row_keys, sorter=order) % len(order)]
    reordered = {
        name: values[stored_indices] if name.startswith("row.") else values.copy()
        for name, values in memory.items()
    }
    return reordered, stored_keys[stored_indices] == row_keys


def save_snapshot(
    connection: sqlite3.Connection, study_uid: str, serial: int, snapshot: bytes
) -> None:
    """Store `snapshot` as the memory after task `serial`.

    The previous snapshot is kept, because the coordinator may repeat the task. Others are deleted.
    """
    for statement in (_DELETE_ALL_BUT_PREVIOUS_SQL, _INSERT_SQL):
        connection.execute(statement, {"study": study_uid, "serial": serial, "arrays": snapshot})


def load_snapshot(session: Session, study_uid: str, before_serial: int | None = None) -> bytes:
    """Return the latest snapshot, or the latest before task `before_serial`, or b"" if none."""
    query = select(MemorySnapshot.arrays).filter_by(study=study_uid)
    if before_serial is not None:
        query = query.where(MemorySnapshot.serial < before_serial)
    return session.scalar(query.order_by(MemorySnapshot.serial.desc()).limit(1)) or b""

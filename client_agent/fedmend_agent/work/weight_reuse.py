"""Prevents two replies at the same weights from different labels or rows.

The difference of two such gradients is the gradient of the changed rows, from which their features
can be recovered. Exposures are keyed by weights alone, so they span stages, studies and restarts.
"""

import hashlib
import sqlite3

import numpy as np

from fedmend.arrays import Array, Floats
from fedmend.models.network import Network
from fedmend.study.tasks import Phase, Task
from fedmend.v1.site_pb2 import Refusal
from fedmend_agent.work.refusal import TaskRefusalError

_FINGERPRINT_SAMPLE_SIZE = 4_096
"""The approximate number of evenly spaced weights that a fingerprint hashes."""

# Returns the data digest stored for these weights, which is the new one only if there was none.
_INSERT_OR_GET_EXPOSURE_SQL = """
INSERT INTO exposures (weights, rows) VALUES (?, ?)
ON CONFLICT (weights) DO UPDATE SET rows = rows RETURNING rows
"""


def fingerprint_task_weights(task: Task, network: Network) -> list[bytes]:
    """Return a fingerprint of each weight vector at which `task` evaluates `network`."""
    if not network.weight_count:  # Without trainable weights, no reply holds a gradient.
        return []
    match task.phase:
        case Phase.DESCRIBE:
            return []
        case Phase.PROBE:
            return [
                _fingerprint_weights(network.initialize_weights(int(seed)))
                for seed in task.arrays["seeds"]
            ]
        case _:
            return [
                _fingerprint_weights(values)
                for name, values in task.arrays.items()
                if _is_weight_vector(name, values, network)
            ]


def _is_weight_vector(name: str, values: Array, network: Network) -> bool:
    """Return whether the task's array `name` holds a network, such as "peer.weights".

    A plug-in learner may use any name, so the shape is tested too. A constant array is then
    skipped, since it is an initial value, such as a zero momentum, that recurs in every stage.
    """
    if name.rpartition(".")[2] == "weights":
        return True
    is_reserved_name = name in ("centre", "spread", "buffers") or name.startswith("class.")
    has_weight_shape = values.shape == (network.weight_count,) and values.dtype.kind == "f"
    return has_weight_shape and not is_reserved_name and bool(values.min() < values.max())


def _fingerprint_weights(weights: Floats) -> bytes:
    # Hashing a sample is cheap for any model, and a collision can only cause a refusal.
    stride = weights.size // _FINGERPRINT_SAMPLE_SIZE | 1
    sample = weights.ravel()[::stride].astype(np.float32)
    return hashlib.sha256(sample.data).digest()[:16]


def record_exposures(
    connection: sqlite3.Connection, fingerprints: list[bytes], data_digest: bytes
) -> None:
    """Bind each of `fingerprints` to `data_digest`, the hash of the site's rows and labels.

    Raises TaskRefusalError if one is already bound to another digest.
    """
    for fingerprint in fingerprints:
        cursor = connection.execute(_INSERT_OR_GET_EXPOSURE_SQL, (fingerprint, data_digest))
        if cursor.fetchall() != [(data_digest,)]:
            raise TaskRefusalError(
                Refusal.REPEATED_WEIGHTS,
                "this site has answered at the same weights before, with other labels or data; "
                "a second answer would expose the rows that changed",
            )

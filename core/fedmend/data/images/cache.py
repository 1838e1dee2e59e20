"""The on-disk cache of features, which avoids decoding or encoding a sample twice.

Each row has three keys of `DIGEST_BYTES`. Its stamp identifies the file without opening it. Its
digest identifies the pixels, so a file that was moved is decoded again but not embedded again. Its
patient key is a hash of the patient id that the file records.

A load that finds a change writes a new generation N: N.rows contains the float32 features in
sample order, N.keys each row's stamp and digest, and N.patients its patient key. Rows are copied
from older generations, including incomplete ones, which are deleted once the new generation is
complete. A row with no patient key is treated like a moved file.
"""

import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from fedmend.arrays import Floats
from fedmend.data.dataset import DIGEST_BYTES
from fedmend.data.row_buffer import map_rows

CACHE_FORMAT = 1
_COMMIT_INTERVAL_SECONDS = 20
"""Bounds the work that a crash can lose."""

NO_PATIENT = bytes(DIGEST_BYTES)

CacheEntry = tuple[bytes, bytes]
"""A row's digest and patient key."""
CacheBatch = tuple[Sequence[bytes], Sequence[CacheEntry], Floats]
"""The stamps, entries and features of consecutive rows."""


@contextmanager
def open_cache(
    cache_directory: Path | None, cache_key: tuple[object, ...], feature_shape: tuple[int, ...]
) -> Iterator[FeatureCache]:
    """Lock and open the cache of one source, whose rows have `feature_shape`.

    `cache_key` identifies the source and all that affects its features. Its `ascii()` text
    selects a subdirectory of `cache_directory`, or of a temporary directory if that is None.
    """
    key_digest = hashlib.sha256(ascii((CACHE_FORMAT, *cache_key)).encode()).hexdigest()
    with ExitStack() as stack:
        parent = cache_directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        directory = parent / f"images-{key_digest[:16]}"
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        stack.enter_context(FileLock(directory / "lock"))
        yield FeatureCache(directory, feature_shape, stack.enter_context(ExitStack()))


def load_or_compute_features(
    cache_directory: Path | None,
    cache_key: tuple[object, ...],
    row_keys: Sequence[bytes],
    *,
    feature_shape: tuple[int, ...],
    compute_features: Callable[[list[int]], Floats],
    batch_size: int,
    on_progress: Callable[[int], object] | None = None,
) -> Floats:
    """Return read-only features of shape (rows, *feature_shape), computing only uncached rows.

    Args:
        cache_directory: The parent directory of all caches.
        cache_key: See `open_cache`. Only the rows of the latest call with this key are kept.
        row_keys: `DIGEST_BYTES` per row, used as both its stamp and its digest.
        feature_shape: The shape of one row.
        compute_features: Returns the features of the uncached row indices of one batch.
        batch_size: The number of consecutive rows in a batch.
        on_progress: Called with the row count of each batch, once the batch is written.
    """
    keys = list(row_keys)
    if not keys:
        return np.empty((0, *feature_shape), np.float32)

    def iterate_batches(cache: FeatureCache) -> Iterator[CacheBatch]:
        for start in range(0, len(keys), batch_size):
            batch_keys = keys[start : start + batch_size]
            entries = [(key, NO_PATIENT) for key in batch_keys]
            yield batch_keys, entries, cache.build_batch(start, batch_keys, compute_features)
            if on_progress:
                on_progress(len(batch_keys))

    with open_cache(cache_directory, cache_key, feature_shape) as cache:
        if not cache.is_current(keys):
            cache.write_generation(iterate_batches(cache))
        return cache.finalize_generation()


class FeatureCache:
    """The generations in one cache directory. Create it with `open_cache`, which locks it."""

    def __init__(
        self, directory: Path, feature_shape: tuple[int, ...], open_files: ExitStack
    ) -> None:
        self._directory = directory
        self._feature_shape = feature_shape
        self._open_files = open_files
        self._row_bytes = 4 * math.prod(feature_shape)
        self._entry_by_stamp: dict[bytes, CacheEntry] = {}
        self._location_by_digest: dict[bytes, tuple[IO[bytes], int]] = {}
        """The file and row index at which each digest's features are stored."""
        self._latest_stamps: list[bytes] = []
        self._latest_generation = 0
        generations = sorted((int(path.stem) for path in directory.glob("*.rows")), reverse=True)
        for generation in generations:
            self._index_generation(generation)

    def get_entry(self, stamp: bytes) -> CacheEntry | None:
        """Return the entry recorded for `stamp`, or None if the file is new or has changed."""
        return self._entry_by_stamp.get(stamp)

    def is_current(self, stamps: list[bytes]) -> bool:
        """Return whether the latest generation contains exactly `stamps`, in order."""
        return self._latest_stamps == stamps

    def build_batch(
        self,
        first_row_index: int,
        digests: Sequence[bytes],
        compute_features: Callable[[list[int]], Floats],
    ) -> Floats:
        """Return the features of the consecutive rows with `digests`, from `first_row_index`.

        `compute_features` is called at most once, with the indices of the uncached rows.
        """
        features = np.empty((len(digests), *self._feature_shape), np.float32)
        uncached_indices = []
        for offset, digest in enumerate(digests):
            if digest in self._location_by_digest:
                features[offset] = self._read_row(digest)
            else:
                uncached_indices.append(first_row_index + offset)
        if uncached_indices:
            offsets = np.subtract(uncached_indices, first_row_index)
            features[offsets] = compute_features(uncached_indices)
        return features

    def write_generation(self, batches: Iterator[CacheBatch]) -> None:
        """Write `batches` as a new generation. Rows written before an exception are kept."""
        self._latest_generation += 1
        self._latest_stamps = []
        pending_keys, pending_patients = bytearray(), bytearray()
        next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
        with (
            self._get_path(self._latest_generation, "rows").open("wb") as rows_file,
            self._get_path(self._latest_generation, "keys").open("wb") as keys_file,
            self._get_path(self._latest_generation, "patients").open("wb") as patients_file,
        ):

            def commit_rows() -> None:
                # Rows are synced first, so that no key on disk refers to an unwritten row.
                rows_file.flush()
                os.fsync(rows_file.fileno())
                keys_file.write(pending_keys)
                keys_file.flush()
                patients_file.write(pending_patients)
                patients_file.flush()
                pending_keys.clear()
                pending_patients.clear()

            try:
                for stamps, entries, features in batches:
                    rows_file.write(features.data)
                    digests, patient_keys = zip(*entries, strict=True)
                    pending_keys += b"".join(map(bytes.__add__, stamps, digests, strict=True))
                    pending_patients += b"".join(patient_keys)
                    self._latest_stamps += stamps
                    self._entry_by_stamp.update(zip(stamps, entries, strict=True))
                    if time.monotonic() > next_commit_time:
                        commit_rows()
                        next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
            finally:
                commit_rows()

    def finalize_generation(self) -> Floats:
        """Delete older generations, and return the latest one's features, mapped read-only."""
        self._open_files.close()
        for path in list(self._directory.glob("*.rows")):
            if int(path.stem) != self._latest_generation:
                self._delete_generation(int(path.stem))
        rows_path = self._get_path(self._latest_generation, "rows")
        return map_rows(rows_path, len(self._latest_stamps), self._feature_shape)

    def _read_row(self, digest: bytes) -> Floats:
        file, row_index = self._location_by_digest[digest]
        file.seek(row_index * self._row_bytes)
        return np.frombuffer(file.read(self._row_bytes), np.float32).reshape(self._feature_shape)

    def _get_path(self, generation: int, suffix: str) -> Path:
        return self._directory / f"{generation}.{suffix}"

    def _delete_generation(self, generation: int) -> None:
        self._get_path(generation, "keys").unlink(missing_ok=True)
        self._get_path(generation, "patients").unlink(missing_ok=True)
        self._get_path(generation, "rows").unlink()

    def _index_generation(self, generation: int) -> None:
        """Index the complete rows of `generation`. Call this from newest to oldest."""
        rows_path = self._get_path(generation, "rows")
        keys, patient_keys = (self._read_keys(generation, name) for name in ("keys", "patients"))
        row_count = min(len(keys) // 2, rows_path.stat().st_size // self._row_bytes)
        stamps, digests = keys[: 2 * row_count : 2], keys[1 : 2 * row_count : 2]
        if all(stamp in self._entry_by_stamp for stamp in stamps):
            # Otherwise every load that fails at an unreadable file would leave one more copy.
            self._delete_generation(generation)
            return
        if not self._latest_generation:
            self._latest_generation, self._latest_stamps = generation, stamps[: len(patient_keys)]
        file = self._open_files.enter_context(rows_path.open("rb"))
        entries = zip(digests, patient_keys, strict=False)
        self._entry_by_stamp.update(zip(stamps, entries, strict=False))
        self._location_by_digest.update(
            (digest, (file, row_index)) for row_index, digest in enumerate(digests)
        )

    def _read_keys(self, generation: int, suffix: str) -> list[bytes]:
        """Return the complete keys in one file of `generation`, which may be short or absent."""
        path = self._get_path(generation, suffix)
        data = path.read_bytes() if path.exists() else b""
        keys: list[bytes] = np.frombuffer(
            data, f"V{DIGEST_BYTES}", len(data) // DIGEST_BYTES
        ).tolist()
        return keys

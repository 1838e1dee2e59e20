"""Feature arrays that are built block by block, and spill to disk when too large for memory."""

import math
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedmend.arrays import Array, Floats
from fedmend.data import limits


def compute_rows_per_block(row_shape: tuple[int, ...]) -> int:
    """Return how many float32 rows of `row_shape` fit in `limits.BLOCK_BYTES`; at least one."""
    return max(1, limits.BLOCK_BYTES // (4 * math.prod(row_shape) or 1))


def iterate_blocks(array: Array) -> Iterator[Array]:
    """Yield consecutive views of `array`'s rows, one block at a time."""
    step = compute_rows_per_block(array.shape[1:])
    return (array[start : start + step] for start in range(0, len(array), step))


class _PageReleasingMemmap(np.memmap[Any, Any]):
    """Releases the pages of earlier reads on each access, which bounds resident memory."""

    _mmap: mmap.mmap | None

    def __getitem__(self, index: Any) -> Any:
        self._release_pages()
        return self.view(np.ndarray)[index]

    def take(self, *args: Any, **kwargs: Any) -> Any:
        self._release_pages()
        return self.view(np.ndarray).take(*args, **kwargs)

    def _release_pages(self) -> None:
        if self._mmap is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._mmap.madvise(mmap.MADV_DONTNEED)


def map_rows(file: IO[bytes] | Path, row_count: int, row_shape: tuple[int, ...]) -> Floats:
    """Memory-map the start of `file`, read-only, as float32 of shape (row_count, *row_shape)."""
    is_large = 4 * row_count * math.prod(row_shape) > limits.RESIDENT_BYTES
    array_class = _PageReleasingMemmap if is_large else np.memmap
    return array_class(file, np.float32, "r", shape=(row_count, *row_shape))


class RowBuffer:
    """Accumulates float32 rows of `row_shape`.

    Above `limits.RESIDENT_BYTES`, the rows move to a temporary file in `spill_directory`, or in the
    system's temporary directory if that is None.
    """

    def __init__(self, row_shape: tuple[int, ...], spill_directory: Path | None) -> None:
        self._row_shape = row_shape
        self._spill_directory = spill_directory
        # Pages cost nothing until they are written, and `to_array` returns the unused ones.
        capacity = limits.RESIDENT_BYTES // (4 * math.prod(row_shape) or 1)
        self._resident_rows = np.empty((capacity, *row_shape), np.float32)
        self._spill_file: IO[bytes] | None = None
        self.row_count = 0

    def append_rows(self, rows: Floats) -> None:
        """Append `rows`. Raise LimitError if the total row count or size exceeds its limit."""
        start, self.row_count = self.row_count, self.row_count + len(rows)
        total_bytes = 4 * self.row_count * math.prod(self._row_shape)
        limits.check_limit(self.row_count, limits.MAX_ROWS, "rows")
        limits.check_limit(total_bytes, limits.MAX_FEATURE_BYTES, "bytes of features")
        if self.row_count <= len(self._resident_rows):
            self._resident_rows[start : self.row_count] = rows
            return
        if self._spill_file is None:
            self._spill_file = self._open_spill_file()
            self._spill_file.write(self._resident_rows[:start].data)
            self._resident_rows = self._resident_rows[:0].copy()
        self._spill_file.write(np.ascontiguousarray(rows).data)

    def to_array(self) -> Floats:
        """Return all rows, memory-mapped if they were spilled. Call this once, last."""
        if self._spill_file is None:
            self._resident_rows.resize((self.row_count, *self._row_shape), refcheck=False)
            return self._resident_rows
        with self._spill_file:
            self._spill_file.flush()
            return map_rows(self._spill_file, self.row_count, self._row_shape)

    def _open_spill_file(self) -> IO[bytes]:
        if self._spill_directory:
            self._spill_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._spill_directory)


def canonicalize_features(values: Array) -> Floats:
    """Copy `values` to float32 with one bit pattern for zero and for NaN, so digests agree."""
    with np.errstate(over="ignore", invalid="ignore"):
        features: Floats = values.astype(np.float32, order="C")
        features += 0.0  # Converts -0.0 to 0.0.
    features[np.isnan(features)] = np.nan
    return features

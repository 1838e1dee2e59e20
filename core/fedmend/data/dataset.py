"""The parsed samples of one site."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmend.arrays import Array, Floats, Ints
from fedmend.data.ids import get_id_stem
from fedmend.data.row_buffer import iterate_blocks
from fedmend.study.label_task import UNKNOWN

DIGEST_BYTES = 16
UNLABELLED = UNKNOWN

RowView = dict[str, str] | bytes | Sequence[bytes]
"""A sample as shown to a reviewer: text by column name, a PNG, or the PNG of each slice."""


def hash_sample(sample: Array) -> bytes:
    """Return the first `DIGEST_BYTES` of the SHA-256 of `sample`'s values, in C order."""
    return hashlib.sha256(np.ascontiguousarray(sample).data).digest()[:DIGEST_BYTES]


@dataclass(frozen=True)
class Dataset:
    """The ids, features and labels of a source, in row order."""

    ids: list[str]
    features: Floats
    """Float32, (rows, *input_shape), unscaled, NaN where missing. May be memory-mapped."""
    labels: Ints
    """(rows, *label_shape), as the study's `LabelTask` defines."""
    render_row: Callable[[int], RowView]
    """Returns the reviewer's view of the row at an index. The view never includes the label."""
    content_digests: Array | None = None
    """(rows, DIGEST_BYTES), for images, volumes and text only.

    Hashed instead of `features`, because an encoder's rounding errors differ between machines.
    """
    patients: list[str] | None = None
    """Each row's normalized patient id, or None if the source has no groups. Never send it."""
    compute_former_digest: Callable[[int], str | None] = lambda row_index: None
    """Returns the digest that a row had before a reader was fixed or its values were mapped."""
    has_positional_ids: bool = False
    """Whether `ids` are row numbers, which change when other rows are added or removed."""
    source_rows: Ints | None = None
    """(rows,) each sample's 1-based row in a table or manifest, or its index in an archive."""

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def row_index_by_id(self) -> dict[str, int]:
        return {sample_id: row_index for row_index, sample_id in enumerate(self.ids)}

    def compute_row_digest(self, row_index: int) -> str:
        """Return the hex digest of the sample at `row_index`, excluding its id and label.

        It detects that a sample has changed since it was reviewed.
        """
        if self.content_digests is None:
            return hash_sample(self.features[row_index]).hex()
        return bytes(self.content_digests[row_index]).hex()

    def find_row_index(self, sample: str, digest: str) -> int | None:
        """Return the row that was stored with the id `sample` and `digest`, or None.

        The id and the digest may also be those that the same, unchanged sample had formerly.
        """
        row_index = self.row_index_by_id.get(sample)
        if row_index is None:
            candidates = self._row_indices_by_id_stem.get(get_id_stem(sample), [])
        else:
            candidates = [row_index]
        for compute_digest in (self.compute_row_digest, self.compute_former_digest):
            matches = [index for index in candidates if compute_digest(index) == digest]
            if len(matches) == 1:
                return matches[0]
        return None

    @cached_property
    def _row_indices_by_id_stem(self) -> dict[str, list[int]]:
        row_indices = defaultdict(list)
        for row_index, sample in enumerate(self.ids):
            row_indices[get_id_stem(sample)].append(row_index)
        return row_indices

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of ids, features and labels, in row order, for any source format."""
        hasher = hashlib.sha256(f"{len(self)}\0".encode())
        hasher.update("\0".join(self.ids).encode(errors="surrogatepass"))
        content = self.features if self.content_digests is None else self.content_digests
        for block in iterate_blocks(content):
            hasher.update(np.ascontiguousarray(block).data)
        hasher.update(self.labels.tobytes())
        return hasher.hexdigest()

"""A table's column of free text, whose encoding follows the table's other features."""

import hashlib
import unicodedata
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmend.arrays import Floats
from fedmend.data import limits, sheets
from fedmend.data.dataset import DIGEST_BYTES, Dataset, RowView
from fedmend.data.images.cache import load_or_compute_features
from fedmend.data.label_columns import report_cells
from fedmend.data.load_context import LoadContext
from fedmend.data.names import DEFAULT_MISSING_MARKERS
from fedmend.data.row_buffer import RowBuffer, iterate_blocks
from fedmend.data.sheets.grid import SheetBlock
from fedmend.data.views import render_features
from fedmend.progress import ProgressReporter

_MAX_BATCH_SIZE = 1_024
_CHARACTERS_PER_BATCH = 1 << 17
"""With the mean length of a text, this bounds the time between reports of progress."""


class TextColumn:
    """Collects the column `data.text` of the blocks of one table."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._name = context.spec.data.text or ""
        self._chunks: list[pa.Array] = []

    def append_block(self, block: SheetBlock) -> None:
        """Append the texts of `block`, spelled the same whichever program saved them."""
        column = self._context.mapping.get_column(self._name)
        cells = sheets.get_column_text(block, column)
        is_long = pc.utf8_length(cells).to_numpy() > limits.MAX_TEXT_CHARACTERS
        cause = f"has more than the limit of {limits.MAX_TEXT_CHARACTERS:,} characters"
        report_cells(self._context, block, column, is_long, cause)
        self._chunks.append(pa.array(map(_normalize_text, cells.to_pylist()), pa.string()))
        byte_count = sum(chunk.nbytes for chunk in self._chunks)
        limits.check_limit(byte_count, limits.MAX_LIST_BYTES, "bytes of text")

    def extend_dataset(self, table: Dataset) -> Dataset:
        """Return `table`, which holds only `data.features`, with the texts in every sample."""
        context, data_spec = self._context, self._context.spec.data
        texts = pa.chunked_array(self._chunks, pa.string())
        text_digests = [_hash_bytes(text.as_py().encode()) for text in texts]
        digests = b"".join(
            _hash_bytes(text_digest + row.tobytes())
            for text_digest, row in zip(text_digests, table.features, strict=True)
        )
        features = table.features
        if not context.validate_only and not context.problems:
            features = self._join_features(features, self._encode_texts(texts, text_digests))

        def render_row(row_index: int) -> RowView:
            view = render_features(data_spec, features[row_index])
            assert isinstance(view, dict)
            return {self._name: texts[row_index].as_py(), **view}

        content_digests = np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES)
        return replace(
            table, features=features, render_row=render_row, content_digests=content_digests
        )

    def _encode_texts(self, texts: pa.ChunkedArray, digests: list[bytes]) -> Floats:
        """Return the (rows, width) features of `texts`, NaN for a blank one."""
        context, encoder_spec = self._context, self._context.spec.data.encoder
        assert encoder_spec

        def compute_features(row_indices: list[int]) -> Floats:
            batch = [texts[row_index].as_py() for row_index in row_indices]
            features_by_text = {"": np.full(encoder_spec.width, np.nan, np.float32)}
            if distinct_texts := list(dict.fromkeys(filter(None, batch))):
                encoded = context.encoder.encode(distinct_texts)
                features_by_text.update(zip(distinct_texts, encoded, strict=True))
            return np.stack([features_by_text[text] for text in batch])

        batch_size = _CHARACTERS_PER_BATCH * len(texts) // (texts.nbytes or 1)
        return load_or_compute_features(
            context.cache_directory,
            (context.source.absolute(), self._name, encoder_spec.digest, encoder_spec.probe),
            digests,
            feature_shape=(encoder_spec.width,),
            compute_features=compute_features,
            batch_size=min(max(batch_size, 1), _MAX_BATCH_SIZE),
            on_progress=ProgressReporter("texts", len(texts)).advance,
        )

    def _join_features(self, table_features: Floats, text_features: Floats) -> Floats:
        if not table_features.size:
            return text_features
        buffer = RowBuffer(self._context.spec.data.input_shape, self._context.cache_directory)
        for block in iterate_blocks(text_features):
            start = buffer.row_count
            buffer.append_rows(np.hstack([table_features[start : start + len(block)], block]))
        return buffer.to_array()


def _normalize_text(text: str) -> str:
    if text.lower() in DEFAULT_MISSING_MARKERS:
        return ""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _hash_bytes(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]

"""Open a text file in the encoding that it was saved in, decompressing gzip."""

import gzip
import io
from collections.abc import Iterable
from pathlib import Path
from typing import IO, TextIO

lazy import chardet

_SAMPLE_BYTES = 1 << 16
_CODE_PAGES = (*(f"cp{page}" for page in (1252, *range(1250, 1259), 874, 932, 949, 950)), "gbk")
_MIN_CONFIDENCE_RATIO = 0.5
"""Windows-1252, the commonest code page, is preferred if it scores this fraction of the best."""


def open_text(path: Path, vocabulary: Iterable[str]) -> TextIO:
    """Open `path` for reading. Bytes that are invalid in its encoding become U+FFFD.

    A few accented letters do not identify a code page, so the names in `vocabulary`, which the
    file is expected to contain, take precedence over the detector.
    """
    with _open_bytes(path) as file:
        chunks = iter(lambda: file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES), b"")
        sample = next((chunk for chunk in chunks if not chunk.isascii() or 0 in chunk[:2]), b"")
    return io.TextIOWrapper(_open_bytes(path), _detect_encoding(sample, vocabulary), "replace")


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")  # type: ignore[return-value]


def _detect_encoding(sample: bytes, vocabulary: Iterable[str]) -> str:
    if sample.decode(errors="ignore").encode() == sample and 0 not in sample[:2]:
        return "utf-8-sig"  # Skips loading the detector's models, which takes 0.1 s.
    guesses = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
    )
    min_confidence = _MIN_CONFIDENCE_RATIO * guesses[0]["confidence"]
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] >= min_confidence]
    detected = "cp1252" if "Windows-1252" in likely else likely[0] or "utf-8-sig"
    words = {word.casefold() for word in vocabulary if not word.isascii()}

    def count_words(encoding: str) -> int:
        text = sample.decode(encoding, "replace").casefold() if words else ""
        return sum(word in text for word in words)

    return max((detected, "utf-8-sig", *_CODE_PAGES, "mac_roman"), key=count_words)

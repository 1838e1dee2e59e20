"""Limits on a data source, which are checked before the input can exhaust memory."""

from zipfile import ZipFile

from fedmend.errors import LimitError

MAX_ROWS = 10_000_000
MAX_COLUMNS = 16_384
MAX_LINE_CHARACTERS = 1 << 22
MAX_ID_CHARACTERS = 1_000
MAX_TEXT_CHARACTERS = 1_000_000
MAX_VOXELS = 1 << 29
MAX_PIXELS = 80_000_000
MAX_DIRECTORY_DEPTH = 16
MAX_WORKBOOK_BYTES = 1 << 30
MAX_SHEET_CELLS = 1 << 25
MAX_FEATURE_BYTES = 1 << 40
MAX_LIST_BYTES = 1 << 30
"""The maximum size of data that is loaded into memory whole, such as ids and labels."""
MAX_COMPRESSION_RATIO = 200
"""Applies to archives whose uncompressed size exceeds `RESIDENT_BYTES`."""

BLOCK_BYTES = 1 << 23
"""The amount of a source that is processed at a time."""
RESIDENT_BYTES = 1 << 28
"""Feature arrays larger than this are stored on disk."""


def check_limit(count: int, limit: int, unit: str) -> None:
    """Raise LimitError if `count` exceeds `limit`. `unit` names what is counted."""
    if count > limit:
        raise LimitError(f"more than the limit of {limit:,} {unit}")


def check_uncompressed_size(archive: ZipFile) -> int:
    """Return the uncompressed size of `archive` in bytes. Raise LimitError for a zip bomb.

    The declared sizes are reliable, because `zipfile` never reads beyond them.
    """
    compressed_bytes = sum(entry.compress_size for entry in archive.infolist())
    uncompressed_bytes = sum(entry.file_size for entry in archive.infolist())
    if uncompressed_bytes > max(RESIDENT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise LimitError(
            f"decompresses to {uncompressed_bytes:,} bytes, "
            f"more than the limit of {MAX_COMPRESSION_RATIO} times its size"
        )
    return uncompressed_bytes


def check_single_frame(frame_count: int) -> None:
    """Raise LimitError if an image's `frame_count` exceeds one."""
    if frame_count > 1:
        raise LimitError(
            f"contains {frame_count:,} frames; export a single frame, or for DICOM use "
            '`data.kind = "volumes"`'
        )

"""Parse a DICOM file, tolerating a missing preamble and empty optional tags."""

from contextlib import suppress
from typing import IO, Any

from fedmend.arrays import Array
from fedmend.data import limits
from fedmend.errors import InvalidError, NotFoundError

try:
    import pydicom
    from pydicom import uid
    from pydicom.pixels.decoders.base import get_decoder
except ImportError:
    raise NotFoundError("DICOM needs: pip install 'fedmend[dicom]'") from None

Tags = Any
"""A `pydicom.Dataset`."""

_IMAGE_PRESENTATION_GROUP = 0x0028
_REQUIRED_KEYWORDS = ("Rows", "Columns", "BitsAllocated", "PhotometricInterpretation")
_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_FRAME_SEQUENCES = (
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "PixelMeasuresSequence",
    "PlaneOrientationSequence",
    "PlanePositionSequence",
)
_SYNTAX_BY_ENCODING: dict[tuple[bool | None, bool | None], uid.UID] = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_DEFERRED_BYTES = 1 << 25
"""Larger elements are read only after the limits have been checked."""


def read_dicom(file: IO[bytes]) -> tuple[Tags, Array]:
    """Return the tags of the single-frame `file`, as `select_frame` leaves them, and its frame."""
    if not has_image(tags := read_tags(file)):
        raise InvalidError("the DICOM file contains no image; remove it from the source")
    limits.check_single_frame(get_frame_count(tags))
    frames = decode_frames(tags)
    limits.check_single_frame(len(frames))
    select_frame(tags, 0)
    return tags, frames[0]


def read_header(file: IO[bytes]) -> Tags:
    """Return the tags that precede the pixels of `file`."""
    return pydicom.dcmread(file, stop_before_pixels=True, force=True)


def read_tags(file: IO[bytes]) -> Tags:
    """Return the tags of `file` without its empty image tags. Keep `file` open to decode it."""
    tags = pydicom.dcmread(file, defer_size=_DEFERRED_BYTES, force=True)
    if not has_image(tags):
        return tags
    _remove_empty_tags(tags)
    if missing_keywords := [keyword for keyword in _REQUIRED_KEYWORDS if keyword not in tags]:
        raise InvalidError(f"the DICOM file lacks {', '.join(missing_keywords)}")
    limits.check_limit(tags.Rows * tags.Columns, limits.MAX_PIXELS, "pixels")
    if tags.get("SamplesPerPixel", 1) > 1:
        tags.setdefault("PlanarConfiguration", 0)
    if not tags.file_meta.get("TransferSyntaxUID"):
        tags.file_meta.TransferSyntaxUID = _SYNTAX_BY_ENCODING[tags.original_encoding]
    return tags


def has_image(tags: Tags) -> bool:
    """Return whether `tags` include pixels, unlike those of a report or a structure set."""
    return any(keyword in tags for keyword in _PIXEL_KEYWORDS)


def get_frame_count(tags: Tags) -> int:
    """Return the number of frames that `tags` declare."""
    return int(tags.get("NumberOfFrames") or 1)


def decode_frames(tags: Tags) -> Array:
    """Return the stored values: (frames, rows, columns), or RGB with a last axis."""
    values = _decode_pixel_data(tags)
    return values if values.ndim > 2 + (tags.SamplesPerPixel > 1) else values[None]


def select_frame(tags: Tags, index: int) -> bool:
    """Copy an enhanced image's transforms and geometry of frame `index` to the top of `tags`.

    Returns whether the frame has a position of its own.
    """
    shared_groups = list(tags.get("SharedFunctionalGroupsSequence") or [])
    own_groups = list((tags.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1])
    for group in (*shared_groups, *own_groups):
        for keyword in _FRAME_SEQUENCES:
            for item in group.get(keyword) or []:
                tags.update(item)
        _remove_empty_tags(tags)
    return any(group.get("PlanePositionSequence") for group in own_groups)


def _remove_empty_tags(tags: Tags) -> None:
    for tag in [tag for tag in tags.keys() if tag >> 16 == _IMAGE_PRESENTATION_GROUP]:  # noqa: SIM118
        if tags.get_item(tag).value in (None, b"", ""):
            del tags[tag]


def _decode_pixel_data(tags: pydicom.Dataset) -> Array:
    syntax = tags.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise InvalidError(f"compressed as {syntax.name}, which cannot be decoded") from None
    # JPEG decoders round differently, so one that every site has comes first.
    plugins = sorted(decoder.available_plugins, key=lambda name: name != "pillow")
    for plugin in plugins if decoder.is_encapsulated else [""]:
        with suppress(AttributeError, RuntimeError, ValueError, StopIteration):
            return decoder.as_array(tags, decoding_plugin=plugin)[0]
    if syntax.is_compressed and syntax != uid.RLELossless and "pylibjpeg" not in plugins:
        raise InvalidError(
            f"compressed as {syntax.name}, which needs: pip install 'fedmend[dicom-codecs]'"
        )
    raise InvalidError(
        f"the pixel data ({syntax.name}) is truncated, corrupt, or does not match the image's tags"
    )

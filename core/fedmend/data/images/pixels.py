"""Decode one image file to pixels in 0..1 of the study's shape, or to a reviewer's view."""

import io
import logging
import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedmend.arrays import Array, Floats
from fedmend.data import views
from fedmend.data.images import pillow_file
from fedmend.data.images.levels import ScaledImage, Window, to_8_bits
from fedmend.data.images.listing import is_dicom
from fedmend.errors import InvalidError, NotFoundError
from fedmend.study.data_spec import DataSpec
lazy from fedmend.data.images import dicom, former_levels

log = logging.getLogger(__name__)

MAX_VIEW_SIDE = 1_024
"""The maximum width and height of the image shown to a reviewer, in pixels."""
_MIN_DRAFT_SIDE = 256
"""Reduced-size JPEG decoding keeps at least this many pixels per side."""


class DecodedSample(NamedTuple):
    """An image or a volume. See `ScaledImage`."""

    pixels: Array
    """Float32 in 0..1, or uint8."""
    level_cause: str
    patient: str
    warnings: Sequence[str] = ()
    """Predicates that `check` notes, such as "have no orientation"."""


def read_image(path: str, data_spec: DataSpec) -> DecodedSample:
    """Return the image at `path` resized to `data_spec.shape`, and never cropped.

    Raises InvalidError if the file is not a readable image within the limits.
    """
    scaled = _decode_file(path, data_spec.window, _get_draft_side(data_spec), for_display=False)
    return DecodedSample(_resize_image(scaled.image, data_spec), scaled.level_cause, scaled.patient)


def read_8_bit_image(path: str, window: Window | None) -> DecodedSample:
    """Return the image at `path` at its own size, as uint8 of (height, width[, 3])."""
    scaled = _decode_file(path, window, sys.maxsize, for_display=False)
    values = np.asarray(scaled.image)
    values = to_8_bits(values) if scaled.image.mode == "F" else values
    return DecodedSample(values, scaled.level_cause, scaled.patient)


def read_former_pixels(path: str, data_spec: DataSpec) -> Floats:
    """Like `read_image`, but with the levels of `former_levels`."""
    with open_file(path) as file:
        if is_dicom(file):
            return _resize_image(former_levels.decode_dicom(file, data_spec.window), data_spec)
        image = former_levels.decode_with_pillow(file, data_spec.window, _get_draft_side(data_spec))
        return _resize_image(image, data_spec)


def render_png(path: str, data_spec: DataSpec) -> bytes:
    """Return the image at `path` as a PNG for a reviewer."""
    image = _decode_file(path, data_spec.window, MAX_VIEW_SIDE, for_display=True).image
    # A display has 256 grey levels, and high-depth images rarely use their whole range.
    return encode_view(image, stretches_contrast=image.mode == "F" and not data_spec.window)


def encode_view(image: Image.Image, *, stretches_contrast: bool = False) -> bytes:
    """Shrink `image` in place to at most `MAX_VIEW_SIDE` per side, and return it as a PNG."""
    image.thumbnail((MAX_VIEW_SIDE, MAX_VIEW_SIDE), Image.Resampling.BILINEAR, reducing_gap=1)
    pixels = _to_float_array(image)
    return views.encode_png(views.stretch_contrast(pixels) if stretches_contrast else pixels)


def _get_draft_side(data_spec: DataSpec) -> int:
    return max(2 * max(data_spec.shape[1:]), _MIN_DRAFT_SIDE)


def _resize_image(image: Image.Image, data_spec: DataSpec) -> Floats:
    channel_count, height, width = data_spec.shape
    if image.mode == "RGB" and channel_count == 1:
        image = image.convert("L")
    if image.size != (width, height):
        if image.mode == "L":  # Resize in float, so that the result is independent of bit depth.
            image = Image.fromarray(_to_float_array(image)[0])
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
    pixels = np.empty(data_spec.shape, np.float32)
    pixels[:] = _to_float_array(image)
    return pixels


def _to_float_array(image: Image.Image) -> Floats:
    """Return `image` as (channels, height, width) in 0..1."""
    values = np.asarray(image)
    values = values.transpose(2, 0, 1) if values.ndim == 3 else values[None]
    return values if image.mode == "F" else values / np.float32(255)


def _decode_file(
    path: str, window: Window | None, draft_side: int, *, for_display: bool
) -> ScaledImage:
    with open_file(path) as file:
        if is_dicom(file):
            return dicom.decode_dicom(file, window, for_display=for_display)
        return pillow_file.decode_with_pillow(file, window, draft_side)


@contextmanager
def open_file(path: str) -> Iterator[io.BufferedReader]:
    """Open `path`, and convert any failure to read or decode it to an InvalidError."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116 - a Path would cost more
            raise InvalidError("not a file")
        with open(path, "rb") as file:  # noqa: PTH123
            yield file
    except InvalidError, NotFoundError:
        raise
    except Exception as error:  # Decoders raise arbitrary exception types for a corrupt file.
        log.debug("cannot decode %s", path, exc_info=True)
        cause = getattr(error, "strerror", None) or "it is truncated, corrupt or non-standard"
        raise InvalidError(f"cannot be read: {cause}") from None

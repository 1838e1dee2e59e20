"""Decode PNG, JPEG and TIFF files to upright images, for any bit depth and polarity."""

import io
import sys
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from fedmend.arrays import Array
from fedmend.data import limits
from fedmend.data.images import levels
from fedmend.data.images.levels import ScaledImage, Window
from fedmend.errors import InvalidError

HIGH_DEPTH_MODES = ("I;16", "I;16B", "I;16L", "I;16N", "I", "F")

# `Image.open` would warn about an image's size before `limits.MAX_PIXELS` could be checked.
_OPENER_BY_SIGNATURE: dict[bytes, Callable[[IO[bytes]], Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.jpeg_factory,
    b"II": TiffImagePlugin.TiffImageFile,
    b"MM": TiffImagePlugin.TiffImageFile,
}
_TIFF_WHITE_IS_ZERO = 0
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def open_image(file: io.BufferedReader, draft_side: int) -> Any:
    """Open `file` and check its limits. A large JPEG may shrink to `draft_side` pixels a side."""
    file.seek(0)
    if not (opener := _OPENER_BY_SIGNATURE.get(file.peek(2)[:2])):
        raise InvalidError("not a PNG, JPEG, TIFF or DICOM image")
    image = opener(file)
    limits.check_limit(image.width * image.height, limits.MAX_PIXELS, "pixels")
    if image.format != "MPO":  # MPO is a camera JPEG whose additional frames are previews.
        limits.check_single_frame(getattr(image, "n_frames", 1))
    image.draft(None, (draft_side, draft_side))
    return image


def get_level_format(image: Image.Image) -> tuple[Window, bool]:
    """Return the nominal range of a high-depth grey `image`, and whether it needs inverting."""
    tags = getattr(image, "tag_v2", {})
    bit_depth = min(16, tags.get(ExifTags.Base.BitsPerSample, [16])[0])
    # Pillow inverts white-is-zero images only if they are 8-bit.
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
    return (0, 1 if image.mode == "F" else 2**bit_depth - 1), is_inverted


def decode_with_pillow(
    file: io.BufferedReader, window: Window | None, draft_side: int
) -> ScaledImage:
    """Decode `file`. The study's `window` applies if it has more than 8 bits per channel."""
    image = open_image(file, draft_side)
    is_deep_colour = image.mode in ("RGB", "RGBA") and ";16" in _get_raw_mode(image.tile[0])
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in HIGH_DEPTH_MODES:
        return _scale_greyscale(image, window)
    if is_deep_colour and window:
        high_bytes = np.asarray(image)[..., :3].astype(np.uint16)
        values = high_bytes << 8 | _decode_low_bytes(open_image(file, draft_side))
        return levels.apply_colour_window(values, window)
    if image.mode not in ("L", "RGB"):
        image.info.pop("transparency", None)
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    return ScaledImage(image, levels.NOMINAL_RANGE if is_deep_colour else levels.AS_STORED)


def _scale_greyscale(image: Image.Image, window: Window | None) -> ScaledImage:
    values, cause = np.asarray(image), levels.STUDY_WINDOW
    nominal_range, is_inverted = get_level_format(image)
    if window is None:
        window = levels.select_default_window(values, nominal_range)
        cause = levels.NOMINAL_RANGE if window == nominal_range else levels.AS_STORED
    elif is_inverted:
        window = levels.mirror_window(window, nominal_range, values)
    pixels = levels.apply_window(values, window, is_inverted=is_inverted)
    return ScaledImage(Image.fromarray(pixels), cause)


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _decode_low_bytes(image: Any) -> Array:
    """Return the low bytes of 16-bit colours, which Pillow keeps if told the wrong byte order."""
    mode = _get_raw_mode(image.tile[0])
    is_grey = mode.startswith("LA")  # Unpacked as RGBA, its second channel is the low byte.
    mode = "RGBA" if is_grey else mode[:-1] + _OPPOSITE_BYTE_ORDER[mode[-1]]
    image.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
        for tile in image.tile
    ]
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)[..., slice(1, 2) if is_grey else slice(3)]

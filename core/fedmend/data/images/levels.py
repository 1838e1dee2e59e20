"""Scale pixel values of any bit depth to levels from 0 (black) to 1 (white)."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from fedmend.arrays import Array, Floats
from fedmend.errors import InvalidError

Window = tuple[float, float]
"""The lowest and highest value of a range that is scaled to 0..1."""

# The causes that a note gives for a nearly black or nearly white image.
STUDY_WINDOW = "their values lie at or beyond one end of the study's `window`"
FILE_WINDOW = "the window or lookup table in the file shows them so; a study `window` overrides it"
NOMINAL_RANGE = "they use only part of their bit depth's range, so the study needs a `window`"
AS_STORED = "they are stored that way"

_STRAY_PIXEL_FRACTION = 0.01
_STRAY_VALUE_FRACTION = 0.05


class ScaledImage(NamedTuple):
    image: Image.Image
    """In mode L, RGB, or F with values in 0..1."""
    level_cause: str = AS_STORED
    """What determined the levels."""
    patient: str = ""
    """The patient id that the file records, if any."""


def select_default_window(values: Array, nominal_range: Window | None) -> Window:
    """Return the format's `nominal_range` if it holds `values`, and otherwise their own range.

    A few or slightly negative integers are noise. They are clipped, and do not change the scale.
    """
    low, high = float(values.min()), float(values.max())
    if not nominal_range or high > nominal_range[1]:
        return low, high
    is_noise = values.dtype.kind == "i" and (
        -low <= _STRAY_VALUE_FRACTION * high or np.mean(values < 0) <= _STRAY_PIXEL_FRACTION
    )
    return nominal_range if low >= nominal_range[0] or is_noise else (low, high)


def apply_window(values: Array, window: Window, *, is_inverted: bool = False) -> Floats:
    """Scale `window` to 0..1 in float32, and clip. If `is_inverted`, the lowest value is white."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InvalidError("some pixels are NaN or infinite")
    low, high = window
    values = values.astype(np.float32)
    # Inverting before the division gives bit-identical results for both polarities.
    scaled: Floats = (high - values if is_inverted else values - low) / (high - low or 1)
    return scaled.clip(0, 1, out=scaled)


def to_8_bits(levels: Floats) -> Array:
    """Round `levels` in 0..1 to uint8."""
    return np.asarray(np.rint(255 * levels), np.uint8)


def mirror_window(window: Window, value_range: Window, values: Array) -> Window:
    """Reflect `window` within `value_range`, for a file that stores white as its lowest value.

    If that misses `values`, they use fewer bits than declared, and those bits are the range.
    """
    total = sum(value_range)
    if np.mean((total - window[1] < values) & (values < total - window[0])) < _STRAY_PIXEL_FRACTION:
        low, high = np.quantile(values, [_STRAY_PIXEL_FRACTION, 1 - _STRAY_PIXEL_FRACTION])
        used_maximum = 2 ** int(max(high, window[1] - 1)).bit_length() - 1
        if low >= 0 and used_maximum < value_range[1]:
            total = used_maximum
    return total - window[1], total - window[0]


def apply_colour_window(values: Array, window: Window) -> ScaledImage:
    """Apply the study's `window` to (height, width, 3) `values`, which may be grey."""
    if (values == values[..., :1]).all():
        return ScaledImage(Image.fromarray(apply_window(values[..., 0], window)), STUDY_WINDOW)
    return ScaledImage(Image.fromarray(to_8_bits(apply_window(values, window))), STUDY_WINDOW)

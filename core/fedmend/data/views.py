"""Render a sample for a reviewer."""

import io

import numpy as np
lazy from PIL import Image

from fedmend.arrays import Array, Floats
from fedmend.data.dataset import RowView
from fedmend.study.data_spec import DataSpec

MAX_RECORD_VALUES = 1_000
"""The maximum number of values shown of an array sample that is not shaped like an image."""
_FIRST_INEXACT_INTEGER = 1 << 24
"""From here on, one float32 stands for several whole numbers."""


def render_features(data_spec: DataSpec, sample: Floats) -> RowView:
    """Return `sample` as a PNG if it is shaped like an image, otherwise as text by column."""
    if data_spec.kind == "table":
        return {
            name: _format_cell(sample[feature_slice], data_spec.categories.get(name))
            for name, feature_slice in data_spec.feature_slices.items()
        }
    if sample.ndim == 2 or (sample.ndim == 3 and len(sample) in (1, 3)):
        return encode_png(stretch_contrast(sample.reshape(-1, *sample.shape[-2:])))
    values = sample.ravel()[:MAX_RECORD_VALUES, None]
    return {f"x{index}": _format_cell(value) for index, value in enumerate(values)}


def _format_cell(values: Floats, categories: tuple[str, ...] | None = None) -> str:
    """Format one column's `values`: a single number, or a one-hot encoding of `categories`."""
    if np.isnan(values[0]):
        return ""
    if categories:
        return categories[values.argmax()]
    text = np.format_float_positional(values[0], trim="-")
    return f"≈{text}" if abs(values[0]) >= _FIRST_INEXACT_INTEGER else text


def stretch_contrast(values: Array) -> Floats:
    """Scale `values` linearly so that the minimum is 0 and the maximum is 1. NaN counts as 0."""
    values = np.nan_to_num(values).astype(np.float64)
    scaled: Floats = (values - values.min()) / (np.ptp(values) or 1)
    return scaled


def encode_png(pixels: Floats) -> bytes:
    """Encode `pixels`, (channels, height, width) in 0..1, as a PNG with no source metadata."""
    levels = np.rint(pixels * 255).astype(np.uint8)
    buffer = io.BytesIO()
    image = Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0))
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()

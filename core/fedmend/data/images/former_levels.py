"""The levels that release 0.1 gave images, faults included.

A stored correction holds the digest of these pixels. They are computed only to recognise that its
file is unchanged, and never reach a model or a reviewer. Do not fix this module.
"""

import io

import numpy as np
from PIL import Image, ImageOps
lazy from pydicom.pixels import processing

from fedmend.arrays import Array
from fedmend.data.images import pillow_file
from fedmend.data.images.levels import Window, apply_window
lazy from fedmend.data.images import dicom, dicom_file


def decode_with_pillow(file: io.BufferedReader, window: Window | None, side: int) -> Image.Image:
    """Decode a PNG, JPEG or TIFF `file`, where `side` is the draft size."""
    image = pillow_file.open_image(file, side)
    if image.mode not in pillow_file.HIGH_DEPTH_MODES:
        return pillow_file.decode_with_pillow(file, None, side).image
    nominal_range, is_inverted = pillow_file.get_level_format(image)
    ImageOps.exif_transpose(image, in_place=True)
    window = _mirror_window(window, sum(nominal_range)) if is_inverted else window
    return _scale_values(np.asarray(image), nominal_range, window, is_inverted)


def decode_dicom(file: io.BufferedReader, window: Window | None) -> Image.Image:
    """Decode a DICOM `file`."""
    tags, values = dicom_file.read_dicom(file)
    modality, bit_depth = tags.get("Modality"), tags.get("BitsStored", 32)
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        values = processing.apply_color_lut(values, tags)
        bit_depth = tags.RedPaletteColorLookupTableDescriptor[2]
    if values.ndim == 3:
        return Image.fromarray((values >> max(0, bit_depth - 8)).astype(np.uint8))
    values = processing.apply_modality_lut(values, tags)
    is_inverted = tags.PhotometricInterpretation == "MONOCHROME1"
    if modality == "CT":
        window = window or dicom.HOUNSFIELD_WINDOW
    elif bit_depth <= 8:
        window = None
    elif is_inverted:
        minimum = -(2 ** (bit_depth - 1)) if tags.get("PixelRepresentation") else 0
        stored_range = np.array([minimum, minimum + 2**bit_depth - 1])
        total = sum(processing.apply_modality_lut(stored_range, tags).tolist())
        window = _mirror_window(window, total)
    if window is None and (tables := tags.get("VOILUTSequence")):
        values = processing.apply_voi(np.rint(values).astype(np.int64), tags)
        window = (0, 2 ** tables[0].LUTDescriptor[2] - 1)
    if window is None:
        window = dicom.get_file_window(tags)
        if window and tags.get("VOILUTFunction") == "SIGMOID":
            low, high = window
            values, window = np.tanh(2 * (values - (low + high) / 2) / (high - low)), (-1, 1)
    has_own_range = modality in dicom.ARBITRARY_UNIT_MODALITIES or bit_depth > 16
    nominal_range = None if has_own_range else (0, 2**bit_depth - 1)
    return _scale_values(values, nominal_range, window, is_inverted)


def _mirror_window(window: Window | None, total: float) -> Window | None:
    return window and (total - window[1], total - window[0])


def _scale_values(
    values: Array, nominal_range: Window | None, window: Window | None, is_inverted: bool
) -> Image.Image:
    low, high = float(values.min()), float(values.max())
    if nominal_range and nominal_range[0] <= low and high <= nominal_range[1]:
        low, high = nominal_range
    return Image.fromarray(apply_window(values, window or (low, high), is_inverted=is_inverted))

"""Convert DICOM's stored values to levels, following PS3.3 C.7.6.3 and C.11.

A grey image passes through the modality transform, a window or VOI table, and its polarity.
"""

from typing import IO, Any

import numpy as np
from PIL import Image
lazy from pydicom.pixels.processing import apply_color_lut

from fedmend.arrays import Array, Bools
from fedmend.data.images import levels
from fedmend.data.images.dicom_file import Tags, read_dicom
from fedmend.data.images.levels import ScaledImage, Window
from fedmend.errors import InvalidError

HOUNSFIELD_WINDOW = (-1024.0, 3071.0)
"""The default window of CT images, in Hounsfield units."""
ARBITRARY_UNIT_MODALITIES = ("MR", "NM", "PT", "RTDOSE")
"""Modalities whose value range is unrelated to their bit depth."""


def decode_dicom(file: IO[bytes], window: Window | None, *, for_display: bool) -> ScaledImage:
    """Decode `file`, where `window` is the study's.

    Without one, a CT image uses the window stored in the file if `for_display` is true, and
    `HOUNSFIELD_WINDOW` otherwise.
    """
    tags, stored_values = read_dicom(file)
    if (colours := _convert_colours(stored_values, tags)) is None:
        scaled = _scale_greyscale(stored_values, tags, window, for_display)
    else:
        scaled = ScaledImage(Image.fromarray(colours))
    return scaled._replace(patient=str(tags.get("PatientID") or ""))


def convert_frame(stored_values: Array, tags: Tags) -> Array:
    """Return one frame of a volume as uint8 RGB, or else as float32 that awaits a window.

    Grey values are rescaled, higher where whiter, and NaN for padding.
    """
    if (colours := _convert_colours(stored_values, tags)) is not None:
        return colours
    values = _apply_modality_transform(stored_values, tags).astype(np.float32)
    if is_inverted(tags):
        values = np.float32(sum(_get_value_range(tags))) - values
    if (is_padding := _mask_padding(stored_values, tags)) is not None:
        values[is_padding] = np.nan
    return values


def is_inverted(tags: Tags) -> bool:
    """Return whether the lowest value is white."""
    # The shape INVERSE also accompanies MONOCHROME1, where it describes the same inversion.
    return bool(
        tags.PhotometricInterpretation == "MONOCHROME1"
        or tags.get("PresentationLUTShape") == "INVERSE"
    )


def _get_value_range(tags: Tags) -> Window:
    """Return the modality values of the lowest and the highest possible stored value."""
    bit_depth = tags.get("BitsStored", 32)
    min_stored = -(2 ** (bit_depth - 1)) if tags.get("PixelRepresentation") else 0
    stored_range = np.array([min_stored, min_stored + 2**bit_depth - 1])
    low, high = _apply_modality_transform(stored_range, tags).tolist()
    return low, high


def _convert_colours(stored_values: Array, tags: Tags) -> Array | None:
    """Return a colour frame as uint8 of (rows, columns, 3), or None for a grey one."""
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        colours, bit_depth = _apply_palette(stored_values, tags)
    elif stored_values.ndim == 2:
        return None
    else:
        colours, bit_depth = stored_values, tags.BitsStored
    return np.asarray(colours >> max(0, bit_depth - 8), np.uint8)


def _apply_palette(stored_values: Array, tags: Tags) -> tuple[Array, int]:
    """Return the (rows, columns, 3) colours of `stored_values`, and their bit depth."""
    descriptor = tags.get("RedPaletteColorLookupTableDescriptor")
    if "SegmentedRedPaletteColorLookupTableData" in tags:
        return apply_color_lut(stored_values, tags)[..., :3], descriptor[2]
    table = np.column_stack(
        [
            _read_table(descriptor, tags.get(f"{colour}PaletteColorLookupTableData"), tags)
            for colour in ("Red", "Green", "Blue")
        ]
    )
    # Writers confuse 8-bit and 16-bit entries in both directions, so the entries decide.
    bit_depth = 8 if table.max() < 256 else max(descriptor[2], int(table.max()).bit_length())
    return _look_up(stored_values, table, descriptor), bit_depth


def _read_table(descriptor: Any, data: Any, tags: Tags) -> Array:
    """Return the entries of a lookup table whose `data` is bytes or numbers (C.11.1.1)."""
    if data is None or np.size(descriptor) != 3:
        raise InvalidError("a DICOM lookup table lacks its descriptor or its data")
    entry_count = descriptor[0] % 2**16 or 2**16
    if isinstance(data, bytes):
        byte_order = "<" if tags.file_meta.TransferSyntaxUID.is_little_endian else ">"
        data = np.frombuffer(data + bytes(len(data) % 2), f"{byte_order}u2")
    words = np.ravel(data).astype("<u2")
    is_packed = descriptor[2] <= 8 and len(words) == (entry_count + 1) // 2 < entry_count
    return (words.view(np.uint8) if is_packed else words)[:entry_count]


def _look_up(values: Array, table: Array, descriptor: Any) -> Array:
    """Map `values` through `table`. Values beyond either end get the entry at that end."""
    # The first mapped value is signed if the input is, but is often stored with the other VR.
    first_value = descriptor[1] % 2**16
    if first_value >= 2**15 and (values.dtype.kind == "i" or values.max() < 2**15):
        first_value -= 2**16
    indices = np.rint(values).astype(np.int64) - first_value
    entries: Array = table.take(indices, axis=0, mode="clip")
    return entries


def _apply_modality_transform(stored_values: Array, tags: Tags) -> Array:
    if item := _get_first_table(tags, "ModalityLUTSequence"):
        table = _read_table(item.LUTDescriptor, item.LUTData, tags)
        return _look_up(stored_values, table, item.LUTDescriptor)
    slope, intercept = get_number(tags, "RescaleSlope") or 1, get_number(tags, "RescaleIntercept")
    if slope == 1 and not intercept:
        return stored_values
    return stored_values.astype(np.float64) * slope + (intercept or 0)


def _scale_greyscale(
    stored_values: Array, tags: Tags, window: Window | None, for_display: bool
) -> ScaledImage:
    values = _apply_modality_transform(stored_values, tags)
    is_padding = _mask_padding(stored_values, tags)
    if is_padding is not None and is_padding.all():
        is_padding = None
    image_values = values if is_padding is None else values[~is_padding]
    modality, bit_depth = tags.get("Modality"), tags.get("BitsStored", 32)
    cause = levels.STUDY_WINDOW
    if modality == "CT":
        # Hounsfield units are comparable across sites; the window in a file is site-specific.
        if not window and not (for_display and get_file_window(tags)):
            window, cause = HOUNSFIELD_WINDOW, levels.AS_STORED
    elif bit_depth <= 8:
        window = None  # Already scaled for display, like an 8-bit PNG.
    elif window and is_inverted(tags):
        window = levels.mirror_window(window, _get_value_range(tags), image_values)
    if window is None:
        (values, window), cause = _apply_file_transform(values, tags), levels.FILE_WINDOW
    if window is None:
        has_arbitrary_range = modality in ARBITRARY_UNIT_MODALITIES or bit_depth > 16
        nominal_range = None if has_arbitrary_range else (0, 2**bit_depth - 1)
        window = levels.select_default_window(image_values, nominal_range)
        is_nominal = window == nominal_range and bit_depth > 8
        cause = levels.NOMINAL_RANGE if is_nominal else levels.AS_STORED
    pixels = levels.apply_window(values, window, is_inverted=is_inverted(tags))
    if is_padding is not None:
        pixels[is_padding] = 0
    return ScaledImage(Image.fromarray(pixels), cause)


def _mask_padding(stored_values: Array, tags: Tags) -> Bools | None:
    """Return the pixels that are not part of the image (C.7.5.1.1.2); None if none is."""
    if (value := tags.get("PixelPaddingValue")) is None:
        return None
    # The cast restores the sign of a value that was stored with the wrong VR.
    sample_type = np.int16 if stored_values.dtype.kind == "i" else np.uint16
    bounds = np.array([value, tags.get("PixelPaddingRangeLimit", value)]).astype(sample_type)
    is_padding: Bools = (bounds.min() <= stored_values) & (stored_values <= bounds.max())
    return is_padding if is_padding.any() else None


def _apply_file_transform(values: Array, tags: Tags) -> tuple[Array, Window | None]:
    """Apply the file's VOI table or sigmoid. Also return the window that remains to be applied."""
    if item := _get_first_table(tags, "VOILUTSequence"):
        table = _read_table(item.LUTDescriptor, item.LUTData, tags)
        bit_depth = max(item.LUTDescriptor[2], int(table.max()).bit_length())
        return _look_up(values, table, item.LUTDescriptor), (0, 2**bit_depth - 1)
    window = get_file_window(tags)
    if window and tags.get("VOILUTFunction") == "SIGMOID":
        low, high = window
        return np.tanh(2 * (values - (low + high) / 2) / (high - low)), (-1, 1)
    return values, window


def get_file_window(tags: Tags) -> Window | None:
    """Return the first window in `tags`, or None if there is no valid one."""
    centre, width = get_number(tags, "WindowCenter"), get_number(tags, "WindowWidth")
    if centre is None or width is None:
        return None
    # The LINEAR function's range is one less than its width.
    offset = 1 if (tags.get("VOILUTFunction") or "LINEAR") == "LINEAR" else 0
    return (centre - width / 2, centre + width / 2 - offset) if width > offset else None


def _get_first_table(tags: Tags, keyword: str) -> Tags | None:
    tables = (item for item in tags.get(keyword) or [] if item.get("LUTDescriptor"))
    return next((item for item in tables if item.get("LUTData") not in (None, b"")), None)


def get_number(tags: Tags, keyword: str) -> float | None:
    """Return the first value of the tag `keyword`, or None if it is absent or blank."""
    try:
        value = np.ravel(tags.get(keyword))[0]
        return None if value is None or not str(value).strip() else float(value)
    except ValueError:
        raise InvalidError(f"the DICOM tag {keyword} is not a number") from None

"""Read a DICOM series or a multi-frame file, ordered by position (PS3.3 C.7.6.2, C.7.6.16)."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmend.arrays import Array, Floats
from fedmend.data.images import dicom, dicom_file
from fedmend.data.images.dicom_file import Tags
from fedmend.data.images.levels import Window
from fedmend.data.images.listing import is_dicom
from fedmend.data.images.pixels import open_file
from fedmend.data.volumes.volume import Volume, check_volume_size
from fedmend.errors import InvalidError

_ORIENTATION_TOLERANCE = 0.01
_MIN_GAP_MM = 1e-3
_MAX_GAP_RATIO = 1.5
"""A gap this many times the median suggests a missing slice."""


class _Frame(NamedTuple):
    values: Array
    steps: Floats | None
    """(3, 3): the unit normal, and the displacements to the next row and the next column."""
    position: float
    """Along the normal, in mm; without `steps`, the instance and frame number."""
    series: str
    patient: str
    is_ct: bool
    window: Window | None


def read_series(paths: Sequence[str]) -> Volume:
    """Return the volume that the DICOM files at `paths` form, whatever their names and order.

    Localizers, and files that hold no image, are skipped.
    """
    frames: list[_Frame] = []
    for path in paths:
        try:
            frames += _read_frames(path)
        except InvalidError as error:
            raise InvalidError(f"{Path(path).name}: {error}" if paths[1:] else str(error)) from None
        check_volume_size(len(frames), frames[0].values.size if frames else 0)
    _check_single_stack(frames)
    frames.sort(key=lambda frame: frame.position)
    gaps = np.diff([frame.position for frame in frames])
    if len(gaps) and gaps.min() < _MIN_GAP_MM:
        raise InvalidError(
            "several slices have the same position, or none; export one phase or echo as the sample"
        )
    middle, warnings = frames[len(frames) // 2], []
    if (steps := middle.steps) is not None and len(gaps):
        steps = steps * [[np.median(gaps)], [1], [1]]
        if gaps.max() > _MAX_GAP_RATIO * np.median(gaps):
            warnings.append("have uneven gaps between slices, so some may be missing")
    values = np.stack([frame.values for frame in frames])
    return Volume(values, steps, middle.is_ct, middle.window, middle.patient, warnings)


def _check_single_stack(frames: list[_Frame]) -> None:
    if not frames:
        raise InvalidError("contains no DICOM image")
    # Some anonymizers give every file a series of its own.
    if 1 < (series_count := len({frame.series for frame in frames})) < len(frames):
        raise InvalidError(f"contains {series_count} series; give each a directory of its own")
    if len({frame.patient for frame in frames}) > 1:
        raise InvalidError("its slices have different patient ids")
    steps = [np.zeros((3, 3)) if frame.steps is None else frame.steps for frame in frames]
    is_parallel = np.ptp(steps, axis=0).max() <= _ORIENTATION_TOLERANCE
    if not is_parallel or len({frame.values.shape for frame in frames}) > 1:
        raise InvalidError("its slices differ in size or orientation; expected one stack")


def _read_frames(path: str) -> Iterator[_Frame]:
    with open_file(path) as file:
        if not is_dicom(file):
            raise InvalidError("not a DICOM file, or a NIfTI file named .nii or .nii.gz")
        tags = dicom_file.read_tags(file)
        if not dicom_file.has_image(tags) or "LOCALIZER" in (tags.get("ImageType") or ()):
            return
        check_volume_size(dicom_file.get_frame_count(tags), tags.Rows * tags.Columns)
        for index, stored_values in enumerate(dicom_file.decode_frames(tags)):
            has_own_position = dicom_file.select_frame(tags, index)
            steps, position = _locate_frame(tags, 0 if has_own_position else index)
            yield _Frame(
                dicom.convert_frame(stored_values, tags),
                steps,
                position,
                str(tags.get("SeriesInstanceUID")),
                str(tags.get("PatientID") or ""),
                tags.get("Modality") == "CT",
                None if dicom.is_inverted(tags) else dicom.get_file_window(tags),
            )


def _locate_frame(tags: Tags, index: int) -> tuple[Floats | None, float]:
    """Return the steps and position of the frame that is `index` after the one `tags` locate."""
    orientation, origin = tags.get("ImageOrientationPatient"), tags.get("ImagePositionPatient")
    if np.size(orientation) != 6 or np.size(origin) != 3:
        return None, (dicom.get_number(tags, "InstanceNumber") or 0) + index
    along_row, along_column = np.array(orientation, float).reshape(2, 3)
    row_spacing, column_spacing = np.array(tags.get("PixelSpacing") or (1, 1), float)
    normal = np.cross(along_row, along_column)
    if index and (offsets := tags.get("GridFrameOffsetVector")):
        offset = float(offsets[index]) - float(offsets[0])
    else:
        gap = dicom.get_number(tags, "SpacingBetweenSlices")
        offset = index * (gap or dicom.get_number(tags, "SliceThickness") or 1)
    steps = np.array([normal, row_spacing * along_column, column_spacing * along_row])
    return steps, float(normal @ np.array(origin, float)) + offset

"""A volume as its file stores it, and its conversion to oriented 8-bit slices."""

from dataclasses import dataclass, field
from itertools import permutations

import numpy as np
from PIL import Image

from fedmend.arrays import Array, Floats
from fedmend.data import limits
from fedmend.data.images.dicom import HOUNSFIELD_WINDOW
from fedmend.data.images.levels import Window, apply_window, to_8_bits
from fedmend.errors import InvalidError
from fedmend.study.data_spec import MAX_SLICES, Plane

# The directions in which the slice, row and column indices grow, in DICOM's patient coordinates:
# x to the patient's left, y to the back, z to the head. These are radiologists' usual views.
_DIRECTIONS_BY_PLANE: dict[Plane, tuple[tuple[int, int, int], ...]] = {
    "axial": ((0, 0, 1), (0, 1, 0), (1, 0, 0)),
    "coronal": ((0, 1, 0), (0, 0, -1), (1, 0, 0)),
    "sagittal": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
_WHITE_QUANTILE = 0.999
"""Without a window, the few brighter voxels are clipped, so that they do not set the scale."""
_MAX_QUANTILE_VOXELS = 1 << 22
_MAX_STRETCHED_SIDE = 4_096
_MAX_ASPECT_RATIO = 2
"""Pixels longer than this suggest that the volume was acquired in another plane."""


def check_volume_size(slice_count: int, values_per_slice: int) -> None:
    """Raise LimitError for a volume that is too large. Call this before reading its voxels."""
    limits.check_limit(slice_count, MAX_SLICES, "slices")
    limits.check_limit(slice_count * values_per_slice, limits.MAX_VOXELS, "voxels")


@dataclass(frozen=True)
class Volume:
    """The voxels of one sample, in the order of its source."""

    values: Array
    """Grey: float32 with three axes, rescaled, NaN for padding. Colour: uint8 with a fourth."""
    steps: Floats | None
    """(3, 3): row i is the displacement along axis i, in patient coordinates. None if unknown."""
    is_ct: bool = False
    display_window: Window | None = None
    patient: str = ""
    warnings: list[str] = field(default_factory=list)
    """Predicates that `check` notes, such as "have no orientation"."""

    def to_slices(self, plane: Plane, window: Window | None, *, for_display: bool = False) -> Array:
        """Return uint8 (slices, height, width[, 3]) in `plane`, with square pixels.

        Levels come from the study's `window`, or else from the whole volume. Adds to `warnings`.
        """
        if min(self.values.shape[:3]) < 2:
            raise InvalidError('has a single slice; single images need `data.kind = "images"`')
        values, aspect_ratio = self._orient_values(plane)
        height, width = values.shape[1:3]
        size = round(width * max(1, 1 / aspect_ratio)), round(height * max(1, aspect_ratio))
        if size != (width, height):
            limits.check_limit(max(size), _MAX_STRETCHED_SIDE, "square pixels per side")
        check_volume_size(len(values), size[0] * size[1])
        if not 1 / _MAX_ASPECT_RATIO <= aspect_ratio <= _MAX_ASPECT_RATIO:
            self.warnings.append(f"were acquired in another plane than `data.plane`, {plane}")
        if values.ndim == 3 and not window:
            window = self._select_window(values, for_display)
        slices = np.empty((len(values), *size[::-1], *values.shape[3:]), np.uint8)
        for index, pixels in enumerate(values):
            if window and pixels.ndim == 2:
                pixels = to_8_bits(apply_window(np.nan_to_num(pixels, nan=window[0]), window))
            image = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
            slices[index] = np.asarray(image)
        return slices

    def _orient_values(self, plane: Plane) -> tuple[Array, float]:
        """Return `values` on the axes closest to `plane`'s, and a pixel's height over its width."""
        if self.steps is None:
            self.warnings.append("record no orientation, so their slices are read as stored")
            return self.values, 1.0
        spacings = np.linalg.norm(self.steps, axis=1)
        if not (np.isfinite(spacings).all() and np.linalg.matrix_rank(self.steps) == 3):
            raise InvalidError("its orientation or voxel spacing is zero or not finite")
        cosines = np.array(_DIRECTIONS_BY_PLANE[plane]) @ (self.steps.T / spacings)
        axes = max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum())
        values = np.moveaxis(self.values, axes, range(3))
        values = np.flip(values, tuple(axis for axis in range(3) if cosines[axis, axes[axis]] < 0))
        # Rounded, since NIfTI stores spacings in float32 and DICOM in a few decimals.
        return values, float(f"{spacings[axes[1]] / spacings[axes[2]]:.4g}")

    def _select_window(self, values: Array, for_display: bool) -> Window:
        if for_display and self.display_window:
            return self.display_window
        if self.is_ct and not for_display:
            self.warnings.append("are CT, whose soft tissue has little contrast with no `window`")
            return HOUNSFIELD_WINDOW
        step = max(1, round((values.size / _MAX_QUANTILE_VOXELS) ** (1 / 3)))
        sample = values[::step, ::step, ::step]
        if not len(sample := sample[np.isfinite(sample)]):
            raise InvalidError("no voxel has a finite value")
        low = max(sample.min(), HOUNSFIELD_WINDOW[0]) if self.is_ct else sample.min()
        high = np.quantile(sample, _WHITE_QUANTILE)
        return float(low), float(high if high > low else sample.max())

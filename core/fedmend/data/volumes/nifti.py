"""Read a NIfTI-1 or NIfTI-2 file, which may be gzipped."""

import math
from typing import Any

import numpy as np

from fedmend.data.volumes.volume import Volume, check_volume_size
from fedmend.errors import InvalidError, NotFoundError

try:
    import nibabel
except ImportError:
    raise NotFoundError("NIfTI needs: pip install 'fedmend[volumes]'") from None

_RAS_TO_LPS = (-1, -1, 1)
# NIfTI records no modality. Only Hounsfield units put this much of a volume at the level of air.
_AIR_RANGE = (-1_100, -800)
_MIN_AIR_FRACTION = 0.01


def read_nifti(path: str) -> Volume:
    """Return the volume at `path`, scaled by its slope and intercept."""
    image: Any = nibabel.load(path, mmap=False)
    shape, dtype = (*image.shape, 1, 1), image.get_data_dtype()
    if math.prod(shape[3:]) > 1:
        raise InvalidError(f"has shape {list(image.shape)}; export one 3D volume as the sample")
    if dtype.kind not in "iuf":
        raise InvalidError(f"has voxels of type {dtype}; expected real numbers")
    check_volume_size(shape[2], shape[0] * shape[1])
    values = image.get_fdata(dtype=np.float32).reshape(shape[:3])
    sample = values[::2, ::2, ::2]
    is_ct = np.mean((_AIR_RANGE[0] < sample) & (sample < _AIR_RANGE[1])) >= _MIN_AIR_FRACTION
    if not (image.header["sform_code"] or image.header["qform_code"]):
        return Volume(values.T, None, bool(is_ct))
    return Volume(values, image.affine[:3, :3].T * _RAS_TO_LPS, bool(is_ct))

"""Study specs and image files for tests of the data readers."""

import numpy as np
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import SecondaryCaptureImageStorage

from fedmend.study.spec import StudySpec


def make_data_study(classes=("cat", "dog"), model=None, **data):
    """Return a study with no review stages, whose `[data]` table is `data`."""
    values = {"classes": classes, "data": data, "model": model or {}, "budget": {"stages": 0}}
    return StudySpec.from_dict(values | {"privacy": {"epsilon": float("inf")}}, "study")


def make_noise(seed, shape=(8, 8), level_count=256, dtype=np.uint8):
    """Return uniformly random pixels below `level_count`."""
    return np.random.default_rng(seed).integers(level_count, size=shape).astype(dtype)


def save_image(path, pixels, **options):
    """Write `pixels` to `path` with the Pillow `options`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def save_dicom(path, pixels, photometric="MONOCHROME2", bits=16, **tags):
    """Write `pixels` to `path` as DICOM with the additional `tags`, and return `path`."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, photometric, bits)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path

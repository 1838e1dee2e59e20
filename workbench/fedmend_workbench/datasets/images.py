"""Conversion of a published set's images to model inputs: pixels, or cached backbone features."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fedmend.arrays import Array, Floats
from fedmend.data.dataset import hash_sample
from fedmend.data.images import backbone
from fedmend.data.images.cache import load_or_compute_features
from fedmend.data.images.listing import compute_file_stamp
from fedmend.data.images.pixels import read_image
from fedmend.errors import InvalidError
from fedmend.progress import ProgressReporter
from fedmend.study.data_spec import BACKBONE_FEATURE_COUNT, DataSpec
from fedmend_workbench.datasets.settings import DataSettings

DEFAULT_BACKBONE_IMAGE_SIZE = 224
DEFAULT_FILE_IMAGE_SIZE = 64
"""Image files vary in size, so they are resized even without a backbone."""
BATCH_SIZE = 128
"""The number of images that are resized, and embedded, at a time."""


def compute_image_features(
    images: Array, split: str, settings: DataSettings, cache_directory: Path
) -> Floats:
    """Return `images` as pixels in [0, 1], or as features if `settings.backbone` is set.

    `images` is uint8 of shape (rows, channels, height, width), or file paths of shape (rows,).
    Backbone features are cached in `cache_directory`, separately for each `split`.
    """
    if settings.backbone:
        image_size = settings.image_size or DEFAULT_BACKBONE_IMAGE_SIZE
    elif settings.image_size or _holds_paths(images):
        image_size = settings.image_size or DEFAULT_FILE_IMAGE_SIZE
    else:
        return np.divide(images, 255, dtype=np.float32, order="C")

    on_progress = ProgressReporter("images", len(images)).advance
    if settings.backbone:
        subset_key = settings.source, settings.folder and settings.folder.absolute(), split
        return _embed_images(images, image_size, subset_key, cache_directory, on_progress)
    batches = []
    for batch in np.split(images, range(BATCH_SIZE, len(images), BATCH_SIZE)):
        batches.append(_resize_images(batch, image_size))
        on_progress(len(batch))
    return np.concatenate(batches)


def _holds_paths(images: Array) -> bool:
    return images.ndim == 1


def _resize_images(images: Array, image_size: int) -> Floats:
    if _holds_paths(images):
        data_spec = DataSpec(kind="images", shape=(3, image_size, image_size))
        return np.stack([_read_image_file(path, data_spec) for path in images.tolist()])
    pixels = torch.tensor(images) / 255
    resized = torch.nn.functional.interpolate(pixels, image_size, mode="bilinear", antialias=True)
    return resized.numpy()


def _read_image_file(path: str, data_spec: DataSpec) -> Floats:
    try:
        return read_image(path, data_spec).pixels
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}") from None


def _embed_images(
    images: Array,
    image_size: int,
    subset_key: tuple[object, ...],
    cache_directory: Path,
    on_progress: Callable[[int], object],
) -> Floats:
    """Return the backbone features of `images`, computing only those that are not cached."""
    if _holds_paths(images):
        row_keys = [compute_file_stamp(path) for path in images.tolist()]
    else:
        row_keys = [hash_sample(image) for image in images]
    features = load_or_compute_features(
        cache_directory,
        (*subset_key, len(images), backbone.WEIGHTS_DIGEST, image_size),
        row_keys,
        feature_shape=(BACKBONE_FEATURE_COUNT,),
        compute_features=lambda row_indices: backbone.embed_images(
            _resize_images(images[row_indices], image_size)
        ),
        batch_size=BATCH_SIZE,
        on_progress=on_progress,
    )
    return np.array(features)  # Copy: another command may delete the memory-mapped file.

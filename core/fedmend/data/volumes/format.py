"""Volumes as samples: a 2D encoder reads each slice, and the slices' features are pooled."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image

from fedmend.arrays import Array, Floats
from fedmend.data.images import pixels
from fedmend.data.images.formats import SampleFormat
from fedmend.data.images.listing import list_series_files
from fedmend.data.images.pixels import DecodedSample
from fedmend.data.volumes import dicom_series
from fedmend.data.volumes.discovery import NIFTI_SUFFIXES
from fedmend.data.volumes.volume import Volume
lazy from fedmend.data.volumes import nifti

_SLICES_PER_BATCH = 64
_LEVEL_CAUSE = "their values lie at one end of `window`, or are stored that way"


class EncodedVolumes(SampleFormat):
    """Volumes as slices in `data.plane`, through `data.encoder`."""

    @property
    def batch_size(self) -> int:
        return 1

    def read_sample(self, path: str) -> DecodedSample:
        volume = _read_volume(path)
        slices = volume.to_slices(self.data_spec.plane or "axial", self.data_spec.window)
        return DecodedSample(slices, _LEVEL_CAUSE, volume.patient, volume.warnings)

    def compute_features(self, inputs: Sequence[Array]) -> Floats:
        return np.stack([self._encode_volume(slices) for slices in inputs])

    def render_sample(self, path: str) -> Sequence[bytes]:
        plane, window = self.data_spec.plane or "axial", self.data_spec.window
        return _SlicePngs(_read_volume(path).to_slices(plane, window, for_display=True))

    def _encode_volume(self, slices: Array) -> Array:
        encoder = self.context.encoder
        count = min(self.data_spec.slices or len(slices), len(slices))
        # The middle slice of each of `count` equal slabs.
        indices = (2 * np.arange(count) + 1) * len(slices) // (2 * count)
        images = (Image.fromarray(slices[index]) for index in indices)
        with ThreadPoolExecutor(os.process_cpu_count()) as executor:
            features = [
                encoder.encode(list(executor.map(encoder.preprocess, batch)))
                for batch in batched(images, _SLICES_PER_BATCH, strict=False)
            ]
        rows = np.concatenate(features)
        return np.asarray(
            rows.max(axis=0) if self.data_spec.pooling == "max" else rows.mean(axis=0)
        )


def _read_volume(path: str) -> Volume:
    if os.path.isdir(path):  # noqa: PTH112
        return dicom_series.read_series(list_series_files(path))
    if not path.lower().endswith(NIFTI_SUFFIXES):
        return dicom_series.read_series([path])
    with pixels.open_file(path):  # Converts the library's exceptions.
        return nifti.read_nifti(path)


class _SlicePngs(Sequence[bytes]):
    """Encodes a slice as a PNG when it is requested."""

    def __init__(self, slices: Array) -> None:
        self._slices = slices

    def __len__(self) -> int:
        return len(self._slices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _SlicePngs(self._slices[index])
        return pixels.encode_view(Image.fromarray(self._slices[index]))

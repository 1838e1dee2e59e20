"""The forms of a sample that is stored in files of its own, and how each becomes features."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import PIL
from PIL import Image

from fedmend.arrays import Array, Floats
from fedmend.data.dataset import RowView, hash_sample
from fedmend.data.images import pixels
from fedmend.data.images.pixels import DecodedSample
from fedmend.data.load_context import LoadContext
from fedmend.data.row_buffer import compute_rows_per_block


class SampleFormat(ABC):
    """Reads the samples of one load. Methods that take a path raise InvalidError for its faults."""

    def __init__(self, context: LoadContext) -> None:
        self.context, self.data_spec = context, context.spec.data

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """The number of samples whose inputs may be in memory at once."""

    @property
    def cache_key(self) -> tuple[object, ...]:
        """The source, and all that affects its features. A change invalidates existing caches."""
        spec = self.data_spec
        key = PIL.__version__, self.context.source.absolute(), spec.shape, spec.window
        if not spec.encoder:
            return *key, spec.backbone
        return *key, spec.encoder.digest, spec.encoder.probe, spec.plane, spec.slices, spec.pooling

    @abstractmethod
    def read_sample(self, path: str) -> DecodedSample:
        """Decode the sample at `path`, with no encoder. Its pixels determine its digest."""

    def prepare_input(self, sample_pixels: Array) -> Array:
        """Return what `compute_features` takes for one sample. This may run in several threads."""
        return sample_pixels

    @abstractmethod
    def compute_features(self, inputs: Sequence[Array]) -> Floats:
        """Return (samples, *input_shape) features for results of `prepare_input`."""

    def render_sample(self, path: str) -> RowView:
        """Return the reviewer's view of the sample at `path`."""
        return pixels.render_png(path, self.data_spec)

    def compute_former_digest(self, path: str) -> str | None:
        """Return the digest that an earlier release gave the sample, if it had this format."""
        return None


class ResizedImages(SampleFormat):
    """Images scaled to `data.shape`, as pixels or through the backbone."""

    @property
    def batch_size(self) -> int:
        return min(128, max(4, compute_rows_per_block(self.data_spec.shape)))

    def read_sample(self, path: str) -> DecodedSample:
        return pixels.read_image(path, self.data_spec)

    def compute_features(self, inputs: Sequence[Array]) -> Floats:
        return self.context.apply_backbone(np.stack(inputs))

    def compute_former_digest(self, path: str) -> str:
        return hash_sample(pixels.read_former_pixels(path, self.data_spec)).hex()


class EncodedImages(SampleFormat):
    """Images at their own size, through `data.encoder` and its processor."""

    @property
    def batch_size(self) -> int:
        return 64

    def read_sample(self, path: str) -> DecodedSample:
        return pixels.read_8_bit_image(path, self.data_spec.window)

    def prepare_input(self, sample_pixels: Array) -> Array:
        return np.asarray(self.context.encoder.preprocess(Image.fromarray(sample_pixels)))

    def compute_features(self, inputs: Sequence[Array]) -> Floats:
        return np.asarray(self.context.encoder.encode(inputs))

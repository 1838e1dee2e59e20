"""Fine-tuning of a Hugging Face image encoder, whose frozen blocks run once for each row."""

import inspect
import math
import tempfile
import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.models.encoders.image import ImageEncoder
from fedmend.models.fine_tuning import FineTunedNetwork
from fedmend.models.inputs import ModelInputs, UnscaledInputs
from fedmend.study.label_task import LabelTask

FEATURE_NORM_RATIO = 3.0
"""The L2 norm of the head's inputs, over the root of the class count. Pooled features are nearly
parallel, so at twice this the learners' default steps are unstable."""
MAX_FEATURE_NORM = 20.0
_PIXELS_PER_BATCH = 4 * 224**2
_MAX_PIXEL_VALUE = 1.001
_MAX_MEMORY_BYTES = 1 << 28
"""Larger outputs of the frozen blocks are kept in a temporary file."""
_TOLERANCE = 1e-2


class EncoderClassifier(nn.Module):
    """A copy of an encoder and a new linear head, as stages: embedding, each block, pooling."""

    pixel_mean: Tensor
    pixel_std: Tensor
    feature_norm: Tensor

    def __init__(self, encoder: ImageEncoder, task: LabelTask, *, normalizes_pixels: bool) -> None:
        super().__init__()
        self.encoder: Any = deepcopy(encoder.module)
        self.encoder.set_attn_implementation("eager")  # `vmap` cannot batch the fused kernel.
        head = nn.Linear(len(encoder.encode_probe()), len(task.classes), device="meta")
        self.head = head.to_empty(device="cpu")
        feature_norm = min(FEATURE_NORM_RATIO * math.sqrt(task.class_count), MAX_FEATURE_NORM)
        self.register_buffer("feature_norm", torch.tensor(feature_norm))
        channel_count = getattr(self.encoder.config, "num_channels", 3)
        for name, default in (("mean", 0.0), ("std", 1.0)):
            values = (
                getattr(encoder.processor, f"image_{name}", None) if normalizes_pixels else None
            )
            tensor = torch.tensor(values or default).expand(channel_count)
            self.register_buffer(f"pixel_{name}", tensor.clone()[:, None, None])
        self.first_stage = 0
        """The stage whose inputs `forward` takes."""

    def get_blocks(self) -> nn.ModuleList:
        """Return the encoder's outermost list of layers."""
        return next(part for part in self.encoder.modules() if isinstance(part, nn.ModuleList))

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.run_stages(inputs, slice(self.first_stage, None))
        logits: Tensor = self.head(self.feature_norm * nn.functional.normalize(features))
        return logits

    def run_stages(self, values: Tensor, stages: slice) -> Tensor:
        """Apply some consecutive `stages` to the inputs of the first."""
        functions: list[Callable[[Tensor], Any]] = [self._embed, *self.get_blocks(), self._pool]
        for function in functions[stages]:
            output = function(values)
            values = output[0] if isinstance(output, tuple) else output
        return values

    def call_with_pixels(self, part: nn.Module, images: Tensor) -> Any:
        """Call the encoder or its embedding on (rows, 1 or 3, height, width) `images`."""
        option = "interpolate_pos_encoding"  # It allows another size than that of pretraining.
        options = {option: True} if option in inspect.signature(part.forward).parameters else {}
        return part((images - self.pixel_mean) / self.pixel_std, **options)

    def _embed(self, images: Tensor) -> Any:
        return self.call_with_pixels(next(self.encoder.children()), images)

    def _pool(self, hidden: Tensor) -> Tensor:
        normalize = getattr(self.encoder, "layernorm", nn.Identity())
        if hidden.ndim == 4:
            return normalize(hidden.mean((2, 3)))  # type: ignore[no-any-return]
        pooler = getattr(self.encoder, "pooler", None)
        return pooler(normalize(hidden)) if pooler else normalize(hidden[:, 0])  # type: ignore[no-any-return]


class EncoderNetwork(FineTunedNetwork):
    """The trainable stages of an `EncoderClassifier`. `prepare_inputs` runs the frozen ones."""

    module: EncoderClassifier

    def __init__(
        self, module: EncoderClassifier, image_shape: tuple[int, ...], class_count: int
    ) -> None:
        image = torch.zeros(1, *image_shape, device=module.pixel_mean.device)
        with torch.no_grad():
            input_shape = module.run_stages(image, slice(module.first_stage)).shape[1:]
        super().__init__(module, tuple(input_shape), class_count, ("head.weight", "head.bias"))
        self.head_name = "head" if module.head.weight.requires_grad else None
        self._batch_size = max(_PIXELS_PER_BATCH // (image_shape[1] * image_shape[2]), 1)
        self._cache: tuple[weakref.ref[Array], bytes, Floats] | None = None

    def build_module(self, model: Arrays) -> nn.Module:
        module = super().build_module(model)
        module.first_stage = 0  # type: ignore[assignment]
        return module

    def prepare_inputs(
        self, features: Array, scaling: Arrays, *, is_constant: bool = False
    ) -> ModelInputs:
        images = super().prepare_inputs(features, scaling)
        compute_rows = partial(self._run_frozen_stages, images)
        if not is_constant or not self.module.first_stage:
            return _ComputedInputs(compute_rows)
        key = scaling["centre"].tobytes() + scaling["spread"].tobytes()
        if not self._cache or self._cache[0]() is not features or self._cache[1] != key:
            self._cache = None
            values = _allocate_array((len(features), *self.input_shape))
            for start in range(0, len(features), self._batch_size):
                row_indices = np.arange(start, min(start + self._batch_size, len(features)))
                values[row_indices] = compute_rows(row_indices)
            self._cache = weakref.ref(features), key, values
        return UnscaledInputs(self._cache[2])

    @torch.no_grad()
    def _run_frozen_stages(self, images: ModelInputs, row_indices: Ints) -> Floats:
        pixels = self.to_tensor(images[row_indices.reshape(-1)])
        if not self.clips_inputs and pixels.numel() and pixels.abs().max() > _MAX_PIXEL_VALUE:
            raise InvalidError(
                "model.encoder takes pixels from 0 to 1; rescale them, or set "
                "model.standardize = true"
            )
        stages = slice(self.module.eval().first_stage)
        batches = torch.split(pixels, self._batch_size)
        outputs = [self.module.run_stages(batch, stages) for batch in batches]
        values: Floats = torch.cat(outputs).numpy(force=True)
        return values.reshape(*row_indices.shape, *self.input_shape)


@dataclass(frozen=True)
class _ComputedInputs:
    compute_rows: Callable[[Ints], Floats]

    def __getitem__(self, row_indices: Ints) -> Floats:
        return self.compute_rows(row_indices)


def _allocate_array(shape: tuple[int, ...]) -> Floats:
    if 4 * np.prod(shape) <= _MAX_MEMORY_BYTES:
        return np.empty(shape, np.float32)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=shape)


def build_classifier(
    encoder: ImageEncoder,
    image_shape: tuple[int, ...],
    task: LabelTask,
    block_count: int | str,
    *,
    normalizes_pixels: bool,
) -> EncoderClassifier:
    """Return `encoder` with a head, and with its last `block_count` blocks, or "all", trainable.

    Raises InvalidError unless its stages compute the encoder's own features at `image_shape`.
    """
    module = EncoderClassifier(encoder, task, normalizes_pixels=normalizes_pixels)
    module.to(encoder.module.device)
    _check_stages(module, encoder, image_shape)
    blocks = module.get_blocks()
    if isinstance(block_count, str):
        return module.requires_grad_()
    if block_count > len(blocks):
        raise InvalidError(
            f"model.train_blocks is {block_count}, but the encoder has {len(blocks)} blocks"
        )
    for block in blocks[len(blocks) - block_count :]:
        block.requires_grad_()
    module.first_stage = 1 + len(blocks) - block_count if block_count else 2 + len(blocks)
    return module


@torch.no_grad()
def _check_stages(
    module: EncoderClassifier, encoder: ImageEncoder, image_shape: tuple[int, ...]
) -> None:
    pixels = np.random.default_rng(0).random((1, *image_shape), np.float32)
    images = torch.from_numpy(pixels).to(encoder.module.device)
    try:
        expected = encoder.pool(module.call_with_pixels(encoder.module, images))
        actual = module.run_stages(images, slice(None))
        torch.testing.assert_close(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
    except Exception as error:  # Each architecture fails in its own way.
        raise InvalidError(
            f"model.encoder: a {module.encoder.config.model_type!r} model cannot be fine-tuned on "
            f"images of shape {list(image_shape)} ({str(error).partition('\n')[0]}); DINOv2, ViT "
            "and ResNet can, or use it frozen, under [data.encoder]"
        ) from None

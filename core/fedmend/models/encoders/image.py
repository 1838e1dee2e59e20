"""An image encoder: a vision model with its own processor."""

from collections.abc import Sequence
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fedmend.arrays import Floats
from fedmend.models.device import select_device
from fedmend.models.encoders.pretrained import load_component, load_module

_VALUES_PER_BATCH = {"cpu": 4 * 3 * 224**2, "cuda": 64 * 3 * 224**2}
"""Bounds the memory of a forward pass. On a CPU, small batches stay in the processor's cache."""


class ImageEncoder:
    """The model in `directory`; of an image-text model, only the vision tower."""

    def __init__(self, directory: Path) -> None:
        module, self._device = load_module(directory), select_device()
        self.module = getattr(module, "vision_model", module).to(self._device)
        # The default backend depends on whether torchvision is installed, and resizes differently.
        self.processor = load_component("AutoImageProcessor", directory, backend="pil")
        self._has_class_token = any("cls_token" in name for name in self.module.state_dict())

    def preprocess(self, image: Image.Image) -> Floats:
        """Return the model's input for an 8-bit `image`: float32 of (channels, height, width)."""
        is_grey = getattr(self.module.config, "num_channels", 3) == 1
        inputs = self.processor(
            image.convert("L" if is_grey else "RGB"),
            return_tensors="np",
            **({} if is_grey else {"input_data_format": "channels_last"}),
        )
        return np.asarray(inputs["pixel_values"][0], np.float32)

    def pool(self, output: Any) -> torch.Tensor:
        """Return (images, width) from `module`'s output: its pooler's, class token or mean."""
        if (pooled := output.get("pooler_output")) is not None:
            return torch.flatten(pooled, 1)
        hidden: torch.Tensor = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    @torch.inference_mode()
    def encode(self, inputs: Sequence[Floats]) -> Floats:
        """Return the (images, width) features of one or more results of `preprocess`."""
        features = []
        for shape, group in groupby(inputs, np.shape):
            batch_size = max(1, _VALUES_PER_BATCH[self._device.type] // int(np.prod(shape)))
            for batch in batched(group, batch_size, strict=False):
                pixel_values = torch.from_numpy(np.stack(batch)).to(self._device)
                # The copy frees the other tokens, of which a class token is a view.
                features.append(self.pool(self.module(pixel_values=pixel_values)).clone())
        return torch.cat(features).cpu().numpy()

    def encode_probe(self) -> Floats:
        """Return the features of a fixed image, which is not square and has fine detail."""
        rows, columns, channels = np.indices((301, 403, 3))
        levels = (rows * columns // 97 + (channels + 1) * rows + 80 * (columns // 50)) % 256
        return np.ravel(self.encode([self.preprocess(Image.fromarray(levels.astype(np.uint8)))]))

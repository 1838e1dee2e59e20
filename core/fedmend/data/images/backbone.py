"""Frozen ResNet-50 features (He et al. 2016), computed with identical weights at every site."""

import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
lazy import torch

from fedmend.arrays import Array, Floats
from fedmend.errors import InvalidError, NotFoundError
from fedmend.models.device import select_device
from fedmend.models.encoders.store import EncoderStore
from fedmend.study.data_spec import BACKBONE_FEATURE_COUNT
from fedmend.study.encoder_spec import EncoderFiles
lazy from fedmend.models.encoders import pretrained

HUB_NAME = "microsoft/resnet-50"
_FILES = EncoderFiles(
    name=HUB_NAME,
    revision="34c2154c194f829b11125337b98c8f5f9965ff19",
    digest="2878cd19776de1574361f7d7756c01d4acf8da613ac746ee4dfc882501bcdae7",
)
WEIGHTS_DIRECTORY_VARIABLE = "FEDMEND_RESNET50"
WEIGHTS_DIGEST = "cfe21e8c74634627bbf521b195dc45942a79ef6de875d2e15404c9f9816bff61"

_PIXELS_PER_BATCH = 8 * 224 * 224
"""Bounds the memory of one forward pass."""
# The per-channel statistics with which the weights were trained.
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def embed_images(images: Array, store: EncoderStore | None = None) -> Floats:
    """Return the (n, 2048) features of `images`, which are not resized.

    `images` has shape (n, 1 or 3, height, width), and is uint8 or lies in 0..1.
    """
    network = load_network(store)
    device = next(network.parameters()).device
    white_level = 255 if images.dtype == np.uint8 else 1
    batch_size = max(1, _PIXELS_PER_BATCH // (images.shape[2] * images.shape[3]))
    features = np.empty((len(images), BACKBONE_FEATURE_COUNT), np.float32)
    with torch.inference_mode():
        for start in range(0, len(images), batch_size):
            batch_slice = slice(start, start + batch_size)
            batch = torch.tensor(images[batch_slice], dtype=torch.float32, device=device)
            features[batch_slice] = apply_network(network, batch / white_level).cpu().numpy()
    return features


def load_network(store: EncoderStore | None = None) -> Any:
    """Return ResNet-50, which callers share and must not change."""
    return _load_network(find_directory(store or EncoderStore()))


def apply_network(network: Any, images: torch.Tensor) -> torch.Tensor:
    """Return the (n, 2048) features of (n, 1 or 3, height, width) `images`, which lie in 0..1."""
    mean, std = images.new_tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None]
    inputs = ((images - mean) / std).to(memory_format=torch.channels_last)
    return torch.flatten(network(inputs).pooler_output, 1)


def find_directory(store: EncoderStore) -> Path:
    """Return the directory that `WEIGHTS_DIRECTORY_VARIABLE` names, or else the copy in `store`."""
    if directory := os.environ.get(WEIGHTS_DIRECTORY_VARIABLE):
        return Path(directory)
    return _find_published_files(store)


@cache
def _find_published_files(store: EncoderStore) -> Path:
    return store.find_directory(_FILES, ("config.json", "model.safetensors"))


@cache
def _load_network(directory: Path) -> Any:
    """Load ResNet-50 from `directory`, and fuse its batch norms."""
    try:
        network = pretrained.load_module(directory)
    except InvalidError as error:
        raise NotFoundError(
            f"{error}; set {WEIGHTS_DIRECTORY_VARIABLE} to a directory with the files of {HUB_NAME}"
        ) from None
    if _hash_weights(network) != WEIGHTS_DIGEST:
        # A site with different weights would be indistinguishable from one with wrong labels.
        raise InvalidError(f"{directory} does not contain the published weights of {HUB_NAME}")
    for layer in network.modules():
        if isinstance(norm := getattr(layer, "normalization", None), torch.nn.BatchNorm2d):
            layer.convolution = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, norm)
            layer.normalization = torch.nn.Identity()
    return network.to(select_device(), memory_format=torch.channels_last)


def _hash_weights(network: torch.nn.Module) -> str:
    """Hash the tensors' values only, so that renaming or reordering layers changes nothing."""
    tensors = [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
    digests = [
        hashlib.sha256(tensor.float().contiguous().numpy().data).digest() for tensor in tensors
    ]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()

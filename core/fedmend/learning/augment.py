"""Data augmentation of (sites, batch, ...) tensors. Each site samples from its own generator."""

import numpy as np
lazy import torch
lazy from torch import Tensor

from fedmend.site.task_context import TaskContext

SWAP_PROBABILITY = 0.1
"""The probability that a feature value is replaced by another row's."""
MAX_SHIFT_FRACTION = 1 / 14
"""The maximum translation of an image, as a fraction of its side."""
MAX_JITTER = 0.2
"""The maximum change in an image's brightness and contrast, in standard deviations."""


def augment_inputs(context: TaskContext, inputs: Tensor) -> Tensor:
    """Return a random, label-preserving view of `inputs`: images if 5-D, and otherwise features."""
    return _perturb_images(context, inputs) if inputs.ndim == 5 else _swap_features(context, inputs)


def apply_mixup(
    context: TaskContext, inputs: Tensor, targets: Tensor, own_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Interpolate each row of `inputs` and `targets` with a random row of the same site.

    `own_weights`, (sites,), is the weight of the original row (Zhang et al., 2018).
    """
    permutations = context.sample_per_site(lambda rng: rng.permutation(inputs.shape[1]))
    partner_indices = context.to_tensor(permutations)

    def interpolate_rows(values: Tensor) -> Tensor:
        weights = own_weights.view(-1, *[1] * (values.ndim - 1))
        return gather_rows(values, partner_indices).lerp(values, weights)

    return interpolate_rows(inputs), interpolate_rows(targets)


def sample_beta(context: TaskContext, alpha: float) -> Tensor:
    """Return one sample of Beta(`alpha`, `alpha`) per site."""
    return context.to_tensor(context.sample_per_site(lambda rng: rng.beta(alpha, alpha))).float()


def gather_rows(values: Tensor, row_indices: Tensor) -> Tensor:
    """Index each site's (rows, ...) `values` by that site's row of the 2-D `row_indices`."""
    site_indices = torch.arange(len(row_indices), device=row_indices.device)
    return values[site_indices[:, None], row_indices]


def _swap_features(context: TaskContext, inputs: Tensor) -> Tensor:
    """Apply swap noise, which suits any column type because it yields only values that occur."""
    random_bytes = context.sample_per_site(
        lambda rng: rng.integers(256, size=inputs.shape[1:], dtype=np.uint8)
    )
    is_swapped = context.to_tensor(random_bytes < 256 * SWAP_PROBABILITY)
    return torch.where(is_swapped, inputs.roll(1, 1), inputs)


def _perturb_images(context: TaskContext, images: Tensor) -> Tensor:
    """Translate and jitter `images`. Never flip them: laterality can determine the diagnosis."""
    shape = (4, images.shape[1], 1, 1, 1)
    samples = context.sample_per_site(lambda rng: rng.uniform(-1, 1, shape).astype(np.float32))
    vertical, horizontal, contrast, brightness = context.to_tensor(samples).unbind(1)
    shifted = _shift_vertically(_shift_vertically(images, vertical).mT, horizontal).mT
    return shifted * (1 + MAX_JITTER * contrast) + MAX_JITTER * brightness


def _shift_vertically(images: Tensor, shifts: Tensor) -> Tensor:
    """Translate `images` by `shifts`, in [-1, 1] times the maximum, with edge padding."""
    height = images.shape[-2]
    row_indices = torch.arange(height, device=images.device)[:, None]
    source_indices = row_indices + (shifts * max(MAX_SHIFT_FRACTION * height, 1)).round().long()
    return images.gather(-2, source_indices.clamp(0, height - 1).expand_as(images))

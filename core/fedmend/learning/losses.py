"""Loss functions for learners. Logits and probabilities are (sites, batch, classes)."""

lazy import torch
lazy from torch import Tensor
lazy from torch.nn import functional

from fedmend.site.task_context import Batch

MIN_PROBABILITY = 1e-12
"""Keeps the logarithm of a probability finite."""


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return (sites, batch) losses. `targets` holds class indices, or distributions as floats."""
    # With few classes, torch's softmax is ten times faster along any axis but the last.
    targets = targets.mT if targets.is_floating_point() else targets
    return functional.cross_entropy(logits.mT, targets, reduction="none")


def compute_forward_loss(logits: Tensor, transition: Tensor, batch: Batch) -> Tensor:
    """Return each site's mean forward-corrected loss, -log (p·T)[label] (Patrini et al., 2017).

    `transition`, T, is (classes, classes) or (sites, classes, classes); entry [i, j] is
    P(label j | true class i). The reviewed labels in `batch` bypass T.
    """
    labels = encode_one_hot(batch.labels, logits.shape[-1])
    likelihood = torch.where(batch.reviewed[..., None], labels, labels @ transition.mT)
    log_joint = logits.log_softmax(-1) + likelihood.clamp(min=MIN_PROBABILITY).log()
    return -log_joint.logsumexp(-1).mean(1)


def compute_entropy(logits: Tensor) -> Tensor:
    """Return the (sites, batch) entropy of softmax(`logits`), in nats."""
    log_probabilities = logits.log_softmax(-1)
    return -(log_probabilities.exp() * log_probabilities).sum(-1)


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Return `labels` as float32 one-hot vectors, along a new last axis."""
    return functional.one_hot(labels, class_count).float()


def sharpen_probabilities(probabilities: Tensor) -> Tensor:
    """Square and renormalize `probabilities`, which halves their temperature."""
    squares = probabilities.square()
    return squares / squares.sum(-1, keepdim=True)


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return each site's mean of (sites, batch) `values` where `mask` is true, or 0 if nowhere."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)

"""FedLSR (Jiang et al., CIKM 2022): sharpened predictions, and consistency between two views."""

from pydantic import Field as Option
lazy import torch
lazy from torch import Tensor

from fedmend.learning.augment import augment_inputs, sample_beta
from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
from fedmend.learning.local import Replicas
from fedmend.learning.losses import compute_cross_entropy, compute_entropy, sharpen_probabilities
from fedmend.site.task_context import Batch, TaskContext

INVERSE_TEMPERATURE = 3
"""Multiplies the logits in the consistency and entropy terms."""


class FedLsrOptions(TrainingOptions):
    """The options of `fedlsr`."""

    consistency: float = Option(0.4, ge=0)
    """γ, the weight of the Jensen-Shannon divergence between the two views' predictions."""
    warm_up: Fraction = 0.2
    """The fraction of the rounds over which that weight rises from zero."""
    entropy_weight: float = Option(0.0, ge=0)
    """The weight of the prediction's entropy. The authors' FedLSR+ uses 0.6."""


class FedLsr(FedAvg):
    """`FedAvg` with a self-regularized loss over each batch and an augmented view of it."""

    Options = FedLsrOptions
    options: FedLsrOptions

    def compute_loss(self, replicas: Replicas, batch: Batch, context: TaskContext) -> Tensor:
        options = self.options
        logits = replicas(batch.inputs).logits
        augmented_logits = replicas(augment_inputs(context, batch.inputs)).logits
        mixing_weights = sample_beta(context, 1)[:, None, None]
        mixed = augmented_logits.softmax(-1).lerp(logits.softmax(-1), mixing_weights)
        # As in the authors' code, probabilities are passed as logits, which bounds the loss.
        loss = compute_cross_entropy(sharpen_probabilities(mixed), batch.labels)
        view_logits = INVERSE_TEMPERATURE * torch.stack([logits, augmented_logits])
        views = view_logits.softmax(-1).clamp(min=1e-6)
        divergence = (views * (views / views.mean(0)).log()).mean((0, -1))
        ramp = self.compute_ramp(context.task.round, options.warm_up)
        loss = loss + options.consistency * ramp * divergence
        return (loss + options.entropy_weight * compute_entropy(views[0])).mean(1)

"""FedLNL (Zhou and Wang, AAAI 2024), reconstructed from its supplement.

Each step samples a transition matrix T from a Dirichlet distribution with concentration D, samples
confusion counts C from the predictions, and updates D ← α₁·D + α₂·C. The supplement gives the loss,
the regularizer and that update. The sampling of T and C follows Zhang, Niu and Sugiyama (ICML
2021), whose update is the same.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import Field as Option
from pydantic import model_validator
lazy import torch
lazy from torch import Tensor

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.learning import by_class
from fedmend.learning.aggregate import Updates
from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
from fedmend.learning.losses import compute_forward_loss, encode_one_hot
from fedmend.names import format_unknown_name
from fedmend.site.task_context import Batch, TaskContext
from fedmend.study.tasks import Fields

MIN_CONCENTRATION = 1e-3
"""The lower bound on D's entries when sampling, since Dirichlet parameters must be positive."""

PRESETS = {
    "cifar10-flip-0.2": (0.02, 0.99, 0.01),
    "cifar10-flip-0.4": (0.01, 0.99, 0.01),
    "cifar10-flip-0.45": (0.01, 0.99, 0.02),
    "cifar10-sym-0.2": (0.01, 0.999, 0.03),
    "cifar10-sym-0.4": (0.01, 0.999, 0.03),
    "cifar10-sym-0.5": (0.01, 0.999, 0.08),
    "cifar10-asym-0.4": (0.02, 0.999, 0.01),
    "cifar100-flip-0.2": (0.02, 0.999, 0.1),
    "cifar100-flip-0.4": (0.02, 0.999, 0.1),
    "cifar100-flip-0.45": (0.02, 0.999, 0.1),
    "clothing1m": (0.05, 0.99, 0.03),
}
"""The supplement's Table I: λ, α₁ and α₂."""


class FedLnlOptions(TrainingOptions):
    """The options of `fedlnl`."""

    learning_rate: float = Option(0.15, gt=0)
    preset: str | None = None
    """A key of `PRESETS`, which supplies defaults for `diversity`, `alpha1` and `alpha2`."""
    diversity: float = Option(0.1, ge=0)
    """λ, the weight of the diversity regularizer."""
    alpha1: Fraction = 0.99
    """α₁, the decay of D at each step."""
    alpha2: float = Option(0.01, ge=0)
    """α₂, the weight of each step's confusion counts."""
    concentration: float = Option(10.0, gt=0)
    """D is initialized to this times the identity."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if (name := values.get("preset")) is None:
            return values
        if (preset := PRESETS.get(str(name))) is None:
            raise ValueError(format_unknown_name("preset", str(name), PRESETS))
        return {**dict(zip(("diversity", "alpha1", "alpha2"), preset, strict=True)), **values}


def compute_diversity(probabilities: Tensor) -> Tensor:
    """Return log det(PᵀP + I) for each site's P in the (sites, batch, classes) `probabilities`."""
    gram = probabilities.mT @ probabilities
    return torch.logdet(gram + torch.eye(gram.shape[-1], device=gram.device))


class FedLnl(FedAvg):
    """Forward correction with a sampled transition matrix. The state adds D, "concentration"."""

    Options = FedLnlOptions
    options: FedLnlOptions

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        identity = np.eye(self.network.class_count, dtype=np.float32)
        concentration = self.options.concentration * identity
        return super().initialize_state(seed, row_counts) | {"concentration": concentration}

    def get_reply_fields(self, round_index: int) -> Fields:
        shape = (self.network.class_count,) * 2
        description = "How often each class drawn from the model's prediction met each label."
        confusion_fields = by_class.get_reply_fields("confusion", shape, description)
        return {**super().get_reply_fields(round_index), **confusion_fields}

    def train_locally(self, context: TaskContext) -> Arrays:
        replicas, options = self.create_replicas(context), self.options
        # D is stored as shared_concentration + α₂·local_counts, since only the counts are sent.
        shared_concentration = context.task.arrays["concentration"]
        shape = (len(context.site_indices), *shared_concentration.shape)
        local_counts = np.zeros(shape, np.float32)
        class_row_counts, sampled_row_count = np.zeros(shape[:2]), 0
        for batch in self.iterate_batches(context):
            concentration = shared_concentration + options.alpha2 * local_counts
            transition = _sample_transition(context, concentration)
            logits = replicas(batch.inputs).logits
            probabilities = logits.softmax(-1)
            loss = compute_forward_loss(logits, transition, batch)
            loss = loss - options.diversity * compute_diversity(probabilities)
            replicas.apply_sgd_step(loss, self.get_learning_rate(context.task.round))
            batch_counts = _sample_confusion(context, probabilities.detach(), batch)
            shared_concentration = options.alpha1 * shared_concentration
            local_counts = options.alpha1 * local_counts + batch_counts
            class_row_counts += batch_counts.sum(2)
            sampled_row_count += batch.labels.shape[1]
        # Rescaled so that, if no class is withheld, the reply is `local_counts` over its sum.
        scales = class_row_counts.sum(1) / np.maximum(local_counts.sum((1, 2)), 1e-9)
        counts = local_counts * scales[:, None, None]
        return replicas.extract_updates() | by_class.build_proportion_reply(
            context, "confusion", counts, class_row_counts, sampled_row_count
        )

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        """Average the sites' D, rebuilt from proportions so that none can inflate its counts."""
        step_count, batch_size = state["pace"].tolist()
        alpha1, alpha2 = self.options.alpha1, self.options.alpha2
        decayed_row_count = batch_size * sum(alpha1**step for step in range(step_count))
        counts = decayed_row_count * updates.pool_proportions("confusion")
        concentration = alpha1**step_count * state["concentration"] + alpha2 * counts
        state = super().aggregate_updates(state, round_index, updates)
        return state | {"concentration": concentration.astype(np.float32)}


def _sample_transition(context: TaskContext, concentration: Floats) -> Tensor:
    """Sample each row of T from Dirichlet(row of the (sites, classes, classes) `concentration`)."""
    site_parameters = np.maximum(concentration, MIN_CONCENTRATION)
    gamma_samples = [
        rng.standard_gamma(parameters)
        for rng, parameters in zip(context.generators, site_parameters, strict=True)
    ]
    return context.to_tensor(by_class.normalize_rows(np.stack(gamma_samples))).float()


def _sample_confusion(context: TaskContext, probabilities: Tensor, batch: Batch) -> Floats:
    """Count unreviewed rows by [site, class sampled from `probabilities`, label]."""
    _, batch_size, class_count = probabilities.shape
    uniform_samples = context.sample_per_site(lambda rng: rng.random((batch_size, 1), np.float32))
    cumulative_probabilities = probabilities.cumsum(-1)[..., :-1]
    sampled_classes = (cumulative_probabilities <= context.to_tensor(uniform_samples)).sum(-1)
    unreviewed_labels = encode_one_hot(batch.labels, class_count) * ~batch.reviewed[..., None]
    return (encode_one_hot(sampled_classes, class_count).mT @ unreviewed_labels).numpy(force=True)

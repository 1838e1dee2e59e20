"""DivideMix (Li, Socher and Hoi, ICLR 2020).

Each of two networks splits the rows by loss into labelled and unlabelled ones, and the other trains
on that split with MixMatch. The networks are averaged separately. A round's batches take the role
of the paper's epoch.
"""

from dataclasses import replace

import numpy as np
from pydantic import Field as Option
lazy import torch
lazy from torch import Tensor

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.learning.aggregate import Updates
from fedmend.learning.augment import apply_mixup, augment_inputs, sample_beta
from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
from fedmend.learning.local import Replicas
from fedmend.learning.losses import (
    MIN_PROBABILITY,
    compute_cross_entropy,
    compute_entropy,
    encode_one_hot,
    sharpen_probabilities,
)
from fedmend.learning.mixture import Mixture
from fedmend.seeds import derive_seed
from fedmend.site.task_context import Batch, TaskContext
from fedmend.study.tasks import Fields

PEER_PREFIX = "peer."
"""Prefixes the second network's state keys and reply fields."""
MIXUP_ALPHA = 4
"""The parameter of the Beta distribution from which mixup weights are sampled."""
UNLABELLED_RAMP_FRACTION = 0.05
"""The fraction of the rounds over which the unlabelled loss ramps up: the paper's 16 of 300."""


class DivideMixOptions(TrainingOptions):
    """The options of `dividemix`."""

    warm_up: Fraction = 0.1
    """The fraction of the rounds in which both networks train on all labels as given."""
    confidence_penalty: bool = True
    """Whether the warm-up subtracts the entropy, as the authors do under asymmetric noise."""
    clean_threshold: Fraction = 0.5
    """A row keeps its label if the probability that the label is correct exceeds this."""
    unlabelled_weight: float = Option(0.0, ge=0)
    """The weight of the squared error on unlabelled rows."""


class DivideMix(FedAvg):
    """Two co-trained networks, of which the first is the exported model."""

    Options = DivideMixOptions
    options: DivideMixOptions
    COORDINATOR_ONLY_KEYS = (
        *FedAvg.COORDINATOR_ONLY_KEYS,
        *(PEER_PREFIX + key for key in (*FedAvg.COORDINATOR_ONLY_KEYS, "pace")),
    )

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        peer_state = super().initialize_state(derive_seed(seed, PEER_PREFIX), row_counts)
        return super().initialize_state(seed, row_counts) | _add_peer_prefix(peer_state)

    def get_reply_fields(self, round_index: int) -> Fields:
        fields = dict(super().get_reply_fields(round_index))
        peer_fields = {
            name: replace(field, description=f"The same as {name!r}, for the second network.")
            for name, field in fields.items()
        }
        return fields | _add_peer_prefix(peer_fields)

    def train_locally(self, context: TaskContext) -> Arrays:
        round_index, peer_model = context.task.round, _select_peer_arrays(context.task.arrays)
        first = self.create_replicas(context)
        second = Replicas(self.network, peer_model, len(context.site_indices))
        if self.compute_ramp(round_index, self.options.warm_up) < 1:
            for batch in self.iterate_batches(context):
                for replicas in (first, second):
                    loss = self.compute_loss(replicas, batch, context)
                    replicas.apply_sgd_step(loss, self.get_learning_rate(round_index))
        else:
            batches = self.iterate_batches(context)
            row_indices = np.stack([batch.row_indices for batch in batches], 1)
            clean_by_first = self._estimate_clean_probabilities(first, context, row_indices)
            clean_by_second = self._estimate_clean_probabilities(second, context, row_indices)
            self._train_mixmatch(first, second, context, row_indices, clean_by_second)
            self._train_mixmatch(second, first, context, row_indices, clean_by_first)
        return first.extract_updates() | _add_peer_prefix(second.extract_updates())

    def compute_loss(self, replicas: Replicas, batch: Batch, context: TaskContext) -> Tensor:
        """Return the warm-up loss."""
        logits = replicas(batch.inputs).logits
        penalty = self.options.confidence_penalty * compute_entropy(logits)
        return (compute_cross_entropy(logits, batch.labels) - penalty).mean(1)

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        peer_state = super().aggregate_updates(
            _select_peer_arrays(state), round_index, updates.select_prefix(PEER_PREFIX)
        )
        return super().aggregate_updates(state, round_index, updates) | _add_peer_prefix(peer_state)

    def _estimate_clean_probabilities(
        self, replicas: Replicas, context: TaskContext, row_indices: Ints
    ) -> Floats:
        """Return P(label is correct) for the round's `row_indices`, as (sites, steps × batch)."""
        output, labels = self.evaluate_batches(replicas, context)
        losses = compute_cross_entropy(output.logits, labels).numpy(force=True)
        is_reviewed = context.site_data.reviewed[row_indices].reshape(losses.shape)
        probabilities = Mixture.fit(losses).predict_low_probability(losses)
        return np.where(is_reviewed, 1, probabilities).astype(np.float32)

    def _train_mixmatch(
        self,
        replicas: Replicas,
        peer: Replicas,
        context: TaskContext,
        row_indices: Ints,
        clean_probabilities: Floats,
    ) -> None:
        """Train `replicas` on the (sites, steps, batch) `row_indices`.

        Each step takes one batch of labelled rows and one of unlabelled rows, cycling through both.
        """
        options, round_index = self.options, context.task.round
        site_count, step_count, batch_size = row_indices.shape
        row_indices = row_indices.reshape(site_count, -1)
        is_labelled = clean_probabilities > options.clean_threshold
        labelled_first = np.argsort(~is_labelled, axis=1, kind="stable")
        labelled_counts = is_labelled.sum(1, keepdims=True)
        unlabelled_counts = step_count * batch_size - labelled_counts
        ramp = self.compute_ramp(round_index, UNLABELLED_RAMP_FRACTION, start=options.warm_up)
        unlabelled_weights = context.to_tensor(
            options.unlabelled_weight * ramp * (unlabelled_counts[:, 0] > 0)
        ).float()
        has_labelled_rows = context.to_tensor(labelled_counts[:, 0] > 0)
        for offsets in np.arange(step_count * batch_size).reshape(step_count, batch_size):
            labelled_ranks = offsets % np.maximum(labelled_counts, 1)
            unlabelled_ranks = -1 - offsets % np.maximum(unlabelled_counts, 1)
            ranks = np.concatenate([labelled_ranks, unlabelled_ranks], 1)
            positions = np.take_along_axis(labelled_first, ranks, 1)
            batch = context.load_batch(np.take_along_axis(row_indices, positions, 1))
            label_weights = context.to_tensor(
                np.take_along_axis(clean_probabilities, positions[:, :batch_size], 1)
            )
            views = torch.cat([augment_inputs(context, batch.inputs) for _ in range(2)], 1)
            with torch.no_grad():
                labels = batch.labels[:, :batch_size]
                targets = compute_targets(replicas, peer, views, labels, label_weights)
            mixup_weights = sample_beta(context, MIXUP_ALPHA)
            own_weights = torch.maximum(mixup_weights, 1 - mixup_weights)
            inputs, targets = apply_mixup(context, views, targets, own_weights)
            loss = compute_mixmatch_loss(replicas(inputs).logits, targets, unlabelled_weights)
            replicas.apply_sgd_step(loss * has_labelled_rows, self.get_learning_rate(round_index))


def compute_targets(
    replicas: Replicas, peer: Replicas, views: Tensor, labels: Tensor, label_weights: Tensor
) -> Tensor:
    """Return (sites, 4 × batch, classes) soft targets, by co-refinement and co-guessing.

    Args:
        replicas: The network that is being trained.
        peer: The other network, whose predictions are averaged in for unlabelled rows.
        views: (sites, 4 × batch, ...) inputs: labelled rows, unlabelled rows, and then both again
            under a second augmentation.
        labels: (sites, batch) labels of the labelled rows.
        label_weights: (sites, batch) weight of each label against the network's own prediction.
    """
    predictions = _unflatten_views(replicas(views).logits.softmax(-1)).mean(1)
    unlabelled_views = _unflatten_views(views)[:, :, 1].flatten(1, 2)
    peer_predictions = peer(unlabelled_views, training=False).logits.softmax(-1)
    one_hot_labels = encode_one_hot(labels, predictions.shape[-1])
    refined = predictions[:, 0].lerp(one_hot_labels, label_weights[..., None])
    guessed = (predictions[:, 1] + peer_predictions.view_as(predictions).mean(1)) / 2
    return sharpen_probabilities(torch.cat([refined, guessed] * 2, 1))


def compute_mixmatch_loss(logits: Tensor, targets: Tensor, unlabelled_weights: Tensor) -> Tensor:
    """Return the (sites,) losses for `logits` and `targets` ordered as in `compute_targets`.

    The terms are cross-entropy on labelled rows, squared error on unlabelled rows scaled by the
    (sites,) `unlabelled_weights`, and KL(uniform ‖ mean prediction).
    """
    probabilities = logits.softmax(-1)
    labelled_loss = _unflatten_views(compute_cross_entropy(logits, targets))[:, :, 0].mean((1, 2))
    unlabelled_loss = _unflatten_views((probabilities - targets).square())[:, :, 1].mean((1, 2, 3))
    prior_penalty = -(logits.shape[-1] * probabilities.mean(1) + MIN_PROBABILITY).log().mean(1)
    return labelled_loss + unlabelled_weights * unlabelled_loss + prior_penalty


def _unflatten_views(values: Tensor) -> Tensor:
    """Reshape (sites, 4 × batch, ...) to (sites, 2 views, labelled or unlabelled, batch, ...)."""
    return values.view(len(values), 2, 2, -1, *values.shape[2:])


def _add_peer_prefix[T](values: dict[str, T]) -> dict[str, T]:
    return {PEER_PREFIX + key: value for key, value in values.items()}


def _select_peer_arrays(arrays: Arrays) -> Arrays:
    return {
        key.removeprefix(PEER_PREFIX): arrays[key] for key in arrays if key.startswith(PEER_PREFIX)
    }

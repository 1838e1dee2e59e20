"""RoFL (Yang et al., IEEE Intelligent Systems 2022).

Sites train on their small-loss rows, and penalize the distance from those rows' hidden features to
class centroids that all sites share. After a warm-up, they pseudo-label the rows whose label
disagrees with the nearest centroid.
"""

import math
from functools import cached_property

import numpy as np
from pydantic import Field as Option
lazy import torch
lazy from torch import Tensor
lazy from torch.nn import functional

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.learning import by_class
from fedmend.learning.aggregate import MAX_NORM_RATIO, Updates
from fedmend.learning.augment import gather_rows
from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
from fedmend.learning.local import Replicas
from fedmend.learning.losses import (
    compute_cross_entropy,
    compute_entropy,
    compute_masked_mean,
    encode_one_hot,
)
from fedmend.models.network import NetworkOutput
from fedmend.robust_statistics import compute_lower_median
from fedmend.site.task_context import Batch, TaskContext
from fedmend.study.tasks import Fields

DROP_RAMP_ROUND_COUNT = 10
"""The number of rounds over which the dropped fraction of a batch rises to `noise_rate`."""


class RoFlOptions(TrainingOptions):
    """The options of `rofl`."""

    learning_rate: float = Option(0.15, gt=0)
    noise_rate: float = Option(0.4, ge=0, lt=1)
    """The fraction of each batch, with the highest losses, that is dropped."""
    warm_up: Fraction = 0.1
    """The fraction of the rounds without pseudo-labels, over which the centroid loss ramps up."""
    centroid_weight: float = Option(1.0, ge=0)
    """The weight of the mean squared distance from hidden features to their class's centroid."""
    entropy_weight: float = Option(0.8, ge=0)
    """The weight of the prediction's entropy."""


class RoFl(FedAvg):
    """Small-loss selection with shared "centroids", in which an all-zero row means unset."""

    Options = RoFlOptions
    options: RoFlOptions

    @cached_property
    def _centroid_shape(self) -> tuple[int, int]:
        """(classes, hidden features), measured by a forward pass."""
        network = self.network
        inputs = network.to_tensor(np.zeros((1, 1, *network.input_shape), np.float32))
        hidden = Replicas(network, network.initialize_model(0), 1)(inputs, training=False).hidden
        return network.class_count, hidden.numel()

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        centroids = np.zeros(self._centroid_shape, np.float32)
        return super().initialize_state(seed, row_counts) | {"centroids": centroids}

    def get_reply_fields(self, round_index: int) -> Fields:
        description = "Each class's centroid, moved towards the mean features of the site's rows."
        centroid_fields = by_class.get_reply_fields("centroids", self._centroid_shape, description)
        return {**super().get_reply_fields(round_index), **centroid_fields}

    def train_locally(self, context: TaskContext) -> Arrays:
        replicas, round_index = self.create_replicas(context), context.task.round
        class_count = self.network.class_count
        initial_output, labels = self.evaluate_batches(replicas, context)
        pseudo_labels = initial_output.logits.argmax(-1)
        shared_centroids = context.to_tensor(context.task.arrays["centroids"])
        shared_centroids = shared_centroids.expand(len(labels), -1, -1)
        local_centroids = _update_centroids(
            shared_centroids, initial_output.hidden, encode_one_hot(labels, class_count)
        )
        is_set = shared_centroids.any(-1, keepdim=True)
        centroids = torch.where(is_set, shared_centroids, local_centroids)
        memberships, hidden_features = [], []
        for step, batch in enumerate(self.iterate_batches(context)):
            output, batch_size = replicas(batch.inputs), batch.labels.shape[1]
            is_selected = self._select_small_losses(output.logits.detach(), batch, round_index)
            batch_pseudo_labels = pseudo_labels[:, step * batch_size : (step + 1) * batch_size]
            loss = self._compute_selected_loss(
                output, batch, is_selected, batch_pseudo_labels, centroids, round_index
            )
            replicas.apply_sgd_step(loss, self.get_learning_rate(round_index))
            memberships.append(encode_one_hot(batch.labels, class_count) * is_selected[..., None])
            hidden_features.append(output.hidden.detach())
            centroids = _update_centroids(centroids, hidden_features[-1], memberships[-1])
        # A running centroid can reflect a single row of the last batch, so the reply's centroids
        # are computed from the whole round instead.
        membership = torch.cat(memberships, 1)
        centroids = _update_centroids(shared_centroids, torch.cat(hidden_features, 1), membership)
        class_row_counts = membership.sum(1).numpy(force=True)
        support = by_class.compute_support(context, class_row_counts, labels.shape[1])
        return replicas.extract_updates() | support | {"centroids": centroids.numpy(force=True)}

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        site_centroids = updates.stack_field("centroids").astype(np.float64)
        centroids = _aggregate_centroids(state["centroids"], site_centroids)
        return super().aggregate_updates(state, round_index, updates) | {"centroids": centroids}

    def _select_small_losses(self, logits: Tensor, batch: Batch, round_index: int) -> Tensor:
        """Return a (sites, batch) mask of the rows that have a small loss or are reviewed."""
        drop_fraction = self.options.noise_rate * min(round_index / DROP_RAMP_ROUND_COUNT, 1)
        ranks = compute_cross_entropy(logits, batch.labels).argsort(dim=1, stable=True).argsort(1)
        return (ranks < math.ceil((1 - drop_fraction) * ranks.shape[1])) | batch.reviewed

    def _compute_selected_loss(
        self,
        output: NetworkOutput,
        batch: Batch,
        is_selected: Tensor,
        pseudo_labels: Tensor,
        centroids: Tensor,
        round_index: int,
    ) -> Tensor:
        """Return each site's mean cross-entropy, centroid and entropy loss over selected rows."""
        options, hidden = self.options, output.hidden.flatten(2)
        nearest_classes = (hidden @ functional.normalize(centroids, dim=-1).mT).argmax(-1)
        is_trusted = (nearest_classes == batch.labels) | batch.reviewed
        ramp = self.compute_ramp(round_index, options.warm_up)
        targets = torch.where(is_trusted | (ramp < 1), batch.labels, pseudo_labels)
        distances = (hidden - gather_rows(centroids, batch.labels)).square().mean(-1)
        losses = compute_cross_entropy(output.logits, targets)
        losses = losses + options.centroid_weight * ramp * is_trusted * distances
        losses = losses + options.entropy_weight * compute_entropy(output.logits)
        return compute_masked_mean(losses, is_selected)


def _update_centroids(centroids: Tensor, hidden: Tensor, membership: Tensor) -> Tensor:
    """Move the (sites, classes, features) `centroids` towards their members' mean `hidden`.

    `membership` is one-hot, (sites, rows, classes). The step is the squared cosine between the
    centroid and the mean, or 1 if the centroid is unset.
    """
    means = membership.mT @ hidden.flatten(2) / membership.sum(1).clamp(min=1)[..., None]
    similarity = functional.cosine_similarity(centroids, means, dim=-1).square()[..., None]
    return centroids.lerp(means, torch.where(centroids.any(-1, keepdim=True), similarity, 1))


def _aggregate_centroids(previous: Floats, site_centroids: Array) -> Floats:
    """Average the norm-clipped `site_centroids`, weighted by their cosine to the `previous` one."""
    norms = np.linalg.norm(site_centroids, axis=-1, keepdims=True)
    if not norms.any():
        return previous
    directions = site_centroids / np.maximum(norms, 1e-30)
    # Within a class, the previous centroid's norm is a common factor, and cancels.
    cosines = (directions * previous).sum(-1, keepdims=True).clip(0)
    weights = np.where(previous.any(-1, keepdims=True), cosines, norms > 0)
    site_max_norms = norms.max(1)
    max_norm = MAX_NORM_RATIO * compute_lower_median(site_max_norms[site_max_norms > 0])
    total_weights = weights.sum(0)
    weighted_sums = (weights * directions * np.minimum(norms, max_norm)).sum(0)
    means = weighted_sums / np.maximum(total_weights, 1e-30)
    return np.asarray(np.where(total_weights > 0, means, previous), np.float32)

"""`fedavg`, `fedsgd` and `site-em` for a multi-label study without noise."""

import numpy as np
lazy from torch import Tensor

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.learning.fedavg import FedAvg
from fedmend.learning.fedsgd import FedSgdOptions
from fedmend.learning.likelihood import compute_logit_gradients
from fedmend.learning.local import Replicas
from fedmend.learning.site_em import SiteEmOptions
from fedmend.site.task_context import Batch, TaskContext
from fedmend.study.label_task import UNKNOWN

WARM_UP_FRACTION = 0.25
"""The default fraction of the rounds in which `site-em` takes labels as given."""
ERROR_RATES = np.array([0, *np.geomspace(0.002, 0.5, 11)], np.float32)
"""The values of ε among which a site chooses."""
LIKELIHOOD_DECAY = 0.98
"""The weight, per batch, of a site's earlier log likelihoods, which came from a worse model."""


class MultilabelFedAvg(FedAvg):
    """`FedAvg` on the sum of the known labels' binary cross-entropies."""

    supports_multilabel = True

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        state = super().initialize_state(seed, row_counts)
        state.pop("total_rows", None)  # The estimate of a linear model's decay assumes a softmax.
        return state

    def compute_loss(self, replicas: Replicas, batch: Batch, context: TaskContext) -> Tensor:
        logits = replicas(batch.inputs).logits
        return self.network.label_task.compute_losses(logits, batch.labels).mean(1)


class MultilabelFedSgd(MultilabelFedAvg):
    """`MultilabelFedAvg` with one local step per round."""

    Options = FedSgdOptions


class MultilabelSiteEm(MultilabelFedAvg):
    """`MultilabelFedAvg` on the likelihood of `learning.likelihood`.

    Each site uses its own prevalence and its most likely error rate. It sends neither.
    """

    Options = SiteEmOptions
    options: SiteEmOptions

    def train_locally(self, context: TaskContext) -> Arrays:
        warm_up = WARM_UP_FRACTION if self.options.warm_up is None else self.options.warm_up
        if context.task.round < warm_up * self.round_count:
            return super().train_locally(context)
        replicas, prevalences = self.create_replicas(context), _get_site_prevalences(context)
        learning_rate = self.get_learning_rate(context.task.round)
        for batch in self.iterate_batches(context):
            logits = replicas(batch.inputs).logits
            sites = context.site_indices, batch.row_indices, logits.numpy(force=True), prevalences
            gradients = np.stack([_fit_batch(context, *site) for site in zip(*sites, strict=True)])
            replicas.apply_output_gradients(logits, context.to_tensor(gradients), learning_rate)
        return replicas.extract_updates()


def _get_site_prevalences(context: TaskContext) -> Floats:
    """Return the (sites, labels, 2) fractions of each label that are absent and present."""
    labels = context.site_data.labels[context.row_indices]
    counts = context.sum_by_site(labels[..., None] == [0, 1]) + 1
    return np.asarray(counts / counts.sum(2, keepdims=True), np.float32)


def _fit_batch(
    context: TaskContext, site_index: int, row_indices: Ints, logits: Floats, prevalence: Floats
) -> Floats:
    """Update one site's error rate, and return the gradient of the batch's mean loss."""
    task, site_data = context.network.label_task, context.site_data
    labels, is_unreviewed = site_data.labels[row_indices], ~site_data.reviewed[row_indices]
    rows, columns = np.nonzero((labels != UNKNOWN) & is_unreviewed[:, None])
    values = labels[rows, columns]
    ratios = prevalence[columns, values] / task.to_probabilities(logits)[rows, columns, values]
    log_likelihoods = site_data.get_site_memory("rate_likelihoods", 0 * ERROR_RATES)[site_index]
    log_likelihoods *= LIKELIHOOD_DECAY
    log_likelihoods += np.log1p(np.outer(ERROR_RATES, ratios - 1)).sum(1)
    error_rates = ERROR_RATES[log_likelihoods.argmax()] * is_unreviewed
    gradients, _ = compute_logit_gradients(task, logits, labels, error_rates, prevalence)
    return gradients / len(labels)

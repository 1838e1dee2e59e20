"""The trained model's view of a block of sites' training rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmend.arrays import Array, Arrays, Bools, Floats, Ints
from fedmend.models.network import MODEL_KEYS
from fedmend.site import label_ranking, worklist
from fedmend.site.label_posterior import compute_label_posterior
from fedmend.site.task_context import TaskContext


@dataclass(frozen=True)
class Predictions:
    """The outputs of the task's model. Per-row arrays are in `context.row_indices` order."""

    context: TaskContext
    log_probabilities: Floats
    """(rows, *label_shape, classes)."""
    head_gradient: Floats | None = None
    """(sites, classes, head inputs + 1), if it was requested."""

    @cached_property
    def labels(self) -> Ints:
        """(rows,) review classes."""
        labels = self.context.site_data.labels[self.context.row_indices]
        return self.context.network.label_task.get_review_classes(labels)

    @cached_property
    def reviewed(self) -> Bools:
        return self.context.site_data.reviewed[self.context.row_indices]

    @cached_property
    def loss(self) -> Floats:
        """(rows,) cross-entropy, in nats."""
        return -self.log_probabilities[np.arange(len(self.labels)), self.labels]

    @cached_property
    def entropy(self) -> Floats:
        """(rows,) entropy of the predictions, in nats."""
        return np.asarray(-np.vecdot(np.exp(self.log_probabilities), self.log_probabilities))

    @cached_property
    def class_log_probabilities(self) -> Floats:
        """(rows, review classes)."""
        return self.log_probabilities

    @cached_property
    def predicted_labels(self) -> Ints:
        """(rows, *label_shape) labels that a reviewer may be shown as the model's."""
        return self.ranking.predicted_class

    @cached_property
    def suspect_outputs(self) -> Ints:
        """(rows,) index, into the study's classes, of the given label that is most doubtful."""
        return self.labels

    @cached_property
    def ranking_logits(self) -> Floats:
        """`log_probabilities`, mixed with the early model's if the task includes one."""
        arrays, logits = self.context.task.arrays, self.log_probabilities
        if "early.weights" not in arrays:
            return logits
        early_logits = predict_rows(
            self.context, {key: arrays[f"early.{key}"] for key in MODEL_KEYS}
        )
        return logits + label_ranking.EARLY_MODEL_WEIGHT * (early_logits - logits)

    @cached_property
    def ranking(self) -> label_ranking.LabelRanking:
        arrays = self.context.task.arrays
        return label_ranking.rank_labels(
            self.labels,
            self.ranking_logits,
            arrays["class.prevalence"],
            arrays["class.error_values"],
            self.context.network.label_task.distances,
        )

    @cached_property
    def priority(self) -> Floats:
        """(rows,) values by which each site's worklist is ordered, the highest first."""
        return self.ranking.priority

    def store_ranking(self, *, weights_random_slice: bool) -> None:
        """Store the order of review in the sites' memory, for a grant that may follow."""
        context, ranking = self.context, self.ranking
        draws = zip(context.generators, context.row_counts, strict=True)
        # Sorting by exponential variates divided by weights draws a weighted sample.
        random_keys = -np.log1p(-np.concatenate([rng.random(count) for rng, count in draws]))
        if weights_random_slice:
            prevalence = context.task.arrays["class.prevalence"][self.labels]
            random_keys /= label_ranking.compute_sampling_weights(ranking.score, prevalence)
        worklist.store_ranking(
            context.site_data,
            context.row_indices,
            self.priority,
            self.predicted_labels,
            random_keys,
        )

    def select_confident_rows(self, row_weights: Floats, total_weights: Array) -> Floats:
        """Return the part of `row_weights` in each site's most confident `total_weights`."""
        context = self.context
        # Rows of equal confidence are selected alike, because their order depends on the others.
        keys = np.column_stack([context.row_site_indices, -np.nan_to_num(self.ranking.confidence)])
        order = np.lexsort(keys.T[::-1])
        tie_indices = np.empty(len(order), np.int64)
        tie_indices[order] = np.diff(keys[order], axis=0, prepend=keys[order[:1]]).any(1).cumsum()
        tie_weights = np.bincount(tie_indices, row_weights)
        site_weights = context.sum_by_site(row_weights)
        limits = (site_weights.cumsum() - site_weights + total_weights)[context.row_site_indices]
        remaining = limits - (tie_weights.cumsum() - tie_weights)[tie_indices]
        return np.asarray(row_weights * (remaining / tie_weights[tie_indices]).clip(0, 1))


class GivenPredictions(Predictions):
    """A site's own predictions, which no training has fitted to the site's kind of errors.

    A row's priority then depends on the site's other rows, so a private study does not use this.
    """

    @cached_property
    def priority(self) -> Floats:
        error_values = self.context.task.arrays["class.error_values"]
        starts = np.cumsum(self.context.row_counts)[:-1]
        labels, logits = np.split(self.labels, starts), np.split(self.log_probabilities, starts)
        posteriors = map(compute_label_posterior, labels, map(np.exp, logits), strict=True)
        return np.concatenate([part.compute_priority(error_values) for part in posteriors])


def predict_rows(context: TaskContext, model: Arrays) -> Floats:
    """Return the log probabilities of `model` for `context.row_indices`."""
    return context.network.predict_log_probabilities(model, context.inputs, context.row_indices)

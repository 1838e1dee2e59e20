"""S-adaptation (Goldberger and Ben-Reuven, ICLR 2017).

The warm-up is plain `FedAvg`. Its last round also counts the confusion between predictions and
labels, which initializes a softmax noise layer. The layer and the weights then train jointly.
"""

import numpy as np
from pydantic import Field as Option
lazy from torch import Tensor

from fedmend.arrays import Arrays
from fedmend.learning import by_class
from fedmend.learning.aggregate import Updates
from fedmend.learning.fedavg import FedAvg
from fedmend.learning.noise_layer import NOISE_LAYER_KEY, NoiseLayer, NoiseLayerOptions
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Fields


class SAdaptationOptions(NoiseLayerOptions):
    """The options of `s-adaptation`."""

    warm_up: float = Option(0.1, ge=0, lt=1)
    """The fraction of the rounds before the noise layer is added."""


class SAdaptation(NoiseLayer):
    """A softmax noise layer, initialized from the warmed-up model's confusion matrix."""

    Options = SAdaptationOptions
    options: SAdaptationOptions

    @property
    def last_warm_up_round(self) -> int:
        """The index of the round in which sites also send their confusion matrix."""
        return int(self.options.warm_up * self.round_count)

    def compute_transition(self, layer: Tensor) -> Tensor:
        return layer.softmax(-1)

    def get_reply_fields(self, round_index: int) -> Fields:
        if round_index > self.last_warm_up_round:
            return super().get_reply_fields(round_index)
        fields = FedAvg.get_reply_fields(self, round_index)
        if round_index < self.last_warm_up_round:
            return fields
        shape = (self.network.class_count,) * 2
        description = "How often each class that the model predicts met each label."
        return {**fields, **by_class.get_reply_fields("confusion", shape, description)}

    def train_locally(self, context: TaskContext) -> Arrays:
        if context.task.round > self.last_warm_up_round:
            return super().train_locally(context)
        reply = FedAvg.train_locally(self, context)
        if context.task.round == self.last_warm_up_round:
            reply |= self._count_confusion(context)
        return reply

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        if round_index > self.last_warm_up_round:
            return super().aggregate_updates(state, round_index, updates)
        state = FedAvg.aggregate_updates(self, state, round_index, updates)
        if round_index == self.last_warm_up_round:
            transition = by_class.normalize_rows(updates.pool_proportions("confusion"))
            state[NOISE_LAYER_KEY] = np.log(transition + 1e-8).astype(np.float32)
        return state

    def _count_confusion(self, context: TaskContext) -> Arrays:
        """Count unreviewed rows by [class predicted by the task's model, label], as a reply."""
        site_data, row_indices = context.site_data, context.row_indices
        log_probabilities = self.network.predict_log_probabilities(
            context.task.arrays, context.inputs, row_indices
        )
        class_count = self.network.class_count
        counts = np.zeros((len(context.site_indices), class_count, class_count))
        cells = context.row_site_indices, log_probabilities.argmax(1), site_data.labels[row_indices]
        np.add.at(counts, cells, ~site_data.reviewed[row_indices])
        return by_class.build_proportion_reply(
            context, "confusion", counts, counts.sum(2), context.row_counts
        )

"""The base of VolMinNet and S-adaptation: a transition matrix trained jointly with the weights."""

from abc import abstractmethod

from pydantic import Field as Option
lazy from torch import Tensor

from fedmend.arrays import Arrays
from fedmend.learning.aggregate import Updates
from fedmend.learning.fedavg import FedAvg, TrainingOptions
from fedmend.learning.losses import compute_forward_loss
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Field, Fields

NOISE_LAYER_KEY = "noise_layer"
"""Names the layer's (classes, classes) parameters in the state, and their update in a reply."""


class NoiseLayerOptions(TrainingOptions):
    """The options of every `NoiseLayer` learner."""

    learning_rate: float = Option(0.15, gt=0)
    layer_rate: float = Option(10.0, gt=0)
    """The layer's learning rate as a multiple of the weights'. It has no momentum or decay."""


class NoiseLayer(FedAvg):
    """Forward correction with a trained matrix. Subclasses initialize `state[NOISE_LAYER_KEY]`."""

    options: NoiseLayerOptions

    @abstractmethod
    def compute_transition(self, layer: Tensor) -> Tensor:
        """Map the (sites, classes, classes) parameters `layer` to P(label j | true class i)."""

    def compute_penalty(self, transition: Tensor) -> Tensor | float:
        """Return the regularization term that is added to each site's loss."""
        return 0.0

    def get_reply_fields(self, round_index: int) -> Fields:
        shape = (self.network.class_count,) * 2
        layer_field = Field(shape, "float32", "How local training moved the model's noise layer.")
        return {**super().get_reply_fields(round_index), NOISE_LAYER_KEY: layer_field}

    def train_locally(self, context: TaskContext) -> Arrays:
        replicas = self.create_replicas(context)
        learning_rate = self.get_learning_rate(context.task.round)
        layer = context.to_tensor(context.task.arrays[NOISE_LAYER_KEY])
        # Scaling a parameter by s scales its learning rate by s², so one step applies both rates.
        scale = self.options.layer_rate**0.5
        delta = layer.new_zeros((len(context.site_indices), *layer.shape), requires_grad=True)
        for batch in self.iterate_batches(context):
            transition = self.compute_transition(layer + scale * delta)
            loss = compute_forward_loss(replicas(batch.inputs).logits, transition, batch)
            replicas.apply_sgd_step(loss + self.compute_penalty(transition), learning_rate, delta)
        return replicas.extract_updates() | {NOISE_LAYER_KEY: (scale * delta).numpy(force=True)}

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        layer = state[NOISE_LAYER_KEY] + updates.average_field(NOISE_LAYER_KEY)
        return super().aggregate_updates(state, round_index, updates) | {NOISE_LAYER_KEY: layer}

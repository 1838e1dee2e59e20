"""Federated averaging (McMahan et al., 2017), with momentum and weight decay at the coordinator."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field as Option
lazy import torch
lazy from torch import Tensor

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.learning.aggregate import Updates
from fedmend.learning.base import Learner
from fedmend.learning.local import Replicas
from fedmend.learning.losses import compute_cross_entropy
from fedmend.models.dense import DenseNetwork
from fedmend.models.network import NetworkOutput
from fedmend.robust_statistics import clip_row_counts, compute_lower_median
from fedmend.settings import Settings
from fedmend.site.output_filter import MIN_ROWS
from fedmend.site.task_context import Batch, TaskContext
from fedmend.study.tasks import Field, Fields

WEIGHT_DECAY_SCALE = 24
"""The default weight decay is this over (classes × rows), clipped to `WEIGHT_DECAY_RANGE`."""
WEIGHT_DECAY_RANGE = (0.003, 0.03)
LINEAR_WEIGHT_DECAY_RANGE = (0.003, 0.05)
"""The bounds on `estimate_linear_weight_decay`, which is too low for separable classes and too
high for correlated inputs."""
MAX_DECAY_PER_ROUND = 0.5
"""The largest fraction of the weights that weight decay removes in one round."""
MAX_DEFAULT_MOMENTUM = 0.9
MAX_LINEAR_MOMENTUM = 0.8
"""With more, a linear model's weights overshoot further than a stage's decay can undo."""
MOMENTUM_TIME_CONSTANTS = 6
"""The default momentum is lowered until a stage spans this many times 1 / (1 - momentum) rounds."""
DAMPING_TIME_CONSTANTS = 4
"""`get_round_momentum` lowers it further, until the remaining rounds span this many."""
SITES_PER_UNIT_STRIDE = 20
"""The default stride exceeds 1 when a round has more than this many sites per local step."""
MAX_DEFAULT_STRIDE = 2
_MIN_SQUARED_NORM = 1e-12
"""Prevents division by zero for all-zero weights."""

Fraction = Annotated[float, Option(ge=0, le=1)]
"""The type of an option between 0 and 1."""


class TrainingOptions(Settings):
    """The options of `FedAvg`, which its subclasses extend."""

    rounds: int = Option(80, ge=1, le=100_000)
    learning_rate: float = Option(0.45, gt=0)
    """The local learning rate in the first round. It decays to zero on a cosine schedule."""
    batch_size: int = Option(64, ge=MIN_ROWS, le=65_536)
    local_epochs: float = Option(1.0, gt=0)
    max_local_steps: int = Option(6, ge=1, le=100_000)
    participation: float = Option(0.1, gt=0, le=1)
    """The fraction of the sites that is sampled for each round."""
    min_sites_per_round: int = Option(20, ge=2)
    stride: float | None = Option(None, gt=0)
    """The coordinator's learning rate, which multiplies the mean update. By default it grows from
    1 to 2 with the number of sites in the round, since their mean then has less variance."""
    momentum: float | None = Option(None, ge=0, lt=1)
    """By default 0.9, or 0.8 for a linear model, or less if there are too few rounds for its
    oscillations to decay."""
    weight_decay: float | None = Option(None, ge=0)
    """By default `estimate_linear_weight_decay` for a linear model, and otherwise
    `compute_default_weight_decay`. The intercept never decays."""


def compute_default_weight_decay(row_counts: Ints, class_count: int) -> float:
    """Return a weight decay that is inversely proportional to total rows and to `class_count`.

    Decay is a prior on the weights, so it weakens with data. More classes need larger weights.
    """
    total_row_count = clip_row_counts(row_counts).sum()
    return float(np.clip(WEIGHT_DECAY_SCALE / (class_count * total_row_count), *WEIGHT_DECAY_RANGE))


def estimate_linear_weight_decay(weights: Floats, row_count: float) -> float:
    """Return the empirical Bayes decay λ of a linear model's (inputs, classes) `weights`.

    It solves MacKay's (1992) condition λ·`row_count`·‖W‖² = γ, under which the model is neither
    overconfident nor underconfident on new rows. Of the D free weights, the data determine
    γ = D·h / (h + λ). The loss's curvature h is approximated from ‖W‖, so sites send nothing more.
    """
    input_count, class_count = weights.shape
    # Adding a constant to all of an input's weights does not change the softmax.
    centred = weights - weights.mean(1, keepdims=True, dtype=np.float64)
    squared_norm = max(float(np.square(centred).sum()), _MIN_SQUARED_NORM)
    curvature = 1 / (class_count * (1 + squared_norm))
    ratio = input_count * (class_count - 1) / (row_count * squared_norm)
    decay = 2 * ratio / (1 + math.sqrt(1 + 4 * ratio / curvature))
    return float(np.clip(decay, *LINEAR_WEIGHT_DECAY_RANGE))


class FedAvg(Learner):
    """Local SGD at a sample of the sites, followed by a robust mean of their updates.

    Override `compute_loss` to change the loss. To exchange further arrays, extend
    `initialize_state`, `get_reply_fields`, `train_locally` and `aggregate_updates`.

    Besides the model, the state holds "pace" (the local step count and batch size), "decay" (the
    weight decay) and, with momentum, "velocity". It holds "total_rows" only if "decay" is
    re-estimated in each round.
    """

    Options: ClassVar[type[Settings]] = TrainingOptions
    options: TrainingOptions
    COORDINATOR_ONLY_KEYS: ClassVar[tuple[str, ...]] = ("velocity", "decay", "total_rows")
    """The keys of the state that are not sent to sites. All others are."""

    @property
    def round_count(self) -> int:
        return self.options.rounds

    @property
    def momentum(self) -> float:
        """The `momentum` option, or its default for this `round_count`."""
        if self.options.momentum is not None:
            return self.options.momentum
        max_momentum = MAX_LINEAR_MOMENTUM if self._is_linear else MAX_DEFAULT_MOMENTUM
        return min(max(1 - MOMENTUM_TIME_CONSTANTS / self.round_count, 0), max_momentum)

    @property
    def weight_decay_factor(self) -> float:
        """A factor on the default weight decay. It does not apply to the `weight_decay` option."""
        return 1.0

    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        # Every site takes the median site's step count. Otherwise large sites would be weighted
        # twice, by their steps and by their rows.
        median_row_count = max(int(compute_lower_median(row_counts)), MIN_ROWS)
        batch_size = min(self.options.batch_size, median_row_count)
        step_count = math.ceil(self.options.local_epochs * median_row_count / batch_size)
        state = self.network.initialize_model(seed)
        state["pace"] = np.array([min(step_count, self.options.max_local_steps), batch_size])
        if (weight_decay := self.options.weight_decay) is None:
            weight_decay = compute_default_weight_decay(
                row_counts, self.network.label_task.class_count
            )
            weight_decay *= self.weight_decay_factor
            if self._is_linear:
                state["total_rows"] = np.array([clip_row_counts(row_counts).sum()], np.float64)
        state["decay"] = np.array([weight_decay])
        if self.momentum:
            state["velocity"] = np.zeros_like(state["weights"])
        return state

    def select_participants(
        self,
        state: Arrays,
        round_index: int,
        sites: Sequence[str],
        available_sites: Sequence[str],
        rng: np.random.Generator,
    ) -> Sequence[str]:
        site_count = len(available_sites)
        indices = rng.permutation(site_count)[: self.count_participants(site_count)]
        return [available_sites[index] for index in indices.tolist()]

    def count_participants(self, site_count: int) -> int:
        """Return how many of `site_count` sites to sample. The result may exceed `site_count`."""
        options = self.options
        return max(math.ceil(options.participation * site_count), options.min_sites_per_round)

    def get_task_arrays(self, state: Arrays, round_index: int) -> Arrays:
        return {key: array for key, array in state.items() if key not in self.COORDINATOR_ONLY_KEYS}

    def get_reply_fields(self, round_index: int) -> Fields:
        network = self.network
        fields = {
            "weights": Field(
                (network.weight_count,),
                "float32",
                "How local training moved the weights.",
                is_update=True,
            ),
            "buffers": Field(
                (network.buffers.size,), "float32", "How it moved the model's running statistics."
            ),
            "counters": Field((network.counters.size,), "int64", "The model's step counters."),
        }
        return {name: field for name, field in fields.items() if field.shape != (0,)}

    def train_locally(self, context: TaskContext) -> Arrays:
        replicas = self.create_replicas(context)
        learning_rate = self.get_learning_rate(context.task.round)
        for batch in self.iterate_batches(context):
            replicas.apply_sgd_step(self.compute_loss(replicas, batch, context), learning_rate)
        return replicas.extract_updates()

    def compute_loss(self, replicas: Replicas, batch: Batch, context: TaskContext) -> Tensor:
        """Return each site's loss on `batch`, as a differentiable (sites,) tensor.

        `replicas(batch.inputs).logits` is (sites, batch, classes). Reduce over the batch axis
        only, so that sites stay independent. `batch.reviewed` marks labels that can be trusted.
        """
        return compute_cross_entropy(replicas(batch.inputs).logits, batch.labels).mean(1)

    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        state, delta = dict(state), updates.average_field("weights")
        step_count = int(state["pace"][0])
        weights, decayed_slices = state["weights"], self._get_decayed_slices()
        if "total_rows" in state:
            matrix = weights[decayed_slices[0]].reshape(-1, self.network.class_count)
            weight_decay = estimate_linear_weight_decay(matrix, state["total_rows"].item())
            state["decay"] = np.array([self.weight_decay_factor * weight_decay])
        if decay := float(state["decay"][0]) * self.get_learning_rate(round_index) * step_count:
            for weight_slice in decayed_slices:
                delta[weight_slice] -= min(decay, MAX_DECAY_PER_ROUND) * weights[weight_slice]
        if (stride := self._get_stride(len(updates.site_indices), step_count)) != 1:
            delta *= stride
        if self.momentum:
            delta += self.get_round_momentum(round_index) * state["velocity"]
            state["velocity"] = delta
        # Unless `delta` is kept as the velocity, its buffer is reused for the new weights.
        state["weights"] = np.add(weights, delta, out=None if self.momentum else delta)
        # Buffers get no momentum, which could make a variance negative.
        if self.network.buffers.size:
            state["buffers"] = state["buffers"] + updates.average_field("buffers")
            for name, buffer_slice in self.network.buffers.slices.items():
                if name.endswith("running_var"):
                    state["buffers"][buffer_slice] = state["buffers"][buffer_slice].clip(0)
        if self.network.counters.size:
            state["counters"] = compute_lower_median(updates.stack_field("counters"))
        return state

    def compute_ramp(self, round_index: int, duration: float, start: float = 0) -> float:
        """Return a value that rises linearly from 0 at `start` to 1 at `start + duration`.

        `start` and `duration` are fractions of `round_count`.
        """
        elapsed = round_index / self.round_count - start
        return float(elapsed >= 0) if duration == 0 else min(max(elapsed / duration, 0), 1)

    def get_learning_rate(self, round_index: int) -> float:
        """Return the local learning rate for `round_index`, on a cosine schedule."""
        cosine = math.cos(math.pi * round_index / self.round_count)
        return self.options.learning_rate * (1 + cosine) / 2

    def get_round_momentum(self, round_index: int) -> float:
        """Return the momentum for `round_index`. The default falls to 0 in the last rounds.

        Otherwise the final model would keep an oscillation, which shifts its mean prediction.
        """
        if self.options.momentum is not None:
            return self.momentum
        remaining_round_count = self.round_count - round_index
        return min(max(1 - DAMPING_TIME_CONSTANTS / remaining_round_count, 0), self.momentum)

    def create_replicas(self, context: TaskContext) -> Replicas:
        """Return a trainable copy of the task's model for each site in `context`."""
        return Replicas(self.network, context.task.arrays, len(context.site_indices))

    def get_local_schedule(self, context: TaskContext) -> tuple[int, int]:
        """Return the task's step count and batch size, clipped to the options and `min_rows`."""
        step_count, batch_size = map(int, context.task.arrays["pace"])
        batch_size = max(min(batch_size, self.options.batch_size), context.site_data.min_rows)
        return min(step_count, self.options.max_local_steps), batch_size

    def iterate_batches(self, context: TaskContext) -> Iterator[Batch]:
        """Yield this round's mini-batches, which are the same on every call."""
        return context.iterate_batches(*self.get_local_schedule(context))

    def evaluate_batches(
        self, replicas: Replicas, context: TaskContext
    ) -> tuple[NetworkOutput, Tensor]:
        """Return the eval-mode output and labels of this round's batches, joined along axis 1."""
        with torch.no_grad():
            results = [
                (*replicas(batch.inputs, training=False), batch.labels)
                for batch in self.iterate_batches(context)
            ]
        logits, hidden, labels = (torch.cat(tensors, 1) for tensors in zip(*results, strict=True))
        return NetworkOutput(logits, hidden), labels

    @property
    def _is_linear(self) -> bool:
        return isinstance(self.network, DenseNetwork) and len(self.network.layer_names) == 1

    def _get_decayed_slices(self) -> list[slice]:
        """Return the slices of all weights but the intercept, whose decay shifts the mean risk.

        If the network's last layer is unknown, any bias may be the intercept, so none decays.
        """
        slices = self.network.weights.slices
        if (head_name := self.network.head_name) is not None:
            return [slices[name] for name in slices if name != f"{head_name}.bias"]
        return [slices[name] for name in slices if "bias" not in name.rpartition(".")[2]]

    def _get_stride(self, site_count: int, step_count: int) -> float:
        default_stride = math.sqrt(site_count / (SITES_PER_UNIT_STRIDE * step_count))
        return self.options.stride or min(max(default_stride, 1), MAX_DEFAULT_STRIDE)

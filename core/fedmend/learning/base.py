"""The `Learner` interface: a federated training algorithm.

Most learners change only the loss, and subclass `FedAvg`:

    from fedmend.learning.fedavg import FedAvg, Fraction, TrainingOptions
    from fedmend.learning.losses import compute_cross_entropy, encode_one_hot

    class LabelSmoothingOptions(TrainingOptions):
        smoothing: Fraction = 0.1

    class LabelSmoothing(FedAvg):
        Options = LabelSmoothingOptions

        def compute_loss(self, replicas, batch, context):
            class_count, smoothing = self.network.class_count, self.options.smoothing
            targets = encode_one_hot(batch.labels, class_count)
            targets = (1 - smoothing) * targets + smoothing / class_count
            return compute_cross_entropy(replicas(batch.inputs).logits, targets).mean(1)

A package registers the class under the name that study files will use, and must be installed at
the coordinator and at every site:

    [project.entry-points."fedmend.learners"]
    label-smoothing = "my_package:LabelSmoothing"

`noise_layer.py` is a short example of a learner that also sends and aggregates an array of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, final

import numpy as np

from fedmend.arrays import Arrays, Ints
from fedmend.learning.aggregate import Updates
from fedmend.models.network import MODEL_KEYS, Network
from fedmend.settings import Settings
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Fields


class Learner(ABC):
    """A federated training algorithm, instantiated at the coordinator and at every site.

    Each stage of a study trains a new model, by these calls:

        state = initialize_state(seed, row_counts)                  # coordinator
        for round_index in range(round_count):
            sites = select_participants(state, round_index, ...)    # coordinator
            task.arrays = get_task_arrays(state, round_index)       # coordinator
            reply = train_locally(context)                          # each of those sites
            state = aggregate_updates(state, round_index, updates)  # coordinator
        model = get_model(state)                                    # coordinator

    Either side may restart between any two calls, so an instance must hold no mutable state. The
    coordinator's is `state`, a dict of NumPy arrays that is saved after every round. A site's is
    in `context.site_data.get_row_memory` and `get_site_memory`. For reproducibility, draw random
    numbers only from `seed`, `rng`, `context.generators` and, in `train_locally`, torch.
    """

    Options: ClassVar[type[Settings]]
    """The schema of the learner's keys in the study file's `[options]` table. The selector shares
    that table, so the two must not define the same key."""
    supports_multilabel: ClassVar[bool] = False
    """Whether the learner accepts `task = "multilabel"`, whose labels are (rows, labels)."""

    def __init__(self, network: Network, options: Any) -> None:
        """Store the study's `network`, and `options`, a validated instance of `Options`."""
        self.network = network
        self.options = options

    @property
    @abstractmethod
    def round_count(self) -> int:
        """The number of training rounds in a stage, at least 1."""

    @abstractmethod
    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        """Return the coordinator's state before a stage's first round.

        Args:
            seed: Differs between stages. Start from `self.network.initialize_model(seed)`: the
                same weights under corrected labels would reveal the corrected rows.
            row_counts: (sites,) training rows that each of the stage's sites reports. They are
                unverified; `clip_row_counts` bounds them.
        """

    @abstractmethod
    def select_participants(
        self,
        state: Arrays,
        round_index: int,
        sites: Sequence[str],
        available_sites: Sequence[str],
        rng: np.random.Generator,
    ) -> Sequence[str]:
        """Return the names, in any order, of the `available_sites` that train in this round.

        Args:
            state: The state before the round.
            round_index: The round, counted from 0 in each stage.
            sites: All of the stage's sites, in the order of `row_counts`.
            available_sites: Those of `sites` that are still members of the study.
            rng: A generator seeded for this stage and round.
        """

    @abstractmethod
    def get_task_arrays(self, state: Arrays, round_index: int) -> Arrays:
        """Return the arrays of `state` that every participant receives as `context.task.arrays`.

        The engine adds the feature scaling, under the keys "centre" and "spread".
        """

    @abstractmethod
    def get_reply_fields(self, round_index: int) -> Fields:
        """Declare, by name, each array that one site sends in round `round_index`.

        Sites drop undeclared arrays, the coordinator rejects replies that do not match, and the
        descriptions are disclosed to the sites' privacy officers. A shape excludes the site axis
        and must not depend on the site's rows: nothing may be sent per row. For a statistic with
        one row per class, use `by_class.get_reply_fields`, which withholds small classes.
        """

    @abstractmethod
    def train_locally(self, context: TaskContext) -> Arrays:
        """Train the sites in `context` for one round, and return every declared reply field.

        Each array has the shape (sites, *field.shape) and must be finite. An agent passes one
        site and the simulator a block of many, so a site's result must not depend on the others
        in its block. Do not modify the labels or features in `context.site_data`.
        """

    @abstractmethod
    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        """Return the state after round `round_index`, without modifying `state` or its arrays.

        `updates` may lack some participants. Its values have the declared shapes and are finite,
        but are otherwise untrusted; `Updates.average_field` bounds each site's influence.
        """

    @final
    def compute_reply(self, context: TaskContext) -> Arrays:
        """Call `train_locally` with torch's global generator seeded, and restore it afterwards."""
        with context.seed_torch_rng():
            return self.train_locally(context)

    def get_model(self, state: Arrays) -> Arrays:
        """Return the "weights", "buffers" and "counters" of the model in `state`, for any round."""
        return {key: state[key] for key in MODEL_KEYS}

    def get_assessment_arrays(self, state: Arrays) -> Arrays:
        """Return the arrays with which sites assess their labels. They must include the model."""
        return self.get_model(state)

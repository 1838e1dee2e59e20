"""The interface of a learner whose sites send only noisy sums over patients."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import numpy as np

from fedmend.arrays import Arrays, Floats, Ints
from fedmend.learning.aggregate import Updates
from fedmend.learning.base import Learner


@dataclass(frozen=True)
class StageStart:
    """What the coordinator knows as a stage's training begins. All of it has been released."""

    seed: int
    stage: int
    """From 1."""
    stage_count: int
    """The number of trainings in the study, which includes the final one."""
    patient_count: float
    """Of all the stage's sites together."""
    rows_per_patient: float
    prevalence: Floats
    """(*label_shape, classes) fractions of the labels."""
    noise_multiplier: float
    """The standard deviation of the noise in the sum over all sites of a field that has
    sensitivity 1 and spends the whole of this stage's training budget."""
    previous_state: Arrays
    """The learner's state at the end of the previous stage. Empty in the first."""


class PrivateLearner(Learner):
    """A learner for studies with differential privacy. Every site trains in every round.

    Each reply field is a sum over the site's patients, whose `Field.mechanism` gives the largest L2
    norm of one patient's term. Its `budget_fraction` is a fraction of the stage's training budget,
    so those of all fields and rounds must total at most 1. `train_locally` returns the sums
    without noise; the engine adds it.

    A patient's term may depend only on that patient's rows and on `context.task.arrays`. It must
    not depend on other rows, on the site's row count, or on any site memory that does.
    """

    @abstractmethod
    def begin_stage(self, start: StageStart) -> Arrays:
        """Return the coordinator's state before the stage's first round."""

    @abstractmethod
    def apply_sums(
        self, state: Arrays, round_index: int, sums: Arrays, patient_count: float
    ) -> Arrays:
        """Return the state after round `round_index`, without modifying `state` or its arrays.

        `sums` holds each reply field summed over the sites that replied, which have about
        `patient_count` patients.
        """

    @final
    def select_participants(
        self,
        state: Arrays,
        round_index: int,
        sites: Sequence[str],
        available_sites: Sequence[str],
        rng: np.random.Generator,
    ) -> Sequence[str]:
        return available_sites

    @final
    def initialize_state(self, seed: int, row_counts: Ints) -> Arrays:
        raise TypeError("a private learner starts with `begin_stage`")

    @final
    def aggregate_updates(self, state: Arrays, round_index: int, updates: Updates) -> Arrays:
        raise TypeError("a private learner advances with `apply_sums`")

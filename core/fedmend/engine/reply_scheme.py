"""What sites reply to each task, and how the coordinator reads it: the interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from fedmend.arrays import Arrays
from fedmend.engine.state import State
from fedmend.privacy.noise import NoiseSource
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Fields, Phase, Replies, Task
lazy from fedmend.engine.components import StudyComponents


@dataclass(frozen=True)
class Evidence:
    """Some of a selector's evidence, for the sites of `values`."""

    values: Replies
    noise_stds: Arrays
    """The entries of `Situation.noise_stds` that describe it, over the same sites."""


@dataclass(frozen=True)
class ReplyScheme(ABC):
    """The part of a study that depends on whether it adds noise."""

    components: StudyComponents

    @abstractmethod
    def count_describe_rounds(self, stage: int) -> int:
        """Return the number of steps in the Describe phase of `stage`."""

    @abstractmethod
    def get_fields(self, phase: Phase, stage: int, round_index: int) -> Fields:
        """Return the declaration of one site's reply to a task that the study has."""

    # At the site.

    def restrict_task(self, task: Task) -> Task:
        """Return `task` with only the arrays that may be used, or raise InvalidError."""
        return task

    @abstractmethod
    def compute_reply(self, context: TaskContext) -> Arrays:
        """Return at least the declared fields for a block of sites, before the output filter."""

    @abstractmethod
    def filter_reply(
        self, context: TaskContext, fields: Fields, computed: Arrays, noise: NoiseSource | None
    ) -> Arrays:
        """Return what may be sent of `computed`."""

    # At the coordinator. `state` is the one whose task was answered.

    @abstractmethod
    def read_summaries(self, state: State, summaries: Replies) -> dict[str, Arrays]:
        """Return the state groups that a Describe step changes.

        After the last step these include "census" and, in the first stage, "scaling".
        """

    @abstractmethod
    def prefers_linear_model(self, counts: Arrays) -> bool:
        """Resolve the model kind "auto", from the first stage's "census" group `counts`."""

    @abstractmethod
    def begin_training(self, state: State, seed: int) -> Arrays:
        """Return the learner's state before the first round. `state` has the stage's counts."""

    @abstractmethod
    def apply_updates(self, state: State, replies: Sequence[Replies]) -> Arrays:
        """Return the learner's state after the round."""

    @abstractmethod
    def read_evidence(self, state: State, replies: Replies, phase: Phase) -> Evidence:
        """Convert the selector's part of the replies of `phase`: Probe or Assess."""

    def get_noise_stds(self, phase: Phase, stage: int, round_index: int = 0) -> dict[str, float]:
        """Return the standard deviation of one site's noise, for each field that has any."""
        return {}

    def get_carried_state(self, state: State) -> Arrays:
        """Return what the next stage's training continues from, as the stage of `state` ends."""
        return {}

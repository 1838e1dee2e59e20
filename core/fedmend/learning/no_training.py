"""The learner of a study whose network has no trainable weights."""

from fedmend.arrays import Arrays
from fedmend.learning.private.base import PrivateLearner, StageStart
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Fields


class NoTraining(PrivateLearner):
    """Has no rounds, so sites send nothing for training, with or without noise."""

    @property
    def round_count(self) -> int:
        return 0

    def begin_stage(self, start: StageStart) -> Arrays:
        return self.network.initialize_model(start.seed)

    def get_task_arrays(self, state: Arrays, round_index: int) -> Arrays:
        return {}

    def get_reply_fields(self, round_index: int) -> Fields:
        return {}

    def train_locally(self, context: TaskContext) -> Arrays:
        return {}

    def apply_sums(
        self, state: Arrays, round_index: int, sums: Arrays, patient_count: float
    ) -> Arrays:
        return state

"""The reply schemes of a study with secure aggregation. They differ only in training."""

import math
from dataclasses import replace

import numpy as np

from fedmend.arrays import Arrays, Floats
from fedmend.engine.exact_scheme import ExactScheme
from fedmend.engine.private_scheme import PrivateScheme
from fedmend.engine.state import State
from fedmend.learning.private.base import PrivateLearner, StageStart
from fedmend.robust_statistics import OUTLIER_ROW_RATIO, compute_lower_median
from fedmend.secure_aggregation.encoding import compute_step
from fedmend.secure_aggregation.shared_noise import compute_sum_noise_ratio
from fedmend.site.task_context import TaskContext
from fedmend.study.classes import estimate_label_prevalence
from fedmend.study.tasks import Field, Fields, Mechanism, Phase

PATIENT_COUNT_FIELD = "patient_count"


def get_patient_counts(census: Arrays) -> Floats:
    """Return each site's reported patient count, or its row count in a study without noise.

    A sum gives no site a weight of its own, so a large count is kept unless it is an outlier.
    """
    counts = np.maximum(census.get("patients", census["rows"]), 1.0)
    median = compute_lower_median(counts)
    return np.where(counts > OUTLIER_ROW_RATIO * median, median, counts)


class SecurePrivateScheme(PrivateScheme):
    """For a finite `privacy.epsilon`: the sites share the noise of training."""

    def _describe_stage(self, state: State, seed: int) -> StageStart:
        patient_counts = get_patient_counts(state.groups["census"])
        std = self.plan.get_noise_std(Mechanism(1, self.plan.get_training_fraction(state.stage)))
        full_noise_count = len({*state.full_noise_sites} & {*state.sites})
        noise_ratio = compute_sum_noise_ratio(len(patient_counts), full_noise_count)
        return replace(
            super()._describe_stage(state, seed),
            patient_count=float(patient_counts.sum()),
            noise_multiplier=std * noise_ratio,
        )


class SecureExactScheme(ExactScheme):
    """For an infinite `privacy.epsilon`: a private learner's bounded sums, with no noise."""

    def get_fields(self, phase: Phase, stage: int, round_index: int) -> Fields:
        fields = dict(super().get_fields(phase, stage, round_index))
        if phase is Phase.TRAIN:
            description = "The number of patients in training."
            fields[PATIENT_COUNT_FIELD] = Field((), "float64", description, None, Mechanism(1, 0))
        return fields

    def compute_reply(self, context: TaskContext) -> Arrays:
        reply = super().compute_reply(context)
        if context.task.phase is not Phase.TRAIN:
            return reply
        patient_indices = context.site_data.patient_indices[context.row_indices]
        by_site = np.split(patient_indices, np.cumsum(context.row_counts)[:-1])
        return reply | {PATIENT_COUNT_FIELD: np.array([len(np.unique(part)) for part in by_site])}

    def begin_training(self, state: State, seed: int) -> Arrays:
        learner, census = self.components.learner, state.groups["census"]
        assert isinstance(learner, PrivateLearner)
        row_counts = get_patient_counts(census)
        rounding_std = compute_step(float(row_counts.max())) * math.sqrt(len(row_counts) / 12)
        # As in `ExactScheme`, each stage starts from new weights.
        start = StageStart(
            seed,
            stage=1,
            stage_count=1,
            patient_count=float(row_counts.sum()),
            rows_per_patient=1.0,
            prevalence=estimate_label_prevalence(census),
            noise_multiplier=rounding_std,
            previous_state={},
        )
        return learner.begin_stage(start)

"""The forecast of what privacy noise costs a study whose sites have yet to report their sizes."""

import math
from collections.abc import Mapping

import numpy as np

from fedmend.engine.components import StudyComponents
from fedmend.errors import InvalidError
from fedmend.learning.private.forecast import NoiseForecast, forecast_noise
from fedmend.models.network import Network
from fedmend.secure_aggregation.shared_noise import compute_sum_noise_ratio
from fedmend.study.classes import build_uniform_counts
from fedmend.study.spec import MIN_SECURE_SITES, StudySpec
from fedmend.user_code import ModelSource

_DEFAULT_PATIENT_COUNTS = (1_000, 10_000, 100_000)


def forecast_study(
    spec: StudySpec, models: Mapping[str, ModelSource], site_count: int, patient_count: int
) -> dict[int, NoiseForecast]:
    """Return the forecasts by patient count, or {} if `spec` adds no noise. This blocks.

    `patient_count` is the total at `site_count` sites of equal size, or 0 for several totals.
    Raises InvalidError if the study could not be created.
    """
    if patient_count < 0:
        raise InvalidError(f"`patients` must not be negative, got {patient_count}")
    components = StudyComponents.from_spec(spec, models=models)
    if not (plan := components.privacy_plan):
        return {}
    training_fraction = sum(map(plan.get_training_fraction, range(1, plan.stage_count + 1)))
    can_aggregate = site_count >= MIN_SECURE_SITES
    return {
        count: forecast_noise(
            mu=plan.mu * math.sqrt(training_fraction),
            site_count=site_count,
            patient_count=count * (1 - spec.data.holdout_fraction),
            class_count=spec.label_task.class_count,
            weight_count=_resolve_network(components, site_count, count).weight_count,
            linear_weight_count=(math.prod(spec.data.input_shape) + 1) * len(spec.classes),
            shared_noise_ratio=compute_sum_noise_ratio(site_count) if can_aggregate else None,
            secure_aggregation=spec.privacy.secure_aggregation,
        )
        for count in ((patient_count,) if patient_count else _DEFAULT_PATIENT_COUNTS)
    }


def _resolve_network(components: StudyComponents, site_count: int, patient_count: int) -> Network:
    """Return the network that the study would train on balanced classes, one row a patient."""
    if components.spec.model.kind != "auto":
        return components.network
    training_fraction = 1 - components.spec.data.holdout_fraction
    patient_counts = np.full(site_count, patient_count * training_fraction / site_count)
    counts = {
        "patients": patient_counts,
        "rows_per_patient": np.tile([1.0, 0.0], (site_count, 1)),
        **build_uniform_counts(components.spec, patient_counts),
    }
    is_linear = components.scheme.prefers_linear_model(counts)
    return components.resolve_model({"is_linear": np.array([is_linear])}).network

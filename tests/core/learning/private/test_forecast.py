"""The choice of model under noise, and the forecast of what noise costs."""

from dataclasses import replace

import numpy as np

from fedmend.learning.private import forecast_noise, prefers_linear_private_model
from fedmend.learning.private.base import StageStart

STUDY = {
    "mu": 1.37,
    "site_count": 20,
    "patient_count": 50_000,
    "class_count": 10,
    "weight_count": 17_802,
    "linear_weight_count": 1_290,
    "shared_noise_ratio": 1.15,
    "secure_aggregation": False,
}


def test_noise_turns_the_choice_towards_a_linear_model():
    start = StageStart(0, 1, 6, 50_000, 1, np.full(10, 0.1), 1.6, {})
    assert not prefers_linear_private_model(start, (128,), [128])
    assert prefers_linear_private_model(replace(start, noise_multiplier=6), (128,), [128])
    assert prefers_linear_private_model(replace(start, patient_count=-3), (128,), [128])
    assert not prefers_linear_private_model(replace(start, noise_multiplier=6), (16,), [128])


def test_forecast_names_the_changes_that_help():
    forecast = forecast_noise(**STUDY)
    assert 0.01 < forecast.accuracy_loss < 0.03
    cost, secure_advice, model_advice = forecast.describe()
    assert "1.2 points" in cost
    assert "secure_aggregation" in secure_advice
    assert "linear" in model_advice


def test_forecast_omits_changes_that_are_made_or_unavailable():
    small_study = STUDY | {"patient_count": 1_000, "weight_count": 1_290}
    for change in ({"secure_aggregation": True}, {"shared_noise_ratio": None}):
        [sentence] = forecast_noise(**small_study | change).describe()
        assert "about" in sentence
    [sentence] = forecast_noise(**STUDY | {"patient_count": 1e7}).describe()
    assert "less than 0.5 points" in sentence


def test_forecast_loss_is_bounded():
    assert forecast_noise(**STUDY | {"patient_count": 0}).accuracy_loss <= 0.45

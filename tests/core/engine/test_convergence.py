"""A stage ends early only without noise or a stated round count, and at nearly the same model."""

import numpy as np

from tests.support.training import train_study


def test_default_stage_ends_early_near_the_final_model():
    stopped, complete = train_study(options={}), train_study(options={"rounds": 80})
    assert 60 <= len(stopped.plans) < len(complete.plans) == 80
    distance = np.linalg.norm(complete.weights - complete.plans[0].task.arrays["weights"])
    assert np.linalg.norm(stopped.weights - complete.weights) < 0.02 * distance


def test_stage_with_noise_keeps_every_round():
    result = train_study(options={}, privacy={"epsilon": 8})
    assert len(result.plans) == result.components.learner.round_count

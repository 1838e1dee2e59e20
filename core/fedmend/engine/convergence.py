"""Ends a stage's training once its remaining rounds could barely move the model.

With noise every round is kept: the budget is already divided among them, and each one averages
more of the noise away.
"""

import numpy as np

from fedmend.arrays import Arrays
from fedmend.engine.state import State
from fedmend.learning.fedavg import FedAvg
lazy from fedmend.engine.components import StudyComponents

MAX_REMAINING_FRACTION = 0.005
"""Training has converged if the remaining rounds, at the latest one's step length, would add less
than this fraction to the path of the weights. Steps shrink, so they would really add less."""
MIN_ROUND_FRACTION = 0.75
"""Until this fraction of the rounds, a learner may have a phase still to begin."""


def check_convergence(
    components: StudyComponents, state: State, training: Arrays
) -> tuple[float, bool]:
    """Return the next `State.path_length`, and whether `training` may be the stage's result.

    `training` is the learner's state after the round of `state`. A study that sets
    `options.rounds` gets exactly that many.
    """
    learner = components.learner
    if not isinstance(learner, FedAvg) or "rounds" in components.spec.options:
        return 0, False
    old, new = (
        learner.get_model(arrays)["weights"] for arrays in (state.groups["training"], training)
    )
    step_length = float(np.linalg.norm(new - old))
    path_length = step_length + (state.path_length if state.round else 0)
    remaining_count = learner.round_count - state.round - 1
    is_late = state.round + 1 >= MIN_ROUND_FRACTION * learner.round_count
    return (
        path_length,
        is_late and remaining_count * step_length < MAX_REMAINING_FRACTION * path_length,
    )

"""One stage's training in the simulator, with a record of what was exchanged."""

from dataclasses import dataclass

import numpy as np

from fedmend.engine.components import StudyComponents
from fedmend.study.tasks import Phase
from fedmend_workbench.simulation.driver import Simulation
from tests.support.scenarios import make_arm, make_corpus, make_instance


@dataclass
class TrainingRecord:
    """The plan and the blocks of replies of each round, and the final model."""

    components: StudyComponents
    plans: list
    replies: list
    weights: np.ndarray
    accuracy: float


def train_study(learner="fedavg", compression=True, **tables):
    """Train three sites on the small scenario, with its `tables` replaced."""
    defaults = {"sites": {"count": 3}, "budget": {"stages": 0}}
    arms = [make_arm("uniform", learner)]
    instance = make_instance(make_corpus(row_count=300), arms=arms, **defaults | tables)
    spec = instance.build_study_spec(instance.scenario.arms[0])
    components = StudyComponents.from_spec(spec.model_copy(update={"compression": compression}))
    simulation, plans, replies = Simulation(instance, components, {}), [], []
    execute_step = simulation.sites.execute_step

    def execute_and_record(plan):
        blocks = execute_step(plan)
        if plan.task.phase is Phase.TRAIN:
            plans.append(plan)
            replies.append(blocks)
        return blocks

    simulation.sites.execute_step = execute_and_record
    result, _ = simulation.run_stage(simulation.engine.initialize_state())
    weights = result.state.groups["model"]["weights"]
    return TrainingRecord(components, plans, replies, weights, result.metrics.accuracy)

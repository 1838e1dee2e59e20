"""The in-memory loop around the engine. Every site replies, and every grant is completed."""

import time
from copy import deepcopy
from dataclasses import dataclass, replace

from fedmend.arrays import Arrays
from fedmend.engine.components import StudyComponents
from fedmend.engine.state import State
from fedmend.engine.state_machine import Engine, StepResult
from fedmend.selection.base import MapFunction
from fedmend.study.ledger import Ledger
from fedmend.study.tasks import Phase
from fedmend_workbench.scenario.arms import OracleSelector, build_components
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.scenario.spec import Arm
from fedmend_workbench.simulation.predictions import compute_predictions
from fedmend_workbench.simulation.results import Run, build_stage_record, compute_correlations
from fedmend_workbench.simulation.sites import SimulatedSites


@dataclass(frozen=True)
class TrainingResult:
    """The coordinator's state groups and the sites' memory after a stage's training."""

    groups: dict[str, Arrays]
    site_memory: Arrays
    cpu_seconds: float


TrainingCache = dict[str, TrainingResult]
"""One instance's first-stage training results. They precede any selection, so arms share them."""


def simulate_arm(
    instance: ScenarioInstance,
    arm: Arm,
    training_cache: TrainingCache | None = None,
    map_groups: MapFunction = map,
) -> Run:
    """Run `arm` on `instance`, and return a record for each stage.

    The first stage's training is read from, or added to, `training_cache`. The selector scores
    groups of sites with `map_groups`.
    """
    components = build_components(instance.build_study_spec(arm))
    components.selector.map = map_groups
    if isinstance(components.selector, OracleSelector):
        rates = instance.compute_error_rates(instance.given_labels)
        components.selector.error_rates = {
            site: rate
            for site, rate in zip(instance.sites, rates, strict=True)
            if site not in instance.unreliable_sites
        }
    return Simulation(instance, components, {} if training_cache is None else training_cache).run()


class Simulation:
    """One study on `instance`: the engine, the ledger and the simulated sites."""

    def __init__(
        self, instance: ScenarioInstance, components: StudyComponents, training_cache: TrainingCache
    ) -> None:
        self.instance = instance
        self.training_cache = training_cache
        test_set = instance.test_set.features, instance.test_set.labels
        self.engine = Engine(components, instance.study_seed, test_set, skips_masking=True)
        self.sites = SimulatedSites(instance, components)
        self.ledger = Ledger(components.spec.budget.total)

    def run(self) -> Run:
        """Run all stages, and return a record for each."""
        state = self.engine.initialize_state()
        labels = self.sites.site_data.labels  # Reviews update this array in place.
        run: Run = []
        correlations: dict[str, float] = {}
        while True:
            result, cpu_seconds = self.run_stage(state)
            assert result.metrics
            record = build_stage_record(
                self.instance, result.metrics, result.errors, labels, self.ledger.grants
            )
            run.append(record | {"correlations": correlations, "seconds": cpu_seconds})
            if not (selection := result.selection):
                return run
            correlations = compute_correlations(self.instance, labels, selection.scores)
            self.ledger.add_grants(selection.grants)  # Raises if over budget, as in the service.
            completed_grants = map(self.sites.review_grant, selection.grants)
            self.ledger = Ledger(self.ledger.budget, (*self.ledger.grants, *completed_grants))
            state = result.state

    def run_stage(self, state: State) -> tuple[StepResult, float]:
        """Run from `state` through the stage's assessment and selection, but not its reviews.

        Return the assessment step's result, and the CPU seconds of the training.
        """
        if self.engine.components.spec.model.kind == "given":
            self._update_predictions()
        if not self.engine.components.has_training:
            return self._run_step(self._run_until(Phase.ASSESS, state)), 0.0
        state, cpu_seconds = self._run_training(self._run_until(Phase.TRAIN, state))
        return self._run_step(state), cpu_seconds

    def _update_predictions(self) -> None:
        site_data, test_labels = self.sites.site_data, self.instance.test_set.labels
        predictions, test_predictions = compute_predictions(self.instance, site_data.labels)
        self.sites.site_data = replace(site_data, predictions=predictions)
        self.engine = replace(self.engine, test_set=(test_predictions, test_labels))

    def _run_step(self, state: State) -> StepResult:
        plan = self.engine.plan_step(state, self.instance.sites)
        replies = self.sites.execute_step(plan) if plan else []
        return self.engine.apply_replies(state, replies, self.ledger)

    def _run_until(self, phase: Phase, state: State) -> State:
        while state.phase is not phase:
            state = self._run_step(state).state
        return state

    def _run_training(self, state: State) -> tuple[State, float]:
        components, site_memory = self.engine.components, self.sites.site_data.memory
        learner_name, options = components.spec.learner, components.learner.options
        cache_key = f"{learner_name} {options!r} {components.needs_early_model(1)}"
        if plan := components.privacy_plan:
            cache_key += f" {plan.get_training_fraction(1)}"
        if state.stage == 1 and (cached := self.training_cache.get(cache_key)):
            site_memory.update(deepcopy(cached.site_memory))
            return state.advance_to(Phase.ASSESS, cached.groups), cached.cpu_seconds
        initial_groups, start_time = state.groups, time.thread_time()
        state = self._run_until(Phase.ASSESS, state)
        cpu_seconds = time.thread_time() - start_time
        if state.stage == 1:
            changed_groups = {
                name: group
                for name, group in state.groups.items()
                if group is not initial_groups.get(name)
            }
            self.training_cache[cache_key] = TrainingResult(
                changed_groups, deepcopy(site_memory), cpu_seconds
            )
        return state, cpu_seconds

"""The study that each arm runs, and the selector and learner that exist only in simulation."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fedmend.engine.components import StudyComponents
from fedmend.engine.registry import get_learner_class, get_selector_class
from fedmend.errors import InvalidError
from fedmend.learning import LEARNERS
from fedmend.learning.base import Learner
from fedmend.learning.known_matrix import KnownMatrix
from fedmend.selection import SELECTORS
from fedmend.selection.base import Selection, Selector, Situation
from fedmend.selection.whole_sites import highest_first
from fedmend.study.spec import StudySpec
from fedmend_workbench.scenario.spec import Arm, Scenario

KNOWN_MATRIX_LEARNER = "known-matrix"


class OracleSelector(Selector):
    """Grants whole honest sites, in descending order of true error rate."""

    error_rates: Mapping[str, float]
    """The error rate of each honest site. The simulator sets it."""

    def select(self, situation: Situation) -> Selection:
        rates = np.array([self.error_rates.get(site, np.nan) for site in situation.sites])
        honest_only = replace(situation, room=np.where(np.isnan(rates), 0, situation.room))
        return highest_first(honest_only, "error_rate", rates)


_SIMULATION_SELECTORS: dict[str, type[Selector]] = {"oracle": OracleSelector}
_SIMULATION_LEARNERS: dict[str, type[Learner]] = {KNOWN_MATRIX_LEARNER: KnownMatrix}


def build_components(spec: StudySpec) -> StudyComponents:
    """Build the components of `spec`, which may name a simulation-only selector or learner."""
    return StudyComponents.from_spec(
        spec, selectors=_SIMULATION_SELECTORS, learners=_SIMULATION_LEARNERS
    )


def needs_true_labels(spec: StudySpec) -> bool:
    """Return whether `spec` names a simulation-only selector or learner."""
    return spec.selector in _SIMULATION_SELECTORS or spec.learner in _SIMULATION_LEARNERS


def build_arm_spec(arm: Arm, base_spec: StudySpec, scenario: Scenario) -> StudySpec:
    """Return `base_spec` with the selector, learner and options of `arm`.

    The arm inherits the options of `base_spec` and `scenario`, except those that only other
    selectors and learners accept. An option that nothing accepts is kept, to be reported later.
    """
    selector, learner = arm.selector or base_spec.selector, arm.learner or base_spec.learner
    sources: list[Arm | StudySpec] = [base_spec, *scenario.arms]
    known_names = _get_option_names(
        {*SELECTORS, *_SIMULATION_SELECTORS, *(item.selector for item in sources if item.selector)},
        {*LEARNERS, *_SIMULATION_LEARNERS, *(item.learner for item in sources if item.learner)},
    )
    excluded_names = known_names - _get_option_names([selector], [learner])
    inherited = {**base_spec.options, **scenario.options}
    options = {name: value for name, value in inherited.items() if name not in excluded_names}
    updates = {"selector": selector, "learner": learner, "options": options | arm.options}
    return base_spec.model_copy(update=updates)


def make_training_only_arm(arm: Arm, base_spec: StudySpec) -> Arm:
    """Return `arm` with only its learner's options, and a selector that needs no evidence."""
    option_names = _get_option_names([], [arm.learner or base_spec.learner])
    options = {name: value for name, value in arm.options.items() if name in option_names}
    return arm.model_copy(update={"selector": "random", "options": options})


def _get_option_names(selectors: Iterable[str], learners: Iterable[str]) -> set[str]:
    """Return the options that `selectors` and `learners` accept.

    Unknown names are skipped: `build_components` reports them, but only for the arms that run.
    """
    option_names: set[str] = set()
    for name in selectors:
        with suppress(InvalidError):
            selector_class = _SIMULATION_SELECTORS.get(name) or get_selector_class(name)
            option_names |= selector_class.Options.get_keys()
    for name in learners:
        with suppress(InvalidError):
            learner_class = _SIMULATION_LEARNERS.get(name) or get_learner_class(name)
            option_names |= learner_class.Options.get_keys()
    return option_names

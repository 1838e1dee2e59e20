"""The split of a study's privacy budget among its releases.

Budgets are fractions of the study's μ², so they add up. Training rows and held-out rows belong to
different patients, so each of the two has the whole budget.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from fedmend.privacy.accounting import compute_mu
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import PUBLIC, Mechanism

SCALING_FRACTION = 0.05
"""For feature scaling, in the first stage."""
RANGE_CHECK_FRACTION = 0.01
"""For all stages' comparisons of a table's numeric columns with the consortium's ranges."""
COUNTS_FRACTION = 0.04
"""For the counts with which each stage begins."""
LABEL_COUNTS_FRACTION = 0.05
"""For the counts of each label of a multi-label study, in the first stage."""
EVIDENCE_FRACTION = 0.12
"""For the selector's evidence, sketches included, if it requests any."""
TALLY_FRACTION = 0.12
"""For all tallies together. A patient counts in only one, so each gets this whole fraction."""
FIRST_STAGE_WEIGHT = 2.0
"""The first training's budget relative to a later one's, which continues from its model."""


@dataclass(frozen=True)
class PrivacyPlan:
    """The budget of each part of the study `spec`."""

    spec: StudySpec
    has_evidence: bool
    """Whether the selector requests evidence."""
    has_training: bool = True
    """If false, the evidence gets the budget of training."""
    has_scaling: bool = True
    """Whether sites send statistics of their features."""

    @cached_property
    def mu(self) -> float:
        return compute_mu(self.spec.privacy.epsilon, self.spec.privacy.delta)

    @property
    def stage_count(self) -> int:
        """The number of trainings, which includes the final one."""
        return self.spec.budget.stages + 1

    @property
    def evidence_fraction(self) -> float:
        fraction = EVIDENCE_FRACTION if self.has_training else self._shared_fraction
        return fraction * self.has_evidence

    @property
    def _shared_fraction(self) -> float:
        """The budget that evidence and training share."""
        feature_fraction = (SCALING_FRACTION + self.range_check_fraction) * self.has_scaling
        counts_fraction = COUNTS_FRACTION + self.label_counts_fraction
        return 1 - feature_fraction - counts_fraction - self.tally_mechanism.budget_fraction

    @property
    def label_counts_fraction(self) -> float:
        return LABEL_COUNTS_FRACTION * bool(self.spec.label_task.label_shape)

    @property
    def range_check_fraction(self) -> float:
        data_spec = self.spec.data
        return RANGE_CHECK_FRACTION * bool({*data_spec.features} - data_spec.categories.keys())

    @property
    def tally_mechanism(self) -> Mechanism:
        return Mechanism(1.0, TALLY_FRACTION) if self.spec.budget.stages else PUBLIC

    def get_training_fraction(self, stage: int) -> float:
        """Return the budget of all training rounds of `stage`. Training gets what is left."""
        total = self._shared_fraction - self.evidence_fraction
        weight = FIRST_STAGE_WEIGHT if stage == 1 else 1
        return total * weight / (FIRST_STAGE_WEIGHT + self.stage_count - 1)

    def get_noise_std(self, mechanism: Mechanism) -> float:
        """Return the standard deviation of the noise that one site adds under `mechanism`."""
        if not mechanism.sensitivity:
            return 0.0
        return mechanism.sensitivity / (self.mu * math.sqrt(mechanism.budget_fraction))

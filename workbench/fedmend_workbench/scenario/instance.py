"""A scenario drawn for one seed: the sites, their rows, and their given and true labels."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedmend.arrays import Bools, Floats, Ints
from fedmend.seeds import derive_seed
from fedmend.study.spec import BudgetSpec, StudySpec
from fedmend.user_code import read_script
from fedmend_workbench.datasets.corpus import Samples, hash_arrays
from fedmend_workbench.scenario import arms
from fedmend_workbench.scenario.spec import Arm, Scenario


@dataclass(frozen=True)
class ScenarioInstance:
    """The initial conditions that all arms of a seed share.

    `features` and the label arrays have one entry per training row, grouped by site.
    """

    scenario: Scenario
    seed: int
    base_study: StudySpec
    """The study whose selector, learner and options the arms override."""
    sites: tuple[str, ...]
    """The site names, sorted."""
    row_counts: Ints
    """Shape (sites,)."""
    unreliable_mask: Bools
    """Shape (sites,)."""
    features: Floats
    true_labels: Ints
    given_labels: Ints
    """The labels before any review."""
    reviewed_labels: Ints
    """Each row's label after a simulated review. A site that fixes nothing keeps the given one."""
    test_set: Samples
    patients: Ints | None = None
    """Integers that are equal for the rows of one patient. None: the data has no groups."""

    @property
    def study_seed(self) -> int:
        return derive_seed(self.seed, "study")

    @cached_property
    def _row_slices(self) -> dict[str, slice]:
        ends = self.row_counts.cumsum()
        slices = map(slice, ends - self.row_counts, ends, strict=True)
        return dict(zip(self.sites, slices, strict=True))

    def get_row_slice(self, site: str) -> slice:
        """Return the slice of the per-row arrays that belongs to `site`."""
        return self._row_slices[site]

    @cached_property
    def unreliable_sites(self) -> frozenset[str]:
        return frozenset(self.sites[index] for index in np.flatnonzero(self.unreliable_mask))

    @cached_property
    def digest(self) -> str:
        """A hash of everything in the instance that can affect a run, except `base_study`."""
        behaviour = self.scenario.unreliable.behaviour if self.unreliable_sites else None
        location, capacity = self.scenario.data.predictions, self.scenario.sites.capacity
        code = location and (location.name, read_script(location))
        settings = np.array(repr((self.seed, self.sites, capacity, behaviour, code)))
        labels = [self.true_labels, self.given_labels, self.reviewed_labels, self.test_set.labels]
        features = [self.features, self.test_set.features]
        patients = [] if self.patients is None else [self.patients]
        site_arrays = [self.row_counts, self.unreliable_mask]
        return hash_arrays([settings, *site_arrays, *labels, *features, *patients])

    def compute_error_rates(self, labels: Ints) -> Floats:
        """Return each site's fraction of rows whose `labels` are wrong."""
        starts = self.row_counts.cumsum() - self.row_counts
        error_counts = np.add.reduceat(
            self.base_study.label_task.find_changed_rows(labels, self.true_labels),
            starts,
            dtype=int,
        )
        rates: Floats = error_counts / self.row_counts
        return rates

    def compute_noise_matrix(self) -> Floats:
        """Return the matrix whose entry [i, j] is the fraction of class i's rows given label j."""
        class_count = len(self.base_study.classes)
        counts = np.zeros((class_count, class_count))
        np.add.at(counts, (self.true_labels, self.given_labels), 1)
        counts += np.diag(~counts.any(axis=1))
        matrix: Floats = counts / counts.sum(axis=1, keepdims=True)
        return matrix

    def build_study_spec(self, arm: Arm) -> StudySpec:
        """Return the study that `arm` runs, with the true noise matrix if its learner needs it."""
        spec = arms.build_arm_spec(arm, self.base_study, self.scenario)
        if spec.learner != arms.KNOWN_MATRIX_LEARNER:
            return spec
        options = {"matrix": self.compute_noise_matrix().tolist(), **spec.options}
        return spec.model_copy(update={"options": options})

    def with_true_labels(self) -> Self:
        """Return a copy with no noise, adversaries or review stages, whose first arm only trains.

        The original arms follow it, since they determine which shared options are known.
        """
        arm = arms.make_training_only_arm(self.scenario.arms[0], self.base_study)
        return replace(
            self,
            scenario=self.scenario.model_copy(update={"arms": (arm, *self.scenario.arms)}),
            base_study=self.base_study.model_copy(update={"budget": BudgetSpec(stages=0)}),
            unreliable_mask=np.zeros_like(self.unreliable_mask),
            given_labels=self.true_labels,
            reviewed_labels=self.true_labels,
        )

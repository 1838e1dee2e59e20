"""All sites of an instance in one process: task execution, falsified replies and reviews."""

from dataclasses import replace

import numpy as np

from fedmend.arrays import Arrays, Ints
from fedmend.engine.components import StudyComponents
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.privacy.plan import PrivacyPlan
from fedmend.secure_aggregation.shared_noise import SharedNoiseSource
from fedmend.seeds import create_generator
from fedmend.site import private_tally, worklist
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.ledger import Grant, GrantState, Tally
from fedmend.study.tasks import Phase, Replies, StepPlan
from fedmend_workbench.scenario import adversaries
from fedmend_workbench.scenario.instance import ScenarioInstance


def build_site_data(instance: ScenarioInstance, labels: Ints) -> SiteData:
    """Return all sites of `instance` with a copy of `labels`, and no reviewed or held-out rows."""
    return SiteData(
        sites=instance.sites,
        total_row_counts=instance.row_counts,
        features=instance.features,
        labels=labels.copy(),
        reviewed=np.zeros(len(labels), bool),
        held_out=np.zeros(len(labels), bool),
        capacity=np.full(len(instance.sites), instance.scenario.sites.capacity or UNLIMITED),
        patients=instance.patients,
    )


class SimulatedSites:
    """The agents and reviewers of all sites of `instance`, including the unreliable ones."""

    def __init__(self, instance: ScenarioInstance, components: StudyComponents) -> None:
        self.instance = instance
        self.components = components
        self.site_data = build_site_data(instance, instance.given_labels)
        # Only a simulation may derive its noise from a seed that others know.
        self.noise = NoiseSource(
            {
                site: create_generator(instance.seed, "secret", site).bytes(SECRET_BYTES)
                for site in instance.sites
                if components.privacy_plan
            }
        )

    def execute_step(self, plan: StepPlan) -> list[Replies]:
        """Return the validated replies of the sites in `plan`, in blocks of sites."""
        task, site_data = plan.task, self.site_data
        if task.phase in adversaries.EVIDENCE_PHASES:
            site_data = self._falsify_labels(task.stage)
        noise = self.noise
        if task.phase is Phase.TRAIN and self.components.secure_training:
            noise = SharedNoiseSource.for_complete_rosters(noise, plan.sites)
        blocks = list(execute_task(self.components, site_data, task, plan.sites, noise))
        if task.phase is Phase.ASSESS:
            blocks = [self._falsify_replies(Replies.concatenate(blocks), task.stage)]
        for replies in blocks:
            plan.validate_replies(replies)
        return blocks

    def review_grant(self, grant: Grant) -> Grant:
        """Review the rows of `grant`, updating `site_data` in place, and return it completed."""
        row_slice = self.instance.get_row_slice(grant.site)
        labels, is_reviewed = self.site_data.labels[row_slice], self.site_data.reviewed[row_slice]
        row_indices = worklist.select_rows(
            self._get_site_memory(grant.site),
            self.components.spec.label_task.get_review_classes(labels),
            ~is_reviewed,
            grant,
            self.site_data.patient_indices[row_slice] if self.components.privacy_plan else None,
        )
        if plan := self.components.privacy_plan:
            completed = grant.with_progress(
                grant.reviews
            )  # A lower count would reveal the rows left.
            tally: Tally | None = self._release_tally(completed, row_indices, plan)
        else:
            completed = grant.with_progress(len(row_indices))
            tally = adversaries.compute_reported_tally(self.instance, labels, row_indices, grant)
        labels[row_indices] = self.instance.reviewed_labels[row_slice][row_indices]
        is_reviewed[row_indices] = True
        completed = completed.transition_to(GrantState.COMPLETED)
        return completed.with_tally(tally) if tally else completed

    def _release_tally(self, grant: Grant, row_indices: Ints, plan: PrivacyPlan) -> Tally:
        row_slice = self.instance.get_row_slice(grant.site)
        labels, patients = (
            self.site_data.labels[row_slice],
            self.site_data.patient_indices[row_slice],
        )
        is_first = private_tally.find_first_reviews(
            patients[row_indices], patients[self.site_data.reviewed[row_slice]]
        )
        counts = adversaries.count_private_tally(
            self.instance, labels, row_indices, grant, is_first
        )
        return private_tally.release_tally(grant, counts, plan, self.noise)

    def _get_site_memory(self, site: str) -> Arrays:
        """Return the part of the shared memory that the agent of `site` would hold."""
        row_slice = self.instance.get_row_slice(site)
        site_indices = self.site_data.get_site_indices([site])
        return {
            key: values[row_slice if key.startswith("row.") else site_indices]
            for key, values in self.site_data.memory.items()
        }

    def _falsify_labels(self, stage: int) -> SiteData:
        """Return `site_data` with the labels on which the sites compute evidence in `stage`."""
        labels = self.site_data.labels.copy()
        for site in self.instance.unreliable_sites:
            site_labels = labels[self.instance.get_row_slice(site)]
            site_labels[:] = adversaries.falsify_labels(self.instance, site, stage, site_labels)
        is_unchanged = np.array_equal(labels, self.site_data.labels)
        return self.site_data if is_unchanged else replace(self.site_data, labels=labels)

    def _falsify_replies(self, replies: Replies, stage: int) -> Replies:
        """Falsify the unreliable sites' assessments in `replies`, which must cover all sites."""
        honest_values = {
            name: replies.arrays[name][~self.instance.unreliable_mask]
            for name in adversaries.INFLATED_FIELDS
            if name in replies.arrays
        }
        return adversaries.falsify_replies(self.instance, stage, replies, honest_values)

"""Responses to the requests of unreliable sites, computed by `scenario.adversaries`.

The orchestrator computes them because they need the true labels and the other sites' data.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedmend.arrays import Arrays, Ints
from fedmend.engine.components import StudyComponents
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import NoiseSource
from fedmend.site import private_tally
from fedmend.study.ledger import Grant, Tally
from fedmend.study.tasks import Phase, Replies, Task
from fedmend_workbench.demo.adversary_channel import REPLY_PREFIX, Topic, encode_tally
from fedmend_workbench.scenario import adversaries
from fedmend_workbench.scenario.instance import ScenarioInstance
from fedmend_workbench.simulation.sites import SimulatedSites, build_site_data


@dataclass(frozen=True)
class AdversaryResponder:
    """Falsifies what the demo's unreliable sites send, as the simulator does."""

    instance: ScenarioInstance
    components: StudyComponents
    read_labels: Callable[[int], Ints]
    """Maps a stage to all sites' labels at its start."""
    read_worklists: Callable[[str, int], tuple[list[Ints], Grant]]
    """Maps a site and stage to the row indices of its grants so far, and the stage's grant."""
    _honest_values_by_stage: dict[int, Arrays] = field(default_factory=dict)

    def handle_request(self, site: str, topic: Topic, stage: int, request: Arrays) -> Arrays:
        """Return the arrays that `site` must use for `topic` in `stage`."""
        match topic:
            case Topic.LABELS:
                labels = adversaries.falsify_labels(self.instance, site, stage, request["labels"])
                return {"labels": labels}
            case Topic.ASSESSMENT:
                return self._falsify_assessment(site, stage, request)
            case Topic.TALLY:
                return encode_tally(self._falsify_tally(site, stage, request["reviewed"].item()))

    def _falsify_assessment(self, site: str, stage: int, request: Arrays) -> Arrays:
        true_values = {
            name: request[REPLY_PREFIX + name]
            for name in adversaries.INFLATED_FIELDS
            if REPLY_PREFIX + name in request
        }
        if stage not in self._honest_values_by_stage:
            honest_values = self._assess_honest_sites(stage, request, list(true_values))
            self._honest_values_by_stage[stage] = honest_values
        replies = Replies((site,), true_values)
        honest_values = self._honest_values_by_stage[stage]
        return adversaries.falsify_replies(self.instance, stage, replies, honest_values).arrays

    def _assess_honest_sites(self, stage: int, model: Arrays, measure_names: list[str]) -> Arrays:
        site_data = build_site_data(self.instance, self.read_labels(stage))
        task = Task(Phase.ASSESS, stage, round=0, seed=0, arrays=model)
        sites = [site for site in self.instance.sites if site not in self.instance.unreliable_sites]
        blocks = execute_task(self.components, site_data, task, sites, self._noise)
        arrays = Replies.concatenate(list(blocks)).arrays
        return {name: arrays[name] for name in measure_names}

    def _falsify_tally(self, site: str, stage: int, reviewed_count: int) -> Tally:
        worklists, grant = self.read_worklists(site, stage)
        *earlier_worklists, row_indices = worklists
        all_labels, row_slice = self.read_labels(stage), self.instance.get_row_slice(site)
        labels = all_labels[row_slice]
        if not (plan := self.components.privacy_plan):
            tally = adversaries.compute_reported_tally(self.instance, labels, row_indices, grant)
            assert tally, "a site requests a tally only after its own passed the output filter"
            return tally
        patients = build_site_data(self.instance, all_labels).patient_indices[row_slice]
        earlier_indices = np.concatenate([row_indices[:0], *earlier_worklists])
        is_first = private_tally.find_first_reviews(
            patients[row_indices], patients[earlier_indices]
        )
        counts = adversaries.count_private_tally(
            self.instance, labels, row_indices, grant, is_first
        )
        report = replace(grant, reviewed=reviewed_count)
        return private_tally.release_tally(report, counts, plan, self._noise)

    @cached_property
    def _noise(self) -> NoiseSource:
        return SimulatedSites(self.instance, self.components).noise

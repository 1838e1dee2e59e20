"""Small private studies on patients with several rows, run in process with reviews and tallies."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.selection.uniform import Uniform
from fedmend.site import evidence, private_tally, worklist
from fedmend.study.ledger import GrantState, Ledger
from fedmend.study.tasks import Phase
from tests.support.studies import make_study

SITES = ("site-0", "site-1")
SECRETS = {site: bytes([index]) * SECRET_BYTES for index, site in enumerate(SITES)}


class AllEvidenceSelector(Uniform):
    needs = ("sketches", *evidence.MEASURES)


@dataclass(frozen=True)
class RecordingNoiseSource(NoiseSource):
    """Adds the usual noise, and records each release as (values before noise, std) by purpose."""

    releases: dict = field(default_factory=dict)

    def add_noise(self, site, purpose, values, std):
        self.releases[site, purpose] = np.array(values, np.float64), std
        return super().add_noise(site, purpose, values, std)


def build_private_components(models=None, **changes):
    """Return the components of a study with ε = 8. The selector "all" requests all evidence."""
    spec = make_study(**{"privacy": {"epsilon": 8}} | changes)
    return StudyComponents.from_spec(
        spec, models=models or {}, selectors={"all": AllEvidenceSelector}
    )


def select_training_rows(site_data, grant, task):
    """Return the worklist of `grant`, as row indices into `site_data`."""
    is_at_site = site_data.row_site_indices == site_data.sites.index(grant.site)
    is_eligible = is_at_site & ~site_data.held_out & ~site_data.reviewed
    memory, patients = site_data.memory, site_data.patient_indices
    return worklist.select_rows(
        memory, task.get_review_classes(site_data.labels), is_eligible, grant, patients
    )


def count_tally(site_data, grant, rows, is_random, true_labels, task):
    """Return the tally before noise of reviewing `rows`, without changing `site_data`."""
    patients = site_data.patient_indices
    is_first = private_tally.find_first_reviews(patients[rows], patients[site_data.reviewed])
    rows, labels = rows[is_first], site_data.labels[rows[is_first]]
    return private_tally.count_first_reviews(
        grant,
        task.get_review_classes(labels),
        task.find_changed_rows(labels, true_labels[rows]),
        is_random[is_first],
    )


def run_private_study(components, site_data, true_labels, on_task=None, on_worklist=None):
    """Run a whole study, and return the last StepResult and the ledger.

    Calls `on_task(plan)` before the sites execute a task, and `on_worklist(grant, rows, is_random)`
    before `rows` get their `true_labels`.
    """
    engine, noise = Engine(components, seed=0), NoiseSource(SECRETS)
    task = components.spec.label_task
    state, ledger = engine.initialize_state(), Ledger(components.spec.budget.total)
    while state.phase is not Phase.DONE:
        replies = []
        if plan := engine.plan_step(state, site_data.sites):
            if on_task:
                on_task(plan)
            replies = list(execute_task(components, site_data, plan.task, plan.sites, noise))
            for block in replies:
                plan.validate_replies(block)
        result = engine.apply_replies(state, replies, ledger)
        for grant in result.selection.grants if result.selection else ():
            rows = select_training_rows(site_data, grant, task)
            is_random = np.arange(len(rows)) < grant.random_slice
            if on_worklist:
                on_worklist(grant, rows, is_random)
            counts = count_tally(site_data, grant, rows, is_random, true_labels, task)
            is_at_site = site_data.row_site_indices == site_data.sites.index(grant.site)
            is_eligible = is_at_site & site_data.held_out & ~site_data.reviewed
            rows = np.append(rows, worklist.select_holdout_rows(is_eligible, grant, seed=0))
            site_data.labels[rows], site_data.reviewed[rows] = true_labels[rows], True
            grant = grant.with_progress(grant.reviews).transition_to(GrantState.COMPLETED)
            tally = private_tally.release_tally(grant, counts, components.privacy_plan, noise)
            ledger = replace(ledger, grants=(*ledger.grants, grant.with_tally(tally)))
        state = result.state
    return result, ledger

"""Inserts a partly reviewed study of any size into a running coordinator.

The engine, the selector and the ledger's rules are the real ones. The sites and their reviewers
are simulated in memory, without connections: sites are only marked as online.
"""

import asyncio
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.site import worklist
from fedmend.study.ledger import GrantState
from fedmend.study.tasks import Phase
from fedmend.wire.credentials import hash_secret
from fedmend_server import clock
from fedmend_server.domain import grants, lifecycle, membership
from fedmend_server.domain.accounts import Account, Role
from fedmend_server.domain.study import StageResult
from fedmend_server.identity.account_registry import AccountIndex
from fedmend_server.studies.executor import get_row_counts
from tests.support import studies

FEATURE_SHAPE = (48,)


class SimulatedSites:
    """`site_count` sites of `rows_per_site` rows, with label error rates from 0 to 60%."""

    def __init__(self, site_count, rows_per_site):
        rng = np.random.default_rng(0)
        digit_count, row_count = len(str(site_count)), site_count * rows_per_site
        names = tuple(f"site-{number:0{digit_count}}" for number in range(1, site_count + 1))
        site_data = studies.make_site_data([rows_per_site] * site_count, FEATURE_SHAPE)
        features, self.true_labels = self._sample_rows(rng, row_count)
        self.test_set = self._sample_rows(rng, 2000)
        error_rates = rng.permutation(0.6 * np.linspace(0, 1, site_count) ** 1.5)
        is_mislabelled = rng.random(row_count) < np.repeat(error_rates, rows_per_site)
        labels = (self.true_labels + is_mislabelled) % studies.CLASS_COUNT
        self.site_data = replace(site_data, sites=names, features=features, labels=labels)

    @staticmethod
    def _sample_rows(rng, row_count):
        labels = rng.integers(studies.CLASS_COUNT, size=row_count)
        centres = 2.2 * np.eye(studies.CLASS_COUNT, *FEATURE_SHAPE)
        noise = rng.normal(size=(row_count, *FEATURE_SHAPE))
        return (centres[labels] + noise).astype("f4"), labels

    def complete_grant(self, grant):
        """Correct the labels in the worklist of `grant`, and return the completed grant."""
        site_data, rows_per_site = self.site_data, self.site_data.total_row_counts[0]
        start = site_data.sites.index(grant.site) * rows_per_site
        site_slice = slice(start, start + rows_per_site)
        memory = {name: values[site_slice] for name, values in site_data.memory.items()}
        row_indices = start + worklist.select_rows(
            memory, site_data.labels[site_slice], ~site_data.reviewed[site_slice], grant
        )
        is_changed = site_data.labels[row_indices] != self.true_labels[row_indices]
        labels, reviewed = site_data.labels.copy(), site_data.reviewed.copy()
        labels[row_indices], reviewed[row_indices] = self.true_labels[row_indices], True
        self.site_data = replace(site_data, labels=labels, reviewed=reviewed)
        is_random = np.arange(len(row_indices)) < grant.random_slice
        tally = worklist.count_changes(grant, site_data.labels[row_indices], is_changed, is_random)
        return replace(grant, state=GrantState.COMPLETED, reviewed=len(row_indices), tally=tally)


def run_until_stage(study, sites, last_stage):
    """Run `study` until `last_stage` has made its grants, and return it with its audit events.

    Every second open grant is half reviewed.
    """
    engine, events = Engine(StudyComponents.from_spec(study.spec), 0, sites.test_set), []

    def record_change(change):
        new_study, new_events = change
        events.extend(new_events)
        return new_study

    for site in sites.site_data.sites:
        study = record_change(membership.join_study(study, site, clock.now()))
    study = record_change(lifecycle.start_study(study, "local", clock.now()))
    state = engine.initialize_state()
    while (state.stage, state.phase) != (last_stage, Phase.CORRECT) and not study.is_finished:
        if plan := engine.plan_step(state, study.joined_sites):
            replies = list(execute_task(engine.components, sites.site_data, plan.task, plan.sites))
        else:
            replies = []
            completed = map(sites.complete_grant, grants.get_blocking_grants(study))
            study = replace(study, ledger=study.ledger.replace_grants(list(completed)))
        step_result, stage_result = engine.apply_replies(state, replies, study.ledger), None
        if state.phase is Phase.ASSESS:
            metrics, selection = step_result.metrics, step_result.selection
            spent_count = study.ledger.spent
            stage_result = StageResult(
                *(state.stage, clock.now(), spent_count, metrics, selection, None),
                errors=step_result.errors,
                row_counts=get_row_counts(state),
            )
        state = step_result.state
        study = record_change(lifecycle.advance_study(study, state, {}, stage_result))
    half_reviewed = [
        grant.with_progress(grant.reviews // 2)
        for grant in grants.get_blocking_grants(study)[::2]
        if grant.state is GrantState.OFFERED
    ]
    return replace(study, ledger=study.ledger.replace_grants(half_reviewed)), events


@contextmanager
def create_study_in_progress(
    local,
    site_count,
    *,
    stage_count=3,
    current_stage=None,
    rows_per_site=60,
    needs_approval=False,
    **overrides,
):
    """Yield a study in `current_stage`, by default the last, on the LocalCoordinator `local`.

    The last site is late, and the one before it is offline. `overrides` replace study settings.
    """
    sites, coordinator = SimulatedSites(site_count, rows_per_site), local.coordinator
    names = sites.site_data.sites
    settings = {
        "selector": "audit",
        "model": {"kind": "linear"},
        "data": {"kind": "arrays", "shape": FEATURE_SHAPE, "test": "test.npz"},
        "budget": {"stages": stage_count, "reviews_per_stage": site_count * rows_per_site // 12},
        "sites": names,
    }
    spec = studies.make_study(**settings | overrides)

    def enroll_sites(accounts):
        now = clock.now()
        site_accounts = (
            Account(name, Role.SITE, now, None, None, hash_secret(name), now) for name in names
        )
        return AccountIndex([*accounts.by_name.values(), *site_accounts]), ()

    async def insert_study(session_stack):
        await coordinator.accounts.apply_rule(enroll_sites)
        test_set = dict(zip(("features", "labels"), sites.test_set, strict=True))
        runner = await coordinator.create_study(
            "local", spec, test_set, needs_approval=needs_approval
        )
        last_stage = current_stage or stage_count
        change = await asyncio.to_thread(run_until_stage, runner.study, sites, last_stage)
        await runner.apply_rule(lambda _: change)
        for name in names[:-2]:
            session_stack.enter_context(coordinator.connections.open_session(name))
        runner.late_sites.add(names[-1])
        return runner.study

    loop = local.call_on_loop(lambda _: asyncio.get_running_loop())
    with ExitStack() as session_stack:
        yield asyncio.run_coroutine_threadsafe(insert_study(session_stack), loop).result()

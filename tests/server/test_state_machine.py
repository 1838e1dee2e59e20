"""Random sequences of events, applied to the real domain rules, engine and tables.

The simulated sites keep their own record of their grants and reviews. The ledger must agree with
that record, even after a restore from an older backup.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from sqlalchemy import create_engine

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import FedmendError
from fedmend.study.ledger import GrantState
from fedmend.study.tasks import Phase
from fedmend_server.domain import (
    grant_reports,
    grants,
    lifecycle,
    membership,
    receipts,
    restoration,
)
from fedmend_server.domain.study import StageResult, StudyStatus
from fedmend_server.store import schema
from fedmend_server.store.studies import insert_study, load_study, save_study
from tests.support.studies import make_site_data, make_study

SPEC = make_study(
    selector="uniform",
    model={"kind": "linear"},
    options={"rounds": 1},
    budget={"stages": 3, "reviews_per_stage": 9},
)
SITE_DATA = make_site_data([30] * 4)
site_names = st.sampled_from(SITE_DATA.sites)
grant_indices = st.integers(0, 11)


@cache
def get_components():
    return StudyComponents.from_spec(SPEC)


class StudyStateMachine(RuleBasedStateMachine):
    """`site_grants` is the sites' record: (grant, receipt) by grant key."""

    @initialize(needs_approval=st.booleans())
    def create_study(self, needs_approval):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        study = lifecycle.create_study(SPEC, 0, self.now)
        self.study = replace(study, needs_approval=needs_approval)
        self.groups, self.site_grants, self.serials = {}, {}, [-1]
        self.connection = create_engine("sqlite://").connect()
        schema.metadata.create_all(self.connection)
        insert_study(self.connection, self.study)
        for site in SITE_DATA.sites[:3]:
            self.apply_rule(membership.join_study, site, self.now)
        self.apply_rule(lifecycle.start_study, "operator", self.now)
        self.take_backup()
        self.run_stage()

    def apply_rule(self, domain_rule, *arguments):
        """Apply and save `domain_rule`. It may raise FedmendError, and then changes nothing."""
        old_study = self.study
        with suppress(FedmendError):
            self.study, _ = domain_rule(old_study, *arguments)
        save_study(self.connection, old_study, self.study)
        for grant in self.study.ledger.grants:
            old_grant = old_study.ledger.find_grant(*grant.key)
            if old_grant and old_grant.reviews == grant.reviews:
                assert grant.reviewed >= old_grant.reviewed
                assert old_grant.state.is_open or grant.state is old_grant.state
            if grant.state is GrantState.OFFERED and grant.key not in self.site_grants:
                self.site_grants[grant.key] = grant, receipts.compute_receipt(self.study, grant)

    def get_grant_sizes(self):
        return {(grant.key, grant.reviews) for grant in self.study.ledger.grants}

    def can_run_step(self):
        study = self.study
        is_blocked = study.state.phase is Phase.CORRECT and grants.get_blocking_grants(study)
        is_blocked = is_blocked or study.blocking_sites
        has_quorum = len(study.joined_sites) >= 2
        return study.status is StudyStatus.RUNNING and has_quorum and not is_blocked

    @precondition(can_run_step)
    @rule()
    def run_step(self):
        study = self.study
        if len(study.stage_sites) < 2 and study.state.phase is not Phase.CORRECT:
            self.apply_rule(lifecycle.restart_stage, "coordinator", "too few")
            return
        assert study.state.serial > self.serials[-1]
        self.serials.append(study.state.serial)
        components = get_components()
        engine, state = Engine(components, study.seed), replace(study.state, groups=self.groups)
        plan = engine.plan_step(state, study.joined_sites)
        replies = list(execute_task(components, SITE_DATA, plan.task, plan.sites)) if plan else []
        step_result, stage_result = engine.apply_replies(state, replies, study.ledger), None
        if state.phase is Phase.ASSESS:
            metrics, selection = step_result.metrics, step_result.selection
            stage_result = StageResult(state.stage, self.now, 0, metrics, selection, None)
        self.groups = step_result.state.groups
        self.apply_rule(lifecycle.advance_study, step_result.state, {}, stage_result)
        assert self.study.state.serial == state.serial + 1

    @precondition(can_run_step)
    @rule()
    def run_stage(self):
        while self.can_run_step():
            self.run_step()

    @precondition(lambda self: self.site_grants)
    @rule(
        grant_index=grant_indices,
        review_count=st.integers(0, 4),
        should_close=st.booleans(),
        should_report=st.booleans(),
    )
    def review_grant(self, grant_index, review_count, should_close, should_report):
        key = sorted(self.site_grants, reverse=True)[grant_index % len(self.site_grants)]
        grant, receipt = self.site_grants[key]
        if grant.state.is_open:
            grant = grant.with_progress(min(grant.reviewed + review_count, grant.reviews))
            closed_state = GrantState.COMPLETED if grant.reviewed else GrantState.DECLINED
            grant = grant.transition_to(closed_state) if should_close else grant
        self.site_grants[key] = grant, receipt
        if should_report:
            self.apply_rule(grant_reports.apply_grant_report, grant, receipt, self.now)

    @rule()
    def complete_all_grants(self):
        for grant_index in range(len(self.site_grants)):
            self.review_grant(grant_index, review_count=99, should_close=True, should_report=True)

    @rule(
        site=site_names,
        stage=st.integers(0, 4),
        reviews=st.integers(-1, 40),
        grant_index=grant_indices,
    )
    def report_with_wrong_receipt(self, site, stage, reviews, grant_index):
        for grant, receipt in list(self.site_grants.values())[grant_index : grant_index + 1]:
            report = replace(grant, site=site, stage=stage, reviews=reviews, reviewed=0)
            if (report.key, report.reviews) != (grant.key, grant.reviews):
                sizes_before = self.get_grant_sizes()
                report = replace(report, state=GrantState.OFFERED)
                self.apply_rule(grant_reports.apply_grant_report, report, receipt, self.now)
                assert self.get_grant_sizes() == sizes_before

    @rule(overrides=st.dictionaries(site_names, st.integers(0, 12), max_size=2))
    def approve_grants(self, overrides):
        stage = self.study.state.stage
        self.apply_rule(grants.approve_grants, "operator", stage, overrides, "reason", self.now)

    @rule(days=st.sampled_from([1, 15]))
    def advance_clock(self, days):
        self.now += timedelta(days)
        self.apply_rule(grants.expire_grants, self.now)

    @rule(site=site_names, budget=st.integers(0, 40), data=st.data())
    def apply_random_rule(self, site, budget, data):
        stage, actor, now = self.study.state.stage, "operator", self.now
        choices = [
            (lifecycle.resume_study, actor, now),
            (lifecycle.pause_study, actor, now),
            (lifecycle.restart_stage, actor, ""),
            (grants.set_budget, actor, budget),
            (grants.cancel_grant, actor, stage, site, ""),
            (grants.extend_grant, actor, stage, site, now + timedelta(20)),
            (membership.add_member, actor, site),
            (membership.join_study, site, now),
            (membership.hold_study, site, "reason", now),
            (restoration.reconcile_site, site),
            (restoration.skip_granted_stages,),
            (membership.decline_study, site, ""),
            (membership.remove_member, actor, site, ""),
            (membership.withdraw_member, site),
        ]
        self.apply_rule(*data.draw(st.sampled_from(choices)))

    @precondition(lambda self: self.study.state.stage > 2)
    @rule()
    def cancel_study(self):
        self.apply_rule(lifecycle.cancel_study, "operator", "", self.now)

    @rule()
    def take_backup(self):
        self.backup = self.study, self.groups, self.now
        self.connection.commit()

    @rule(should_resume=st.booleans())
    def restore_backup(self, should_resume):
        self.study, self.groups, taken_at = self.backup
        self.connection.rollback()
        self.now += timedelta(hours=1)
        self.apply_rule(restoration.prepare_restored_study, {*SITE_DATA.sites}, taken_at, self.now)
        if should_resume:
            self.apply_rule(lifecycle.resume_study, "operator", self.now)
            self.release_sites()

    def release_sites(self):
        for site in self.study.blocking_sites:
            self.apply_rule(restoration.reconcile_site, site)
            self.apply_rule(membership.join_study, site, self.now)

    @invariant()
    def check_ledger_balances(self):
        ledger = self.study.ledger
        committed_reviews = sum(
            grant.reviews if grant.state.is_open else grant.reviewed for grant in ledger.grants
        )
        assert 0 <= ledger.free == ledger.budget - committed_reviews
        assert len({grant.key for grant in ledger.grants}) == len(ledger.grants)

    @invariant()
    def check_charges_do_not_exceed_reviews(self):
        for grant in self.study.ledger.grants:
            site_record = self.site_grants.get(grant.key)
            reviewed_count = site_record[0].reviewed if site_record else 0
            assert 0 <= grant.reviewed <= min(grant.reviews, reviewed_count)

    @invariant()
    def check_open_grants_can_be_closed(self):
        for grant in self.study.ledger.grants:
            if grant.state.is_open:
                assert not self.study.is_finished
                assert not self.study.get_membership_state(grant.site).has_left
                assert grant.deadline or grant.stage == self.study.state.stage

    @invariant()
    def check_tables_match_study(self):
        stored, study = load_study(self.connection, self.study.id), self.study
        assert {*stored.ledger.grants} == {*study.ledger.grants}
        assert stored.state.serialize_header() == study.state.serialize_header()
        for name in ("status", "members", "results", "seed", "paused_at", "holds", "overdraft"):
            assert getattr(stored, name) == getattr(study, name)

    def teardown(self):
        """Assert that, from any state, a study that still has a quorum can finish."""
        if not hasattr(self, "connection"):
            return
        self.apply_rule(lifecycle.resume_study, "operator", self.now)
        self.release_sites()
        for _ in range(SPEC.budget.stages + 1):
            self.approve_grants({})
            self.advance_clock(10_000)
            self.run_stage()
        assert self.study.is_finished or len(self.study.joined_sites) < 2
        self.connection.close()


TestStudyStateMachine = StudyStateMachine.TestCase
TestStudyStateMachine.settings = settings(max_examples=30, stateful_step_count=40)

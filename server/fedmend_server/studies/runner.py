"""The control loop of one study: request replies, validate them, apply them and commit.

The loop can resume from any committed state.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import Connection

from fedmend.engine.state_machine import StepResult
from fedmend.errors import FedmendError
from fedmend.study.tasks import Phase, Replies, StepPlan
from fedmend_server import clock
from fedmend_server.connections import ConnectionRegistry
from fedmend_server.domain import grants, lifecycle, restoration
from fedmend_server.domain.events import COORDINATOR_ACTOR
from fedmend_server.domain.study import MembershipState, Study, StudyChange, StudyStatus
from fedmend_server.identity.account_registry import AccountRegistry
from fedmend_server.store.cache import WriteThroughCache
from fedmend_server.store.database import Database
from fedmend_server.store.studies import load_study, save_study
from fedmend_server.studies.executor import PreparedStep, StudyExecutor
from fedmend_server.studies.reply_collector import ReplyCollector
from fedmend_server.studies.round_timing import RoundTimer
from fedmend_server.studies.task_encoding import WeightsHistory

# The bounds of the exponential backoff after a failed step.
_INITIAL_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 10.0
_MAX_SLEEP_SECONDS = 60.0
"""Bounds the delay in detecting a deadline if the system clock is changed during a sleep."""

log = logging.getLogger(__name__)


class StudyRunner(WriteThroughCache[Study]):
    """Owns one study's committed state and the replies to its current step.

    `run` advances the study. Stream handlers deliver sites' messages through
    `IncomingReply` and the functions of `participation`.
    """

    def __init__(
        self,
        study: Study,
        database: Database,
        executor: StudyExecutor,
        accounts: AccountRegistry,
        connections: ConnectionRegistry,
    ) -> None:
        super().__init__(database, study)
        self.executor = executor
        self.collector: ReplyCollector | None = None
        """The replies to the current step, while it is open."""
        self.next_collector: ReplyCollector | None = None
        """The next training step, from when it is planned until it opens after the commit."""
        self.round_timer = RoundTimer()
        self._weights_history = WeightsHistory()
        self.late_sites: set[str] = set()
        """The sites that missed a deadline. Steps do not wait for them until they respond."""
        self.decline_reasons: dict[str, str] = {}
        self.reseed_counts: Counter[int] = Counter()
        """By stage, the restarts that sites have caused by refusing repeated weights."""
        self.error_message = ""
        """Why the last attempt to advance the study failed. Empty after a success."""
        self.reported_spending: dict[str, float] = {}
        """The highest `Reply.budget_spent` by site. It is committed with the next step."""
        self._accounts = accounts
        self._connections = connections
        self._wake_event = asyncio.Event()

    @property
    def study(self) -> Study:
        """The study as last committed."""
        return self.value

    def wake(self) -> None:
        """Make `run` re-evaluate the study now."""
        self._wake_event.set()

    def get_invited_sites(self) -> list[str]:
        """Return the invited sites that have neither joined nor declined, in name order."""
        study = self.study
        sites = study.members if study.spec.sites else self._accounts.get_active_sites()
        return sorted(
            site for site in sites if study.get_membership_state(site) is MembershipState.INVITED
        )

    def get_awaited_sites(self) -> set[str]:
        """Return the sites that the current step waits for even when it has a quorum."""
        if self.collector is None:
            return set()
        optional_sites = self.late_sites
        if self.study.state.phase is Phase.DESCRIBE:
            # A site that misses this step misses the stage, so wait for late sites that are online.
            optional_sites = {
                site
                for site in optional_sites
                if site not in self._connections or site in self.decline_reasons
            }
        return self.collector.pending_sites - optional_sites

    def estimate_training_end(self) -> datetime | None:
        """Return when the stage's last round should end, or None unless rounds are running."""
        study = self.study
        is_running = study.status is StudyStatus.RUNNING and not study.blocking_sites
        if not is_running or study.state.phase is not Phase.TRAIN:
            return None
        seconds = self.round_timer.estimate_seconds(self.executor.round_count - study.state.round)
        return None if seconds is None else clock.now() + timedelta(seconds=seconds)

    # Messages from sites

    def record_spending(self, site: str, fraction: float) -> None:
        """Record that `site` has spent `fraction` of its privacy budget, if that is possible."""
        study = self.study
        is_in_range = self.reported_spending.get(site, 0) < fraction <= 1 + study.rerun_count
        if study.spec.privacy.adds_noise and site in study.members and is_in_range:
            self.reported_spending[site] = fraction

    def record_refusal(self, site: str, serial: int, reason: str) -> None:
        """Record that `site` has no reply to the step `serial`, for `reason`."""
        if (collector := self.collector) and collector.serial == serial:
            if site in collector.pending_sites:  # Logs once per step, even if the site repeats it.
                log.warning("reply.missing", extra=self._build_log_extra(site=site, cause=reason))
            collector.record_refusal(site, reason)
        self.record_response(site)

    def record_response(self, site: str) -> None:
        """Record that `site` is responsive, and end the step if it was the last one awaited."""
        self.late_sites.discard(site)
        if self.collector and self.collector.is_complete(self.late_sites):
            self.wake()

    # The control loop

    async def run(self) -> None:
        """Advance the study until it is finished. A failed step is reported and retried."""
        try:
            await self._run_loop()
        finally:
            self._close_collector()  # A commit that outlasts this task must not use the executor.

    async def _run_loop(self) -> None:
        retry_seconds = _INITIAL_RETRY_SECONDS
        while True:
            self._wake_event.clear()
            try:
                await self.reload_if_uncertain()
                study = self.study
                deadline = None if study.is_finished else await self._run_iteration()
                # A training round prunes just before it writes, so the kernel reuses the pages.
                is_training = not study.is_finished and study.state.phase is Phase.TRAIN
                if self.study is study and not is_training:
                    await self.executor.run_on_thread(self.executor.prune_files, study)
                if study.is_finished:
                    self.error_message = ""
                    return
            except Exception as error:
                self._report_error(error)
                await self._wait_for_wakeup(retry_seconds)
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)
            else:
                self.error_message, retry_seconds = "", _INITIAL_RETRY_SECONDS
                timeout_seconds = (deadline - clock.now()).total_seconds() if deadline else None
                await self._wait_for_wakeup(timeout_seconds)

    async def _run_iteration(self) -> datetime | None:
        """Make any progress that is possible now, and return the next deadline, if any."""
        await self.apply_rule(restoration.skip_granted_stages)
        study = await self.apply_rule(lambda study: grants.expire_grants(study, clock.now()))
        if study.blocking_sites:
            return grants.get_next_expiry(study)
        if study.status is StudyStatus.JOINING:
            return await self._start_if_ready(study)
        if study.status is not StudyStatus.RUNNING:
            return None
        if study.state.phase is not Phase.CORRECT:
            return await self._collect_replies(study)
        if not grants.get_blocking_grants(study):
            await self._commit_step(study, ())
        return grants.get_next_expiry(study)

    async def _start_if_ready(self, study: Study) -> datetime | None:
        """Start `study` if a quorum has joined, and all sites have responded or run out of time."""
        deadline = study.created_at + study.spec.deadlines.join
        if len(study.joined_sites) < study.spec.quorum.sites:
            return None
        if self.get_invited_sites() and clock.now() < deadline:
            return deadline
        await self.apply_rule(
            lambda study: lifecycle.start_study(study, COORDINATOR_ACTOR, clock.now())
        )
        return None

    async def _collect_replies(self, study: Study) -> datetime | None:
        """Request the step's replies, and commit the step if enough of them have arrived."""
        if len(study.joined_sites) < study.spec.quorum.sites:
            self._close_collector()
            return None
        if len(study.stage_sites) < study.spec.quorum.sites:
            await self._restart_for_missing_sites()
            return None
        collector = await self._request_replies(study)
        if self.study is not study:
            return None  # The study changed meanwhile, which has triggered another iteration.
        if len(study.stage_sites) < collector.plan.min_reply_count:
            await self._restart_for_missing_sites()
            return None
        is_overdue = clock.now() >= collector.deadline
        awaited_sites = self.get_awaited_sites()
        can_skip_awaited = is_overdue and not collector.lost_sites
        if collector.has_quorum and (can_skip_awaited or not awaited_sites):
            if awaited_sites:
                self.late_sites |= awaited_sites
                log.warning("sites.late", extra=self._build_log_extra(sites=sorted(awaited_sites)))
            await self._commit_step(study, collector.get_replies())
            return None
        if is_overdue:
            # Without a quorum the fault may be the coordinator's, so no site is marked late.
            self._connections.notify_sites(collector.renew_requests())
        return collector.deadline

    async def _restart_for_missing_sites(self) -> None:
        reason = "too few of its sites remain"
        await self.apply_rule(
            lambda study: lifecycle.restart_stage(study, COORDINATOR_ACTOR, reason)
        )

    async def _request_replies(self, study: Study) -> ReplyCollector:
        """Open the current step, or update its requested sites if the members have changed."""
        collector = self.collector
        if collector and collector.members is study.members:
            return collector
        next_collector, self.next_collector = self.next_collector, None
        if not collector and next_collector and next_collector.serial == study.state.serial:
            collector, plan = next_collector, next_collector.plan
        else:
            plan = await self.executor.run_on_thread(self.executor.plan_step, study)
            collector = collector or await self.executor.run_on_thread(
                self._create_collector, study.state.serial, plan
            )
        if self.study.state.serial == collector.serial and not self.study.is_finished:
            if collector is not self.collector:
                self.collector, self._weights_history = collector, collector.task_encoder.history
                collector.renew_requests()
                self.round_timer.begin_step(plan.task)
            collector.set_requested_sites(plan.sites, study.members)
            self._connections.notify_sites(collector.pending_sites)
        return collector

    def _create_collector(self, serial: int, plan: StepPlan) -> ReplyCollector:
        spool_directory = self.executor.array_store.directory
        return ReplyCollector(self.study.spec, serial, plan, spool_directory, self._weights_history)

    def _close_collector(self) -> None:
        """Discard the current step's replies, and delete their spool files."""
        if collector := self.collector:
            self.collector = None
            # On the study's thread this runs after any reader of the files and before the next
            # step is planned, and freeing large files does not block the event loop.
            self.executor.schedule_on_thread(collector.close)

    async def _commit_step(self, study: Study, replies: Sequence[Replies]) -> None:
        """Apply `replies` and commit. Meanwhile sites download the next round's task."""
        executor = self.executor

        def compute_step() -> tuple[StepResult, ReplyCollector | None]:
            result = executor.apply_replies(study, replies)
            plan = executor.plan_next_round(study, result)
            return result, self._create_collector(result.state.serial, plan) if plan else None

        self.round_timer.end_step()
        result, next_collector = await executor.run_on_thread(compute_step)
        if next_collector and self.study is study:
            self.next_collector = next_collector
            self._connections.notify_sites(next_collector.plan.sites)
        is_committed = False
        try:
            step = await executor.run_on_thread(executor.write_step, study, result)
            is_committed = await self._advance_study(step)
        finally:
            if not is_committed:
                self.next_collector = None

    async def _advance_study(self, step: PreparedStep) -> bool:
        """Commit `step`. Return False if the study has meanwhile left the state before it."""

        def advance_study(study: Study) -> StudyChange:
            study = lifecycle.record_privacy_spent(study, self.reported_spending)
            return lifecycle.advance_study(study, step.state, step.files, step.stage_result)

        return (await self.apply_rule(advance_study)).files is step.files

    async def _wait_for_wakeup(self, timeout_seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(
                None if timeout_seconds is None else min(timeout_seconds, _MAX_SLEEP_SECONDS)
            ):
                await self._wake_event.wait()

    def _report_error(self, error: Exception) -> None:
        is_expected = isinstance(error, FedmendError | OSError)
        message = str(error) if is_expected else f"internal {type(error).__name__}; see the log"
        if message != self.error_message:
            self.error_message = message
            extra = self._build_log_extra(cause=message)
            log.error("study.stall", extra=extra, exc_info=not is_expected)

    def _build_log_extra(self, **fields: object) -> dict[str, object]:
        return {"fields": {"study": self.study.name, **fields}}

    # WriteThroughCache

    def _load_value(self, connection: Connection) -> Study:
        return load_study(connection, self.study.id)

    def _save_value(self, connection: Connection, old: Study, new: Study) -> None:
        save_study(connection, old, new)

    def _set_value(self, new: Study) -> None:
        """Cache `new`, close a step that has ended, and wake the streams of affected sites."""
        old, self.value = self.value, new
        self.wake()
        if new.members is not old.members or new.status is not old.status:
            self.next_collector = None
        if new.state.serial != old.state.serial or new.is_finished:
            self._close_collector()
        if (new.state.stage, new.state.phase) != (old.state.stage, old.state.phase):
            extra = self._build_log_extra(stage=new.state.stage, phase=new.state.phase)
            log.info("study.phase", extra=extra)
        self.late_sites -= new.holds.keys()
        if (new.status, new.name, new.holds) != (old.status, old.name, old.holds):
            if self.collector:
                self.collector.renew_requests()
            self._connections.notify_sites()
        if new.members is not old.members:
            changed_members = new.members.items() - old.members.items()
            self._connections.notify_sites(site for site, _ in changed_members)
        if new.ledger is not old.ledger:
            changed_grants = new.ledger.get_changed_grants(old.ledger)
            self._connections.notify_sites(grant.site for grant in changed_grants)

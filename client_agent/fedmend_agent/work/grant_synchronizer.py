"""Synchronizes one study's grants between the site and the coordinator's ledger.

It compares whole states and reports the difference, so there is no queue to lose in a crash.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import asdict

from fedmend.study.ledger import Grant
from fedmend.v1.site_pb2 import GrantsReported, ReportGrantRequest, SiteMessage, StudyNotice
from fedmend.wire.grants import decode_grant, encode_grant
from fedmend_agent.connection.stream import CoordinatorStream
from fedmend_agent.grants import offers
from fedmend_agent.privacy import accounts
from fedmend_agent.store.tables import LocalStudy
from fedmend_agent.work import participations, policy, stored_offers
from fedmend_agent.work.agent_context import AgentContext, DeduplicatingLogger, WakeEvent
from fedmend_agent.work.refusal import RefusalError
from fedmend_agent.work.worker import RETRY_SECONDS
from fedmend_agent.work.worklist_creation import create_worklist

POLL_SECONDS = 0.5
"""The interval between polls of the store for new answers, which other processes write."""


class GrantSynchronizer:
    """Creates a worklist for each grant in a study's notices, and reports its progress."""

    def __init__(
        self,
        context: AgentContext,
        stream: CoordinatorStream,
        notice: StudyNotice,
        request_rejoin: Callable[[], None],
    ) -> None:
        """`request_rejoin` makes the study's worker check the data, and refuse it if need be."""
        self._context, self._stream, self._notice = context, stream, notice
        self._request_rejoin = request_rejoin
        self._wake_event = WakeEvent()
        self._error_logger = DeduplicatingLogger(f"{notice.name}: cannot synchronize a grant")
        self._receipts_by_stage: dict[int, bytes] = {}
        self._stages_missing_from_ledger: set[int] = set()
        self._confirmed_stream: CoordinatorStream | None = None

    def update_notice(self, stream: CoordinatorStream, notice: StudyNotice) -> None:
        """Use the study's latest `notice`, and report on the connection of `stream`."""
        self._stream, self._notice = stream, notice
        self._wake_event.set()

    async def run(self) -> None:
        """Synchronize until cancelled. Errors are logged and retried."""
        loaded_from: tuple[CoordinatorStream, StudyNotice] | None = None
        pending: dict[int, Grant] = {}
        while True:
            stream, notice = self._stream, self._notice
            try:
                if loaded_from != (stream, notice):
                    pending = await asyncio.to_thread(self._load_ledger_grants, notice)
                    loaded_from = stream, notice
                await self._report_grants(stream, pending)
            except Exception as error:  # A failure in one study must not stop the others.
                if isinstance(error, RefusalError):
                    self._request_rejoin()
                if stream.is_open:
                    self._error_logger.log_error(error)
                await self._wake_event.wait(RETRY_SECONDS)
            else:
                self._error_logger.reset()
                await self._wake_event.wait(POLL_SECONDS if pending else None)

    def _load_ledger_grants(self, notice: StudyNotice) -> dict[int, Grant]:
        """Store the offers in `notice`, and return the coordinator's grants by stage.

        A stored offer that `notice` lacks, as after a restore, is returned as it was offered.
        """
        store = self._context.store
        has_ended = notice.state != StudyNotice.ACTIVE
        participations.record_study_state(store, notice.uid, has_ended=has_ended)
        offer_by_stage = stored_offers.merge_offers(store, notice)
        ledger_grants = {
            grant.stage: grant
            for grant in notice.grants
            if stored_offers.has_equal_terms(grant, offer_by_stage[grant.stage])
        }
        self._receipts_by_stage = {stage: offer.receipt for stage, offer in offer_by_stage.items()}
        self._stages_missing_from_ledger = offer_by_stage.keys() - ledger_grants.keys()
        return {
            stage: decode_grant(grant, self._context.site_name)
            for stage, grant in (offer_by_stage | ledger_grants).items()
        }

    async def _report_grants(self, stream: CoordinatorStream, pending: dict[int, Grant]) -> None:
        """Report each grant in `pending` that differs locally, and remove those that are final.

        The latest stage goes first and an error is raised only at the end, so that an old grant
        cannot block the current one.
        """
        client = stream.client
        error_by_stage: dict[int, Exception] = {}
        for stage in sorted(pending, reverse=True):
            try:
                ledger_grant = pending[stage]
                if request := await asyncio.to_thread(self._prepare_report, ledger_grant):
                    request.log_position = self._context.outbound_log.last_position
                    response = await client.call_rpc(client.stub.ReportGrant, request)
                    pending[stage] = decode_grant(response, ledger_grant.site)
                    self._stages_missing_from_ledger.discard(stage)
                    if pending[stage] == ledger_grant and not ledger_grant.state.is_open:
                        del pending[stage]
                elif not ledger_grant.state.is_open:
                    del pending[stage]
            except Exception as error:
                error_by_stage[stage] = error
        is_due = self._confirmed_stream is not stream and self._notice.state == StudyNotice.ACTIVE
        if is_due and (
            message := await asyncio.to_thread(self._prepare_confirmation, error_by_stage)
        ):
            await stream.send_message(message)
            self._confirmed_stream = stream
        if error_by_stage:
            raise next(iter(error_by_stage.values()))

    def _prepare_report(self, ledger_grant: Grant) -> ReportGrantRequest | None:
        """Return the request to send, already logged, or None if `ledger_grant` is up to date."""
        context, notice, stage = self._context, self._notice, ledger_grant.stage
        if not offers.has_worklist(context.store, notice.uid, stage):
            if not ledger_grant.state.is_open:
                return None
            create_worklist(context, notice.uid, ledger_grant)
        site_policy = context.site_directory.load_config().policy
        reconciled = offers.reconcile_grant(context.store, notice.uid, ledger_grant, site_policy)
        report = context.extensions.transform_grant_report(reconciled)
        if report == ledger_grant and stage not in self._stages_missing_from_ledger:
            return None
        if report.tally != ledger_grant.tally:
            with context.store.read() as session:
                policy.check_noise(
                    site_policy, session.get_one(LocalStudy, notice.uid).spec.privacy
                )
        message = encode_grant(report, self._receipts_by_stage[stage])
        message.ClearField("reason")
        request = ReportGrantRequest(study=notice.name, grant=message)
        context.outbound_log.record_message(notice.name, "grant", _describe_report(report), request)
        return request

    def _prepare_confirmation(self, failed_stages: Iterable[int]) -> SiteMessage | None:
        """Return the logged message that all work is reported, or None if some may not be."""
        context, notice = self._context, self._notice
        if any(offers.has_worklist(context.store, notice.uid, stage) for stage in failed_stages):
            return None
        with context.store.read() as session:
            account = accounts.find_linked_account(session, notice.uid)
        spent_fraction = accounts.get_spent_fraction(account) if account else None
        body = GrantsReported(study=notice.name, budget_spent=spent_fraction)
        message = SiteMessage(grants_reported=body)
        detail = "every grant is reported" + (f", {spent_fraction:.1%} spent" if account else "")
        context.outbound_log.record_message(notice.name, "receipts", detail, message)
        return message


def _describe_report(report: Grant) -> str:
    """Return every count in `report`, as text for the outbound log."""
    totals = {"reviewed": report.reviewed, **(asdict(report.tally) if report.tally else {})}
    counts_by_label = totals.pop("by_label", ())
    counts_text = "; ".join(
        ", ".join(f"{name} {count}" for name, count in counts.items() if count != ())
        for counts in (totals, *counts_by_label)
    )
    return f"stage {report.stage}: {report.state}, {counts_text}"

"""The servicer of OperatorService. Its RPCs are documented in the proto file."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC

from fedmend.errors import ConflictError, InvalidError, LimitError
from fedmend.study.spec import StudySpec
from fedmend.v1 import operator_pb2 as pb
from fedmend.wire.arrays import ArrayAssembler
from fedmend.wire.limits import CHUNK_BYTES
from fedmend_server import clock
from fedmend_server.coordinator import Coordinator
from fedmend_server.dashboard import Dashboard
from fedmend_server.domain import grants, lifecycle, membership
from fedmend_server.domain.accounts import Role
from fedmend_server.domain.study import Study
from fedmend_server.identity.account_registry import DEFAULT_INVITATION_TTL
from fedmend_server.limits import MAX_AUDIT_PAGE, MAX_TEST_BYTES, MAX_TEXT_LENGTH
from fedmend_server.rpc import messages, result_messages
from fedmend_server.rpc.handlers import OPERATOR_ROLES, VIEWER_ROLES, RpcCall, allow_roles
from fedmend_server.store import audit_log
from fedmend_server.store.cache import Rule
from fedmend_server.studies.forecast import forecast_study

SERVICE = pb.DESCRIPTOR.services_by_name["OperatorService"]
_USER_ROLES = {pb.Account.VIEWER: Role.VIEWER, pb.Account.OPERATOR: Role.OPERATOR}


class OperatorServicer:
    """Handles the calls of operators and viewers."""

    def __init__(self, coordinator: Coordinator, dashboard: Dashboard) -> None:
        self._coordinator = coordinator
        self._dashboard = dashboard
        self._accounts = coordinator.accounts

    @allow_roles(VIEWER_ROLES)
    async def GetStatus(self, request: pb.GetStatusRequest, call: RpcCall) -> pb.Status:
        return await messages.encode_status(self._coordinator)

    @allow_roles(OPERATOR_ROLES)
    async def CreateStudy(
        self, requests: AsyncIterator[pb.CreateStudyRequest], call: RpcCall
    ) -> pb.Study:
        header = await anext(requests, pb.CreateStudyRequest())
        spec = await asyncio.to_thread(StudySpec.from_toml, header.definition, "the study file")
        if header.seed < 0:
            raise InvalidError(f"the seed must not be negative, got {header.seed}")
        assembler = ArrayAssembler(header.test_set, MAX_TEST_BYTES)
        assembler.add_chunk(header.data)
        async for request in requests:
            assembler.add_chunk(request.data)
        runner = await self._coordinator.create_study(
            call.actor,
            spec,
            assembler.get_arrays(),
            seed=header.seed if header.HasField("seed") else None,
            needs_approval=header.needs_approval,
            request_id=_normalize_text(header.request_id),
        )
        return await messages.encode_study(self._coordinator, runner)

    @allow_roles(OPERATOR_ROLES)
    async def ForecastNoise(
        self, request: pb.ForecastNoiseRequest, call: RpcCall
    ) -> pb.NoiseForecast:
        spec = await asyncio.to_thread(StudySpec.from_toml, request.definition, "the study file")
        site_count = max(len(spec.sites or self._accounts.get_active_sites()), spec.quorum.sites)
        models = self._coordinator.config.models
        forecasts = await asyncio.to_thread(
            forecast_study, spec, models, site_count, request.patients
        )
        return messages.encode_forecasts(spec, site_count, forecasts)

    @allow_roles(VIEWER_ROLES)
    async def GetStudy(self, request: pb.StudyRequest, call: RpcCall) -> pb.Study:
        runner = self._coordinator.get_runner(request.study)
        return await messages.encode_study(self._coordinator, runner, with_details=True)

    @allow_roles(VIEWER_ROLES)
    async def GetStageResult(self, request: pb.StageResultRequest, call: RpcCall) -> pb.StageResult:
        study = self._coordinator.get_runner(request.study).study
        result = study.get_result(request.stage)
        return await asyncio.to_thread(result_messages.encode_full_result, study, result)

    @allow_roles(OPERATOR_ROLES)
    async def StartStudy(self, request: pb.StudyRequest, call: RpcCall) -> pb.Study:
        return await self._update_study(
            request.study, lambda study: lifecycle.start_study(study, call.actor, clock.now())
        )

    @allow_roles(OPERATOR_ROLES)
    async def PauseStudy(self, request: pb.StudyRequest, call: RpcCall) -> pb.Study:
        return await self._update_study(
            request.study, lambda study: lifecycle.pause_study(study, call.actor, clock.now())
        )

    @allow_roles(OPERATOR_ROLES)
    async def ResumeStudy(self, request: pb.StudyRequest, call: RpcCall) -> pb.Study:
        return await self._update_study(
            request.study, lambda study: lifecycle.resume_study(study, call.actor, clock.now())
        )

    @allow_roles(OPERATOR_ROLES)
    async def CancelStudy(self, request: pb.StudyRequest, call: RpcCall) -> pb.Study:
        reason, now = _normalize_text(request.reason), clock.now()
        return await self._update_study(
            request.study, lambda study: lifecycle.cancel_study(study, call.actor, reason, now)
        )

    @allow_roles(OPERATOR_ROLES)
    async def RestartStage(self, request: pb.StudyRequest, call: RpcCall) -> pb.Study:
        reason = _normalize_text(request.reason)
        runner = self._coordinator.get_runner(request.study)
        await self._coordinator.restart_stage(call.actor, runner, reason)
        return await messages.encode_study(self._coordinator, runner)

    @allow_roles(OPERATOR_ROLES)
    async def SetBudget(self, request: pb.SetBudgetRequest, call: RpcCall) -> pb.Study:
        return await self._update_study(
            request.study, lambda study: grants.set_budget(study, call.actor, request.total)
        )

    @allow_roles(OPERATOR_ROLES)
    async def AddMember(self, request: pb.MemberRequest, call: RpcCall) -> pb.Study:
        site = self._accounts.get_account(request.site, Role.SITE).name
        if site in self._accounts.get_revoked_sites():
            raise ConflictError(f"{site} has been revoked; invite it again first")
        return await self._update_study(
            request.study, lambda study: membership.add_member(study, call.actor, site)
        )

    @allow_roles(OPERATOR_ROLES)
    async def RemoveMember(self, request: pb.MemberRequest, call: RpcCall) -> pb.Study:
        site, reason = request.site, _normalize_text(request.reason)
        if site not in self._coordinator.get_runner(request.study).study.members:
            self._accounts.get_account(site, Role.SITE)  # Raises NotFoundError for an unknown site.
        return await self._update_study(
            request.study, lambda study: membership.remove_member(study, call.actor, site, reason)
        )

    @allow_roles(OPERATOR_ROLES)
    async def ExportModel(self, request: pb.StudyRequest, call: RpcCall) -> None:
        runner = self._coordinator.get_runner(request.study)
        study = runner.study
        model_bytes = await asyncio.to_thread(runner.executor.export_model, study)
        event = study.create_event(call.actor, "model.export", f"during stage {study.state.stage}")
        await self._coordinator.database.run_write(
            lambda connection: audit_log.append_events(connection, [event])
        )
        for offset in range(0, len(model_bytes), CHUNK_BYTES):
            await call.context.write(pb.ModelChunk(data=model_bytes[offset : offset + CHUNK_BYTES]))

    @allow_roles(VIEWER_ROLES)
    async def ListGrants(
        self, request: pb.ListGrantsRequest, call: RpcCall
    ) -> pb.ListGrantsResponse:
        study = self._coordinator.get_runner(request.study).study
        return await asyncio.to_thread(messages.encode_grants, study, request.stage, request.site)

    @allow_roles(OPERATOR_ROLES)
    async def ApproveGrants(
        self, request: pb.ApproveGrantsRequest, call: RpcCall
    ) -> pb.ListGrantsResponse:
        stage, overrides = request.stage, dict(sorted(request.overrides.items()))
        reason = _normalize_text(request.reason)
        study = await self._coordinator.get_runner(request.study).apply_rule(
            lambda study: grants.approve_grants(
                study, call.actor, stage, overrides, reason, clock.now()
            )
        )
        return messages.encode_grants(study, stage)

    @allow_roles(OPERATOR_ROLES)
    async def ExtendGrant(
        self, request: pb.ExtendGrantRequest, call: RpcCall
    ) -> pb.ListGrantsResponse:
        stage, site = request.stage, request.site
        try:
            deadline = request.expire_time.ToDatetime(UTC)
        except ValueError:
            raise InvalidError(
                f"`expire_time` is not a time: seconds={request.expire_time.seconds}, "
                f"nanos={request.expire_time.nanos}"
            ) from None
        study = await self._coordinator.get_runner(request.study).apply_rule(
            lambda study: grants.extend_grant(study, call.actor, stage, site, deadline)
        )
        return messages.encode_grants(study, stage, site)

    @allow_roles(OPERATOR_ROLES)
    async def CancelGrant(
        self, request: pb.CancelGrantRequest, call: RpcCall
    ) -> pb.ListGrantsResponse:
        stage, site, reason = request.stage, request.site, _normalize_text(request.reason)
        study = await self._coordinator.get_runner(request.study).apply_rule(
            lambda study: grants.cancel_grant(study, call.actor, stage, site, reason)
        )
        return messages.encode_grants(study, stage, site)

    @allow_roles(VIEWER_ROLES)
    async def GetDecision(self, request: pb.DecisionRequest, call: RpcCall) -> pb.Decision:
        study = self._coordinator.get_runner(request.study).study
        result, selection = study.get_selection(request.stage)
        return messages.encode_decision(study, result.stage, selection)

    @allow_roles(OPERATOR_ROLES)
    async def ReplayDecision(self, request: pb.DecisionRequest, call: RpcCall) -> pb.Decision:
        runner = self._coordinator.get_runner(request.study)
        result, _ = runner.study.get_selection(request.stage)
        selection = await asyncio.to_thread(runner.executor.replay_selection, runner.study, result)
        return messages.encode_decision(runner.study, result.stage, selection)

    @allow_roles(OPERATOR_ROLES)
    async def PurgeEvidence(
        self, _: pb.PurgeEvidenceRequest, call: RpcCall
    ) -> pb.PurgeEvidenceResponse:
        response = pb.PurgeEvidenceResponse()
        for runner in list(self._coordinator.runners.values()):
            # Shielded, so that a caller's disconnection cannot leave a replaced file behind.
            purge = self._coordinator.raw_evidence.purge_study(runner, call.actor)
            response.stage_count += await asyncio.shield(purge)
        return response

    @allow_roles(OPERATOR_ROLES)
    async def InviteSite(
        self, request: pb.InviteSiteRequest, call: RpcCall
    ) -> pb.InviteSiteResponse:
        try:
            ttl = request.ttl.ToTimedelta() if request.HasField("ttl") else DEFAULT_INVITATION_TTL
        except ValueError, OverflowError:
            raise InvalidError(
                f"`ttl` is not a duration: seconds={request.ttl.seconds}, nanos={request.ttl.nanos}"
            ) from None
        invitation = await self._coordinator.invite_site(
            call.actor, request.site, ttl, request.replace
        )
        return pb.InviteSiteResponse(invitation=invitation)

    @allow_roles(VIEWER_ROLES)
    async def ListSites(self, _: pb.ListAccountsRequest, call: RpcCall) -> pb.ListAccountsResponse:
        return messages.encode_accounts(self._coordinator, Role.SITE)

    @allow_roles(OPERATOR_ROLES)
    async def RevokeSite(self, request: pb.RevokeRequest, call: RpcCall) -> pb.Account:
        reason = _normalize_text(request.reason)
        await self._coordinator.revoke_site(call.actor, request.name, reason)
        revoked_account = self._accounts.get_account(request.name, Role.SITE)
        return messages.encode_account(self._coordinator, revoked_account)

    @allow_roles(OPERATOR_ROLES)
    async def ConfirmSite(self, request: pb.ConfirmRequest, call: RpcCall) -> pb.Account:
        return await self._confirm_account(call.actor, request.name, Role.SITE)

    @allow_roles(OPERATOR_ROLES)
    async def AddUser(self, request: pb.AddUserRequest, call: RpcCall) -> pb.Access:
        if request.role not in _USER_ROLES:
            raise InvalidError(f"a user's `role` must be VIEWER or OPERATOR, got {request.role}")
        role = _USER_ROLES[request.role]
        credential = await self._accounts.add_user(call.actor, request.name, role, request.replace)
        return pb.Access(
            addresses=self._coordinator.addresses,
            authorities=self._coordinator.certificates.current.authorities,
            credential=credential,
        )

    @allow_roles(OPERATOR_ROLES)
    async def ListUsers(self, _: pb.ListAccountsRequest, call: RpcCall) -> pb.ListAccountsResponse:
        return messages.encode_accounts(self._coordinator, *_USER_ROLES.values())

    @allow_roles(OPERATOR_ROLES)
    async def RevokeUser(self, request: pb.RevokeRequest, call: RpcCall) -> pb.Account:
        account = self._accounts.get_account(request.name, *_USER_ROLES.values())
        await self._accounts.revoke_account(call.actor, account, _normalize_text(request.reason))
        revoked_account = self._accounts.get_account(request.name, *_USER_ROLES.values())
        return messages.encode_account(self._coordinator, revoked_account)

    @allow_roles(OPERATOR_ROLES)
    async def ConfirmUser(self, request: pb.ConfirmRequest, call: RpcCall) -> pb.Account:
        return await self._confirm_account(call.actor, request.name, *_USER_ROLES.values())

    @allow_roles(VIEWER_ROLES)
    async def ListAuditEvents(
        self, request: pb.ListAuditEventsRequest, call: RpcCall
    ) -> pb.ListAuditEventsResponse:
        study_name, site = _normalize_text(request.study), _normalize_text(request.site)
        events = await self._coordinator.database.run_read(
            lambda connection: audit_log.read_events(
                connection, after=request.after, limit=MAX_AUDIT_PAGE, study=study_name, site=site
            )
        )
        return messages.encode_events(events)

    @allow_roles(VIEWER_ROLES)
    async def OpenDashboard(self, _: pb.OpenDashboardRequest, call: RpcCall) -> pb.DashboardLink:
        return pb.DashboardLink(
            urls=self._dashboard.create_sign_in_links(call.account),
            fingerprint=self._dashboard.fingerprint,
        )

    @allow_roles(VIEWER_ROLES)
    async def GetReport(self, request: pb.ReportRequest, call: RpcCall) -> pb.Report:
        return pb.Report(html=await self._dashboard.render_report(request.study, request.site))

    async def _confirm_account(self, actor: str, name: str, *roles: Role) -> pb.Account:
        await self._accounts.confirm_account(actor, self._accounts.get_account(name, *roles))
        return messages.encode_account(self._coordinator, self._accounts.get_account(name, *roles))

    async def _update_study(self, study_name: str, rule: Rule[Study]) -> pb.Study:
        """Apply `rule` to the study `study_name`, and return the updated study."""
        runner = self._coordinator.get_runner(study_name)
        await runner.apply_rule(rule)
        return await messages.encode_study(self._coordinator, runner)


def _normalize_text(text: str) -> str:
    """Collapse the whitespace in free `text`, and reject it if it is too long or unprintable."""
    if len(text) > MAX_TEXT_LENGTH:
        raise LimitError(f"text is limited to {MAX_TEXT_LENGTH:,} characters, got {len(text):,}")
    if not (line := " ".join(text.split())).isprintable():
        raise InvalidError(f"text must not contain control characters, got {line[:80]!r}")
    return line

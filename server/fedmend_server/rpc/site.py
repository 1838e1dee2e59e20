"""The servicer of SiteService. Its RPCs are documented in the proto file."""

import asyncio

from fedmend.errors import ConflictError, InvalidError
from fedmend.v1 import fields_pb2
from fedmend.v1 import site_pb2 as pb
from fedmend.wire.grants import decode_grant, encode_grant
from fedmend.wire.limits import MAX_PROBE_BYTES
from fedmend.wire.runs import PREVIOUS_RUN_ID_KEY, RUN_ID_KEY
from fedmend.wire.status import UnauthenticatedError
from fedmend_server import clock
from fedmend_server.coordinator import Coordinator
from fedmend_server.domain import grant_reports, grants, lifecycle, membership
from fedmend_server.domain.receipts import compute_receipt
from fedmend_server.domain.study import MembershipState
from fedmend_server.limits import MAX_FAILED_ENROLLMENTS, RateLimiter
from fedmend_server.rpc.handlers import NO_AUTHENTICATION, SITE_ROLES, RpcCall, allow_roles
from fedmend_server.rpc.result_messages import encode_own_scores
from fedmend_server.rpc.site_messages import (
    encode_last_run,
    encode_membership,
    encode_notice,
    encode_step_fields,
)
from fedmend_server.rpc.site_stream import SiteStreamHandler

SERVICE = pb.DESCRIPTOR.services_by_name["SiteService"]
_COPY_WARNING = (
    "another agent tried to connect as this site, and was refused; "
    "if this directory has been copied, stop the copy's agent"
)


class SiteServicer:
    """Handles the calls of sites' agents."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._accounts = coordinator.accounts
        self._enrollment_limiter = RateLimiter(
            MAX_FAILED_ENROLLMENTS, "failed enrolments from this address"
        )

    @allow_roles(NO_AUTHENTICATION)
    async def Enroll(self, request: pb.EnrollRequest, call: RpcCall) -> pb.Membership:
        peer_host = call.context.peer().rpartition(":")[0]
        self._enrollment_limiter.check_limit(peer_host)
        try:
            account = await self._accounts.enroll_site(request.token, request.credential_digest)
        except UnauthenticatedError:
            self._enrollment_limiter.record_event(peer_host)
            raise
        return encode_membership(self._coordinator, account)

    @allow_roles(SITE_ROLES)
    async def GetMembership(self, request: pb.GetMembershipRequest, call: RpcCall) -> pb.Membership:
        return encode_membership(self._coordinator, call.account)

    @allow_roles(SITE_ROLES)
    async def MeasureLink(
        self, request: pb.MeasureLinkRequest, call: RpcCall
    ) -> pb.MeasureLinkResponse:
        if not 0 <= (size := request.response_bytes) <= MAX_PROBE_BYTES:
            raise InvalidError(
                f"`response_bytes` must be from 0 to {MAX_PROBE_BYTES:,}, got {size:,}"
            )
        return pb.MeasureLinkResponse(padding=bytes(size))

    @allow_roles(SITE_ROLES)
    async def RotateCredential(
        self, request: pb.RotateCredentialRequest, call: RpcCall
    ) -> pb.Membership:
        account = await self._accounts.rotate_credential(call.account, request.credential_digest)
        return encode_membership(self._coordinator, account)

    @allow_roles(SITE_ROLES)
    async def Attend(self, requests: object, call: RpcCall) -> None:
        site, connections = call.actor, self._coordinator.connections
        metadata = dict(tuple(call.context.invocation_metadata() or ()))
        run_ids = (str(metadata.get(key, "")) for key in (RUN_ID_KEY, PREVIOUS_RUN_ID_KEY))
        try:
            self._coordinator.agent_runs.admit_run(site, *run_ids, is_online=site in connections)
        except ConflictError:
            connections.warn_site(site, _COPY_WARNING)
            raise
        with connections.open_session(site) as session:
            await SiteStreamHandler(self._coordinator, session, call.context).run()

    @allow_roles(SITE_ROLES)
    async def GetStepFields(
        self, request: fields_pb2.GetStepFieldsRequest, call: RpcCall
    ) -> fields_pb2.StepFields:
        runner = self._coordinator.get_runner(request.study, visible_to=call.actor)
        if not (collector := runner.collector) or collector.serial != request.serial:
            raise ConflictError(f"step {request.serial} of {runner.study.name} is not open")
        privacy = runner.study.spec.privacy
        return await asyncio.to_thread(encode_step_fields, collector.plan.fields, privacy)

    @allow_roles(SITE_ROLES)
    async def RecoverSite(
        self, request: pb.RecoverSiteRequest, call: RpcCall
    ) -> pb.RecoverSiteResponse:
        site, coordinator = call.actor, self._coordinator
        if site in coordinator.connections:
            raise ConflictError(f"an agent of {site} is connected; stop it, or use its directory")
        await coordinator.agent_runs.record_recovery(site)
        response = pb.RecoverSiteResponse(last_run=encode_last_run(coordinator, site))
        for runner in coordinator.runners.values():
            study = lifecycle.record_privacy_spent(runner.study, runner.reported_spending)
            state = study.members.get(site, MembershipState.INVITED)
            if state is not MembershipState.INVITED or site in study.privacy_spent:
                notice = encode_notice(study, site)
                if study.spec.privacy.adds_noise:
                    notice.budget_spent = study.privacy_spent.get(site, 0)
                response.studies.append(notice)
        return response

    @allow_roles(SITE_ROLES)
    async def ReportGrant(self, request: pb.ReportGrantRequest, call: RpcCall) -> pb.SiteGrant:
        runner = self._coordinator.get_runner(request.study, visible_to=call.actor)
        self._coordinator.agent_runs.record_position(call.actor, request.log_position)
        report, receipt = decode_grant(request.grant, call.actor), request.grant.receipt
        study = await runner.apply_rule(
            lambda study: grant_reports.apply_grant_report(study, report, receipt, clock.now())
        )
        grant = grants.get_grant(study, *report.key)
        return encode_grant(grant, compute_receipt(study, grant))

    @allow_roles(SITE_ROLES)
    async def ListOwnScores(
        self, request: pb.ListOwnScoresRequest, call: RpcCall
    ) -> pb.ListOwnScoresResponse:
        study = self._coordinator.get_runner(request.study, visible_to=call.actor).study
        return encode_own_scores(study, call.actor)

    @allow_roles(SITE_ROLES)
    async def Withdraw(self, request: pb.WithdrawRequest, call: RpcCall) -> pb.WithdrawResponse:
        runner = self._coordinator.get_runner(request.study, visible_to=call.actor)
        await runner.apply_rule(lambda study: membership.withdraw_member(study, call.actor))
        return pb.WithdrawResponse()

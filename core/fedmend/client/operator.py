"""The operator client: one method per RPC, returning the messages of `operator.proto`."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self, cast

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from fedmend.access import DEFAULT_STATE_DIR, Access
from fedmend.client.connection import OperatorConnection
from fedmend.files import check_output_file, write_atomically
from fedmend.v1 import operator_pb2 as pb
from fedmend.v1.operator_pb2_grpc import OperatorServiceStub
from fedmend.wire.times import to_timestamp
lazy from fedmend.arrays import Array
lazy from fedmend.models.export import is_model_file
lazy from fedmend.wire.arrays import build_headers, split_into_chunks

_CALL_TIMEOUT_SECONDS = 30
_TRANSFER_TIMEOUT_SECONDS = 3600
"""The timeout of calls that transfer arrays or recompute a selection."""


def to_dict(message: Message) -> dict[str, Any]:
    """Return `message` as the dictionary that `--json` prints."""
    return MessageToDict(
        message,
        always_print_fields_with_no_presence=True,
        preserving_proto_field_name=True,
        unquote_int64_if_possible=True,
    )


class Operator:
    """A client of one coordinator. It is not thread-safe. Failed calls raise `FedmendError`."""

    def __init__(
        self,
        access: str | Path = DEFAULT_STATE_DIR,
        *,
        patience: float = 0,
        certificate: Path | None = None,
    ) -> None:
        """Create a client, which connects on its first call.

        Args:
            access: An access file, or the coordinator's state directory.
            patience: The time in seconds for which a call is retried while the coordinator is
                unavailable.
            certificate: A PEM file with a client certificate and its key, for mutual TLS.
        """
        self._connection = OperatorConnection(Path(access), patience, certificate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the channels to the coordinator."""
        self._connection.close()

    def status(self) -> pb.Status:
        """Return a summary of every study, the connected sites and any warnings."""
        return cast(pb.Status, self._call_rpc("GetStatus", pb.GetStatusRequest()))

    def create_study(
        self,
        definition: str,
        *,
        test: tuple[Array, Array] | None = None,
        test_patients: Array | None = None,
        seed: int | None = None,
        needs_approval: bool = False,
    ) -> pb.Study:
        """Create a study and return it.

        Args:
            definition: The text of a study file.
            test: The trusted test set, if the study has `data.test`: features of shape
                (rows, *input_shape), and class indices of shape (rows,). In a multi-label study
                the labels are (rows, classes) of 0, 1 and -1 for unknown.
            test_patients: The (rows,) patient index of each test row, from 0. Without it, the
                intervals treat each row as a separate patient.
            seed: The study's random seed. Leave it None in a real study, so that no site can
                predict the probes.
            needs_approval: If true, grants are offered to sites only after `approve`.
        """
        arrays = {"features": test[0], "labels": test[1].astype("int64")} if test else {}
        if test and test_patients is not None:
            arrays["patients"] = test_patients.astype("int64")
        first_request = pb.CreateStudyRequest(
            definition=definition,
            seed=seed,
            needs_approval=needs_approval,
            request_id=secrets.token_hex(16),
            test_set=build_headers(arrays),
        )

        def iterate_requests() -> Iterator[pb.CreateStudyRequest]:
            yield first_request
            for buffers in split_into_chunks(arrays):
                yield pb.CreateStudyRequest(data=b"".join(buffers))

        return self._connection.call_with_retry(
            lambda stub, options: stub.CreateStudy(iterate_requests(), **options),
            _TRANSFER_TIMEOUT_SECONDS,
        )

    def forecast_noise(self, definition: str, patients: int = 0) -> pb.NoiseForecast:
        """Validate the study file `definition`, and predict what its privacy noise will cost.

        `patients` is the total at all sites. If it is 0, several sizes are forecast.
        """
        request = pb.ForecastNoiseRequest(definition=definition, patients=patients)
        return cast(pb.NoiseForecast, self._call_rpc("ForecastNoise", request))

    def purge_evidence(self) -> int:
        """Delete the sketches that an earlier release stored, and return their stage count."""
        response = self._connection.call_with_retry(
            lambda stub, options: stub.PurgeEvidence(pb.PurgeEvidenceRequest(), **options),
            _TRANSFER_TIMEOUT_SECONDS,
        )
        return int(response.stage_count)

    def study(self, study: str) -> pb.Study:
        """Return the study named `study`, with its definition and member sites."""
        return self._call_study_rpc("GetStudy", pb.StudyRequest(study=study))

    def stage_result(self, study: str, stage: int = 0) -> pb.StageResult:
        """Return the full result of `stage`, or of the latest stage if 0, with figures by site."""
        request = pb.StageResultRequest(study=study, stage=stage)
        return cast(pb.StageResult, self._call_rpc("GetStageResult", request))

    def wait(
        self,
        study: str,
        until: Callable[[pb.Study], object] = lambda _: False,
        timeout: float = float("inf"),
    ) -> pb.Study:
        """Poll `study` until the predicate `until` is true or it has ended, and return it.

        Raises TimeoutError after `timeout` seconds.
        """
        start_time = time.monotonic()
        while True:
            current = self.study(study)
            if until(current) or current.state in (pb.Study.COMPLETED, pb.Study.CANCELLED):
                return current
            if (elapsed_seconds := time.monotonic() - start_time) > timeout:
                raise TimeoutError(f"{study} is still {current.problem or current.activity}")
            time.sleep(min(0.02 + elapsed_seconds / 20, 2))

    def start(self, study: str) -> pb.Study:
        """Start `study` with the sites that have joined it."""
        return self._call_study_rpc("StartStudy", pb.StudyRequest(study=study))

    def pause(self, study: str) -> pb.Study:
        """Pause `study` until `resume` is called."""
        return self._call_study_rpc("PauseStudy", pb.StudyRequest(study=study))

    def resume(self, study: str) -> pb.Study:
        """Resume `study` after a pause."""
        return self._call_study_rpc("ResumeStudy", pb.StudyRequest(study=study))

    def cancel(self, study: str, reason: str = "") -> pb.Study:
        """Cancel `study` permanently. `reason` is recorded in the audit log."""
        return self._call_study_rpc("CancelStudy", pb.StudyRequest(study=study, reason=reason))

    def restart_stage(self, study: str, reason: str = "") -> pb.Study:
        """Train the current stage of `study` again, or the last one if it has completed."""
        return self._call_study_rpc("RestartStage", pb.StudyRequest(study=study, reason=reason))

    def set_budget(self, study: str, total: int) -> pb.Study:
        """Set the budget of `study` to `total` reviews."""
        return self._call_study_rpc("SetBudget", pb.SetBudgetRequest(study=study, total=total))

    def add_member(self, study: str, site: str) -> pb.Study:
        """Add `site` to `study`."""
        return self._call_study_rpc("AddMember", pb.MemberRequest(study=study, site=site))

    def remove_member(self, study: str, site: str, reason: str = "") -> pb.Study:
        """Remove `site` from `study`. `reason` is recorded in the audit log."""
        return self._call_study_rpc(
            "RemoveMember", pb.MemberRequest(study=study, site=site, reason=reason)
        )

    def export(self, study: str, path: str | Path) -> None:
        """Write the latest model of `study` to `path`, in the format of `ExportedModel.load`.

        Raises ConflictError if `path` exists and is not an exported model.
        """
        check_output_file(Path(path), "an exported model", is_model_file)

        def download_model(stub: OperatorServiceStub, options: dict[str, Any]) -> None:
            with write_atomically(Path(path)) as file:
                for chunk in stub.ExportModel(pb.StudyRequest(study=study), **options):
                    file.write(chunk.data)

        self._connection.call_with_retry(download_model, _TRANSFER_TIMEOUT_SECONDS)

    def grants(self, study: str, *, stage: int = 0, site: str = "") -> pb.ListGrantsResponse:
        """Return the budget and grants of `study`, filtered by `stage` and `site` if given."""
        return self._call_grants_rpc(
            "ListGrants", pb.ListGrantsRequest(study=study, stage=stage, site=site)
        )

    def approve(
        self, study: str, stage: int, overrides: Mapping[str, int] | None = None, reason: str = ""
    ) -> pb.ListGrantsResponse:
        """Approve the proposed grants of `stage`. `overrides` maps a site to its review count."""
        request = pb.ApproveGrantsRequest(
            study=study, stage=stage, overrides=overrides, reason=reason
        )
        return self._call_grants_rpc("ApproveGrants", request)

    def extend_grant(
        self, study: str, stage: int, site: str, until: datetime
    ) -> pb.ListGrantsResponse:
        """Set the deadline of the grant of `site` in `stage` to `until`."""
        request = pb.ExtendGrantRequest(
            study=study, stage=stage, site=site, expire_time=to_timestamp(until)
        )
        return self._call_grants_rpc("ExtendGrant", request)

    def cancel_grant(
        self, study: str, stage: int, site: str, reason: str = ""
    ) -> pb.ListGrantsResponse:
        """Cancel the grant of `site` in `stage`. `reason` is recorded in the audit log."""
        request = pb.CancelGrantRequest(study=study, stage=stage, site=site, reason=reason)
        return self._call_grants_rpc("CancelGrant", request)

    def decision(self, study: str, stage: int = 0, *, replay: bool = False) -> pb.Decision:
        """Return the site selection of `stage`, or of the latest stage if `stage` is 0.

        If `replay` is true, the coordinator recomputes the selection from its stored evidence.
        """
        method, timeout_seconds = (
            ("ReplayDecision", _TRANSFER_TIMEOUT_SECONDS)
            if replay
            else ("GetDecision", _CALL_TIMEOUT_SECONDS)
        )
        request = pb.DecisionRequest(study=study, stage=stage)
        return cast(pb.Decision, self._call_rpc(method, request, timeout_seconds))

    def invite(self, site: str, *, ttl: timedelta | None = None, replace: bool = False) -> str:
        """Return an invitation for `site` that expires after `ttl`, by default 7 days.

        `replace` allows a site that has already enrolled, and invalidates its credential.
        """
        request = pb.InviteSiteRequest(site=site, replace=replace)
        if ttl is not None:
            request.ttl.FromTimedelta(ttl)
        return str(self._call_rpc("InviteSite", request).invitation)

    def sites(self) -> list[pb.Account]:
        """Return the accounts of all sites."""
        return list(self._call_rpc("ListSites", pb.ListAccountsRequest()).accounts)

    def revoke_site(self, site: str, reason: str = "") -> None:
        """Revoke the credential of `site`. `reason` is recorded in the audit log."""
        self._call_rpc("RevokeSite", pb.RevokeRequest(name=site, reason=reason))

    def confirm_site(self, site: str) -> None:
        """Give `site` its access back after a restore."""
        self._call_rpc("ConfirmSite", pb.ConfirmRequest(name=site))

    def add_user(
        self, name: str, role: Literal["viewer", "operator"], *, replace: bool = False
    ) -> Access:
        """Create the user `name` with `role`, and return the contents of their access file.

        `replace` allows a `name` that is in use, and invalidates its credential.
        """
        role_number = pb.Account.Role.Value(role.upper())
        request = pb.AddUserRequest(name=name, role=role_number, replace=replace)
        response = self._call_rpc("AddUser", request)
        return Access(tuple(response.addresses), response.authorities, response.credential)

    def users(self) -> list[pb.Account]:
        """Return the accounts of all users."""
        return list(self._call_rpc("ListUsers", pb.ListAccountsRequest()).accounts)

    def revoke_user(self, name: str, reason: str = "") -> None:
        """Revoke the credential of the user `name`. `reason` is recorded in the audit log."""
        self._call_rpc("RevokeUser", pb.RevokeRequest(name=name, reason=reason))

    def confirm_user(self, name: str) -> None:
        """Give the user `name` their access back after a restore."""
        self._call_rpc("ConfirmUser", pb.ConfirmRequest(name=name))

    def audit(self, *, study: str = "", site: str = "", after: int = 0) -> Iterator[pb.AuditEvent]:
        """Yield the audit events with an id above `after`, filtered by `study` and `site`."""
        request = pb.ListAuditEventsRequest(study=study, site=site, after=after)
        while events := self._call_rpc("ListAuditEvents", request).events:
            yield from events
            request.after = events[-1].id

    def dashboard(self) -> pb.DashboardLink:
        """Return single-use links that sign the caller in to the dashboard."""
        return cast(pb.DashboardLink, self._call_rpc("OpenDashboard", pb.OpenDashboardRequest()))

    def report(self, study: str, site: str = "") -> str:
        """Return the report of `study`, or the statement for `site` if given, as HTML."""
        return str(self._call_rpc("GetReport", pb.ReportRequest(study=study, site=site)).html)

    def _call_study_rpc(self, method: str, request: Message) -> pb.Study:
        return cast(pb.Study, self._call_rpc(method, request))

    def _call_grants_rpc(self, method: str, request: Message) -> pb.ListGrantsResponse:
        return cast(pb.ListGrantsResponse, self._call_rpc(method, request))

    def _call_rpc(
        self, method: str, request: Message, timeout_seconds: float = _CALL_TIMEOUT_SECONDS
    ) -> Any:
        return self._connection.call_with_retry(
            lambda stub, options: getattr(stub, method)(request, **options), timeout_seconds
        )

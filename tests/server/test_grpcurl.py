"""The gRPC services as seen by grpcurl, a third-party client that relies only on reflection."""

import base64
import json
import shutil
import subprocess

import pytest
from safetensors.numpy import load

from fedmend.access import Access
from fedmend.v1 import operator_pb2
from tests.server.harness import make_study_toml
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.polling import wait_until

pytestmark = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on the PATH")
SERVICE = operator_pb2.DESCRIPTOR.services_by_name["OperatorService"]


def run_grpcurl(harness, *arguments, options=()):
    command = [
        "grpcurl",
        "-cacert",
        harness.state_dir / "ca.pem",
        *options,
        harness.address,
        *arguments,
    ]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False
    )


def test_health_and_reflection_need_no_credential(sqlite_harness):
    assert {"fedmend.v1.OperatorService", "fedmend.v1.SiteService", "grpc.health.v1.Health"} <= {
        *run_grpcurl(sqlite_harness, "list").stdout.split()
    }
    assert "rpc Attend" in run_grpcurl(sqlite_harness, "describe", "fedmend.v1.SiteService").stdout
    assert json.loads(run_grpcurl(sqlite_harness, "grpc.health.v1.Health/Check").stdout) == {
        "status": "SERVING"
    }
    error_output = run_grpcurl(sqlite_harness, f"{SERVICE.full_name}/GetStatus").stderr
    assert "Unauthenticated" in error_output
    assert "authorization: Bearer" in error_output


def test_health_status_follows_database_availability(sqlite_harness):
    def get_health_status():
        return json.loads(run_grpcurl(sqlite_harness, "grpc.health.v1.Health/Check").stdout)[
            "status"
        ]

    def raise_disk_error():
        raise OSError("the disk is gone")

    sqlite_harness.coordinator.database.confirm_leadership = raise_disk_error
    wait_until(lambda: get_health_status() == "NOT_SERVING")
    assert sqlite_harness.operator.status().warnings == ["the disk is gone"]
    del sqlite_harness.coordinator.database.confirm_leadership
    wait_until(lambda: get_health_status() == "SERVING")


def test_every_operator_rpc_works_through_reflection(make_harness):
    harness = make_harness(dashboard="127.0.0.1:0").start()
    header = f"authorization: Bearer {Access.load(harness.state_dir).credential}"
    called_methods = set()

    def call_rpc(method, **request):
        options = "-H", header, "-d", json.dumps(request)
        result = run_grpcurl(harness, f"{SERVICE.full_name}/{method}", options=options)
        assert result.returncode == 0, result.stderr
        called_methods.add(method)
        return json.loads(result.stdout)

    study = {"study": "study"}
    harness.connect_sites("abc")
    assert call_rpc("InviteSite", site="d", ttl="3600s")["invitation"]
    assert (
        call_rpc("CreateStudy", definition=make_study_toml(), needs_approval=True)["state"]
        == "JOINING"
    )
    private_study = make_study_toml(privacy={"epsilon": 8})
    forecast = call_rpc("ForecastNoise", definition=private_study, patients=500)
    assert (forecast["sites"], len(forecast["entries"])) == (4, 1)
    assert call_rpc("PurgeEvidence") == {}
    harness.wait_until_blocked_on("d")
    call_rpc("StartStudy", **study)
    harness.wait_for_grants(1)
    assert call_rpc("PauseStudy", **study)["state"] == "PAUSED"
    assert call_rpc("GetDecision", **study) == call_rpc("ReplayDecision", **study)
    assert call_rpc("GetStageResult", **study)["evaluation"]["sites"][0]["site"] == "a"
    call_rpc("ApproveGrants", **study, stage=1, overrides={"a": 1}, reason="small team")
    call_rpc("ExtendGrant", **study, stage=1, site="a", expire_time="2100-01-01T00:00:00Z")
    assert call_rpc("ListGrants", **study, site="a")["grants"][0]["expire_time"].startswith("2100")
    assert call_rpc("SetBudget", **study, total=30)["budget"]["total"] == 30
    call_rpc("CancelGrant", **study, stage=1, site="a")
    call_rpc("RemoveMember", **study, site="b")
    call_rpc("AddMember", **study, site="b")
    assert call_rpc("ConfirmSite", name="a")["state"] == "ENROLLED"
    assert call_rpc("RevokeSite", name="d")["state"] == "REVOKED"
    harness.fake_sites[0].hold_task("train", stage=2)
    harness.operator.cancel_grant("study", 1, "c")
    call_rpc("ResumeStudy", **study)
    harness.fake_sites[0].wait_for_held_task()
    assert call_rpc("RestartStage", **study)["stage"] == 2
    assert call_rpc("CancelStudy", **study, reason="enough")["state"] == "CANCELLED"

    assert load(base64.b64decode(call_rpc("ExportModel", **study)["data"]))
    assert (
        len(call_rpc("GetStudy", **study)["members"]) == len(call_rpc("ListSites")["accounts"]) == 4
    )
    assert call_rpc("GetStatus")["sites_online"] == 3
    assert "<html" in call_rpc("GetReport", **study)["html"]
    assert call_rpc("OpenDashboard")["urls"]
    (path := harness.state_dir / "vera.json").write_text(
        json.dumps(call_rpc("AddUser", name="v", role=2))
    )
    assert Access.load(path).addresses == (harness.address,)
    assert call_rpc("ConfirmUser", name="v")["state"] == "ENROLLED"
    call_rpc("RevokeUser", name="v")
    assert [user["state"] for user in call_rpc("ListUsers")["accounts"]] == ["ENROLLED", "REVOKED"]
    assert call_rpc("ListAuditEvents")["events"][-1]["action"] == "user.revoke"
    assert called_methods == set(SERVICE.methods_by_name)

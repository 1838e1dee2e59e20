"""Authorization of every RPC for every kind of caller."""

from datetime import timedelta

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from fedmend.access import Access
from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.v1 import operator_pb2, site_pb2
from fedmend.v1.site_pb2 import SiteGrant
from fedmend.wire.credentials import build_auth_metadata, generate_secret, hash_secret
from fedmend.wire.status import UnauthenticatedError
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.fake_sites import open_channel

SITE_METHODS = site_pb2.DESCRIPTOR.services_by_name["SiteService"].methods
OPERATOR_METHODS = operator_pb2.DESCRIPTOR.services_by_name["OperatorService"].methods
AUTHENTICATED_METHODS = [
    method for method in (*SITE_METHODS, *OPERATOR_METHODS) if method.name != "Enroll"
]
VIEWER_METHOD_NAMES = {
    *("GetStatus", "GetStudy", "ListGrants", "GetDecision", "ListSites", "ListAuditEvents"),
    *("OpenDashboard", "GetReport", "GetStageResult"),
}
ACCESS_DENIED_CODES = grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.UNAUTHENTICATED


def call_all_methods(harness, auth_metadata, **fields):
    """Call every authenticated RPC with the `fields` that its request has. Return codes by name."""
    status_codes = {}
    with open_channel(harness.address, Access.load(harness.state_dir).authorities) as channel:
        for method in AUTHENTICATED_METHODS:
            field_names = fields.keys() & method.input_type.fields_by_name.keys()
            request = GetMessageClass(method.input_type)(
                **{name: fields[name] for name in field_names}
            )
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")(
                iter([request.SerializeToString()]), metadata=auth_metadata, timeout=TIMEOUT_SECONDS
            )
            try:
                list(call)
            except grpc.RpcError as error:
                status_codes[method.name] = error.code()
            else:
                status_codes[method.name] = grpc.StatusCode.OK
    return status_codes


def test_each_role_can_call_exactly_its_own_methods(harness):
    (site,) = harness.connect_sites("a")
    methods_by_credential = {
        site.credential: {method.name for method in SITE_METHODS} - {"Enroll"},
        harness.operator.add_user("vera", "viewer").credential: VIEWER_METHOD_NAMES,
        harness.operator.add_user("otto", "operator").credential: {
            method.name for method in OPERATOR_METHODS
        },
    }
    for credential, names in methods_by_credential.items():
        status_codes = call_all_methods(harness, build_auth_metadata(credential))
        assert {
            name for name, code in status_codes.items() if code not in ACCESS_DENIED_CODES
        } == names
        assert {status_codes[name] for name in status_codes.keys() - names} == {
            grpc.StatusCode.PERMISSION_DENIED
        }
        # An empty request must be handled as invalid input, not as an internal error.
        assert not {grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN} & {*status_codes.values()}


def test_invalid_credentials_and_viewers_cannot_change_state(harness):
    _, _, revoked, replaced = harness.run_until_first_grants("abcd")
    harness.operator.revoke_site("c")
    unused_token = harness.invite_site("d", replace=True).invitation.token
    revoked_credential = harness.operator.add_user("otto", "operator").credential
    harness.operator.revoke_user("otto")
    viewer_credential = harness.operator.add_user("vera", "viewer").credential
    stored_hash = hash_secret(Access.load(harness.state_dir).credential)
    write_fields = {
        "study": "study",
        "site": "a",
        "name": "a",
        "stage": 1,
        "total": 99,
        "replace": True,
    }
    state_before = harness.get_stored_state()

    secrets = [
        generate_secret(),
        revoked.credential,
        replaced.credential,
        unused_token,
        revoked_credential,
        stored_hash,
    ]
    for auth_metadata in [
        None,
        (("authorization", viewer_credential),),
        build_auth_metadata(""),
        *map(build_auth_metadata, secrets),
    ]:
        assert {*call_all_methods(harness, auth_metadata, **write_fields).values()} == {
            grpc.StatusCode.UNAUTHENTICATED
        }
    call_all_methods(harness, build_auth_metadata(viewer_credential), **write_fields)
    assert harness.get_stored_state() == state_before


def test_study_is_not_found_for_nonmember_site(sqlite_harness):
    site_a, _, nonmember = sqlite_harness.run_until_first_grants("abc", sites=["a", "b"])
    for make_call in [
        lambda: nonmember.call_rpc("ListOwnScores", study="study"),
        lambda: nonmember.call_rpc("Withdraw", study="study"),
        lambda: nonmember.report_grant(site_a.wait_for_grant()),
    ]:
        with pytest.raises(NotFoundError, match="no study is named 'study'"):
            make_call()
    nonmember.send_message(join=site_pb2.Join(study="study"))
    assert nonmember.wait_for_rejection() == "no study is named 'study'"
    assert nonmember.notices == {}
    assert nonmember.tasks == []
    assert site_a.wait_for_grant().state == SiteGrant.OFFERED


def test_invitation_is_single_use(harness):
    site = harness.invite_site("a")
    assert site.enroll().site == site.enroll().site == "a"
    first_credential, site.credential = site.credential, generate_secret()

    with pytest.raises(UnauthenticatedError, match="has been used"):
        site.enroll()
    site.credential = first_credential
    assert site.call_rpc("GetMembership").site == "a"


def test_expired_replaced_or_revoked_invitation_is_rejected(harness, advance_clock):
    expired = harness.invite_site("a", ttl=timedelta(hours=1))
    replaced = harness.invite_site("b")
    revoked = harness.invite_site("c")
    valid = harness.invite_site("b")
    harness.operator.revoke_site("c")
    advance_clock(hours=2)

    for site, message in [(expired, "has expired"), (replaced, "replaced"), (revoked, "revoked")]:
        with pytest.raises(UnauthenticatedError, match=message):
            site.enroll()
    valid.enroll()
    states = [operator_pb2.Account.State.Name(site.state) for site in harness.operator.sites()]
    assert states == ["EXPIRED", "ENROLLED", "REVOKED"]


def test_reusing_another_sites_credential_raises_invalid_error(sqlite_harness):
    site_a, site_b = sqlite_harness.connect_sites("ab")
    invited_site = sqlite_harness.invite_site("c")
    invited_site.credential = site_a.credential

    with pytest.raises(InvalidError, match="in use"):
        invited_site.enroll()
    with pytest.raises(InvalidError, match="in use"):
        site_b.call_rpc("RotateCredential", credential_digest=hash_secret(site_a.credential))
    assert site_a.call_rpc("GetMembership").site == "a"


def test_invalid_or_duplicate_account_name_is_rejected(harness):
    harness.connect_sites("a")
    for name in ("", "../a", "a b", "a\n", "-a", "a" * 64, "(coordinator)", "é", "a\0"):
        with pytest.raises(InvalidError, match="is not a name"):
            harness.operator.invite(name)
    for make_call, message in [
        (lambda: harness.operator.invite("a"), "already has a credential"),
        (lambda: harness.operator.invite("A", replace=True), "taken by the site a"),
        (lambda: harness.operator.invite("local", replace=True), "taken by the operator local"),
        (lambda: harness.operator.add_user("a", "operator", replace=True), "taken by the site a"),
    ]:
        with pytest.raises(ConflictError, match=message):
            make_call()

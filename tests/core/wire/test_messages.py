import subprocess
import sys
import textwrap
from contextlib import suppress
from datetime import UTC, datetime

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor

from fedmend.errors import ConflictError, InvalidError, LimitError
from fedmend.study.ledger import Grant, GrantState, LabelTally, Tally
from fedmend.v1.site_pb2 import DESCRIPTOR, SiteGrant
from fedmend.wire.grants import decode_grant, encode_grant
from fedmend.wire.invitation import Invitation
from fedmend.wire.status import get_status_code

SERVICE = DESCRIPTOR.services_by_name["SiteService"]
INVITATION = Invitation(("a.example:443", "[::1]:7"), "-----BEGIN CERTIFICATE-----", "secret")


def test_invitation_tolerates_line_wrapping_but_not_corruption():
    text = INVITATION.encode()
    assert Invitation.decode(f'"{textwrap.fill(text, 30)}"\r\n') == INVITATION
    assert "secret" not in repr(INVITATION)
    for index in range(len(text) - 1):
        corrupted = text[:index] + ("A" if text[index] != "A" else "B") + text[index + 1 :]
        with pytest.raises(InvalidError):
            Invitation.decode(text[:index])
        with suppress(InvalidError):  # A change in the padding bits has no effect.
            assert Invitation.decode(corrupted) == INVITATION


@pytest.mark.parametrize("address", ["host", "host:0", "host:65536", "unix:/run/x", "::1:7", ""])
def test_malformed_address_raises_invalid_error(address):
    with pytest.raises(InvalidError, match="HOST:PORT"):
        Invitation((address,), "", "secret")


def test_grant_round_trips_and_invalid_message_raises_error():
    deadline = datetime(2030, 1, 2, tzinfo=UTC)
    grant = Grant(2, "north", 9, 5, "why", GrantState.EXPIRED, 7, Tally(0), deadline)
    assert decode_grant(encode_grant(grant), "north") == grant
    tally = Tally(
        9, by_label=(LabelTally(0, 12, 4, 6, 1), LabelTally(2, 8, 5)), noisy_counts=(-0.5, 7.25)
    )
    grant = Grant(2, "north", 25, 6, "why", GrantState.COMPLETED, 25, tally, None, (6, 0, 8), 5)
    assert decode_grant(encode_grant(grant), "north") == grant
    for message in (SiteGrant(), SiteGrant(state="OFFERED", expire_time={"seconds": 1 << 60})):
        with pytest.raises(InvalidError):
            decode_grant(message, "north")


def test_error_maps_to_status_get_status_code_nearest_class():
    class StaleError(ConflictError): ...

    assert get_status_code(StaleError()) == grpc.StatusCode.FAILED_PRECONDITION
    assert get_status_code(LimitError()) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert get_status_code(KeyError()) == grpc.StatusCode.INTERNAL


def test_site_messages_have_only_expected_string_fields():
    def iterate_string_fields(message):
        for field in message.fields:
            if field.type == FieldDescriptor.TYPE_STRING:
                yield field.name
            elif field.message_type:
                yield from iterate_string_fields(field.message_type)

    field_names = {
        name for method in SERVICE.methods for name in iterate_string_fields(method.input_type)
    }
    # `reason` is written by the coordinator; a site leaves it empty when it reports a grant.
    assert field_names == {"token", "credential_digest", "study", "name", "dtype", "reason"}


def test_committed_stubs_match_protos(pytestconfig):
    script = pytestconfig.rootpath / "protos" / "generate.py"
    assert subprocess.run([sys.executable, script, "--check"]).returncode == 0

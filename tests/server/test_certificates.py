"""TLS: the built-in authority, an external authority's certificate, and client certificates."""

import shutil
import socket
import ssl
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography import x509

from fedmend.access import Access
from fedmend.client import Operator
from fedmend.errors import InvalidError
from fedmend.v1.operator_pb2 import GetStatusRequest
from fedmend.v1.operator_pb2_grpc import OperatorServiceStub
from fedmend.wire.credentials import build_auth_metadata
from fedmend.wire.invitation import Invitation, split_address
from fedmend.wire.status import UnavailableError
from fedmend_server.identity.authority import CertificateAuthority
from tests.support.certificates import write_client_certificate
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.polling import wait_until

LONG_HOSTNAME = f"{'coordinator-' * 4}one.{'consortium-' * 4}two.example.org"


def fetch_certificate(harness, host="127.0.0.1"):
    """Return the certificate served to a new connection, verified by OpenSSL for `host`."""
    context = ssl.create_default_context(cadata=Access.load(harness.state_dir).authorities)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    tcp_socket = socket.create_connection(split_address(harness.address))
    with tcp_socket, context.wrap_socket(tcp_socket, server_hostname=host) as tls_socket:
        return x509.load_der_x509_certificate(tls_socket.getpeercert(binary_form=True))


class ExternalAuthority:
    """A certificate authority in `directory`. `files` holds the TLS settings that it provides."""

    def __init__(self, directory):
        directory.mkdir()
        self.authority = CertificateAuthority(directory / "authority.key")
        self.files = {name: directory / name for name in ("tls_key", "tls_cert", "tls_ca")}
        self.files["tls_ca"].write_text(self.authority.pem)
        self.issue_certificate()

    def issue_certificate(self, *hosts):
        """Overwrite the key and certificate files with a new pair, and return the certificate."""
        key, chain = self.authority.issue_certificate(hosts or ["127.0.0.1"])
        self.files["tls_key"].write_bytes(key)
        self.files["tls_cert"].write_bytes(chain)
        return x509.load_pem_x509_certificate(chain)


@pytest.fixture
def external_authority(tmp_path):
    return ExternalAuthority(tmp_path / "authority")


def test_generated_certificate_covers_every_address_and_is_backdated(make_harness):
    addresses = (f"{LONG_HOSTNAME}:443", "192.0.2.7:7700", "[2001:db8::1]:7700")
    harness = make_harness(addresses=addresses).start()

    for host in (LONG_HOSTNAME, "192.0.2.7", "2001:db8::1", "localhost"):
        assert fetch_certificate(harness, host).not_valid_before_utc < datetime.now(
            UTC
        ) - timedelta(days=1)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        fetch_certificate(harness, "other.example.org")
    assert Invitation.decode(harness.operator.invite("a")).addresses == addresses
    assert not harness.operator.status().warnings


def test_plaintext_connection_fails(sqlite_harness):
    auth_metadata = build_auth_metadata(Access.load(sqlite_harness.state_dir).credential)
    channel = grpc.insecure_channel(sqlite_harness.address, [("grpc.enable_http_proxy", 0)])
    with channel, pytest.raises(grpc.RpcError) as error_info:
        OperatorServiceStub(channel).GetStatus(GetStatusRequest(), TIMEOUT_SECONDS, auth_metadata)
    assert error_info.value.code() is grpc.StatusCode.UNAVAILABLE


def test_generated_certificate_renews_without_closing_streams(make_harness, advance_clock):
    advance_clock(days=-50)
    harness = make_harness().start()
    sites = harness.run_until_first_grants(deadlines={"review": "100d"})
    old_certificate = fetch_certificate(harness)

    advance_clock(days=50)
    wait_until(
        lambda: fetch_certificate(harness).not_valid_after_utc > old_certificate.not_valid_after_utc
    )
    assert [site.stream_error for site in sites] == [None, None]
    harness.complete_study([site.open_stream() for site in sites])


def test_expiring_external_certificate_warns_and_reloads_without_restart(
    make_harness, external_authority, advance_clock
):
    advance_clock(days=-70)
    external_authority.issue_certificate()
    advance_clock(days=70)
    harness = make_harness(**external_authority.files).start()
    sites = harness.run_until_first_grants()
    (warning,) = harness.operator.status().warnings
    assert f"expires on {fetch_certificate(harness).not_valid_after_utc:%Y-%m-%d}" in warning

    new_certificate = external_authority.issue_certificate()
    wait_until(lambda: not harness.operator.status().warnings)
    assert fetch_certificate(harness) == new_certificate
    harness.complete_study(sites)


def test_mismatched_key_warns_and_keeps_the_previous_certificate(make_harness, external_authority):
    harness = make_harness(**external_authority.files).start()
    certificate = fetch_certificate(harness)
    external_authority.files["tls_key"].write_bytes(
        external_authority.authority.issue_certificate(["127.0.0.1"])[0]
    )

    wait_until(lambda: "is not the key of" in str(harness.operator.status().warnings))
    assert fetch_certificate(harness) == certificate


def test_address_not_covered_by_certificate_warns_with_both_names(make_harness, external_authority):
    external_authority.issue_certificate("*.example.org", "example.net")
    addresses = ("Fl.example.org:443", "a.b.example.org:443")
    harness = make_harness(addresses=addresses, **external_authority.files).start()

    def list_warnings(coordinator):
        return coordinator.certificates.list_warnings(coordinator.addresses)

    assert harness.call_on_loop(list_warnings) == [
        "sites dial a.b.example.org:443, but the certificate is for *.example.org, example.net; "
        "see --address"
    ]


def test_new_authority_reaches_sites_before_it_is_used(make_harness, external_authority, tmp_path):
    harness = make_harness(**external_authority.files).start()
    (site,) = harness.connect_sites("a")
    successor = ExternalAuthority(tmp_path / "successor")
    both_authorities = external_authority.authority.pem + successor.authority.pem
    external_authority.files["tls_ca"].write_text(both_authorities)
    wait_until(lambda: site.memberships and site.memberships[-1].authorities == both_authorities)

    external_authority.authority = successor.authority
    new_certificate = external_authority.issue_certificate()
    wait_until(
        lambda: (
            Access.load(harness.state_dir).authorities == both_authorities
            and fetch_certificate(harness) == new_certificate
        )
    )


def test_built_in_authority_can_be_replaced_during_a_study(sqlite_harness, make_harness):
    sites, other_harness = sqlite_harness.run_until_first_grants(), make_harness("spare").start()
    old_pem, new_pem = (
        Access.load(harness.state_dir).authorities for harness in (sqlite_harness, other_harness)
    )
    sqlite_harness.settings["tls_ca"] = other_harness.state_dir / "ca.pem"
    sqlite_harness.restart()
    for site in sites:
        site.open_stream().wait_for_notice()
        site.invitation = replace(site.invitation, authorities=site.memberships[-1].authorities)

    shutil.copy(other_harness.state_dir / "authority.key", sqlite_harness.state_dir)
    del sqlite_harness.settings["tls_ca"]
    sqlite_harness.restart().complete_study([site.open_stream() for site in sites])
    assert sites[0].memberships[-1].authorities == new_pem != old_pem


def test_private_key_in_authority_file_is_not_in_invitations(make_harness, external_authority):
    path_with_key = external_authority.files["tls_ca"].with_name("authority.key")
    harness = make_harness(**external_authority.files | {"tls_ca": path_with_key}).start()
    assert (
        Invitation.decode(harness.operator.invite("a")).authorities
        == external_authority.authority.pem
    )


@pytest.mark.parametrize("standby", [False, True])
@pytest.mark.parametrize(
    ("name", "message"),
    [("tls_key", "no PEM private key"), ("tls_cert", "no PEM cert"), ("tls_ca", "no PEM cert")],
)
def test_invalid_pem_file_raises_invalid_error_at_startup(
    sqlite_harness, make_harness, external_authority, standby, name, message
):
    external_authority.files[name].write_text("not PEM")
    with pytest.raises(InvalidError, match=message):
        make_harness(standby=standby, **external_authority.files).start()


def test_client_ca_rejects_missing_and_unknown_client_certificates(make_harness, tmp_path):
    trusted, untrusted = (
        write_client_certificate(tmp_path / name) for name in ("known", "unknown")
    )
    harness = make_harness(client_ca=trusted).start()

    with Operator(harness.state_dir, certificate=trusted) as operator:
        assert operator.status().sites == 0
    for certificate in (None, untrusted):
        rejected_operator = Operator(harness.state_dir, certificate=certificate)
        with rejected_operator, pytest.raises(UnavailableError):
            rejected_operator.status()

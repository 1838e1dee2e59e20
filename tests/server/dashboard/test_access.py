"""Authentication and authorization of the dashboard."""

import hashlib
import socket
import ssl

import httpx
import pytest

from fedmend.client import Operator
from fedmend.errors import ConflictError
from fedmend_server.dashboard import get_default_address
from fedmend_server.dashboard.app import PAGES
from fedmend_server.dashboard.server import get_link_hosts
from fedmend_server.dashboard.sessions import MAX_TOKENS_PER_ACCOUNT
from tests.support.certificates import write_client_certificate
from tests.support.polling import wait_until

PATHS = [path.format(study_name="study", site="a", stage=1) for path in (*PAGES, "/metrics")]


def create_sign_in_url(operator):
    return operator.dashboard().urls[0]


def test_every_page_allows_only_operators_and_viewers(dashboard_harness, make_client):
    (site, _), operator = dashboard_harness.run_until_first_grants(), dashboard_harness.operator
    revoked_credential = operator.add_user("revoked", "operator").credential
    operator.revoke_user("revoked")
    expected_statuses = {
        operator.add_user("operator", "operator").credential: 200,
        operator.add_user("viewer", "viewer").credential: 200,
        site.credential: 403,
        dashboard_harness.invite_site("invited").invitation.token: 401,
        create_sign_in_url(operator).partition("=")[2]: 401,
        revoked_credential: 401,
        None: 401,
    }
    stored_before = dashboard_harness.get_stored_state()
    for credential, expected_status in expected_statuses.items():
        client = make_client(credential)
        for path in PATHS:
            response = client.get(path)
            assert response.status_code == expected_status, path
            assert "default-src 'none'" in response.headers["content-security-policy"]
            assert response.headers["cache-control"] == "no-store"
            assert expected_status == 200 or "uniform" not in response.text
            assert client.post(path).status_code == 405
    assert dashboard_harness.get_stored_state() == stored_before


def test_unauthenticated_response_does_not_reveal_study_names(dashboard_harness, make_client):
    dashboard_harness.create_study()
    client = make_client()
    assert client.get("/studies/study").text == client.get("/studies/other").text
    health = client.get("/healthz")
    assert (health.status_code, health.text) == (200, "")


def test_sign_in_link_works_for_one_client_only(dashboard_harness, make_client):
    first_client, second_client = make_client(), make_client()
    url = create_sign_in_url(dashboard_harness.operator)
    cookie = first_client.get(url).headers["set-cookie"]
    for attribute in ("__Host-", "HttpOnly", "Secure", "SameSite=lax"):
        assert attribute in cookie
    assert "local, operator" in first_client.get("/").text
    assert first_client.get(url).status_code == 303
    assert "has been used" in second_client.get(url).text
    assert second_client.get("/").status_code == 401


def test_sign_in_codes_and_sessions_expire_after_ttl(dashboard_harness, make_client, advance_clock):
    client, unused_url = make_client(), create_sign_in_url(dashboard_harness.operator)
    client.get(create_sign_in_url(dashboard_harness.operator))
    advance_clock(minutes=11)
    assert (make_client().get(unused_url).status_code, client.get("/").status_code) == (401, 200)
    advance_clock(hours=12)
    assert client.get("/").status_code == 401


@pytest.mark.parametrize("action", ["revoke", "replace", "sign out"])
def test_revocation_replacement_or_sign_out_ends_session(
    dashboard_harness, make_client, tmp_path, action
):
    dashboard_harness.operator.add_user("viewer", "viewer").save(tmp_path / "viewer.json")
    with Operator(tmp_path / "viewer.json") as viewer:
        (client := make_client()).get(create_sign_in_url(viewer))
    assert "viewer, viewer" in client.get("/").text
    {
        "revoke": lambda: dashboard_harness.operator.revoke_user("viewer"),
        "replace": lambda: dashboard_harness.operator.add_user("viewer", "viewer", replace=True),
        "sign out": lambda: client.post("/sign-out"),
    }[action]()
    response = client.get("/")
    assert response.status_code == 401
    causes = {"revoke": "been revoked", "replace": "been replaced", "sign out": "not signed in"}
    assert causes[action] in response.text
    assert ("fedmend dashboard" in response.text) == (action != "revoke")


def test_sign_in_code_above_per_account_limit_evicts_oldest(dashboard_harness, make_client):
    oldest_url, second_oldest_url, *_ = (
        create_sign_in_url(dashboard_harness.operator) for _ in range(MAX_TOKENS_PER_ACCOUNT + 1)
    )
    assert make_client().get(oldest_url).status_code == 401
    assert make_client().get(second_oldest_url).status_code == 303


def test_renewed_certificate_is_served_without_restart(dashboard_harness, advance_clock):
    def fetch_fingerprint():
        port = httpx.URL(create_sign_in_url(dashboard_harness.operator)).port
        pem = ssl.get_server_certificate(("127.0.0.1", port))
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem)).hexdigest()

    initial_fingerprint = fetch_fingerprint()
    assert initial_fingerprint == dashboard_harness.operator.dashboard().fingerprint
    advance_clock(days=60)
    wait_until(
        lambda: dashboard_harness.operator.dashboard().fingerprint != initial_fingerprint,
        timeout_seconds=120,
    )
    assert fetch_fingerprint() == dashboard_harness.operator.dashboard().fingerprint


def test_client_ca_setting_requires_client_certificate(make_harness, tmp_path):
    trusted = write_client_certificate(tmp_path / "trusted")
    untrusted = write_client_certificate(tmp_path / "untrusted")
    harness = make_harness(dashboard="127.0.0.1:0", client_ca=trusted).start()
    with Operator(harness.state_dir, certificate=trusted) as operator:
        url = create_sign_in_url(operator)

    def fetch_status_code(certificate):
        ssl_context = ssl.create_default_context(cafile=harness.state_dir / "ca.pem")
        if certificate:
            ssl_context.load_cert_chain(certificate)
        return httpx.get(url, verify=ssl_context, trust_env=False, timeout=120).status_code

    for certificate in (None, untrusted):
        with pytest.raises(httpx.TransportError):
            fetch_status_code(certificate)
    assert fetch_status_code(trusted) == 303


def test_disabled_dashboard_or_port_in_use_raises_conflict_error(sqlite_harness, make_harness):
    with pytest.raises(ConflictError, match="the dashboard is off"):
        sqlite_harness.operator.dashboard()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(ConflictError, match=f"cannot listen on {address}"):
            make_harness("other", dashboard=address).start()


def test_default_address_is_loopback():
    assert get_default_address("0.0.0.0:7700") == "127.0.0.1:7780"
    assert get_default_address("[::1]:17700") == "127.0.0.1:0"


@pytest.mark.parametrize(
    ("dashboard_address", "listen_address", "expected_hosts"),
    [
        ("127.0.0.1:7780", "127.0.0.1:7700", ["127.0.0.1"]),
        ("127.0.0.1:7780", "0.0.0.0:7700", ["127.0.0.1"]),
        ("0.0.0.0:7780", "0.0.0.0:7700", ["one.example", "two.example"]),
        ("192.0.2.1:7780", "192.0.2.1:7700", ["one.example", "two.example"]),
        ("[2001:db8::1]:7780", "192.0.2.1:7700", ["[2001:db8::1]"]),
    ],
)
def test_link_hosts_are_reachable_from_browser(dashboard_address, listen_address, expected_hosts):
    advertised = ["one.example:7700", "one.example:443", "two.example:7700"]
    assert get_link_hosts(dashboard_address, listen_address, advertised) == expected_hosts

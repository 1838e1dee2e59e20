"""Network failures between a site and the coordinator, and how `check` diagnoses each."""

import asyncio
import base64
import json
import socket
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
from typer.testing import CliRunner

from fedmend.errors import InvalidError
from fedmend.wire.status import UnavailableError
from fedmend_agent.commands.app import app
from fedmend_agent.connection.connection_check import check_connection
from fedmend_agent.connection.diagnosis import diagnose_route
from fedmend_agent.connection.route import Route
from tests.support.hospital import make_table_lines, make_table_study
from tests.support.mock_coordinator import MockAuthority

pytestmark = pytest.mark.anyio
SPEC = make_table_study()
LONG_NAME = "coordinator.of-a-consortium-with-a-very-long-name-indeed.research.hospital.invalid"


@pytest.fixture
def closed_port():
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]


@asynccontextmanager
async def run_tcp_server(handler, **options):
    server = await asyncio.start_server(handler, "127.0.0.1", 0, **options)
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    server.close()


def run_proxy(coordinator, requests, login=None):
    """Run a proxy that tunnels every CONNECT to `coordinator` and appends it to `requests`."""

    async def copy_stream(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def handle_connection(reader, writer):
        requests.append(request := await reader.readuntil(b"\r\n\r\n"))
        if login and base64.b64encode(login) not in request:
            writer.write(b"HTTP/1.0 407 Proxy Authentication Required\r\n\r\n")
            return writer.close()
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        upstream_reader, upstream_writer = await asyncio.open_connection(
            "127.0.0.1", coordinator.port
        )
        return await asyncio.gather(
            copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer)
        )

    return run_tcp_server(handle_connection)


async def get_enrolment_error(agent_harness, *addresses):
    with pytest.raises(UnavailableError) as error_info:
        await agent_harness.enroll_site(*addresses)
    return str(error_info.value)


async def run_check(*arguments):
    result = await asyncio.to_thread(CliRunner().invoke, app, ["check", *map(str, arguments)])
    return result.exit_code, result.stdout


async def test_check_passes_with_standby_down_and_fails_after_revocation(
    agent_harness, closed_port
):
    standby = f"127.0.0.1:{closed_port}"
    await agent_harness.enroll_site(standby, agent_harness.coordinator.address)
    exit_code, output = await run_check("--json", "--home", agent_harness.site_directory.path)
    standby_results, primary_results = json.loads(output)["connection"].values()
    assert exit_code == 0
    assert [result["layer"] for result in primary_results] == [
        "dns",
        "tcp",
        "tls",
        "alpn",
        "credential",
        "link",
    ]
    assert not any(result["remedy"] for result in primary_results)
    assert "firewall" in standby_results[-1]["remedy"]

    agent_harness.coordinator.credential_digest = "revoked"
    exit_code, output = await run_check("--home", agent_harness.site_directory.path)
    assert exit_code == 1
    assert "revoked; ask the operator for a new invitation" in output


async def test_offline_data_check_reports_all_problems(agent_harness, tmp_path):
    (file := tmp_path / "study.toml").write_text(SPEC.to_toml())
    command = "--study", file, agent_harness.data_path, "--json", "--home", tmp_path / "none"
    exit_code, output = await run_check(*command)
    report = json.loads(output)
    assert (exit_code, report["rows"], sum(report["classes"].values())) == (0, 60, 60)
    assert report["digest"] == agent_harness.site_directory.load_dataset(SPEC).digest
    agent_harness.write_data([*make_table_lines(), "p0,1,1,1,no", "p61,1,1,1,maybe"])
    exit_code, output = await run_check(*command)
    assert (exit_code, len(json.loads(output)["problems"])) == (1, 2)
    assert not (tmp_path / "none").exists()


async def test_check_fails_for_study_not_in_policy(agent_harness, tmp_path):
    (file := tmp_path / "study.toml").write_text(SPEC.to_toml())
    await agent_harness.enroll_site()
    agent_harness.write_config("[policy]\nstudies = []")
    exit_code, output = await run_check(
        "--study", file, "--home", agent_harness.site_directory.path
    )
    assert exit_code == 1
    assert "`policy.studies` does not list 'heart'" in output


async def test_unresolvable_host_fails_at_dns_layer(monkeypatch):
    def raise_resolution_error(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", raise_resolution_error)
    (result,) = diagnose_route(Route(f"{LONG_NAME}:443", ""))
    assert (result.layer, result.detail) == ("dns", f"{LONG_NAME} does not resolve")


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "HTTPS_PROXY"])
async def test_unreachable_proxy_is_reported_without_password_and_can_be_disabled(
    agent_harness, monkeypatch, closed_port, variable
):
    monkeypatch.setenv(variable, f"http://ann:hunter2@127.0.0.1:{closed_port}")
    message = await get_enrolment_error(agent_harness)
    assert f"the proxy 127.0.0.1:{closed_port}" in message
    assert "hunter2" not in message
    with monkeypatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        await agent_harness.enroll_site()
    agent_harness.write_config('[network]\nproxy = ""')
    assert await agent_harness.join_study(SPEC) is True


async def test_study_runs_through_authenticating_proxy_to_long_host_name(
    agent_harness, monkeypatch
):
    coordinator, requests = agent_harness.coordinator, []
    await coordinator.stop()
    await coordinator.start(LONG_NAME)
    async with run_proxy(coordinator, requests, b"ann:p@ss") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        assert "407" in await get_enrolment_error(agent_harness, f"{LONG_NAME}:443")
        monkeypatch.setenv("HTTPS_PROXY", f"http://ann:p%40ss@{proxy}")
        assert await agent_harness.join_study(SPEC) is True
        assert "weights" in await agent_harness.run_task(SPEC, "train")
        (results,) = (await check_connection(agent_harness.site_directory)).values()
        await agent_harness.stop()
    assert [result.layer for result in results if not result.remedy][1::3] == [
        "proxy",
        "credential",
    ]
    assert all(request.startswith(f"CONNECT {LONG_NAME}:443".encode()) for request in requests)


async def test_socks_proxy_raises_invalid_error_naming_setting(agent_harness):
    agent_harness.write_config('[network]\nproxy = "socks5://127.0.0.1:1"')
    with pytest.raises(InvalidError, match=r"network\.proxy"):
        await agent_harness.enroll_site()


@pytest.mark.parametrize("is_trusted", [True, False])
async def test_tls_inspection_error_suggests_exemption(agent_harness, tmp_path, is_trusted):
    authority = agent_harness.coordinator.authority if is_trusted else MockAuthority()
    (pem := tmp_path / "inspector.pem").write_bytes(
        b"".join(authority.issue_certificate("127.0.0.1"))
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    async with run_tcp_server(lambda _, writer: writer.close(), ssl=context) as address:
        message = await get_enrolment_error(agent_harness, address)
    assert ("HTTP/2" if is_trusted else "is refused") in message
    assert "ask IT to exempt 127.0.0.1 from TLS inspection" in message


async def test_certificate_name_mismatch_error_shows_both_names(agent_harness):
    await agent_harness.coordinator.stop()
    await agent_harness.coordinator.start(LONG_NAME, "127.0.0.9")
    assert f"is for {LONG_NAME}, 127.0.0.9, not for 127.0.0.1" in await get_enrolment_error(
        agent_harness
    )


async def test_expired_certificate_error_suggests_checking_clock(agent_harness):
    await agent_harness.coordinator.stop()
    await agent_harness.coordinator.start(days=-1)
    assert "has expired; check this machine's clock" in await get_enrolment_error(agent_harness)


async def test_mutual_tls_succeeds_only_with_trusted_client_certificate(agent_harness):
    client_authority, directory = MockAuthority(), agent_harness.site_directory.path
    await agent_harness.coordinator.stop()
    await agent_harness.coordinator.start(client_authority=client_authority.pem)
    assert "set `network.certificate`" in await get_enrolment_error(agent_harness)
    agent_harness.write_config('[network]\ncertificate = "site.pem"\nkey = "site.key"')
    for authority in (MockAuthority(), client_authority):
        key, certificate = authority.issue_certificate("north.invalid")
        (directory / "site.key").write_bytes(key)
        (directory / "site.pem").write_bytes(certificate)
        if authority is not client_authority:
            assert "rejected the client certificate" in await get_enrolment_error(agent_harness)
    assert await agent_harness.join_study(SPEC) is True


@pytest.mark.parametrize(
    ("settings", "changes", "expected_text"),
    [
        ("[policy]\nmin_rows = 55", {}, "policy.min_rows"),
        ("[policy]\nmax_weights = 3", {}, "policy.max_weights"),
        ("", {"model": {"kind": "custom", "name": "ours"}}, "'ours' is not set up"),
    ],
)
async def test_check_fails_for_study_that_agent_would_refuse(
    agent_harness, tmp_path, settings, changes, expected_text
):
    await agent_harness.enroll_site()
    agent_harness.write_config(settings)
    (file := tmp_path / "study.toml").write_text(make_table_study(**changes).to_toml())
    exit_code, output = await run_check(
        "--study", file, "--home", agent_harness.site_directory.path
    )
    assert exit_code == 1
    assert expected_text in output

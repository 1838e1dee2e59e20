import asyncio
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from fedmend.errors import ConflictError, InvalidError
from fedmend.wire.credentials import hash_secret
from fedmend.wire.status import UnauthenticatedError, UnavailableError
from fedmend_agent import agent
from fedmend_agent.commands.app import app
from fedmend_agent.connection.coordinator_client import connect_to_coordinator
from fedmend_agent.connection.enrolment import enroll_site
from fedmend_agent.connection.identity import SiteIdentity
from tests.support.hospital import make_table_study
from tests.support.polling import wait_until_async

pytestmark = pytest.mark.anyio
SPEC = make_table_study()


def load_credentials(agent_harness):
    return SiteIdentity.load(agent_harness.site_directory.identity_file).credentials


async def rotate_credential(agent_harness):
    async with connect_to_coordinator(agent_harness.site_directory) as client:
        await client.rotate_credential()


@pytest.mark.parametrize("form", ["argument", "file", "standard input"])
async def test_enrolment_stores_private_credential_and_sends_only_its_digest(agent_harness, form):
    text, file = (
        agent_harness.coordinator.make_invitation().encode(),
        agent_harness.data_path.with_name("invitation"),
    )
    file.write_text(f"{text[:70]}\r\n{text[70:]}\n")
    argument = {"argument": text, "file": str(file), "standard input": "-"}[form]
    command = [
        "enroll",
        argument,
        "--data",
        str(agent_harness.data_path),
        "--home",
        str(agent_harness.site_directory.path),
    ]
    for _ in range(2):
        result = await asyncio.to_thread(CliRunner().invoke, app, command, text)
        assert "Enrolled as north" in result.stdout
    (credential,) = load_credentials(agent_harness)
    assert agent_harness.coordinator.credential_digest == hash_secret(credential)
    assert credential not in str(agent_harness.coordinator.received_messages)
    assert agent_harness.site_directory.identity_file.stat().st_mode & 0o077 == 0


async def test_enrolment_with_lost_response_succeeds_on_retry(agent_harness, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SiteIdentity, "with_membership", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await agent_harness.enroll_site()
    assert agent_harness.coordinator.credential_digest
    assert await agent_harness.enroll_site() == "north"


async def test_second_invitation_requires_replace_and_rejected_one_keeps_credentials(agent_harness):
    await agent_harness.enroll_site()
    before = load_credentials(agent_harness)
    agent_harness.coordinator.token = "second"
    with pytest.raises(ConflictError, match="--replace"):
        await agent_harness.enroll_site()
    with pytest.raises(UnauthenticatedError, match="used"):
        await enroll_site(
            agent_harness.site_directory, agent_harness.coordinator.make_invitation(), replace=True
        )
    assert load_credentials(agent_harness) == before
    agent_harness.coordinator.credential_digest = None
    await enroll_site(
        agent_harness.site_directory, agent_harness.coordinator.make_invitation(), replace=True
    )
    assert load_credentials(agent_harness) != before


async def test_running_agent_reports_grant_after_rotation(agent_harness):
    await agent_harness.join_study(SPEC)
    before = agent_harness.coordinator.credential_digest
    await rotate_credential(agent_harness)
    assert agent_harness.coordinator.credential_digest != before
    await agent_harness.complete_grant(SPEC)
    assert agent_harness.coordinator.stream_count == 1


async def test_site_authenticates_after_failed_rotations_and_restore(agent_harness):
    await agent_harness.enroll_site()
    first = agent_harness.coordinator.credential_digest
    async with connect_to_coordinator(agent_harness.site_directory) as client:
        await agent_harness.coordinator.stop()
        for _ in range(6):
            with pytest.raises(UnavailableError):
                await client.rotate_credential()
    await agent_harness.coordinator.start()
    await rotate_credential(agent_harness)
    agent_harness.coordinator.credential_digest = first
    assert await agent_harness.join_study(SPEC) is True
    newest_digest = hash_secret(load_credentials(agent_harness)[0])
    assert agent_harness.coordinator.credential_digest == newest_digest != first


async def test_credential_near_expiry_is_rotated_automatically(agent_harness, monkeypatch):
    monkeypatch.setattr(agent, "_ROTATION_CHECK_SECONDS", 0.01)
    await agent_harness.enroll_site()
    before, agent_harness.coordinator.credential_expiry = (
        agent_harness.coordinator.credential_digest,
        datetime.now(UTC),
    )
    agent_harness.start()
    await wait_until_async(lambda: agent_harness.coordinator.credential_digest != before)
    assert agent_harness.coordinator.credential_digest == hash_secret(
        load_credentials(agent_harness)[0]
    )


async def test_corrupt_identity_error_omits_credential(agent_harness):
    await agent_harness.enroll_site()
    (secret,), path = load_credentials(agent_harness), agent_harness.site_directory.identity_file
    path.write_text(path.read_text()[:-9])
    with pytest.raises(InvalidError, match="damaged") as error_info:
        SiteIdentity.load(path)
    assert secret not in str(error_info.value)

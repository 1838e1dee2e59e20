"""Rotation, expiry and revocation of credentials while a study runs."""

import stat
from dataclasses import replace
from datetime import timedelta

import pytest

from fedmend.access import Access
from fedmend.errors import ConflictError
from fedmend.wire.credentials import generate_secret, hash_secret
from fedmend.wire.status import UnauthenticatedError
from fedmend_server import clock
from fedmend_server.domain import accounts
from fedmend_server.store.accounts import save_account
from tests.support.polling import wait_until


def test_rotation_invalidates_old_credential_and_keeps_stream_open(harness):
    site_a, site_b = harness.run_until_first_grants()
    new_credential = generate_secret()
    site_a.call_rpc("RotateCredential", credential_digest=hash_secret(new_credential))

    with pytest.raises(UnauthenticatedError):
        site_a.call_rpc("GetMembership")
    site_a.credential = new_credential
    harness.complete_study([site_a, site_b])
    assert len(site_a.memberships) == 1


def test_credential_warns_before_expiry_and_fails_after(
    sqlite_harness, advance_clock, monkeypatch, caplog
):
    monkeypatch.setattr(accounts, "SITE_CREDENTIAL_LIFETIME", timedelta(days=35))
    site_a, site_b = sqlite_harness.connect_sites("ab")
    assert not sqlite_harness.operator.status().warnings

    advance_clock(days=10)
    site_b.call_rpc(
        "RotateCredential", credential_digest=hash_secret(new_credential := generate_secret())
    )
    site_b.credential = new_credential
    (warning,) = sqlite_harness.operator.status().warnings
    assert warning.endswith("their agents run: a")
    wait_until(
        lambda: any(
            getattr(record, "fields", {}) == {"cause": warning} for record in caplog.records
        )
    )

    advance_clock(days=26)
    with pytest.raises(UnauthenticatedError, match="a's credential expired"):
        site_a.call_rpc("GetMembership")
    assert site_b.call_rpc("GetMembership").site == "b"


def test_revocation_closes_stream_and_cancels_grant(harness):
    site_a, site_b, site_c = harness.run_until_first_grants("abc")
    harness.operator.revoke_site("c", "laptop lost")

    assert isinstance(wait_until(lambda: site_c.stream_error), UnauthenticatedError)
    assert str(site_c.stream_error) == "c has been revoked"
    assert harness.get_ledger()[1, "c"] == ("cancelled", 4, 0)
    harness.restart()
    site_c.open_stream()
    assert str(wait_until(lambda: site_c.stream_error)) == "c has been revoked"
    harness.complete_study([site_a.open_stream(), site_b.open_stream()])


@pytest.mark.parametrize("should_restart", [False, True])
def test_interrupted_revocation_is_completed(harness, should_restart):
    site_a, site_b, _ = harness.run_until_first_grants("abc")
    if should_restart:
        harness.stop()
    registry = harness.coordinator.accounts
    with harness.coordinator.database.begin_transaction() as connection:  # Only the first commit.
        save_account(connection, replace(registry.find_account("c"), revoked_at=clock.now()))
    registry.is_uncertain = True
    if should_restart:
        harness.start()

    wait_until(lambda: harness.get_ledger()[1, "c"] == ("cancelled", 4, 0))
    assert harness.list_audit_actions(site="c")[-2:] == ["member.remove", "grant.cancelled"]
    harness.complete_study([site_a.open_stream(), site_b.open_stream()])


def test_revoked_site_rejoins_with_new_invitation(sqlite_harness):
    sqlite_harness.run_until_first_grants("abc")
    sqlite_harness.operator.revoke_site("c")
    sqlite_harness.create_study(name="later", sites=["a", "b", "c"])
    with pytest.raises(ConflictError, match="invite it again first"):
        sqlite_harness.operator.add_member("study", "c")

    reinvited_site = sqlite_harness.invite_site("c")
    sqlite_harness.operator.add_member("study", "c")
    reinvited_site.enroll()
    reinvited_site.open_stream()
    for study in ("study", "later"):
        wait_until(
            lambda study=study: (
                sqlite_harness.list_audit_actions(study=study, site="c")[-1:] == ["member.join"]
            )
        )


def test_reinvited_site_keeps_its_studies_and_grants(harness):
    old_site, site_b = harness.run_until_first_grants()
    new_site = harness.invite_site("a", replace=True)
    assert "new invitation" in str(wait_until(lambda: old_site.stream_error))

    new_site.enroll()
    assert new_site.open_stream().wait_for_grant() == old_site.wait_for_grant()
    assert harness.complete_study([new_site, site_b]).budget.spent == 24


def test_local_credential_survives_restart_unless_revoked(harness):
    credential = Access.load(harness.state_dir).credential
    assert Access.load(harness.restart().state_dir).credential == credential

    harness.operator.revoke_user("local")
    with pytest.raises(UnauthenticatedError):
        harness.operator.status()
    assert Access.load(harness.restart().state_dir).credential != credential
    harness.operator.status()


def test_secrets_are_not_stored_or_logged_and_key_files_are_private(sqlite_harness, caplog):
    caplog.set_level("INFO")
    (site,) = sqlite_harness.connect_sites("a")
    secrets = (
        site.credential,
        site.invitation.token,
        sqlite_harness.operator.add_user("v", "viewer").credential,
    )

    stored_bytes = b"".join(
        path.read_bytes() for path in sqlite_harness.state_dir.rglob("*") if path.is_file()
    )
    stored_bytes += repr([vars(record) for record in caplog.records]).encode()
    assert hash_secret(site.credential).encode() in stored_bytes
    assert not any(secret.encode() in stored_bytes for secret in secrets)
    for name in (".", "authority.key", "operator.json"):
        assert not (sqlite_harness.state_dir / name).stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_adding_withdrawn_member_raises_conflict_error(sqlite_harness):
    *_, site_c = sqlite_harness.run_until_first_grants("abc")
    site_c.call_rpc("Withdraw", study="study")
    with pytest.raises(ConflictError, match="withdrew"):
        sqlite_harness.operator.add_member("study", "c")

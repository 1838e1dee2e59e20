"""Backup and restore, including work that was done after the backup."""

import zipfile

import numpy as np
import pytest
from safetensors.numpy import load

from fedmend.client import Operator
from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.v1.operator_pb2 import Account, Study
from fedmend.v1.site_pb2 import GrantsReported
from fedmend.wire.status import ForbiddenError, UnauthenticatedError
from fedmend_server import backups
from fedmend_server.errors import StorageError


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "backup.zip"


def write_backup(harness, backup_path):
    backups.create_backup(backup_path, harness.state_dir, harness.settings.get("database"))


@pytest.fixture
def restore_coordinator(make_harness, backup_path):
    """Stop a coordinator, and restore the backup at its address in a new state directory.

    The given sites are confirmed, and connect.
    """

    def restore_and_start(old_harness, sites, database=None):
        old_harness.stop()
        new_harness = make_harness("restored", listen=old_harness.address, database=database)
        backups.restore_backup(backup_path, new_harness.state_dir, database)
        new_harness.start()
        for site in sites:
            new_harness.operator.confirm_site(site.name)
            site.open_stream()
        return new_harness

    return restore_and_start


def finish_reporting(site, budget_spent=None):
    site.send_message(grants_reported=GrantsReported(study="study", budget_spent=budget_spent))


def test_only_the_new_local_operator_has_access_until_confirmation(
    harness, backup_path, restore_coordinator, tmp_path
):
    site_a, site_b = harness.connect_sites("ab")
    invited_site = harness.invite_site("c")
    for name in ("olga", "otto"):
        harness.operator.add_user(name, "operator").save(tmp_path / name)
    (tmp_path / "local").write_bytes((harness.state_dir / "operator.json").read_bytes())
    write_backup(harness, backup_path)
    harness.operator.revoke_user("otto")
    harness.operator.revoke_site("b")
    invited_site.enroll()

    operator = restore_coordinator(harness, []).operator

    def call_as_user(name):
        with Operator(tmp_path / name) as user:
            return user.status()

    for name in ("olga", "otto"):
        with pytest.raises(ForbiddenError, match=f"fedmend user confirm {name}"):
            call_as_user(name)
    with pytest.raises(UnauthenticatedError):
        call_as_user("local")
    for site in (site_a, site_b, invited_site):
        site.connect_to(site.address)
    for site in (site_a, site_b):
        with pytest.raises(ForbiddenError, match=f"fedmend site confirm {site.name}"):
            site.call_rpc("RotateCredential", credential_digest="0" * 64)
    with pytest.raises(UnauthenticatedError, match="has expired"):
        invited_site.enroll()
    assert operator.status().warnings[0].endswith("(4 left): a, b, olga, otto")

    operator.confirm_site("a")
    operator.confirm_user("olga")
    operator.revoke_user("otto")
    assert site_a.call_rpc("GetMembership").site == "a"
    assert call_as_user("olga").warnings[0].endswith("(1 left): b")
    expected_states = [Account.ENROLLED, Account.UNCONFIRMED, Account.EXPIRED]
    assert [site.state for site in operator.sites()] == expected_states
    with pytest.raises(ConflictError, match="otto has been revoked"):
        operator.confirm_user("otto")
    with pytest.raises(ConflictError, match="c is not enrolled"):
        operator.confirm_site("c")


def test_restore_recovers_all_state_and_pauses_the_study(harness, backup_path, restore_coordinator):
    site_a, site_b = harness.run_until_first_grants()
    site_a.report_grant(site_a.wait_for_grant(), "ACCEPTED", reviewed=2)
    write_backup(harness, backup_path)
    state_before = harness.get_stored_state()
    model = harness.export_model()
    decision = harness.operator.decision("study")

    new_harness = restore_coordinator(harness, [site_a, site_b])
    state_after = new_harness.get_stored_state()
    assert state_after["grants"] == state_before["grants"]
    assert state_after["accounts"] == state_before["accounts"]
    event_count = len(state_before["audit"])
    assert state_after["audit"][:event_count] == state_before["audit"]
    assert state_after["audit"][event_count]["action"] == "coordinator.restore"
    np.testing.assert_equal(load(new_harness.export_model()), load(model))
    assert new_harness.operator.decision("study", replay=True) == decision
    assert new_harness.operator.study("study").state == Study.PAUSED
    new_harness.operator.resume("study")
    assert new_harness.complete_study([site_a, site_b]).budget.spent == 24


def test_sqlite_backup_restores_to_postgres(
    sqlite_harness, backup_path, restore_coordinator, postgres_url
):
    sites = sqlite_harness.run_until_first_grants()
    write_backup(sqlite_harness, backup_path)

    new_harness = restore_coordinator(sqlite_harness, sites, postgres_url)
    new_harness.operator.resume("study")
    assert new_harness.complete_study(sites).budget.spent == 24


def test_restore_during_training_uses_new_seeds_and_higher_serials(
    harness, backup_path, restore_coordinator
):
    site_a, site_b = harness.connect_sites("ab")
    site_a.hold_task("train", round_index=1)
    harness.create_study()
    task = site_a.wait_for_held_task()
    write_backup(harness, backup_path)
    site_a.send_reply(task)
    harness.wait_for_grants(1)
    earlier_tasks = list(site_a.tasks)

    new_harness = restore_coordinator(harness, [site_a, site_b])
    new_harness.operator.resume("study")
    new_harness.wait_for_grants(1)
    later_tasks = site_a.tasks[len(earlier_tasks) :]
    assert later_tasks[0].step == ("describe", 1, 0)
    assert later_tasks[0].serial > earlier_tasks[-1].serial
    assert not {task.seed for task in earlier_tasks} & {task.seed for task in later_tasks}


def test_study_waits_for_receipts_and_recovers_a_top_up(harness, backup_path, restore_coordinator):
    budget = {"stages": 3, "reviews_per_stage": 12}
    site_a, site_b = sites = harness.run_until_first_grants(budget=budget)
    write_backup(harness, backup_path)
    harness.operator.set_budget("study", 60)
    for site in sites:
        site.report_grant(site.wait_for_grant(1))
    grants = {(site, stage): site.wait_for_grant(stage) for stage in (2, 1) for site in sites}
    site_a.report_grant(grants[site_a, 2])
    site_b.report_grant(grants[site_b, 2], "ACCEPTED", reviewed=1)
    expected, task_count = harness.get_ledger(), len(site_a.tasks)

    site_a.auto_report = site_b.auto_report = False
    new_harness = restore_coordinator(harness, sites)
    study = new_harness.operator.resume("study")
    assert (study.budget.spent, study.budget.total) == (0, 36)
    for stage in (2, 1):
        site_a.report_grant(grants[site_a, stage])
    finish_reporting(site_a)
    site_b.report_grant(grants[site_b, 1])
    assert "waiting for sites' receipts" in new_harness.wait_until_blocked_on("b").activity
    site_b.report_grant(grants[site_b, 2], "ACCEPTED", reviewed=1)
    finish_reporting(site_b)

    assert new_harness.wait_for_grants(2).budget.total == 60
    assert new_harness.get_ledger() == expected
    assert len(site_a.tasks) == task_count, "a stage that has made its grants is not trained again"
    study = new_harness.complete_study(sites)
    assert study.budget.spent == 60
    assert [result.stage for result in study.results] == [1, 3, 4]
    assert "<html" in new_harness.operator.report("study", "a")


def test_stage_1_is_trained_again_but_makes_no_new_grants(
    sqlite_harness, backup_path, restore_coordinator
):
    sites = sqlite_harness.connect_sites("abc")
    sites[0].hold_task("describe")
    budget = {"stages": 2, "reviews_per_stage": 12}
    sqlite_harness.create_study(budget=budget, needs_approval=True, privacy={"epsilon": 8})
    task = sites[0].wait_for_held_task()
    write_backup(sqlite_harness, backup_path)
    sites[0].send_reply(task)
    sqlite_harness.wait_for_grants(1)
    sqlite_harness.operator.approve("study", 1, {"b": 0, "c": 0}, "only a has a reader")
    grant = sites[0].wait_for_grant()

    sites[0].auto_report = False
    new_harness = restore_coordinator(sqlite_harness, sites)
    sites[0].report_grant(grant, "ACCEPTED", reviewed=1)
    finish_reporting(sites[0], budget_spent=0.5)
    new_harness.operator.resume("study")
    assert new_harness.wait_for_grants(1).privacy.max_epsilon_spent > 5
    assert new_harness.get_ledger() == {(1, "a"): ("accepted", 4, 1)}


def test_overdraft_shrinks_when_another_site_returns_reviews(
    sqlite_harness, backup_path, restore_coordinator
):
    site_a, site_b = sites = sqlite_harness.run_until_first_grants()
    write_backup(sqlite_harness, backup_path)
    first_grants = [site.wait_for_grant(1) for site in sites]
    for site, grant in zip(sites, first_grants, strict=True):
        site.report_grant(grant, "DECLINED", reviewed=0)
    second_grants = [site.wait_for_grant(2) for site in sites]

    site_a.auto_report = site_b.auto_report = False
    new_harness = restore_coordinator(sqlite_harness, sites)
    for site, grant in zip(sites, second_grants, strict=True):
        site.report_grant(grant)
    assert new_harness.operator.study("study").budget.total == 36
    for site, grant in zip(sites, first_grants, strict=True):
        site.report_grant(grant, "DECLINED", reviewed=0)
    budget = new_harness.operator.study("study").budget
    assert (budget.spent, budget.total) == (24, 24)


def test_receipt_replaces_a_grant_that_was_made_again_without_its_site(
    sqlite_harness, backup_path, restore_coordinator
):
    site_a, site_b = sqlite_harness.run_until_first_grants(needs_approval=True)
    write_backup(sqlite_harness, backup_path)
    sqlite_harness.operator.approve("study", 1, {"a": 2}, "fewer")
    grant = site_a.wait_for_grant()

    new_harness = restore_coordinator(sqlite_harness, [site_a, site_b])
    new_harness.wait_until_blocked_on()
    new_harness.operator.approve("study", 1)
    forged_receipt = grant.receipt + (1000).to_bytes(4)
    assert site_a.report_grant(grant, "OFFERED", reviewed=0, receipt=forged_receipt).reviews == 6
    site_a.report_grant(grant)
    assert new_harness.get_ledger()[1, "a"] == ("completed", 2, 2)
    assert new_harness.operator.study("study").budget.total == 24


def test_grant_missing_from_backup_of_removed_site_is_cancelled(
    sqlite_harness, backup_path, restore_coordinator
):
    sites = sqlite_harness.run_until_first_grants("abc")
    write_backup(sqlite_harness, backup_path)
    for site in sites:
        site.report_grant(site.wait_for_grant(1))
    grant = sites[0].wait_for_grant(2)

    new_harness = restore_coordinator(sqlite_harness, sites)
    new_harness.operator.remove_member("study", "a")
    sites[0].report_grant(grant, "ACCEPTED", reviewed=1)
    assert new_harness.get_ledger()[2, "a"] == ("cancelled", 4, 1)


def test_restore_over_existing_state_raises_conflict_error(
    harness, make_harness, backup_path, database_url, tmp_path
):
    write_backup(harness, backup_path)
    with pytest.raises(ConflictError, match="is not empty"):
        backups.restore_backup(backup_path, tmp_path / "new", database_url)

    other_harness = make_harness("other").start()
    key = (other_harness.state_dir / "authority.key").read_bytes()
    with pytest.raises(ConflictError, match="has been used"):
        backups.restore_backup(
            backup_path, other_harness.state_dir, f"sqlite:///{tmp_path / 'empty.db'}"
        )
    assert (other_harness.state_dir / "authority.key").read_bytes() == key


def test_corrupt_backup_raises_invalid_error_and_leaves_target_usable(
    sqlite_harness, backup_path, tmp_path
):
    sqlite_harness.run_until_first_grants()
    write_backup(sqlite_harness, backup_path)
    backup_bytes, corrupt_path = backup_path.read_bytes(), tmp_path / "corrupt.zip"
    with zipfile.ZipFile(backup_path) as archive:
        offset = archive.infolist()[-1].header_offset + 200
    with zipfile.ZipFile(other_path := tmp_path / "other.zip", "w") as archive:
        archive.writestr("backup.json", "[")

    bit_flipped = (
        backup_bytes[:offset] + bytes([backup_bytes[offset] ^ 1]) + backup_bytes[offset + 1 :]
    )
    for content in (
        b"",
        backup_bytes[: len(backup_bytes) // 2],
        bit_flipped,
        other_path.read_bytes(),
    ):
        corrupt_path.write_bytes(content)
        with pytest.raises(InvalidError, match="not a backup"):
            backups.restore_backup(corrupt_path, tmp_path / "new", None)
    assert backups.restore_backup(backup_path, tmp_path / "new", None) == ["study"]


def test_failed_backup_keeps_the_previous_file(sqlite_harness, backup_path, tmp_path):
    sqlite_harness.run_until_first_grants()
    write_backup(sqlite_harness, backup_path)
    backup_bytes = backup_path.read_bytes()

    with pytest.raises(NotFoundError, match="not a coordinator's state directory"):
        backups.create_backup(backup_path, tmp_path / "elsewhere", None)
    with pytest.raises(NotFoundError, match="no coordinator has used"):
        backups.create_backup(
            backup_path, sqlite_harness.state_dir, f"sqlite:///{tmp_path / 'empty.db'}"
        )
    for path in sqlite_harness.state_dir.glob("arrays/*/*"):
        path.write_bytes(b"corrupt")
    with pytest.raises(StorageError, match="is corrupt"):
        write_backup(sqlite_harness, backup_path)
    assert backup_path.read_bytes() == backup_bytes


def test_split_grant_is_recovered_only_with_its_offered_terms(
    harness, backup_path, restore_coordinator
):
    sites = harness.connect_sites("ab", row_count=200)
    budget = {"stages": 1, "reviews_per_stage": 80, "holdout_reviews": 10}
    harness.create_study(selector="audit", budget=budget, needs_approval=True)
    harness.wait_for_grants(1)
    write_backup(harness, backup_path)
    decision, result = harness.operator.decision("study"), harness.operator.stage_result("study")
    harness.operator.approve("study", 1)
    grant = sites[0].wait_for_grant()
    assert sum(grant.label_quotas) == grant.reviews - grant.random_slice - grant.holdout_reviews > 0
    assert grant.holdout_reviews

    sites[0].auto_report = False
    new_harness = restore_coordinator(harness, sites)
    with pytest.raises(ConflictError, match="may have been approved before"):
        new_harness.operator.approve("study", 1)
    assert new_harness.operator.decision("study") == decision
    assert new_harness.operator.stage_result("study") == result
    for changed_terms in ({"holdout_reviews": 0}, {"label_quotas": [1, *grant.label_quotas]}):
        with pytest.raises(NotFoundError, match="no stage 1 grant"):
            sites[0].report_grant(grant, **changed_terms)
    tally = {"changed": 3, "by_label": [{"label": 1, "reviewed": 6, "changed": 2}]}
    recovered = sites[0].report_grant(grant, tally=tally)
    assert (recovered.label_quotas, recovered.receipt) == (grant.label_quotas, grant.receipt)
    new_harness.stop()
    new_harness.start()
    (listed,) = new_harness.operator.grants("study", site="a").grants
    assert listed.holdout_reviews == grant.holdout_reviews
    assert [label.quota for label in listed.labels] == list(grant.label_quotas)
    tallied = [label for label in listed.labels if label.HasField("reviewed")]
    assert [(label.name, label.reviewed, label.changed) for label in tallied] == [("b", 6, 2)]

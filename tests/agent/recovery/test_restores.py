"""Backups of a site's directory, and how a restored one is recognized."""

import shutil
import time
from contextlib import closing

import pytest

from fedmend.errors import ConflictError, InvalidError
from fedmend.secure_aggregation.site_state import SiteState
from fedmend.v1.site_pb2 import AgentRun, Join
from fedmend_agent.recovery import runs
from fedmend_agent.recovery.runs import read_copy_id
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store.tables import Preference
from fedmend_agent.work.outbound_log import OutboundLog
from tests.support.site_fixtures import OfflineSite, run_agent_command


@pytest.mark.parametrize("is_in_place", [False, True])
def test_copy_id_changes_only_when_directory_is_restored(tmp_path, is_in_place):
    site_directory, database_path = tmp_path / "site", tmp_path / "site" / "agent.db"
    site_directory.mkdir()
    database_path.write_text("before")
    copy_id = read_copy_id(database_path)
    shutil.copytree(site_directory, tmp_path / "backup")
    time.sleep(0.02)  # File times advance only once in a kernel tick.
    database_path.write_text("after")
    assert read_copy_id(database_path) == copy_id

    if not is_in_place:
        shutil.rmtree(site_directory)
    shutil.copytree(tmp_path / "backup", site_directory, dirs_exist_ok=True)
    assert read_copy_id(database_path) != copy_id


def test_two_restores_of_one_backup_share_no_secret_or_repeat_index():
    backup = SiteState(last_position=(1, 3)).model_dump_json()
    original, *restored_states = states = [SiteState.model_validate_json(backup) for _ in range(3)]
    for state in restored_states:
        state.recover_from_restore()
        assert SiteState.model_validate_json(state.model_dump_json()) == state
        assert state.last_position > (1_001, 10**9)
        assert state.identity_secret == original.identity_secret
    assert len({state.advertised_secret for state in states}) == 3
    assert len({state.repeat_count for state in states}) == 3


def test_backup_during_a_write_has_exactly_the_committed_work(tmp_path):
    site, backup = OfflineSite(tmp_path), SiteDirectory(tmp_path / "backup")
    site.site_directory.approve_study(site.spec)
    site.offer_grant(5)
    site.record_answers({1: "yes", 2: "no"})
    with site.site_directory.hold_lock(), site.store.write() as session:
        session.add(Preference(name="capacity", value=3))
        session.flush()
        site.run_command("backup", backup.path)

    assert not any(path.stat().st_mode & 0o077 for path in [backup.path, *backup.path.rglob("*")])
    assert run_agent_command(backup, "labels") == site.run_command("labels")
    assert "unlimited" in run_agent_command(backup, "grants", "capacity")
    assert backup.approved_studies.load_spec("heart") == site.spec
    for destination, error_type in (
        (backup.path, ConflictError),
        (site.data_path, ConflictError),
        (site.site_directory.path / "backup", InvalidError),
        (tmp_path / "missing" / "backup", InvalidError),
    ):
        with pytest.raises(error_type):
            site.run_command("backup", destination)


def test_own_messages_do_not_make_an_old_backup_current(tmp_path):
    site = OfflineSite(tmp_path)

    def log_messages(store, message_count):
        with closing(OutboundLog(store)) as outbound_log:
            for _ in range(message_count):
                outbound_log.record_message("heart", "join", "", Join())

    run = runs.begin_run(site.store)
    log_messages(site.store, 2)
    site.run_command("backup", tmp_path / "backup")
    log_messages(site.store, 1)
    last_run = AgentRun(id=run.id, log_position=3)
    restarted_run = runs.begin_run(site.store)
    assert runs.contains_run(site.store, last_run)
    assert (restarted_run.is_copy, restarted_run.restore_id) == (False, run.restore_id)

    with SiteDirectory(tmp_path / "backup").open_store() as store:
        restored_run = runs.begin_run(store)
        log_messages(store, 5)
        assert restored_run.is_copy
        assert not runs.contains_run(store, last_run)
        runs.adopt_run(store, last_run)
        assert runs.contains_run(store, last_run)
        assert len({run.restore_id, restored_run.restore_id, runs.begin_run(store).restore_id}) == 3

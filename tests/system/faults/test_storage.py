"""Full disks, corrupt or missing files, and backups under load."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedmend.v1.operator_pb2 import Study
from tests.support.consortia import STUDY_NAME, get_baseline_outcome

pytestmark = [pytest.mark.faults, pytest.mark.timeout(900)]


def test_coordinator_reports_full_disk_and_resumes_when_writable(consortium):
    slow_site = consortium.sites[0]
    slow_site.hold_reply("1-train-1")
    consortium.start_study().wait_for_study(lambda study: study.round == 1)
    with consortium.coordinator.simulate_full_disk():
        slow_site.release_reply("1-train-1")
        stalled_study = consortium.wait_for_study(lambda study: study.problem)
        assert "cannot write" in stalled_study.problem
        assert (stalled_study.phase, stalled_study.round) == (Study.TRAIN, 1)
    assert consortium.complete_study() == get_baseline_outcome()
    assert not consortium.get_study().problem


def test_agent_with_full_disk_sends_no_unlogged_reply(sqlite_consortium):
    slow_site, full_disk_site, _ = sqlite_consortium.sites
    slow_site.hold_reply("1-train-0")
    sqlite_consortium.start_study()
    sqlite_consortium.wait_for_study(
        lambda study: study.phase == Study.TRAIN and study.waiting_count == 1
    )
    with full_disk_site.agent.simulate_full_disk():
        slow_site.release_reply("1-train-0")
        full_disk_site.agent.wait_for_output("agent.db")
        stalled_study = sqlite_consortium.wait_for_study(lambda study: study.waiting_count == 1)
        assert (stalled_study.round, stalled_study.waiting_for[0].site) == (1, full_disk_site.name)
    assert sqlite_consortium.complete_study() == get_baseline_outcome()


def test_corrupt_checkpoint_is_reported_and_not_used(consortium):
    slow_site = consortium.sites[0]
    slow_site.hold_reply("2-train-1")
    consortium.start_study()
    with slow_site.wait_for_held_reply("2-train-1"):
        consortium.coordinator.kill()
        paths = consortium.state_dir.glob("arrays/*/*.safetensors")
        newest_path = max(paths, key=lambda path: path.stat().st_mtime_ns)
        original_bytes = newest_path.read_bytes()
        newest_path.write_bytes(original_bytes[:-1] + bytes([original_bytes[-1] ^ 1]))
        consortium.coordinator.start()
    assert (
        f"{newest_path} is corrupt"
        in consortium.wait_for_study(lambda study: study.problem).problem
    )
    newest_path.write_bytes(original_bytes)
    assert consortium.complete_study() == get_baseline_outcome()


def test_missing_checkpoint_is_recovered_by_restarting_the_stage(consortium):
    slow_site = consortium.sites[0]
    slow_site.hold_reply("2-train-1")
    consortium.start_study()
    with slow_site.wait_for_held_reply("2-train-1"):
        consortium.coordinator.kill()
        paths = consortium.state_dir.glob("arrays/*/*.safetensors")
        max(paths, key=lambda path: path.stat().st_mtime_ns).unlink()
        consortium.coordinator.start()
    assert "cannot read" in consortium.wait_for_study(lambda study: study.problem).problem
    consortium.run_command(
        "fedmend", "study", "restart-stage", STUDY_NAME, *consortium.access_options
    )
    first_stage_grants = [
        grant for grant in consortium.complete_study().grants if grant["stage"] == 1
    ]
    assert first_stage_grants == [
        grant for grant in get_baseline_outcome().grants if grant["stage"] == 1
    ]


def test_backups_during_uploads_from_twenty_sites_are_restorable(make_consortium, tmp_path):
    settings = {"options": {"rounds": 6}, "budget": {"stages": 0}}
    consortium = make_consortium(site_count=20, row_count=20, **settings).enroll_sites()
    slow_site = consortium.sites[0]
    slow_site.hold_reply("1-train-0")
    consortium.start_study().wait_for_study(lambda study: study.phase == Study.TRAIN)
    backup_paths = [tmp_path / f"backup-{index}.zip" for index in range(3)]
    with ThreadPoolExecutor(1) as pool:
        backup_outputs = pool.map(
            lambda path: consortium.run_command(
                "fedmend", "backup", path, *consortium.storage_options
            ),
            backup_paths,
        )
        slow_site.release_reply("1-train-0")
        consortium.wait_for_study(lambda study: study.state == Study.COMPLETED)
        list(backup_outputs)
    assert " warning " not in consortium.coordinator.output
    assert " error " not in consortium.coordinator.output
    for backup_path in backup_paths:
        consortium.run_command(
            "fedmend", "restore", backup_path, "--state-dir", backup_path.with_suffix("")
        )


def test_batch_norm_statistics_survive_transfer_and_restart(make_consortium):
    settings = {"model": {"hidden": [8], "batch_norm": True}, "budget": {"stages": 0}}
    consortium = make_consortium(**settings).enroll_sites()
    consortium.sites[0].hold_reply("1-train-2")
    with consortium.start_study().sites[0].wait_for_held_reply("1-train-2"):
        consortium.coordinator.restart()
    assert consortium.complete_study() == get_baseline_outcome(**settings)
    model = consortium.export_model()
    means, variances = model["buffers"].reshape(2, 8)
    assert means.all()
    assert ((variances > 0) & (variances != 1)).all()
    assert (model["counters"].dtype, model["counters"].all()) == (np.int64, True)

"""The coordinator sends a task again whenever it has discarded the reply."""

from datetime import timedelta

from fedmend.study.tasks import Phase
from fedmend.v1 import site_pb2 as pb
from fedmend_server.studies import reply_collector, uploads


def test_task_is_resent_after_quorum_is_lost_and_regained(sqlite_harness):
    healthy_site, failing_site = sqlite_harness.connect_sites("ab")
    failing_site.hold_task(Phase.TRAIN)
    sqlite_harness.create_study()
    failing_site.wait_for_held_task()
    sqlite_harness.wait_until_blocked_on("b")
    failing_site.send_message(refusal=pb.Refusal(study="study", reason="FAILED"))
    sqlite_harness.wait_for_study(lambda study: study.activity.startswith("too few sites"))
    failing_site.send_message(join=pb.Join(study="study"))
    sqlite_harness.wait_for_grants(1)
    assert [task.step for task in healthy_site.tasks].count((Phase.TRAIN, 1, 0)) == 2


def test_task_is_resent_after_spool_write_fails(sqlite_harness, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(reply_collector, "_MAX_IN_MEMORY_REPLY_BYTES", 0)
    monkeypatch.setattr(reply_collector, "_LOST_REPLY_RETRY_DELAY", timedelta(seconds=0.05))
    sites = sqlite_harness.connect_sites("abc")
    sites[0].hold_task(Phase.TRAIN)
    sqlite_harness.create_study()
    task = sites[0].wait_for_held_task()
    sqlite_harness.wait_until_blocked_on("a")
    with monkeypatch.context() as patch:
        patch.setattr(uploads.FileSpool, "_write_chunk", raise_disk_full)
        sites[0].send_reply(task)
        for _ in range(2):
            assert "No space left" in sites[0].wait_for_rejection()
        study = sqlite_harness.wait_for_study(lambda study: study.problem)
        assert ("No space left" in study.problem, study.round) == (True, 0)
    assert not sqlite_harness.wait_for_grants(1).problem

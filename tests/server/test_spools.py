"""A large reply's temporary file is deleted when its step ends, as docs/privacy.md promises."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from fedmend.study.tasks import Phase
from fedmend.v1 import site_pb2 as pb
from fedmend.wire.arrays import build_headers
from fedmend.wire.frames import encode_frames
from fedmend_server.studies import reply_collector
from fedmend_server.studies.uploads import FileSpool
from tests.support.polling import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inspects /proc")


@pytest.fixture
def spooling_harness(sqlite_harness, monkeypatch):
    """A running coordinator that spools every reply to disk."""
    monkeypatch.setattr(reply_collector, "_MAX_IN_MEMORY_REPLY_BYTES", 0)
    return sqlite_harness


def count_spool_references(directory):
    """Count this process's descriptors and memory mappings of unnamed files under `directory`."""
    targets = Path("/proc/self/maps").read_text().splitlines()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(str(descriptor.readlink()))
    return sum(f"{directory}/" in target and target.endswith(" (deleted)") for target in targets)


def count_coordinator_spools(harness):
    return count_spool_references(harness.state_dir / "arrays")


def append_chunks(spool, *chunks):
    for chunk in chunks:
        asyncio.run(spool.write_chunk(spool.size, memoryview(chunk)))


def hold_first_round(harness, site_names):
    """Start a study, and return its sites and the first training task, which none has answered."""
    sites = harness.connect_sites(site_names)
    for site in sites:
        site.hold_task(Phase.TRAIN)
    harness.create_study()
    tasks = [site.wait_for_held_task() for site in sites]
    for site in sites:
        site.hold_task(Phase.TRAIN, 1, 1)
    return sites, tasks[0]


def send_incomplete_reply(site, task):
    arrays = site.compute_reply(task)
    reply = pb.Reply(study=task.study, serial=task.serial, arrays=build_headers(arrays))
    site.send_frames(*encode_frames(pb.SiteMessage(reply=reply), {"prefix": np.ones(1, np.uint8)}))


def test_spools_keep_separate_content_in_unnamed_files(tmp_path):
    first, second = FileSpool(tmp_path), FileSpool(tmp_path)
    append_chunks(first, b"abc", b"def")
    append_chunks(second, b"uvwxyz")
    assert (bytes(first.get_buffer()), bytes(second.get_buffer())) == (b"abcdef", b"uvwxyz")
    assert not list(tmp_path.iterdir())
    assert count_spool_references(tmp_path) == 2


def test_buffer_takes_no_descriptor_and_stays_readable_after_close(tmp_path):
    spool = FileSpool(tmp_path)
    append_chunks(spool, b"abc")
    buffer = spool.get_buffer()
    spool.close()
    assert bytes(buffer) == b"abc"
    assert count_spool_references(tmp_path) == 1  # The mapping alone.
    del buffer
    assert count_spool_references(tmp_path) == 0


def test_chunk_after_close_creates_no_file(tmp_path):
    spool = FileSpool(tmp_path)
    spool.close()
    append_chunks(spool, b"abc")
    assert count_spool_references(tmp_path) == 0


def test_summed_updates_are_deleted_before_next_task_is_sent(spooling_harness):
    sites, task = hold_first_round(spooling_harness, "abc")
    for site in sites[:2]:
        site.send_reply(task)
    spooling_harness.wait_until_blocked_on("c")
    assert count_coordinator_spools(spooling_harness) == 2
    sites[2].send_reply(task)
    sites[0].wait_for_held_task()
    assert count_coordinator_spools(spooling_harness) == 0


def test_incomplete_upload_is_deleted_when_round_ends(spooling_harness, advance_clock):
    sites, task = hold_first_round(spooling_harness, "abc")
    for site in sites[:2]:
        site.send_reply(task)
    spooling_harness.wait_until_blocked_on("c")
    send_incomplete_reply(sites[2], task)
    wait_until(lambda: count_coordinator_spools(spooling_harness) == 3)
    advance_clock(spooling_harness, days=1)
    sites[0].wait_for_held_task()
    assert count_coordinator_spools(spooling_harness) == 0


def test_abandoned_uploads_release_their_descriptors_during_round(spooling_harness):
    sites, task = hold_first_round(spooling_harness, "ab")
    for _ in range(5):
        send_incomplete_reply(sites[0], task)
    sites[0].send_reply(task)
    spooling_harness.wait_until_blocked_on("b")
    assert count_coordinator_spools(spooling_harness) == 1


def test_cancelling_study_deletes_unsummed_updates(spooling_harness):
    sites, task = hold_first_round(spooling_harness, "ab")
    sites[0].send_reply(task)
    spooling_harness.wait_until_blocked_on("b")
    assert count_coordinator_spools(spooling_harness) == 1
    spooling_harness.operator.cancel("study")
    wait_until(lambda: count_coordinator_spools(spooling_harness) == 0)

import numpy as np
import pytest

from fedmend.errors import InvalidError, NotFoundError
from fedmend.wire.arrays import get_array_bytes
from fedmend_agent.work.outbound_log import OutboundRecord
from fedmend_agent.work.reply_archive import ReplyArchive, get_reply_path, load_reply

FILE_BYTES = 4_096


def save_reply(archive, kind, value, max_bytes=3 * FILE_BYTES, size=10):
    """Save a reply of `size` copies of `value`, and return its digest."""
    reply = {"values": np.full(size, value, np.float32)}
    digest = OutboundRecord.from_content(
        "heart", kind, "", [get_array_bytes(reply["values"])]
    ).digest
    archive.save_reply(kind, digest, reply, max_bytes)
    return digest


def get_kept_values(directory):
    digests = {path: bytes.fromhex(path.stem.partition("-")[2]) for path in directory.iterdir()}
    return sorted(load_reply(path, digest)["values"][0] for path, digest in digests.items())


def test_oldest_training_replies_are_evicted_first_across_restarts(tmp_path):
    archive = ReplyArchive(tmp_path)
    for value, kind in enumerate(["describe", "train", "train", "train"]):
        save_reply(archive, kind, value)
    save_reply(archive, "train", 3)  # A repeated reply is stored once.
    assert get_kept_values(tmp_path) == [0, 2, 3]

    archive = ReplyArchive(tmp_path)
    for value, kind in enumerate(["assess", "describe", "train"], 4):
        save_reply(archive, kind, value)
    assert get_kept_values(tmp_path) == [0, 4, 5]
    save_reply(archive, "assess", 7)
    assert get_kept_values(tmp_path) == [4, 5, 7]
    save_reply(archive, "assess", 8, max_bytes=0)
    assert get_kept_values(tmp_path) == []


def test_reply_above_bound_is_not_kept_and_evicts_nothing(tmp_path):
    archive = ReplyArchive(tmp_path)
    save_reply(archive, "train", 1)
    digest = save_reply(archive, "train", 2, size=FILE_BYTES)
    assert get_kept_values(tmp_path) == [1]
    with pytest.raises(NotFoundError, match=r"storage\.sent_values_mb"):
        load_reply(get_reply_path(tmp_path, "train", digest), digest)


@pytest.mark.parametrize("suffix", [b"", b"\0"], ids=["truncated", "modified"])
def test_damaged_file_raises_invalid_error(tmp_path, suffix):
    digest = save_reply(ReplyArchive(tmp_path), "train", 1)
    path = get_reply_path(tmp_path, "train", digest)
    path.write_bytes(path.read_bytes()[:-1] + suffix)
    with pytest.raises(InvalidError, match=path.name):
        load_reply(path, digest)


def test_write_failure_is_logged_once_and_not_raised(tmp_path, caplog):
    archive = ReplyArchive(tmp_path / "missing" / "sent")
    save_reply(archive, "train", 1)
    save_reply(archive, "train", 2)
    assert caplog.text.count("cannot keep a copy") == 1

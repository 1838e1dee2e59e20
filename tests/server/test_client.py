"""The Python client: address failover, retries and error messages."""

import socket
import threading
from dataclasses import replace

import pytest

from fedmend.access import Access
from fedmend.client import Operator, to_dict
from fedmend.errors import InvalidError, NotFoundError
from fedmend.models.export import ExportedModel
from fedmend.v1 import operator_pb2
from fedmend.wire.status import ForbiddenError, UnavailableError
from tests.support import studies
from tests.support.coordinators import TIMEOUT_SECONDS


@pytest.fixture
def closed_address():
    """An address that refuses connections. It is bound, so no other process can use it."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def test_client_tries_every_address(sqlite_harness, closed_address, tmp_path):
    access = sqlite_harness.operator.add_user("vera", "viewer")
    replace(access, addresses=(closed_address, sqlite_harness.address)).save(
        path := tmp_path / "vera.json"
    )

    with Operator(path) as viewer:
        assert viewer.status().sites == 0
        with pytest.raises(ForbiddenError, match="InviteSite is not open to the viewer vera"):
            viewer.invite("a")
        sqlite_harness.stop()
        with pytest.raises(UnavailableError, match=f"{closed_address}: .*refused") as error_info:
            viewer.status()
    assert sqlite_harness.address in str(error_info.value)


def test_coordinator_of_another_authority_fails_verification(
    sqlite_harness, make_harness, tmp_path
):
    other_harness = make_harness("other").start()
    replace(Access.load(sqlite_harness.state_dir), addresses=(other_harness.address,)).save(
        tmp_path / "me.json"
    )
    with Operator(tmp_path / "me.json") as operator, pytest.raises(UnavailableError) as error_info:
        operator.status()
    assert "CERTIFICATE_VERIFY_FAILED" in str(error_info.value)


def test_client_retries_until_the_coordinator_starts(make_harness):
    harness = make_harness()
    with (
        Operator(harness.state_dir) as operator,
        pytest.raises(NotFoundError, match="no access file"),
    ):
        operator.status()

    start_timer = threading.Timer(0.3, harness.start)
    start_timer.start()
    with Operator(harness.state_dir, patience=TIMEOUT_SECONDS) as operator:
        assert operator.status().sites == 0
    start_timer.join()


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff", b"[" * 10**5, b"{}", b'{"addresses": ["a:1"], "credential": "two\\nlines"}'],
    ids=["empty", "binary", "deep", "incomplete", "two lines"],
)
def test_invalid_access_file_raises_invalid_error(tmp_path, content):
    (path := tmp_path / "me.json").write_bytes(content)
    with pytest.raises(InvalidError, match=r"me\.json is not an access file"):
        Operator(path).status()


def test_wait_timeout_reports_the_study_activity(sqlite_harness):
    sqlite_harness.create_study()
    with pytest.raises(TimeoutError, match="still waiting for sites to join"):
        sqlite_harness.operator.wait("study", timeout=0)


def test_model_above_message_limit_is_exported_completely(sqlite_harness, tmp_path):
    sqlite_harness.connect_sites("ab")
    sqlite_harness.create_study(
        model={"hidden": [1200, 1200]}, options={"rounds": 1}, budget={"stages": 0}
    )
    sqlite_harness.wait_for_study()
    sqlite_harness.operator.export("study", path := tmp_path / "model.safetensors")

    assert path.stat().st_size > 4 << 20
    assert ExportedModel.load(path).predict_probabilities(studies.make_blobs(5)[0]).shape == (5, 3)


def test_to_dict_returns_counts_as_numbers():
    result = to_dict(operator_pb2.StageResult(stage=1, rows=98))
    assert (result["rows"], result["spent"], "accuracy" in result) == (98, 0, False)

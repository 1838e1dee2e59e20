"""Invalid or oversized input is rejected with its cause, and does not affect other callers."""

from datetime import timedelta

import numpy as np
import pytest

from fedmend.errors import ConflictError, InvalidError, LimitError, NotFoundError
from fedmend.v1 import operator_pb2 as pb
from fedmend.v1.site_pb2 import ArrayHeader, Join, Refusal
from fedmend.wire.limits import MAX_MESSAGE_BYTES
from fedmend.wire.status import UnauthenticatedError
from fedmend_server import limits
from tests.server.harness import make_study_toml
from tests.support.coordinators import TIMEOUT_SECONDS
from tests.support.fake_sites import FakeSite
from tests.support.polling import wait_until

DATA_WITH_TEST_SET = {"kind": "arrays", "shape": [6], "test": "test.npz"}


def send_create_requests(harness, *requests):
    return harness.operator._connection.call_with_retry(
        lambda stub, options: stub.CreateStudy(iter(requests), **options), TIMEOUT_SECONDS
    )


def test_invalid_study_file_is_rejected_without_effect(harness):
    state_before = harness.get_stored_state()
    for text, error_type, message in [
        ("", InvalidError, "classes: Field required"),
        ("name = ", InvalidError, "not valid TOML"),
        ("stagse = 1\n" + make_study_toml(), InvalidError, "unknown key 'stagse'"),
        (make_study_toml(selector="gpeac"), InvalidError, "did you mean 'gpaec'"),
        (make_study_toml(selector="oracle"), InvalidError, "unknown selector 'oracle'"),
        (make_study_toml(options={"round": 3}), InvalidError, "did you mean 'rounds'"),
        (make_study_toml(model={"kind": "custom", "name": "net"}), InvalidError, "is not set up"),
        (make_study_toml(data=DATA_WITH_TEST_SET), InvalidError, "a test set is sent if"),
        (make_study_toml(model={"hidden": [65_536] * 16}), LimitError, "weights to train"),
        ("#" * (1 << 20) + "\n", LimitError, "larger than the limit"),
        ("a = " + "[" * 100_000, LimitError, "nested too deeply"),
        ("#" * MAX_MESSAGE_BYTES, LimitError, "larger than max"),
    ]:
        with pytest.raises(error_type, match=message):
            harness.operator.create_study(text)
    assert harness.get_stored_state() == state_before
    assert not list(harness.state_dir.glob("arrays/*/*"))


def test_invalid_test_set_is_rejected_with_its_cause(sqlite_harness):
    features, labels = np.zeros((5, 6), np.float32), np.zeros(5, int)
    for test_set, message in [
        ((features, labels + 3), "from 0 to 2"),
        ((features[:, 1:], labels), r"are \[5, 5\], not \[5, 6\]"),
        ((features[:0], labels[:0]), "at least one row"),
        ((features + np.inf, labels), "hold infinity"),
    ]:
        with pytest.raises(InvalidError, match=message):
            sqlite_harness.create_study(data=DATA_WITH_TEST_SET, test=test_set)

    for row_count, error_type, message in [
        (9, InvalidError, "72 bytes early"),
        (1 << 29, LimitError, "limit"),
    ]:
        headers = [ArrayHeader(name="labels", dtype="int64", shape=[row_count])]
        with pytest.raises(error_type, match=message):
            send_create_requests(
                sqlite_harness,
                pb.CreateStudyRequest(definition=make_study_toml(), test_set=headers),
            )


def test_duplicate_study_name_conflicts_unless_request_id_matches(harness):
    request = pb.CreateStudyRequest(definition=make_study_toml(), request_id="first")
    assert send_create_requests(harness, request) == send_create_requests(
        harness.restart(), request
    )
    with pytest.raises(ConflictError, match="already a study named study"):
        harness.create_study()
    assert harness.list_audit_actions(study="study") == ["study.create"]


def test_invalid_text_and_numbers_are_rejected_without_effect(harness):
    harness.run_until_first_grants()
    operator, state_before = harness.operator, harness.get_stored_state()
    for make_call, error_type in [
        (lambda: operator.cancel("study", "x" * (limits.MAX_TEXT_LENGTH + 1)), LimitError),
        (lambda: operator.cancel("study", "\0"), InvalidError),
        (lambda: operator.cancel_grant("study", 1, "a", "\x1b[2J"), InvalidError),
        (lambda: list(operator.audit(site="\0")), InvalidError),
        (lambda: operator.study("\0" * 100_000), NotFoundError),
        (lambda: operator.remove_member("study", "'; --"), NotFoundError),
        (lambda: operator.set_budget("study", limits.MAX_BUDGET + 1), InvalidError),
        (lambda: operator.invite("z", ttl=timedelta(days=-1)), InvalidError),
        (lambda: operator.invite("z", ttl=timedelta(days=366)), InvalidError),
        (lambda: harness.create_study(name="other", seed=-1), InvalidError),
    ]:
        with pytest.raises(error_type):
            make_call()
    assert harness.get_stored_state() == state_before


def test_study_or_account_above_limit_raises_limit_error(sqlite_harness, monkeypatch):
    monkeypatch.setattr("fedmend_server.coordinator.MAX_ACTIVE_STUDIES", 1)
    monkeypatch.setattr("fedmend_server.identity.account_registry.MAX_ACCOUNTS", 2)
    sqlite_harness.create_study()
    sqlite_harness.operator.invite("a")

    with pytest.raises(LimitError, match="at most 1 studies"):
        sqlite_harness.create_study(name="second")
    with pytest.raises(LimitError, match="at most 2 sites and users"):
        sqlite_harness.operator.invite("b")
    sqlite_harness.operator.cancel("study")
    sqlite_harness.create_study(name="second")


def test_oversized_frame_closes_only_its_stream(sqlite_harness):
    site_a, site_b = sqlite_harness.run_until_first_grants()
    site_a.send_frames(bytes(MAX_MESSAGE_BYTES + 1))

    assert isinstance(wait_until(lambda: site_a.stream_error), LimitError)
    assert site_b.stream_error is None
    sqlite_harness.complete_study([site_a.open_stream(), site_b])


def test_stream_above_per_site_limit_raises_limit_error(sqlite_harness):
    site_a, site_b = sqlite_harness.run_until_first_grants()
    for _ in range(limits.MAX_STREAMS_PER_SITE):
        sqlite_harness.fake_sites.append(
            duplicate_site := FakeSite(site_a.invitation.encode(), "a")
        )
        duplicate_site.credential = site_a.credential
        duplicate_site.open_stream()
        wait_until(
            lambda duplicate_site=duplicate_site: (
                duplicate_site.memberships or duplicate_site.stream_error
            )
        )

    assert [type(site.stream_error) for site in sqlite_harness.fake_sites[2:]] == [
        type(None)
    ] * 3 + [LimitError]
    assert sqlite_harness.complete_study([site_a, site_b]).budget.spent == 24


def test_failed_enrolments_are_rate_limited_for_a_minute(sqlite_harness, advance_clock):
    (site_a,) = sqlite_harness.connect_sites("a")
    valid_site = sqlite_harness.invite_site("b")
    invalid_site = sqlite_harness.invite_site("c")
    sqlite_harness.invite_site("c")
    for _ in range(limits.MAX_FAILED_ENROLLMENTS):
        with pytest.raises(UnauthenticatedError):
            invalid_site.enroll()

    with pytest.raises(LimitError, match="too many failed enrolments"):
        invalid_site.enroll()
    assert site_a.call_rpc("GetMembership").site == "a"
    advance_clock(minutes=1)
    assert valid_site.enroll().site == "b"


def test_site_audit_events_are_rate_limited_per_site(sqlite_harness, advance_clock, monkeypatch):
    monkeypatch.setattr("fedmend_server.store.cache.MAX_SITE_EVENTS", 5)
    site_a, site_b = sqlite_harness.run_until_first_grants()
    for _ in range(10):
        site_a.send_message(refusal=Refusal(study="study", reason=Refusal.POLICY))
        site_a.send_message(join=Join(study="study"))

    assert "too many changes by this site" in site_a.wait_for_rejection()
    # The offer of the grant is not the site's own event, so it does not count towards the limit.
    assert len(sqlite_harness.list_audit_actions(study="study", site="a")) == 1 + 5
    assert site_b.report_grant(site_b.wait_for_grant()).reviewed == 6
    advance_clock(minutes=1)
    assert site_a.report_grant(site_a.wait_for_grant()).reviewed == 6


def test_status_responds_with_more_streams_than_pool_threads(sqlite_harness):
    sqlite_harness.connect_sites([f"site-{index}" for index in range(40)])
    sqlite_harness.wait_for_online_count(40)
    assert sqlite_harness.operator.status().sites == 40

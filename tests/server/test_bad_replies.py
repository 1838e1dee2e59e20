"""An invalid reply is rejected with its cause, has no effect, and does not block a valid one."""

import numpy as np
import pytest
from safetensors.numpy import load

from fedmend.errors import InvalidError
from fedmend.study.tasks import MAX_COUNT
from fedmend.v1.site_pb2 import ArrayHeader, Join, Reply, SiteMessage
from fedmend.wire.arrays import build_headers
from fedmend.wire.frames import encode_frames
from tests.support.polling import wait_until

TRAINING_ONLY = {"budget": {"stages": 0}}


def replace_one_weight(value):
    return lambda valid: {"weights": np.append(valid["weights"][1:], np.float32(value))}


INVALID_ARRAYS = [
    (replace_one_weight("nan"), "'weights' holds NaN or infinity"),
    (replace_one_weight("-inf"), "'weights' holds NaN or infinity"),
    (lambda valid: {"weights": valid["weights"][1:]}, "float32[20], but must be float32[21]"),
    (lambda valid: {"weights": valid["weights"].reshape(3, 7)}, "is float32[3, 7], but must be"),
    (lambda valid: {"weights": valid["weights"].astype("float16")}, "is float16[21], but must be"),
    (lambda valid: {"wieghts": valid["weights"]}, "holds exactly ['weights']"),
    (lambda valid: {}, "holds exactly ['weights']"),
    (lambda valid: valid | {"ids": np.arange(3)}, "larger than the limit of 84"),
]
INVALID_HEADERS = [
    ([("weights", "float32", [1 << 30])], "larger than the limit of 84"),
    ([("weights", "float32", [1 << 62, 1 << 62])], "past the limit"),
    ([("weights", "float32", [-21])], "negative length"),
    ([("weights", "object", [21])], "type is not one of"),
    ([("weights", "float32", [1])] * 2, "the same name"),
    ([("weights", "float32", [20])], "more bytes came"),
]


def train_baseline_model(harness, **overrides):
    harness.create_study(name="baseline", **overrides)
    harness.wait_for_study(study="baseline")
    return load(harness.export_model("baseline"))


def assert_final_model_equals(harness, expected):
    harness.wait_for_study()
    for name, values in load(harness.export_model()).items():
        np.testing.assert_array_equal(values, expected[name])


def test_invalid_arrays_are_reported_to_site_and_operator(harness):
    site_a, _ = harness.connect_sites("ab")
    expected = train_baseline_model(harness, **TRAINING_ONLY)
    site_a.hold_task("train")
    harness.create_study(**TRAINING_ONLY)
    task = site_a.wait_for_held_task()
    valid, state_before = site_a.compute_reply(task), harness.get_stored_state()

    def assert_rejected(message):
        assert message in site_a.wait_for_rejection()
        assert message in harness.wait_until_blocked_on("a").waiting_for[0].note

    for corrupt_reply, message in INVALID_ARRAYS:
        site_a.send_reply(task, corrupt_reply(valid))
        assert_rejected(message)
    for layout, message in INVALID_HEADERS:
        headers = [
            ArrayHeader(name=name, dtype=dtype, shape=shape) for name, dtype, shape in layout
        ]
        site_a.send_message(valid, reply=Reply(study="study", serial=task.serial, arrays=headers))
        assert_rejected(message)
    assert harness.get_stored_state() == state_before
    site_a.send_reply(task, valid)
    assert_final_model_equals(harness, expected)


@pytest.mark.parametrize(
    ("phase", "field", "value", "message"),
    [
        ("describe", "rows", -1, "a count outside 0 to"),
        ("describe", "rows", MAX_COUNT + 1, "a count outside 0 to"),
        ("describe", "feature_mean", np.nan, "NaN or infinity"),
        ("probe", "sketches", np.inf, "NaN or infinity"),
        ("probe", "weights_digest", 0, "must run the same model"),
        ("assess", "loss", np.nan, "NaN or infinity"),
    ],
)
def test_invalid_value_is_rejected_in_every_phase(sqlite_harness, phase, field, value, message):
    site_a, _ = sqlite_harness.connect_sites("ab")
    site_a.hold_task(phase)
    sqlite_harness.create_study(selector="gpaec")
    valid = site_a.compute_reply(task := site_a.wait_for_held_task())

    site_a.send_reply(task, valid | {field: np.full_like(valid[field], value)})
    assert message in site_a.wait_for_rejection()
    site_a.send_reply(task, valid)
    sqlite_harness.wait_for_grants(1)


def make_extreme_array(values, sign):
    """Return an array like `values` with the lowest (`sign` -1), zero or highest valid value."""
    if values.dtype == np.uint8:
        return values  # The weights digest has only one valid value.
    if values.dtype == np.int64:
        return np.full_like(values, MAX_COUNT if sign > 0 else 0)
    return np.full_like(values, sign * np.finfo(values.dtype).max)


@pytest.mark.parametrize("selector", ["gpaec", "audit"])
@pytest.mark.parametrize("sign", [-1, 0, 1])
def test_extreme_valid_replies_leave_model_and_scores_finite(sqlite_harness, selector, sign):
    *_, adversarial_site = sqlite_harness.connect_sites("abcd")
    compute_reply = adversarial_site.compute_reply
    adversarial_site.compute_reply = lambda task: {
        name: make_extreme_array(values, sign) for name, values in compute_reply(task).items()
    }
    sqlite_harness.create_study(selector=selector)

    study = sqlite_harness.wait_for_study(lambda study: study.problem or study.results)
    assert not study.problem
    assert all(np.isfinite(values).all() for values in load(sqlite_harness.export_model()).values())
    verdicts = sqlite_harness.operator.decision("study").verdicts
    assert all(np.isfinite(list(verdict.scores.values())).all() for verdict in verdicts)


def test_identical_gradients_still_allocate_the_whole_stage_budget(sqlite_harness):
    # All fake sites have the same rows, and so the same gradients.
    sqlite_harness.run_until_first_grants("abc", selector="gpaec")
    assert sum(reviews for _, reviews, _ in sqlite_harness.get_ledger().values()) == 12


def test_stale_duplicate_and_unrequested_replies_are_rejected_without_effect(harness):
    site_a, site_b, nonmember = harness.connect_sites("abc")
    expected = train_baseline_model(harness, sites=["a", "b"], **TRAINING_ONLY)
    site_b.hold_task("train", round_index=1)
    harness.create_study(sites=["a", "b"], **TRAINING_ONLY)
    task = site_b.wait_for_held_task()
    harness.wait_until_blocked_on("b")
    other_arrays = {"weights": np.ones(21, np.float32)}

    for site, overrides, message in [
        (site_a, {}, "a has already answered"),
        (site_b, {"serial": task.serial - 1}, "is not open"),
        (site_b, {"serial": task.serial + 1}, "is not open"),
        (site_b, {"study": "baseline"}, "is not open"),
        (site_b, {"study": "nothing"}, "no study is named 'nothing'"),
        (nonmember, {}, "no study is named 'study'"),
    ]:
        site.send_reply(task, other_arrays, **overrides)
        assert message in site.wait_for_rejection()
    harness.operator.add_member("study", "c")
    nonmember.send_reply(task, other_arrays)
    assert "c was not asked" in nonmember.wait_for_rejection()

    site_b.send_reply(task)
    assert_final_model_equals(harness, expected)


@pytest.mark.parametrize("width", [900, 1_500], ids=["3 MB", "9 MB"])
def test_interrupted_upload_is_discarded(sqlite_harness, width):
    settings = {"model": {"hidden": [width, width]}, "options": {"rounds": 1}, **TRAINING_ONLY}
    settings["compression"] = False  # So that a reply has several frames.
    site_a, _ = sqlite_harness.connect_sites("ab")
    expected = train_baseline_model(sqlite_harness, **settings)
    site_a.hold_task("train")
    sqlite_harness.create_study(**settings)
    task = site_a.wait_for_held_task()
    other_arrays = {name: values + 1 for name, values in site_a.compute_reply(task).items()}
    header = SiteMessage(
        reply=Reply(study="study", serial=task.serial, arrays=build_headers(other_arrays))
    )
    *leading_frames, last_frame = encode_frames(header, other_arrays)

    site_a.send_frames(*leading_frames)
    site_a.send_message(join=Join(study="nothing"))
    site_a.send_frames(last_frame, *leading_frames)
    site_a.wait_for_rejection()
    sqlite_harness.wait_until_blocked_on("a")
    site_a.open_stream()  # Reconnecting aborts the second upload; the task is resent.
    assert_final_model_equals(sqlite_harness, expected)


def test_malformed_frame_closes_only_its_stream(sqlite_harness):
    site_a, site_b = sqlite_harness.run_until_first_grants()
    site_a.send_frames(b"\xff\xff\xff")

    assert isinstance(wait_until(lambda: site_a.stream_error), InvalidError)
    assert "not a SiteMessage" in str(site_a.stream_error)
    sqlite_harness.complete_study([site_a.open_stream(), site_b])

"""The distribution, independence and reproducibility of a site's noise."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fedmend.privacy.noise import _CHUNK_VALUE_COUNT, SECRET_BYTES, NoiseSource, hash_task
from fedmend.site.output_filter import release_with_noise
from fedmend.study.tasks import Field, Mechanism, Phase, Task
from tests.support.private_studies import SECRETS, SITES, build_private_components

SAMPLE_SIZE = 100_001
MAX_CORRELATION = 4 / SAMPLE_SIZE**0.5
VALUES = np.linspace(-50, 50, SAMPLE_SIZE)


def draw_noise(site=SITES[0], purpose=b"a", values=VALUES, std=2.0, secrets=SECRETS, scale=1.0):
    return NoiseSource(secrets, scale).add_noise(site, purpose, values, std) - values


def assert_independent(first, second):
    assert abs(np.corrcoef(first, second)[0, 1]) < MAX_CORRELATION
    assert abs(np.corrcoef(first**2, second**2)[0, 1]) < MAX_CORRELATION


@pytest.mark.parametrize(("std", "scale"), [(1e-3, 1), (2.0, 1), (2.0, 3)])
def test_noise_is_gaussian(std, scale):
    noise = draw_noise(std=std, scale=scale) / (std * scale)
    assert stats.kstest(noise, "norm").pvalue > 0.001
    assert noise.std() == pytest.approx(1, abs=0.01)
    assert (abs(noise) > 3).mean() == pytest.approx(2 * stats.norm.sf(3), rel=0.25)


@pytest.mark.parametrize("lag", [1, _CHUNK_VALUE_COUNT // 2, _CHUNK_VALUE_COUNT])
def test_entries_are_independent(lag):
    noise = draw_noise()
    assert_independent(noise, np.roll(noise, lag))


def test_exact_repeat_returns_identical_bytes():
    assert draw_noise().tobytes() == draw_noise(values=VALUES.copy()).tobytes()


@pytest.mark.parametrize(
    "change",
    [
        {"purpose": b"b"},
        {"site": SITES[1]},
        {"secrets": {SITES[0]: b"x" * SECRET_BYTES}},
        {"std": 2.001},
        {"scale": 1.001},
        {"values": np.append(VALUES[:-1], 51)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_release_has_independent_noise(change):
    assert_independent(draw_noise(), draw_noise(**change))


def test_low_bits_do_not_reveal_the_input():
    noisy = NoiseSource(SECRETS).add_noise(SITES[0], b"a", VALUES, 1.0)
    assert not (noisy % 2**-6).any()
    assert not np.signbit(noisy[noisy == 0]).any()


def test_non_finite_input_is_released_as_zero():
    values, noise = np.array([np.nan, np.inf, -np.inf]), NoiseSource(SECRETS)
    expected = noise.add_noise(SITES[0], b"a", np.zeros(3), 1.0)
    assert noise.add_noise(SITES[0], b"a", values, 1.0).tobytes() == expected.tobytes()


def test_output_filter_adds_the_planned_noise_to_each_field():
    plan = build_private_components().privacy_plan
    field = Field((SAMPLE_SIZE,), "float32", "", mechanism=Mechanism(3, 0.25))
    sums = dict.fromkeys(["first", "second", "undeclared"], np.zeros((2, SAMPLE_SIZE)))
    fields = {"first": field, "second": field}
    reply = release_with_noise(fields, sums, SITES, plan, NoiseSource(SECRETS), b"task")
    assert reply.keys() == fields.keys()
    assert reply["first"].std(1) == pytest.approx(3 / (0.5 * plan.mu), rel=0.01)
    assert_independent(reply["first"][0], reply["second"][0])
    assert_independent(*reply["first"])


def test_task_digest_covers_every_part_of_the_task():
    zeros = np.zeros(4, np.float32)
    task = Task(Phase.TRAIN, 1, 0, 7, {"weights": zeros})
    changes = [{}, {"phase": Phase.ASSESS}, {"stage": 2}, {"round": 1}, {"seed": 8}]
    changes += [{"arrays": {"centre": zeros}}]
    changes += [
        {"arrays": {"weights": values}}
        for values in (zeros + 1, zeros.reshape(2, 2), zeros.view(np.int32))
    ]
    assert len({hash_task(replace(task, **change)) for change in changes}) == len(changes)
    assert hash_task(task) == hash_task(replace(task, arrays={"weights": zeros.copy()}))

import math
import subprocess
import sys

import numpy as np
import pytest

from fedmend.errors import InvalidError
from fedmend.site import private_scaling
from fedmend.site.private_scaling_bins import KNOT_EXPONENTS, MISSING_BIN, ZERO_BIN
from fedmend.site.site_data import SiteData
from fedmend.site.task_context import TaskContext
from fedmend.study.data_spec import DataSpec
from fedmend.study.tasks import Phase, Task

ROUNDS = range(private_scaling.ROUND_COUNT)
MU_BY_EPSILON = {8: 1.663, 1: 0.268}
EXTREME_VALUES = [0, -0.0, 1e-44, 2.0**-36, 1, -4, 9999, 2.0**44, 3e38, -3e38, np.inf, np.nan]
MIXED_TABLE = DataSpec(
    kind="table", features=("age", "ward", "dose"), categories={"ward": ("a", "b")}
)


def make_table_spec(feature_count):
    return DataSpec(kind="table", features=tuple(f"f{index}" for index in range(feature_count)))


def make_array_spec(*shape):
    return DataSpec(kind="arrays", shape=shape)


def compute_sums(data_spec, features, round_index=0, arrays=None, site_count=1, **fields):
    row_count, row_counts = len(features), np.full(site_count, len(features) // site_count)
    site_data = SiteData(
        tuple(f"site-{index}" for index in range(site_count)),
        row_counts,
        np.asarray(features, np.float32),
        labels=np.zeros(row_count, np.int64),
        reviewed=np.zeros(row_count, bool),
        capacity=row_counts,
        **{"held_out": np.zeros(row_count, bool)} | fields,
    )
    task = Task(Phase.DESCRIBE, 1, round_index, 0, arrays or {})
    context = TaskContext(task, None, site_data, np.arange(site_count))
    return private_scaling.compute_sums(context, data_spec)


def estimate_scaling(data_spec, features, epsilon=8, site_count=4, corrupt=None, seed=0, **fields):
    """Run every round with 5% of the budget. `corrupt` modifies each noisy array in place."""
    rng, estimate = np.random.default_rng(seed), {}
    for round_index in ROUNDS:
        reply_fields = private_scaling.get_reply_fields(data_spec, round_index, 0.05)
        sums = compute_sums(data_spec, features, round_index, estimate, site_count, **fields)
        noise_stds = {}
        for name, field in reply_fields.items():
            mu = MU_BY_EPSILON[epsilon] * math.sqrt(field.mechanism.budget_fraction)
            noise_stds[name] = field.mechanism.sensitivity / mu
            sums[name] = rng.normal(sums[name], noise_stds[name]).astype(field.dtype)
            if corrupt:
                corrupt(sums[name], rng)
            assert field.find_problem(sums[name]) is None
        estimate = private_scaling.update_estimate(
            estimate, round_index, data_spec, sums, noise_stds
        )
    assert estimate.keys() == {"centre", "spread"}
    for values in estimate.values():
        assert (values.dtype, values.shape) == (np.float32, data_spec.input_shape[:1])
        assert np.isfinite(values).all()
    assert (estimate["spread"] > 0).all()
    return estimate


def assert_near_exact(estimate, features, max_ratio=2, max_offset=0.75):
    axes = (0, *range(2, features.ndim))
    mean, std = np.nanmean(features, axes), np.nanstd(features, axes)
    np.testing.assert_array_less(np.abs(np.log(estimate["spread"] / std)), math.log(max_ratio))
    np.testing.assert_array_less(np.abs(estimate["centre"] - mean) / std, max_offset)


def make_clinical_features(row_count):
    """Return 7 columns of unrelated scales and offsets, with indicators and missing values."""
    normal = np.random.default_rng(0).normal(size=(7, row_count))
    features = normal.T * [9, 2e4, 1e-3, 0.6, 20, 1, 1] + [54, 3e4, 0, 37, -80, 0, 0]
    features[:, 5], features[:, 6] = normal[5] > 0.7, 1 + (normal[6] > 0.5)
    features[::3, 4] = np.nan
    return features


@pytest.mark.parametrize("round_index", ROUNDS)
@pytest.mark.parametrize(
    "data_spec", [MIXED_TABLE, make_array_spec(1100), make_array_spec(3, 12, 12)]
)
def test_removing_one_patient_changes_each_field_by_at_most_its_sensitivity(data_spec, round_index):
    rng, shape = np.random.default_rng(round_index), data_spec.input_shape
    fields = private_scaling.get_reply_fields(data_spec, round_index, 0.05)
    max_ratios = dict.fromkeys(fields, 0)
    for trial in range(8):
        patients = np.append(rng.integers(4, size=9), np.full(30, 4))
        features = rng.choice([*EXTREME_VALUES, *rng.normal(size=9)], (39, *shape))
        if trial % 2:  # Equal values reach the bound.
            features[9:] = rng.choice(EXTREME_VALUES) if trial > 1 else np.nan
        arrays = {
            key: rng.choice([*EXTREME_VALUES, 1e300, -1], shape[0]) for key in ("centre", "spread")
        }
        first, second = (
            compute_sums(data_spec, features[:end], round_index, arrays, patients=patients[:end])
            for end in (39, 9)
        )
        assert first.keys() == fields.keys()
        for name, field in fields.items():
            ratio = np.linalg.norm(first[name] - second[name]) / field.mechanism.sensitivity
            assert ratio <= 1 + 1e-6
            max_ratios[name] = max(max_ratios[name], ratio)
    assert max_ratios == pytest.approx(dict.fromkeys(fields, 1))


def test_sums_match_values_computed_by_hand():
    features = [[2, 1, 0, 0], [-4, 0, 1, np.nan], [0, 1, 0, np.inf], [7, 1, 0, 7]]
    fields = {"patients": np.array([0, 1, 1, 2]), "held_out": np.arange(4) == 3}
    sums = compute_sums(MIXED_TABLE, features, **fields)
    expected = np.zeros((2, MISSING_BIN + 1))
    knot = KNOT_EXPONENTS.tolist().index(0)
    expected[0, [knot, knot + 1, ZERO_BIN]] = 0.5**0.5, 0.5**0.5 + 0.5, 0.5
    expected[1, [ZERO_BIN, MISSING_BIN]] = 1
    np.testing.assert_allclose(sums["feature_histogram"], [expected], atol=1e-6)
    assert sums["feature_patients"].tolist() == [2]

    arrays = {"centre": np.array([2, 0, 0, 0]), "spread": np.array([0.9, 1, 1, 1])}
    angles, weights = np.array([0, -3, -2]), np.array([1, 0.5, 0.5])  # -6 is clipped to -3.
    expected = [[weights @ np.cos(angles), weights @ np.sin(angles), 0], [1, 0, 1]]
    sums = compute_sums(MIXED_TABLE, features, 1, arrays, **fields)
    np.testing.assert_allclose(sums["feature_phase"], [expected], atol=1e-6)


def test_rounds_together_spend_the_budget_fraction():
    fractions = [
        field.mechanism.budget_fraction
        for round_index in ROUNDS
        for field in private_scaling.get_reply_fields(MIXED_TABLE, round_index, 0.05).values()
    ]
    assert sum(fractions) == pytest.approx(0.05, rel=1e-12)


@pytest.mark.parametrize(
    ("epsilon", "row_count", "site_count"), [(8, 1600, 4), (1, 10_000, 4), (8, 800, 1)]
)
def test_features_of_unrelated_scales_are_located(epsilon, row_count, site_count):
    features = make_clinical_features(row_count)
    estimate = estimate_scaling(make_table_spec(7), features, epsilon, site_count)
    assert_near_exact(estimate, features)


def multiply_last_site(values, rng):
    values[-1] *= 1e6


@pytest.mark.parametrize(
    ("rows", "corrupt"),
    [(slice(3), None), (slice(-600, None), None), (slice(-600, None), multiply_last_site)],
)
def test_outlier_rows_and_one_lying_site_change_little(rows, corrupt):
    features = make_clinical_features(2400)
    corrupted = features.copy()
    corrupted[rows] = 9999
    assert_near_exact(estimate_scaling(make_table_spec(7), corrupted, corrupt=corrupt), features)


def test_arbitrary_replies_give_a_finite_estimate():
    def randomize(values, rng):
        values[:] = rng.choice([0, 1, -1e3, 1e3, 3e38, -3e38], values.shape)

    for seed in range(4):
        estimate_scaling(make_table_spec(2), np.ones((12, 2)), 8, seed + 1, randomize, seed)


def test_images_are_scaled_by_channel():
    noise = np.random.default_rng(0).normal(size=(600, 3, 16, 16))
    images = noise * np.reshape([50, 10, 0.2], (3, 1, 1)) + np.reshape([120, 30, 0.5], (3, 1, 1))
    estimate = estimate_scaling(DataSpec(kind="images", shape=(3, 16, 16)), images)
    assert_near_exact(estimate, images, max_ratio=1.3, max_offset=0.25)


@pytest.mark.parametrize("feature_count", [64, 1100])
def test_many_features_of_few_patients_get_a_pooled_scaling(feature_count):
    features = np.random.default_rng(0).normal(300, 100, (720, feature_count))
    estimate = estimate_scaling(
        make_array_spec(feature_count), features, patients=np.arange(720) // 3
    )
    assert_near_exact(estimate, features, max_ratio=2.5, max_offset=1)


@pytest.mark.parametrize("seed", range(4))
def test_arrays_of_too_few_patients_stay_unscaled(seed):
    features = np.random.default_rng(seed).normal(size=(40, 16))
    estimate = estimate_scaling(make_array_spec(16), features, epsilon=1, seed=seed)
    assert_near_exact(estimate, features, max_ratio=2, max_offset=1)


def test_categories_are_not_scaled():
    features = np.random.default_rng(0).normal(50, 5, (800, 4))
    estimate = estimate_scaling(MIXED_TABLE, features)
    assert (estimate["centre"][1:3].tolist(), estimate["spread"][1:3].tolist()) == ([0, 0], [1, 1])
    np.testing.assert_allclose(estimate["centre"][[0, 3]], 50, atol=2)
    data_spec = DataSpec(kind="table", features=("ward",), categories={"ward": ("a", "b")})
    assert estimate_scaling(data_spec, features[:, :2])["spread"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("round_index", "arrays", "message"),
    [
        (private_scaling.ROUND_COUNT, {}, "has rounds 0 to"),
        (-1, {}, "got -1"),
        (1, {}, r"'centre' of shape \(4,\), got None"),
        (1, {"centre": np.zeros(4), "spread": np.ones((4, 9))}, r"'spread' .* got \(4, 9\)"),
    ],
)
def test_malformed_task_raises_invalid_error(round_index, arrays, message):
    with pytest.raises(InvalidError, match=message):
        compute_sums(MIXED_TABLE, np.ones((5, 4)), round_index, arrays)


def test_import_does_not_load_torch():
    code = "import sys, fedmend.site.private_scaling, fedmend.site.private_probes; "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)

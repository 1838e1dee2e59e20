import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmend.models.scaling import ScaledInputs, compute_site_statistics, pool_statistics
from fedmend.study.data_spec import DataSpec


def stack_site_statistics(site_features, data_spec=None):
    data_spec = data_spec or DataSpec(kind="arrays", shape=site_features[0].shape[1:])
    replies = [
        compute_site_statistics(data_spec, features, np.arange(len(features)))
        for features in site_features
    ]
    return {name: np.stack([reply[name] for reply in replies]) for name in replies[0]}


@given(st.integers(0, 2**32), st.sampled_from([(3,), (3, 4, 4)]), st.integers(2, 6))
def test_pooled_statistics_equal_those_of_the_concatenated_rows(seed, shape, site_count):
    rng = np.random.default_rng(seed)
    site_features = [
        rng.normal(rng.normal(500), 2, (rng.integers(20, 60), *shape)) for _ in range(site_count)
    ]
    site_features[0][:7, 1] = np.nan
    scaling = pool_statistics(stack_site_statistics(site_features))
    values = np.concatenate(site_features).swapaxes(0, 1).reshape(3, -1)
    np.testing.assert_allclose(scaling["centre"], np.nanmean(values, axis=1), rtol=1e-6)
    np.testing.assert_allclose(scaling["spread"], np.nanstd(values, axis=1), rtol=1e-5)


@pytest.mark.parametrize("falsified_field", ["feature_mean", "feature_spread"])
def test_one_site_cannot_scale_other_sites_inputs_to_a_constant(falsified_field):
    site_features = list(np.random.default_rng(0).normal(size=(3, 50, 2)))
    statistics = stack_site_statistics(site_features)
    statistics[falsified_field][0], statistics["feature_rows"][0] = 1e300, 10**12
    inputs = ScaledInputs(site_features[1], pool_statistics(statistics))[np.arange(50)]
    assert inputs.std(0).min() > 0.05


def test_missing_constant_and_outlier_values_scale_to_bounded_inputs():
    features = np.tile([7.3, np.nan, 0.0], (10, 1))
    features[::2, 2] = 1
    scaling = pool_statistics(stack_site_statistics([features, features]))
    inputs = ScaledInputs(np.array([[7.3, np.nan, 1e9], [7.3, 2, np.nan]]), scaling)
    np.testing.assert_allclose(inputs[np.arange(2)], [[0, 0, 10], [0, 2, 0]], atol=1e-6)


def test_one_hot_columns_report_zero_rows():
    data_spec = DataSpec(kind="table", features=["ward", "age"], categories={"ward": ["a", "b"]})
    statistics = stack_site_statistics([np.ones((9, 3))], data_spec)
    assert statistics["feature_rows"].tolist() == [[0, 0, 9]]


@pytest.mark.parametrize("row_count", [6, 40, 5_000])
@pytest.mark.parametrize("outlier", [9999, -9999, 3e38])
@pytest.mark.parametrize("shape", [None, (4,), (4, 3, 3)], ids=["table", "vectors", "images"])
def test_one_row_of_gross_outliers_does_not_change_the_statistics(shape, outlier, row_count):
    data_spec = None if shape else DataSpec(kind="table", features=list("abcd"))
    features = np.random.default_rng(0).normal(240, 50, (row_count, *(shape or (4,))))
    features[:, 1], features[:, 2], features[::3, 3] = 0, features[:, 2] > 280, np.nan
    corrupted = np.concatenate([np.full_like(features[:1], outlier), features])
    expected, actual = (stack_site_statistics([rows], data_spec) for rows in (features, corrupted))
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=1e-9, err_msg=name)

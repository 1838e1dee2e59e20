"""GPAEC compared with a direct implementation of the paper's equations 5 to 10."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from fedmend.errors import InvalidError
from fedmend.selection import gpaec_scores, inconsistency
from tests.support.situations import get_grant_sizes, make_selector, make_situation


def compute_reference_kernel(sketches):
    kernels = []
    for gradients in sketches.astype(float):
        a = 1 / np.mean(np.sum((gradients - gradients.mean(axis=0)) ** 2, axis=1))
        kernels.append(np.exp(-a * cdist(gradients, gradients, "sqeuclidean")))
    return np.mean(kernels, axis=0)


def compute_reference_posterior(kernel, p, others):
    """Return equation 5's variance and equation 7's weights for site `p`."""
    k = kernel[p, others]
    weights = np.linalg.solve(kernel[np.ix_(others, others)] + 1e-8 * np.eye(len(others)), k)
    return 1 - k @ weights, weights


def compute_reference_scores(kernel, losses):
    variances, residuals = [], []
    for p in range(len(losses)):
        others = [i for i in range(len(losses)) if i != p]
        variance, weights = compute_reference_posterior(kernel, p, others)
        variances.append(variance)
        residuals.append(losses[p] - losses[others] @ weights)
    return np.array(variances), np.array(residuals)


def compute_reference_picks(kernel, losses, eligible, pick_count):
    variances, residuals = compute_reference_scores(kernel, losses)
    picked = []
    for _ in range(pick_count):
        remaining = [p for p in eligible if p not in picked]
        v = np.array(
            [variances[p] + compute_reference_posterior(kernel, p, picked)[0] for p in remaining]
        )
        picked.append(remaining[np.argmin(rankdata(-v) + rankdata(np.abs(residuals[remaining])))])
    return picked


def make_inputs(site_count, seed=0, index_count=12, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return rng.normal(3, 1, (3, site_count, index_count)).astype(dtype), rng.uniform(
        0.5, 3, site_count
    )


def run_gpaec(sketches, losses, room, reviews, **overrides):
    evidence = {"sketches": sketches.swapaxes(0, 1), "loss": losses}
    return make_selector("gpaec").select(make_situation(room, reviews, evidence, **overrides))


@given(st.integers(2, 25), st.integers(0, 99))
def test_closed_form_equals_leave_one_out_reference(site_count, seed):
    sketches, losses = make_inputs(site_count, seed)
    variances, residuals = compute_reference_scores(compute_reference_kernel(sketches), losses)
    scores = gpaec_scores(sketches, losses)
    np.testing.assert_allclose(scores.inconsistency, variances, atol=1e-12)
    np.testing.assert_allclose(scores.loss_residual, residuals, atol=1e-12)


@given(st.integers(0, 99))
def test_picks_follow_equations_9_and_10(seed):
    sketches, losses = make_inputs(20, seed)
    room = np.where(np.arange(20) % 5, 10, 0)
    expected = compute_reference_picks(
        compute_reference_kernel(sketches), losses, np.flatnonzero(room), 8
    )
    assert list(get_grant_sizes(run_gpaec(sketches, losses, room, 80))) == expected


@pytest.mark.parametrize("rank", [1, 2, 40])
def test_float32_sketches_match_reference_at_any_rank(rank):
    sketches, losses = make_inputs(200, index_count=rank)
    sketches = (sketches @ np.random.default_rng(1).normal(size=(rank, 60))).astype(np.float32)
    variances, residuals = compute_reference_scores(compute_reference_kernel(sketches), losses)
    scores = gpaec_scores(sketches, losses)
    np.testing.assert_allclose(scores.inconsistency, variances, rtol=1e-4, atol=1e-12)
    np.testing.assert_allclose(scores.loss_residual, residuals, atol=1e-4)


@pytest.mark.parametrize("site_count", [1, 2, 5, 250])
def test_identical_sites_tie_and_are_picked_in_name_order(site_count):
    selection = run_gpaec(
        np.full((3, site_count, 4), 0.1, np.float32), np.zeros(site_count), [5] * site_count, 10
    )
    assert list(get_grant_sizes(selection)) == [0, 1][:site_count]
    assert selection.scores["s0000"]["tied_with"] == site_count - 1
    assert ("name sorts first" in selection.grants[0].reason) == (site_count > 1)


@pytest.mark.parametrize("site_count", [6, 250])
@pytest.mark.parametrize("scale", [1e-30, 1e-22, 1e19, 3e38])
def test_inconsistency_is_invariant_to_sketch_scale(site_count, scale):
    sketches, losses = make_inputs(site_count, dtype=np.float32)
    scaled = gpaec_scores(sketches / 10 * np.float32(scale), losses)
    expected = gpaec_scores(sketches, losses)
    np.testing.assert_allclose(scaled.inconsistency, expected.inconsistency, rtol=1e-4)


@pytest.mark.parametrize("site_count", [6, 250])
def test_huge_values_at_one_site_keep_all_scores_finite(site_count):
    sketches, losses = make_inputs(site_count, dtype=np.float32)
    sketches[:, 3], losses[3] = 3e38, 3e38
    selection = run_gpaec(sketches, losses.astype(np.float32), [5] * site_count, 10)
    assert sum(get_grant_sizes(selection).values()) == 10
    assert selection.scores["s0003"]["inconsistency"] == pytest.approx(1, abs=1e-4)
    assert all("loss_residual" in scores for scores in selection.scores.values())


@pytest.mark.parametrize("use_threads", [False, True])
def test_sites_above_max_group_size_are_scored_in_groups(monkeypatch, tmp_path, use_threads):
    monkeypatch.setattr(inconsistency, "MAX_GROUP_SIZE", 10)
    monkeypatch.setattr(inconsistency, "_GROUPS_PER_PASS", 2)
    sketches, losses = make_inputs(25)
    np.save(tmp_path / "sketches.npy", sketches)
    with ThreadPoolExecutor(2) as pool:
        mapped_sketches = np.load(tmp_path / "sketches.npy", mmap_mode="r")
        scores = gpaec_scores(mapped_sketches, losses, seed=4, map=pool.map if use_threads else map)
    groups = [
        site_indices for site_indices, _ in inconsistency.score_groups(sketches, losses, seed=4)
    ]
    assert sorted(map(len, groups)) == [8, 8, 9]
    assert sorted(np.concatenate(groups)) == list(range(25))
    for site_indices in groups:
        variances, _ = compute_reference_scores(
            compute_reference_kernel(sketches[:, site_indices]), losses[site_indices]
        )
        np.testing.assert_allclose(scores.inconsistency[site_indices], variances, atol=1e-12)


def test_pick_lowers_diversity_only_in_its_own_group(monkeypatch):
    monkeypatch.setattr(inconsistency, "MAX_GROUP_SIZE", 10)
    scores = run_gpaec(*make_inputs(30), [5] * 30, 10).scores.values()
    assert sum(site_scores["diversity"] < 1 for site_scores in scores) == 9


@pytest.mark.parametrize("site_count", [4, 250])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_raises_invalid_error(site_count, value):
    sketches, losses = make_inputs(site_count, dtype=np.float32)
    with pytest.raises(InvalidError, match="losses must be finite"):
        gpaec_scores(sketches, losses * value)
    sketches[1, 2, 3] = value
    with pytest.raises(InvalidError, match="sketches must be finite"):
        gpaec_scores(sketches, losses)


def test_shape_mismatch_error_names_both_shapes():
    with pytest.raises(InvalidError, match=r"got \(3, 4, 12\) and \(5,\)"):
        gpaec_scores(make_inputs(4)[0], np.ones(5))

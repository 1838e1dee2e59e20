"""The error rate model and the allocation, compared with direct reference implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binom

from fedmend.selection.audit import outcomes, sizing
from fedmend.selection.audit.denoising import denoise_histograms
from fedmend.selection.audit.posterior import DEGREES_OF_FREEDOM, Observations, Posterior
from fedmend.site import worklist
from fedmend.site.label_ranking import BIN_SCORES, compute_sampling_weights
from fedmend.study.ledger import Grant, Tally


@pytest.mark.parametrize("noise_variance", [0, 4])
def test_posterior_agrees_with_importance_sampling(noise_variance):
    rng = np.random.default_rng(0)
    scores, sites = np.array([2.0, 0, -2]), np.array([0, 0, 1])
    shared_features = np.column_stack([np.ones(3), 0.3 * scores])
    site_features = np.full((3, 1), 0.5)
    compositions = np.array([[0.7, 0.3, 0], [0, 0.3, 0.7], [0.5, 0.5, 0]])
    trials, successes = np.array([40.0, 30, 30]), np.array([22.0, 3, 8])
    data = Observations(
        sites,
        compositions,
        trials,
        successes,
        np.full(3, noise_variance),
        np.tile(scores - 1, (3, 1)),
        np.tile(shared_features, (3, 1, 1)),
    )
    shared, by_site = Posterior.fit(data, site_features).sample_coefficients(20_000, rng)
    actual = shared_features @ shared + site_features @ by_site[0]

    prior_shared, prior_sites = (
        rng.normal(size=(2, 100_000)),
        rng.standard_t(DEGREES_OF_FREEDOM, (2, 100_000)),
    )
    deviations = shared_features @ prior_shared + 0.5 * prior_sites[:, None]
    weights = 1
    for site, composition, trial_count, success_count in zip(
        sites, compositions, trials, successes, strict=True
    ):
        means = (composition @ expit(scores[:, None] - 1 + deviations[site]))[:, None]
        counts = np.arange(trial_count + 1)
        likelihoods = np.exp(-0.5 * (counts - success_count) ** 2 / max(noise_variance, 1e-3))
        is_possible = likelihoods > 1e-4
        weights = weights * (
            binom.pmf(counts[is_possible], trial_count, means) @ likelihoods[is_possible]
        )
    expected_mean = np.average(deviations[0], 1, weights)
    expected_std = np.sqrt(np.average((deviations[0].T - expected_mean) ** 2, 0, weights))
    assert (np.abs(actual.mean(1) - expected_mean) < 0.25 * expected_std).all()
    np.testing.assert_allclose(actual.std(1), expected_std, rtol=0.15)


def test_predicted_rows_equal_mean_of_sampled_worklists():
    rng = np.random.default_rng(0)
    histogram = rng.integers(0, 12, (2, len(BIN_SCORES)))
    weights = compute_sampling_weights(BIN_SCORES, np.array([[0.8], [0.2]]))
    cells = np.repeat(np.arange(histogram.size), histogram.ravel())
    grant = Grant(1, "a", 70, 30, "", label_quotas=(30, 10))
    counts = np.zeros((2, histogram.size))
    for _ in range(400):
        memory = {"row.priority": -cells, "row.lot": rng.exponential(1 / weights.flat[cells])}
        rows = worklist.select_rows(memory, cells // len(BIN_SCORES), cells >= 0, grant)
        counts += [
            np.bincount(cells[part], minlength=histogram.size) for part in (rows[30:], rows[:30])
        ]
    expected = outcomes.predict_reviewed_rows(histogram.astype(float), weights, grant, 70)
    np.testing.assert_allclose(counts / 400, np.reshape(expected, (2, -1)), atol=0.2)


def test_noisy_tally_gives_unbiased_changes_with_the_stated_variance():
    rng, ranked = np.random.default_rng(0), np.full((1, 4), 5.0)
    tallies = rng.normal([17, 3, 0, 0], 2, (3_000, 4))
    parts = [
        part
        for counts in tallies
        for part in outcomes.split_noisy_tally(
            Tally(0, noisy_counts=tuple(counts)), ranked, 0 * ranked, 2, False
        )
    ]
    changed_counts = [part.changed for part in parts]
    assert np.mean(changed_counts) == pytest.approx(3, abs=0.1)
    assert np.var(changed_counts) == pytest.approx(parts[0].noise_variance, rel=0.25)


def test_denoising_puts_few_rows_into_empty_bins():
    rng = np.random.default_rng(0)
    exact = np.tile(150 * np.exp(-((BIN_SCORES + 0.5) ** 2)), (4, 1, 1))
    noisy = rng.normal(exact, 5)
    denoised = denoise_histograms(noisy, np.full(4, 5.0), exact.sum(2), {})
    assert denoised[..., BIN_SCORES > 2].sum() < 0.2 * noisy[..., BIN_SCORES > 2].clip(0).sum()
    assert np.abs(denoised - exact).mean() < np.abs(noisy - exact).mean()


def test_denoising_does_not_refill_the_bins_that_review_emptied():
    exact = np.full((4, 1, len(BIN_SCORES)), 6.0)
    exact[0, :, :8] = 0
    noisy = np.random.default_rng(0).normal(exact, 5)
    arguments = noisy, np.full(4, 5.0), exact.sum(2)
    assert denoise_histograms(*arguments, {0: exact[0]})[0, :, :6].sum() < 1
    assert denoise_histograms(*arguments, {})[0, :, :6].sum() > 5


@given(st.integers(0, 10**6), st.integers(0, 120))
def test_allocation_matches_row_by_row_greedy_reference(seed, review_count):
    rng = np.random.default_rng(seed)
    row_counts = rng.integers(0, 15, (4, 5)).astype(float)
    row_counts[:, 0] += sizing.MIN_GRANT_SIZE
    gains = np.sort(rng.random((4, 5)))[:, ::-1]
    limits = np.minimum(rng.integers(0, 60, 4), row_counts.sum(1)).astype(int)
    sizes, _ = sizing.allocate_reviews(row_counts, gains, limits, review_count, None)
    row_gains = [
        np.repeat(gains[site], row_counts[site].astype(int))[: limits[site]] for site in range(4)
    ]
    optimal_gain = np.sort(np.concatenate(row_gains))[::-1][:review_count].sum()
    actual = sum(row_gains[site][: sizes[site]].sum() for site in range(4))
    assert (sizes <= limits).all()
    assert sizes.sum() <= review_count
    assert actual == pytest.approx(sizing.sum_first_rows(row_counts, gains, sizes).sum())
    # At most one grant below MIN_GRANT_SIZE is dropped.
    assert optimal_gain - sizing.MIN_GRANT_SIZE < actual <= optimal_gain + 1e-9


def test_max_sites_prefers_highest_total_gain_over_highest_row_gain():
    row_counts, gains = np.array([[10.0, 90], [80, 20]]), np.array([[1, 0.05], [0.7, 0.05]])
    limits = np.array([100, 100])
    assert sizing.allocate_reviews(row_counts, gains, limits, 80, 1)[0].tolist() == [0, 80]
    assert sizing.allocate_reviews(row_counts, gains, limits, 10, 1)[0].tolist() == [10, 0]

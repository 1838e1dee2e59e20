from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fedmend.learning import site_em
from fedmend.learning.site_noise import BatchLabels, SiteNoise, store_original_labels
from tests.support.learners import (
    compute_accuracy,
    compute_calibration_slope,
    iterate_rounds,
    make_context,
    make_engine,
    make_gaussian_sites,
    make_noisy_sites,
    run_training,
)

LONG_TRAINING = {"rounds": 60, "max_local_steps": 4}


def get_all_row_indices(context):
    """Return all training rows as one (sites, rows) batch. The sites must have equal sizes."""
    return context.row_indices.reshape(len(context.site_indices), -1)


def fit_site_noise(context, predictions, iteration_count):
    row_indices = get_all_row_indices(context)
    noise = SiteNoise(context, row_indices.shape[1], 0.5)
    noise.fit_batch(predictions, BatchLabels.from_context(context, row_indices), iteration_count)
    return noise


def test_posterior_follows_bayes_rule():
    site_data, _ = make_noisy_sites([20, 20])
    site_data.reviewed[::4] = True
    context = make_context(make_engine("site-em"), site_data, 6)
    predictions = np.random.default_rng(0).dirichlet([1] * 3, (2, 20)).mT.astype(np.float32)
    noise, row_indices = fit_site_noise(context, predictions, 3), get_all_row_indices(context)
    error_rates, class_mixes = noise.error_rate.ravel(), noise.class_mix[..., 0]
    confusion = context.task.arrays["confusion"]
    posterior = noise.fit_batch(predictions, BatchLabels.from_context(context, row_indices), 1)
    for (site_index, position), row_index in np.ndenumerate(row_indices):
        label, error_rate = site_data.labels[row_index], error_rates[site_index]
        likelihood = (1 - error_rate) * np.eye(3)[label] + error_rate * confusion[:, label]
        joint = predictions[site_index, :, position] * class_mixes[site_index] * likelihood
        expected = np.eye(3)[label] if site_data.reviewed[row_index] else joint / joint.sum()
        np.testing.assert_allclose(posterior[site_index, :, position], expected, atol=1e-5)


def test_training_recovers_site_error_rates_and_the_shared_confusion():
    site_data, true_labels = make_noisy_sites([200] * 5, [0, 0.1, 0.3, 0.5, 0.8])
    engine = make_engine("site-em", LONG_TRAINING)
    _, (block,), state = list(iterate_rounds(engine, site_data))[-1]
    error_rates = (site_data.labels != true_labels).reshape(5, -1).mean(1)
    np.testing.assert_allclose(block.arrays["rate"][:, 0], error_rates, atol=0.08)
    assert state.groups["training"]["confusion"].argmax(1).tolist() == [1, 2, 0]
    assert compute_accuracy(engine, state, site_data.features, true_labels) > 0.98


def test_site_em_outperforms_fedavg_when_the_model_can_memorize_the_noise():
    site_data, true_labels = make_noisy_sites([60] * 4, 0.35, (30,))
    options, accuracies = LONG_TRAINING | {"weight_decay": 0.003}, {}
    for name in ("fedavg", "site-em"):
        engine = make_engine(name, options, (30,), model={"hidden": [64]})
        state = run_training(engine, site_data)
        accuracies[name] = compute_accuracy(engine, state, site_data.features, true_labels)
    assert accuracies["fedavg"] < 0.7 < 0.85 < accuracies["site-em"]


def test_reviews_determine_error_rate_and_confusion_even_if_the_model_memorized_the_errors():
    site_data, true_labels = make_noisy_sites([100, 100], [0.1, 0.6])
    context = make_context(make_engine("site-em"), site_data)
    original_labels = site_data.labels.copy()
    site_data.labels[:], site_data.reviewed[:] = true_labels, True
    site_data.clear_stage_memory()
    store_original_labels(context)
    row_indices = get_all_row_indices(context)
    labels = BatchLabels.from_context(context, row_indices)
    noise = fit_site_noise(context, labels.original + np.float32(1e-6), 20)
    error_rates = (original_labels != true_labels).reshape(2, -1).mean(1)
    np.testing.assert_allclose(noise.error_rate.ravel(), error_rates, atol=0.02)
    assert (labels.original.argmax(1) == original_labels[row_indices]).all()
    state = run_training(make_engine("site-em"), site_data)
    assert state.groups["training"]["confusion"].argmax(1).tolist() == [1, 2, 0]


def test_reviews_with_unknown_original_labels_leave_the_error_rate_at_its_prior():
    site_data, _ = make_noisy_sites([50, 50])
    site_data.reviewed[:] = True
    context = make_context(make_engine("site-em"), site_data)
    noise = fit_site_noise(context, np.full((2, 3, 50), 1 / 3, np.float32), 5)
    np.testing.assert_allclose(noise.error_rate, context.task.arrays["rate"].item(), atol=1e-4)


def test_rare_class_that_overlaps_the_common_class_is_not_classified_as_noise():
    rng, (site_data, _) = np.random.default_rng(0), make_noisy_sites([1_000] * 4)
    labels = (rng.random(4_000) < 0.02).astype(np.int64)
    features = (rng.normal(size=(4_000, 6)) + 1.3 * labels[:, None]).astype(np.float32)
    site_data, recalls = replace(site_data, features=features, labels=labels), {}
    positive_features = rng.normal(size=(3_000, 6)).astype(np.float32) + 1.3
    for name in ("fedavg", "site-em"):
        engine = make_engine(name, LONG_TRAINING, classes=["well", "ill"], model={"hidden": [64]})
        state = run_training(engine, site_data)
        recalls[name] = compute_accuracy(engine, state, positive_features, 1)
    assert recalls["site-em"] > recalls["fedavg"] - 0.05 > 0.45  # Runs differ by 3 points.
    training_state = state.groups["training"]
    assert training_state["rate"] * training_state["confusion"][0, 1] < 0.02 / 100


@given(seed=st.integers(0, 999), class_count=st.integers(2, 30), alpha=st.sampled_from([0.2, 5]))
def test_estimated_confusion_is_stochastic_with_bounded_inflow(seed, class_count, alpha):
    rng, shape = np.random.default_rng(seed), (class_count, class_count)
    prior = rng.dirichlet([alpha] * class_count).clip(1e-4)
    errors = rng.random(shape) * (rng.random(shape) < 0.4)
    confusion = site_em.estimate_confusion(errors, prior / prior.sum(), 0.5, rng.random())
    assert confusion.min() >= 0
    np.testing.assert_allclose(confusion.sum(1), 1)
    inflow = prior @ confusion - prior * confusion.diagonal()
    assert (inflow <= site_em.MAX_INFLOW_RATIO * prior + 1e-9).all()


def test_class_mix_is_low_for_a_class_that_the_site_lacks():
    site_data, _ = make_noisy_sites([300, 300], 0)
    kept_indices = np.flatnonzero(site_data.labels[300:] != 2)
    row_indices = np.append(np.arange(300), 300 + np.resize(kept_indices, 300))
    features, labels = site_data.features[row_indices], site_data.labels[row_indices]
    site_data = replace(site_data, features=features, labels=labels)
    context = make_context(make_engine("site-em"), site_data, 7)
    context = replace(context, site_data=replace(site_data, memory={}))
    class_mix = fit_site_noise(context, np.full((2, 3, 300), 1 / 3, np.float32), 20).class_mix
    assert class_mix[1, 2] < 0.2 * class_mix[1, 0]
    assert class_mix[0, 2] == pytest.approx(class_mix[0, 0], rel=0.6)


def test_penalized_error_rate_is_the_fixed_point_of_the_discounted_m_step():
    site_data, _ = make_noisy_sites([40, 40])
    context = make_context(make_engine("site-em"), site_data, 6)
    site_data.reviewed[::4] = True
    row_indices, arrays = get_all_row_indices(context), context.task.arrays
    logits = np.random.default_rng(0).normal(size=(2, 3, 40)) * 3
    predictions = softmax(logits, 1).astype(np.float32)
    noise = SiteNoise(context, 40, 0.5, penalty=0.25)
    noise.fit_batch(predictions, BatchLabels.from_context(context, row_indices), 300)
    for site_index, error_rate in enumerate(noise.error_rate.ravel()):
        error_count = 0
        for position, row_index in enumerate(row_indices[site_index]):
            label, is_reviewed = site_data.labels[row_index], site_data.reviewed[row_index]
            prior = np.eye(3)[label] if is_reviewed else predictions[site_index, :, position]
            prior = prior * noise.class_mix[site_index, :, 0]
            confused = error_rate * prior @ arrays["confusion"][:, label]
            probability = confused / (confused + (1 - error_rate) * prior[label])
            error_count += probability / (1 if is_reviewed else 1 + 0.25 * (1 - error_rate))
        expected = (error_count + 3 * arrays["rate"].item()) / (40 + 3)
        assert error_rate == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("prevalence", [[0.5, 0.5], [0.75, 0.25], [0.3, 0.3, 0.4]])
def test_overlapping_classes_with_correct_labels_stay_calibrated(prevalence):
    site_data, features, labels = make_gaussian_sites([400] * 4, prevalence, 12, 0.9)
    classes, options = list("abc"[: len(prevalence)]), {"rounds": 80, "max_local_steps": 6}
    engine = make_engine("site-em", options, (12,), classes=classes, model={"kind": "linear"})
    model = engine.export_model(run_training(engine, site_data))
    assert 0.8 < compute_calibration_slope(model.predict_probabilities(features), labels) < 1.2
    mean_prediction = model.predict_probabilities(site_data.features).mean(0)
    np.testing.assert_allclose(mean_prediction, np.bincount(site_data.labels) / 1_600, atol=0.02)


def test_site_with_inverted_binary_labels_gets_a_high_error_rate():
    site_data, _, _ = make_gaussian_sites([200] * 5, [0.5, 0.5], 6, 4)
    site_data.labels[:200] = 1 - site_data.labels[:200]
    engine = make_engine("site-em", LONG_TRAINING, classes=["a", "b"], model={"kind": "linear"})
    _, (block,), _ = list(iterate_rounds(engine, site_data))[-1]
    assert block.arrays["rate"][1:].max() < 0.05 < 0.4 < block.arrays["rate"][0]


@pytest.mark.parametrize("class_count", [10, 40])
def test_diffuse_rates_are_shrunk_and_a_dominant_rate_is_kept(class_count):
    off_diagonal = ~np.eye(class_count, dtype=bool)
    rates = np.random.default_rng(0).exponential(0.002, off_diagonal.shape) * off_diagonal
    rates[0, 1] = 0.9
    diffuse = {
        (row, column): min(rates[row, column], 5 * rates[row].sum() / (class_count - 1))
        for row, column in np.argwhere(off_diagonal)
    }
    mean, expected = np.mean(list(diffuse.values())), rates.copy()
    for cell, value in diffuse.items():
        expected[cell] += (1 - 10 / class_count) * (mean - value)
    np.testing.assert_allclose(site_em.smooth_diffuse_rates(rates), expected)
    assert expected[0, 1] > 0.8


def test_confusion_follows_the_prior_when_most_errors_are_withheld():
    errors, prior = np.diag([1e-3] * 4), np.full(4, 0.25)
    errors[0, 1] = 1e-3
    assert site_em.estimate_confusion(errors, prior, 0.5, errors.trace())[0, 1] > 0.9
    confusion = site_em.estimate_confusion(errors, prior, 0.5, 0.5)
    np.testing.assert_allclose(confusion, (1 - np.eye(4)) / 3, atol=0.02)


def test_site_em_outperforms_fedavg_with_many_classes_at_skewed_sites():
    class_count, rng = 50, np.random.default_rng(1)
    site_data, features, labels = make_gaussian_sites([800] * 8, [0.02] * class_count, 24, 3)
    order = np.argsort(site_data.labels + rng.normal(0, 15, 6_400))
    is_redrawn = rng.random(6_400) < np.repeat(np.linspace(0.1, 1, 8)[rng.permutation(8)], 800)
    given = np.where(is_redrawn, rng.integers(class_count, size=6_400), site_data.labels[order])
    site_data = replace(site_data, features=site_data.features[order], labels=given)
    classes, accuracies = [f"class-{index}" for index in range(class_count)], {}
    for name in ("fedavg", "site-em"):
        engine = make_engine(name, LONG_TRAINING, (24,), classes=classes, model={"hidden": [64]})
        state = run_training(engine, site_data)
        accuracies[name] = compute_accuracy(engine, state, features, labels)
    assert accuracies["site-em"] > accuracies["fedavg"] + 0.02

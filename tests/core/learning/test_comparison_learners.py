"""The six comparison learners, checked against row-by-row implementations of their formulas."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.mixture import GaussianMixture

from fedmend.learning import augment, dividemix, fedcorr, fedlsr, rofl
from fedmend.learning.mixture import Mixture
from fedmend.models.network import NetworkOutput
from fedmend.site.task_context import Batch
from tests.support.learners import (
    iterate_rounds,
    make_context,
    make_engine,
    make_noisy_sites,
    run_training,
)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def context():
    return make_context(make_engine("fedavg"), make_noisy_sites([9, 9])[0])


def sharpen_row(probabilities):
    return probabilities**2 / (probabilities**2).sum()


def make_stub_replicas(*logits):
    """Return a stub for `Replicas` that outputs the next of `logits` on each call."""
    outputs = (NetworkOutput(torch.tensor(values)[None].float(), None) for values in logits)
    return lambda inputs, training=True: next(outputs)


def test_mixture_posterior_matches_scikit_learn(rng):
    values = np.append(rng.normal(0.5, 0.3, 300), rng.normal(3, 0.8, 150))
    reference = GaussianMixture(2, reg_covar=5e-4 * np.ptp(values) ** 2, tol=1e-8, random_state=0)
    posterior = reference.fit(values[:, None]).predict_proba(values[:, None])
    actual = Mixture.fit(values).predict_low_probability(values)
    np.testing.assert_allclose(actual, posterior[:, reference.means_.argmin()], atol=0.01)


def test_mixture_assigns_equal_values_to_the_low_component():
    assert (Mixture.fit(np.ones(9)).predict_low_probability(np.ones(9)) > 0.99).all()


def test_mixup_interpolates_inputs_and_targets_with_the_same_partner(context):
    rows = torch.eye(7, device=context.network.device).expand(2, 7, 7)
    inputs, targets = augment.apply_mixup(context, 5 * rows, rows, rows.new_tensor([0.75, 1.0]))
    torch.testing.assert_close(inputs, 5 * targets)
    partners = 4 * (targets[0] - 0.75 * rows[0])
    assert sorted(partners.argmax(1).tolist()) == [*range(7)]
    torch.testing.assert_close(targets[1], rows[1])


def test_augmented_table_holds_only_values_of_the_same_column_and_site(context):
    table = torch.arange(2 * 50 * 40.0, device=context.network.device).view(2, 50, 40)
    augmented = augment.augment_inputs(context, table)
    assert (augmented % 40 == table % 40).all()
    assert (augmented // 2_000 == table // 2_000).all()
    swapped_fraction = (augmented != table).float().mean().item()
    assert swapped_fraction == pytest.approx(augment.SWAP_PROBABILITY, abs=0.02)


def test_augmented_image_is_shifted_at_most_two_pixels_and_never_flipped(context):
    images = torch.zeros(2, 40, 1, 28, 28, device=context.network.device)
    images[..., 5, 20] = 9
    peak_indices = augment.augment_inputs(context, images).flatten(2).argmax(2)
    assert (peak_indices // 28 - 5).abs().max() == (peak_indices % 28 - 20).abs().max() == 2


def test_fedlsr_loss_matches_the_formula(rng, monkeypatch):
    monkeypatch.setattr(fedlsr, "augment_inputs", lambda context, inputs: inputs)
    monkeypatch.setattr(fedlsr, "sample_beta", lambda context, alpha: torch.tensor([0.3]))
    logits, augmented_logits, labels = *rng.normal(size=(2, 6, 3)), rng.integers(3, size=6)
    losses = []
    for z1, z2, label in zip(logits, augmented_logits, labels, strict=True):
        mixed = sharpen_row(0.3 * softmax(z1) + 0.7 * softmax(z2))
        q1, q2 = softmax(3 * z1).clip(1e-6), softmax(3 * z2).clip(1e-6)
        divergence = (entropy(q1, q1 + q2) + entropy(q2, q1 + q2)) / 2
        losses.append(
            -np.log(softmax(mixed)[label]) + 0.2 * divergence / 3 + 0.6 * entropy(softmax(q1))
        )
    options = {"rounds": 10, "consistency": 0.4, "entropy_weight": 0.6}
    learner = make_engine("fedlsr", options).components.learner
    context = SimpleNamespace(task=SimpleNamespace(round=1))  # Halfway through the warm-up.
    batch = Batch(None, None, torch.tensor(labels)[None], None)
    actual = learner.compute_loss(make_stub_replicas(logits, augmented_logits), batch, context)
    assert actual.item() == pytest.approx(np.mean(losses), rel=1e-4)


def test_dividemix_targets_match_the_formula(rng):
    logits = rng.normal(size=(2, 2, 4, 3))  # (views, labelled or unlabelled, rows, classes)
    peer_logits = rng.normal(size=(2, 4, 3))
    labels, label_weights = rng.integers(3, size=4), rng.random(4)
    predictions, peer_predictions = softmax(logits, -1).mean(0), softmax(peer_logits, -1).mean(0)
    refined = [
        sharpen_row(weight * np.eye(3)[label] + (1 - weight) * prediction)
        for weight, label, prediction in zip(label_weights, labels, predictions[0], strict=True)
    ]
    guessed = [sharpen_row(mean) for mean in (predictions[1] + peer_predictions) / 2]
    actual = dividemix.compute_targets(
        make_stub_replicas(logits.reshape(16, 3)),
        make_stub_replicas(peer_logits.reshape(8, 3)),
        torch.zeros(1, 16, 6),
        torch.tensor(labels)[None],
        torch.tensor(label_weights)[None].float(),
    )
    np.testing.assert_allclose(actual[0], (refined + guessed) * 2, atol=1e-5)


def test_dividemix_loss_matches_the_formula(rng):
    logits, targets = rng.normal(size=(16, 3)), rng.dirichlet([1] * 3, 16)
    probabilities, is_labelled = softmax(logits, 1), np.tile(np.repeat([True, False], 4), 2)
    expected = (
        -(targets * np.log(probabilities))[is_labelled].sum(1).mean()
        + 25 * ((probabilities - targets)[~is_labelled] ** 2).mean()
        + entropy([1 / 3] * 3, probabilities.mean(0))
    )
    actual = dividemix.compute_mixmatch_loss(
        torch.tensor(logits)[None], torch.tensor(targets)[None], torch.tensor([25.0])
    )
    assert actual.item() == pytest.approx(expected)


def test_dividemix_trains_two_different_networks():
    state = run_training(make_engine("dividemix"), make_noisy_sites([40, 40])[0]).groups["training"]
    assert abs(np.corrcoef(state["weights"], state["peer.weights"])[0, 1]) < 0.9


def test_volminnet_initial_layer_transition_and_penalty_match_the_paper(rng):
    learner = make_engine("volminnet", classes=list("abcdefghij")).components.learner
    assert (learner.initialize_state(0, np.array([9, 9]))["noise_layer"] == -2).all()
    layer = rng.normal(size=(10, 10))
    odds = np.where(np.eye(10), 1, 1 / (1 + np.exp(-layer)))
    transition = learner.compute_transition(torch.tensor(layer)[None])
    np.testing.assert_allclose(transition[0], odds / odds.sum(1, keepdims=True))
    expected_penalty = learner.options.volume * np.log(abs(np.linalg.det(transition[0])))
    assert learner.compute_penalty(transition).item() == pytest.approx(expected_penalty, rel=1e-3)


def test_s_adaptation_initializes_its_layer_from_the_confusion_after_warm_up():
    engine = make_engine("s-adaptation", {"warm_up": 0.5})
    site_data, _ = make_noisy_sites([150] * 5)
    plan, _, state = list(iterate_rounds(engine, site_data))[4]
    context = replace(make_context(engine, site_data), task=plan.task)
    predicted_classes = context.network.predict_log_probabilities(
        plan.task.arrays, context.inputs, np.arange(750)
    ).argmax(1)
    labels_by_class = [site_data.labels[predicted_classes == index] for index in range(3)]
    counts = np.array([np.bincount(labels, minlength=3) for labels in labels_by_class])
    actual = softmax(state.groups["training"]["noise_layer"], 1)
    np.testing.assert_allclose(actual, counts / counts.sum(1, keepdims=True), atol=1e-5)


def test_mean_lid_matches_the_formula_and_is_zero_for_identical_points(rng):
    points, lids = rng.dirichlet([1] * 4, 60), []
    for point in points:
        distances = np.sort(np.linalg.norm(points - point, axis=1))[1:21]
        lids.append(-20 / np.log(distances / distances[-1]).sum())
    assert fedcorr.compute_mean_lid(points) == pytest.approx(np.mean(lids), rel=1e-3)
    assert fedcorr.compute_mean_lid(np.ones((30, 4))) == 0


@pytest.mark.parametrize("outliers", [[], [1e300]])
def test_lid_threshold_separates_two_clusters(outliers):
    lids = np.array([2, 2.1, 2.2, 1.9, 2.05, 4, 4.2, 3.9, 4.1, *outliers])
    assert 2.2 < fedcorr.compute_lid_threshold(lids) < 3.9


def test_fedcorr_pseudo_labels_unreviewed_noisy_rows_and_fine_tunes_on_clean_sites(monkeypatch):
    site_data, true_labels = make_noisy_sites([120] * 6, [0, 0, 0, 0, 0.4, 0.4])
    site_data.reviewed[::5] = True
    # With three classes, LID barely separates the sites, so it is stubbed.
    lids = iter(np.tile([1, 1.1, 1, 1.1, 2, 2.1], 5))
    monkeypatch.setattr(fedcorr, "compute_mean_lid", lambda points: next(lids))
    engine = make_engine("fedcorr", {"rounds": 40})
    participants = [plan.sites for plan, _, _ in iterate_rounds(engine, site_data)]
    assert participants[0] == participants[-1] == site_data.sites
    assert participants[15] == site_data.sites[:4]
    pseudo_labels = site_data.memory["row.fedcorr.guess"]
    has_pseudo_label = pseudo_labels >= 0
    assert not has_pseudo_label[:480].any()
    assert not has_pseudo_label[site_data.reviewed].any()
    assert has_pseudo_label.sum() > 100
    assert (pseudo_labels == true_labels)[has_pseudo_label].mean() > 0.95


def test_rofl_loss_matches_the_formula(rng):
    logits, hidden, centroids = rng.normal(size=(8, 3)), rng.random((8, 5)), rng.random((3, 5))
    labels, pseudo_labels = rng.integers(3, size=(2, 8))
    options = {"rounds": 40, "noise_rate": 0.25, "entropy_weight": 0.8}
    learner = make_engine("rofl", options).components.learner
    log_probabilities, losses = np.log(softmax(logits, 1)), []
    for row in np.argsort(-log_probabilities[range(8), labels])[:6]:
        nearest_class = np.argmax(centroids @ hidden[row] / np.linalg.norm(centroids, axis=1))
        is_trusted = nearest_class == labels[row]
        centroid_loss = is_trusted * np.mean((hidden[row] - centroids[labels[row]]) ** 2)
        target = labels[row] if is_trusted else pseudo_labels[row]
        entropy_loss = 0.8 * entropy(np.exp(log_probabilities[row]))
        losses.append(-log_probabilities[row, target] + centroid_loss + entropy_loss)
    logits, hidden, centroids, labels, pseudo_labels = (
        torch.tensor(array)[None] for array in (logits, hidden, centroids, labels, pseudo_labels)
    )
    batch = Batch(None, None, labels, torch.zeros((1, 8), dtype=bool))
    is_selected = learner._select_small_losses(logits, batch, 20)
    actual = learner._compute_selected_loss(
        NetworkOutput(logits, hidden), batch, is_selected, pseudo_labels, centroids, 20
    )
    assert actual.item() == pytest.approx(np.mean(losses))


def test_rofl_centroids_are_updated_and_aggregated_by_cosine_similarity():
    centroids = torch.tensor([[[1.0, 0], [0, 2], [0, 0]]])
    hidden, membership = (
        torch.tensor([[[3.0, 4], [1, 1]]]),
        torch.tensor([[[1.0, 0, 0], [0, 0, 1]]]),
    )
    updated = rofl._update_centroids(centroids, hidden, membership)
    # The cosine of (1, 0) and (3, 4) is 0.6. Class 1 is absent, and class 2 was unset.
    np.testing.assert_allclose(updated[0], [[1 + 0.36 * 2, 0.36 * 4], [0, 2], [1, 1]], rtol=1e-6)
    site_centroids = np.array([[[3.0, 4]], [[4, 3]], [[0, 0]]])
    aggregated = rofl._aggregate_centroids(np.array([[2.0, 0]]), site_centroids)
    expected = (0.6 * site_centroids[0] + 0.8 * site_centroids[1]) / 1.4
    np.testing.assert_allclose(aggregated, expected, rtol=1e-6)

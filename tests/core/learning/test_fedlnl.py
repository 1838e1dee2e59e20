import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedmend.errors import InvalidError
from fedmend.learning import fedlnl
from fedmend.learning.by_class import normalize_rows
from fedmend.learning.losses import compute_forward_loss
from fedmend.site.task_context import Batch
from tests.support.learners import (
    iterate_rounds,
    make_context,
    make_engine,
    make_noisy_sites,
    run_training,
)

COMMON_STRATEGIES = {"seed": st.integers(0, 9_999), "class_count": st.integers(2, 8)}


@given(**COMMON_STRATEGIES, row_count=st.integers(1, 30))
def test_diversity_is_the_log_determinant_of_gram_plus_identity(seed, class_count, row_count):
    predictions = np.random.default_rng(seed).dirichlet([0.5] * class_count, row_count)
    expected = np.log1p(np.linalg.svd(predictions, compute_uv=False) ** 2).sum()
    actual = fedlnl.compute_diversity(torch.tensor(predictions)[None])
    assert actual.item() == pytest.approx(expected)


@given(**COMMON_STRATEGIES, row_count=st.integers(8, 40), alpha=st.sampled_from([0.05, 1, 20]))
def test_noise_never_increases_the_gram_determinant(seed, class_count, row_count, alpha):
    """The supplement's det(VᵀPPᵀV) = det(V)²·det(PPᵀ) ≤ det(PPᵀ), for any stochastic V."""
    rng = np.random.default_rng(seed)
    clean = rng.dirichlet([0.5] * class_count, row_count)
    noisy = clean @ rng.dirichlet([alpha] * class_count, class_count)
    assert np.linalg.det(noisy.T @ noisy) <= np.linalg.det(clean.T @ clean) * (1 + 1e-9) + 1e-12


@given(**COMMON_STRATEGIES, row_counts=st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_doubly_stochastic_noise_never_increases_diversity(seed, class_count, row_counts):
    """The supplement's inequality (6), including sites whose predictions have low rank."""
    rng, identity = np.random.default_rng(seed), np.eye(class_count)
    transition = sum(weight * rng.permutation(identity) for weight in rng.dirichlet([1] * 3))
    for row_count in row_counts:
        clean = rng.dirichlet([0.3] * class_count, row_count)
        predictions = torch.tensor(np.stack([clean, clean @ transition]))
        before, after = fedlnl.compute_diversity(predictions)
        assert after <= before + 1e-9


def test_row_stochastic_noise_can_increase_diversity():
    """A one-row counterexample to the supplement's claim that (6) holds for any stochastic V."""
    clean, transition = np.array([[0.5, 0.5]]), np.array([[1, 0], [0.4, 0.6]])
    before, after = fedlnl.compute_diversity(torch.tensor(np.stack([clean, clean @ transition])))
    assert (before.exp().item(), after.exp().item()) == pytest.approx((1.5, 1.58))


@given(**COMMON_STRATEGIES)
def test_forward_loss_applies_the_transition_only_to_unreviewed_rows(seed, class_count):
    rng = np.random.default_rng(seed)
    predictions = rng.dirichlet([1] * class_count, (2, 9))
    transitions = rng.dirichlet([1] * class_count, (2, class_count))
    labels, reviewed = rng.integers(class_count, size=(2, 9)), rng.random((2, 9)) < 0.3
    expected = np.zeros(2)
    for (site, row), label in np.ndenumerate(labels):
        transition = np.eye(class_count) if reviewed[site, row] else transitions[site]
        expected[site] -= np.log((predictions[site, row] @ transition)[label]) / 9
    batch = Batch(None, None, torch.tensor(labels), torch.tensor(reviewed))
    logits = torch.tensor(predictions).log()
    actual = compute_forward_loss(logits, torch.tensor(transitions).float(), batch)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_aggregated_concentration_is_the_mean_of_the_sites_concentrations(monkeypatch):
    sampled_counts, sample_confusion = [], fedlnl._sample_confusion

    def record_confusion(*arguments):
        sampled_counts.append(sample_confusion(*arguments))
        return sampled_counts[-1]

    monkeypatch.setattr(fedlnl, "_sample_confusion", record_confusion)
    engine = make_engine("fedlnl", {"alpha1": 0.8, "alpha2": 0.3, "concentration": 4})
    _, _, state = next(iterate_rounds(engine, make_noisy_sites([128] * 5)[0]))
    site_concentrations = 4 * np.eye(3)
    for counts in sampled_counts:
        assert (counts.sum((1, 2)) == 64).all()
        site_concentrations = 0.8 * site_concentrations + 0.3 * counts
    actual = state.groups["training"]["concentration"]
    np.testing.assert_allclose(actual, site_concentrations.mean(0), rtol=1e-5)


def test_sampled_classes_and_transitions_have_the_expected_means():
    context = make_context(make_engine("fedlnl"), make_noisy_sites([9, 9])[0])
    labels = context.to_tensor(np.ones((2, 5_000), int))
    predictions = context.to_tensor(np.float32([0.2, 0.1, 0.7])).expand(2, 5_000, 3)
    counts = fedlnl._sample_confusion(context, predictions, Batch(None, None, labels, labels == 0))
    np.testing.assert_allclose(counts[..., 1] / 5_000, [[0.2, 0.1, 0.7]] * 2, atol=0.02)
    concentration = np.array([[[6, 2, 0], [1, 1, 2], [0, 0, 5]]] * 2, float)
    samples = torch.stack([fedlnl._sample_transition(context, concentration) for _ in range(400)])
    np.testing.assert_allclose(samples.mean(0).cpu(), normalize_rows(concentration), atol=0.04)


def test_training_on_flipped_labels_recovers_the_transition():
    engine = make_engine("fedlnl", {"rounds": 80, "max_local_steps": 4, "diversity": 0.1})
    state = run_training(engine, make_noisy_sites([256] * 4)[0])
    actual = normalize_rows(state.groups["training"]["concentration"])
    np.testing.assert_allclose(actual, 0.7 * np.eye(3) + 0.3 * np.roll(np.eye(3), 1, 1), atol=0.1)


def test_preset_supplies_only_the_missing_options():
    engine = make_engine("fedlnl", {"preset": "clothing1m", "alpha2": 0.5})
    options = engine.components.learner.options
    assert (options.diversity, options.alpha1, options.alpha2) == (0.05, 0.99, 0.5)


def test_unknown_preset_raises_invalid_error_with_a_suggestion():
    with pytest.raises(InvalidError, match="did you mean 'clothing1m'"):
        make_engine("fedlnl", {"preset": "clothing"})


@pytest.mark.parametrize("matrix", [[[1, 0], [0, 1]], [[0.5, 0, 0]] * 3, [[1, 0, 0]]])
def test_known_matrix_with_wrong_shape_or_row_sums_raises_invalid_error(matrix):
    with pytest.raises(InvalidError, match="matrix"):
        make_engine("known-matrix", {"matrix": matrix})

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq

from fedmend.learning.aggregate import MAX_INFLUENCE_FRACTION
from fedmend.learning.fedavg import compute_default_weight_decay, estimate_linear_weight_decay
from fedmend.learning.local import MAX_GRADIENT_NORM
from fedmend.models.network import MODEL_KEYS
from fedmend.site.task_context import TaskContext
from tests.support.learners import (
    compute_calibration_slope,
    iterate_rounds,
    make_engine,
    make_gaussian_sites,
    make_noisy_sites,
    make_updates,
    run_training,
)
from tests.support.modules import build_reference_module


def test_updates_within_bounds_are_weighted_by_row_count():
    deltas = np.random.default_rng(0).normal(size=(4, 70_000)).astype(np.float32)
    mean = make_updates([10, 12, 15, 13], delta=deltas).average_field("delta")
    np.testing.assert_allclose(mean, np.average(deltas, 0, [10, 12, 15, 13]), atol=1e-6)


@given(
    honest_row_counts=st.lists(st.integers(5, 5_000), min_size=2, max_size=9),
    claimed_row_count=st.integers(0, 1 << 40),
    norm=st.floats(0, 3e38),
)
def test_one_site_cannot_reverse_the_mean_update(honest_row_counts, claimed_row_count, norm):
    deltas = np.float32([[-norm, 0], *[[1, 0]] * len(honest_row_counts)])
    updates = make_updates([claimed_row_count, *honest_row_counts], delta=deltas)
    assert 0 < updates.average_field("delta")[0] <= 1 + 1e-6


@pytest.mark.parametrize(("row_count", "expected_ratio"), [(300, 3), (50_000, 4), (10**9, 1)])
def test_large_row_count_is_clipped_and_outlier_becomes_the_median(row_count, expected_ratio):
    weights = make_updates([row_count, 100, 100, 100, 100], delta=np.ones((5, 1))).site_weights
    np.testing.assert_allclose(weights / weights[1], [expected_ratio, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("row_count", "norm", "expected_influence"),
    [(9, 2, 2), (9, 50, 3), (900, 50, 6), (9, 1e6, 0), (900, 3e38, 0)],
)
def test_large_update_is_clipped_and_outlier_is_dropped(row_count, norm, expected_influence):
    deltas = np.float32([[norm, 0], *[[0, 1]] * 20])
    mean = make_updates([row_count] + [9] * 20, delta=deltas).average_field("delta")
    assert 20 * mean[0] / mean[1] == pytest.approx(expected_influence)


def test_pooling_keeps_an_entry_that_only_one_site_reports():
    tables = np.array([[[0.3, 0, 0]], [[0, 0.3, 0]], [[0, 0, 0.3]]])
    pooled = make_updates([9] * 3, table=tables).pool_proportions("table")
    np.testing.assert_allclose(pooled, [[0.1] * 3])


def test_pooling_bounds_the_influence_of_one_site_on_a_class():
    tables = np.array([[[0, 1e30]], [[0.03, 0]], [[0.03, 0]]])
    pooled = make_updates([9] * 3, table=tables).pool_proportions("table")
    np.testing.assert_allclose(pooled, [[0.02, MAX_INFLUENCE_FRACTION * 0.02]])


@pytest.mark.parametrize("batch_norm", [False, True])
def test_fedavg_weights_buffers_and_counters_equal_a_plain_torch_loop(batch_norm):
    options = {"rounds": 3, "momentum": 0.5, "weight_decay": 0.01, "batch_size": 16}
    engine = make_engine("fedavg", options, model={"hidden": [8], "batch_norm": batch_norm})
    (site_data, _), network = make_noisy_sites([40, 44, 48, 42]), engine.components.network
    site_weights = site_data.total_row_counts / site_data.total_row_counts.sum()
    velocity = dict.fromkeys(network.weights.shapes, 0)

    def unpack_arrays(arrays):
        return network.unpack_model({key: network.to_tensor(arrays[key]) for key in MODEL_KEYS})

    for plan, _, state in iterate_rounds(engine, site_data):
        initial, site_models = unpack_arrays(plan.task.arrays), []
        learning_rate = 0.45 * (1 + np.cos(np.pi * plan.task.round / 3)) / 2
        for site_index in range(4):
            module = build_reference_module(network).train()
            module.load_state_dict(initial)
            optimizer = torch.optim.SGD(module.parameters(), learning_rate)
            context = TaskContext(plan.task, network, site_data, np.array([site_index]))
            for batch in context.iterate_batches(2, 16):
                optimizer.zero_grad()
                logits = module(batch.inputs[0])
                torch.nn.functional.cross_entropy(logits, batch.labels[0]).backward()
                torch.nn.utils.clip_grad_norm_(module.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
            site_models.append(module.state_dict())
        for name, actual in unpack_arrays(state.groups["training"]).items():
            weighted_models = zip(site_weights, site_models, strict=True)
            expected = sum(weight * model[name] for weight, model in weighted_models)
            if name in velocity:
                decay = 0 if name == list(velocity)[-1] else 0.01
                delta = expected - initial[name] - decay * learning_rate * 2 * initial[name]
                velocity[name] = delta + 0.5 * velocity[name]
                expected = initial[name] + velocity[name]
            np.testing.assert_allclose(actual.cpu(), expected.cpu(), atol=1e-4, err_msg=name)


def test_one_site_cannot_change_the_counters_or_make_a_variance_negative():
    engine = make_engine("fedavg", model={"hidden": [2], "batch_norm": True})
    learner, network = engine.components.learner, engine.components.network
    state = learner.initialize_state(0, np.array([9, 9, 9]))
    updates = make_updates(
        [9] * 3,
        weights=np.zeros((3, network.weight_count), np.float32),
        buffers=np.float32([[-0.9] * 4, [-0.9] * 4, [-9] * 4]),
        counters=np.array([[2], [2], [1 << 40]]),
    )
    next_state = learner.aggregate_updates(state, 0, updates)
    assert next_state["counters"].tolist() == [2]
    assert next_state["buffers"][network.buffers.slices["2.running_var"]].min() == 0


def test_site_clips_the_requested_schedule_to_the_study_options():
    engine, (site_data, _) = make_engine("fedavg"), make_noisy_sites([90, 90])
    task = next(iterate_rounds(engine, site_data))[0].task
    task = replace(task, arrays=task.arrays | {"pace": np.array([10**6, 1])})
    context = TaskContext(task, engine.components.network, site_data, np.arange(2))
    batches = engine.components.learner.iterate_batches(context)
    assert [batch.row_indices.shape for batch in batches] == [(2, 5)] * 2


def test_default_weight_decay_decreases_with_clipped_row_counts():
    assert compute_default_weight_decay(np.array([200] * 4), 2) == pytest.approx(0.015)
    assert compute_default_weight_decay(np.array([200] * 4), 10) == pytest.approx(0.003)
    assert compute_default_weight_decay(np.array([200, 200, 10**9]), 2) == pytest.approx(0.02)


@pytest.mark.parametrize(("round_count", "expected_momentum"), [(4, 0), (12, 0.5), (80, 0.9)])
def test_default_momentum_is_lower_with_fewer_rounds(round_count, expected_momentum):
    learner = make_engine("fedavg", {"rounds": round_count}).components.learner
    assert learner.momentum == expected_momentum


@pytest.mark.parametrize(
    ("site_count", "stride_option", "expected_stride"),
    [(20, None, 1), (45, None, 1.5), (200, None, 2), (200, 1, 1)],
)
def test_default_stride_grows_with_the_participants(site_count, stride_option, expected_stride):
    learner = make_engine("fedsgd", {"weight_decay": 0, "stride": stride_option}).components.learner
    state = learner.initialize_state(0, np.full(site_count, 9))
    deltas = np.ones((site_count, learner.network.weight_count), np.float32)
    next_state = learner.aggregate_updates(state, 0, make_updates([9] * site_count, weights=deltas))
    np.testing.assert_allclose(next_state["weights"] - state["weights"], expected_stride, rtol=1e-5)


def test_default_momentum_falls_to_zero_and_the_option_stays_constant():
    default = make_engine("fedavg", {"rounds": 80}).components.learner
    momenta = [default.get_round_momentum(index) for index in (0, 40, 60, 72, 76, 79)]
    assert momenta == pytest.approx([0.9, 0.9, 0.8, 0.5, 0, 0])
    explicit = make_engine("fedavg", {"rounds": 80, "momentum": 0.7}).components.learner
    assert explicit.get_round_momentum(79) == 0.7


@pytest.mark.parametrize(("input_count", "class_count"), [(30, 2), (12, 3)])
def test_linear_weight_decay_solves_the_evidence_condition(input_count, class_count):
    weights = np.random.default_rng(0).normal(size=(input_count, class_count)) * 0.2
    squared_norm = sum((value - row.mean()) ** 2 for row in weights for value in row)
    curvature = 1 / class_count / (1 + squared_norm)

    def compute_residual(decay):
        determined_count = input_count * (class_count - 1) * curvature / (curvature + decay)
        return decay * 1_000 * squared_norm - determined_count

    expected = brentq(compute_residual, 0, 1)
    assert 0.003 < expected < 0.05
    assert estimate_linear_weight_decay(weights, 1_000) == pytest.approx(expected)
    assert estimate_linear_weight_decay(0 * weights, 1_000) == 0.05
    assert estimate_linear_weight_decay(100 * weights, 1_000) == 0.003


def test_default_weight_decay_calibrates_a_linear_model_on_weak_features():
    site_data, features, labels = make_gaussian_sites([250] * 4, [0.5, 0.5], 40, 0.7)
    slopes = {}
    for weight_decay in (None, 0):
        options = {"rounds": 60, "max_local_steps": 4, "weight_decay": weight_decay}
        engine = make_engine("fedavg", options, (40,), classes=["a", "b"], model={"kind": "linear"})
        model = engine.export_model(run_training(engine, site_data))
        slopes[weight_decay] = compute_calibration_slope(
            model.predict_probabilities(features), labels
        )
    assert slopes[0] < 0.8 < slopes[None] < 1.2


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_strong_weight_decay_keeps_the_mean_risk_at_the_prevalence(kind):
    site_data, _, _ = make_gaussian_sites([250] * 4, [0.9, 0.1], 6, 0.7)
    options = {"rounds": 60, "max_local_steps": 4, "weight_decay": 0.1}
    engine = make_engine("fedavg", options, classes=["a", "b"], model={"kind": kind})
    model = engine.export_model(run_training(engine, site_data))
    mean_risk = model.predict_probabilities(site_data.features)[:, 1].mean()
    assert mean_risk == pytest.approx(site_data.labels.mean(), abs=0.01)


def test_stored_state_without_total_rows_keeps_its_weight_decay():
    learner = make_engine("fedavg", model={"kind": "linear"}).components.learner
    state = learner.initialize_state(0, np.array([200] * 3))
    updates = make_updates([200] * 3, weights=np.zeros((3, len(state["weights"])), np.float32))
    assert learner.aggregate_updates(state, 0, updates)["decay"] != state["decay"]
    del state["total_rows"]
    assert learner.aggregate_updates(state, 0, updates)["decay"] == state["decay"]

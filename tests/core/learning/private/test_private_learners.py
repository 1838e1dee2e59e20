"""The private learners' sensitivity, budget, accuracy and calibration, without the engine."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

from fedmend.learning import LEARNERS
from fedmend.learning.private import PRIVATE_LEARNERS
from fedmend.learning.private.base import StageStart
from fedmend.learning.private.row_errors import compute_row_errors
from fedmend.models.dense import DenseNetwork
from fedmend.models.module_network import ModuleNetwork
from fedmend.models.scaling import ScaledInputs
from fedmend.site.site_data import SiteData
from fedmend.site.task_context import TaskContext
from fedmend.study.tasks import Phase, Task

WIDTH = 8
IDENTITY = {"centre": np.zeros(WIDTH, np.float32), "spread": np.ones(WIDTH, np.float32)}


def build_learner(name="site-em", kind="linear", class_count=2, **options):
    if kind == "custom":
        layers = nn.Linear(WIDTH, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout()
        module = nn.Sequential(*layers, nn.Linear(32, class_count))
        network = ModuleNetwork(module, (WIDTH,), class_count)
    else:
        hidden_widths = {"linear": [], "mlp": [32], "deep": [32, 32, 32]}[kind]
        network = DenseNetwork((WIDTH,), [WIDTH, *hidden_widths, class_count])
    return PRIVATE_LEARNERS[name](network, PRIVATE_LEARNERS[name].Options(**options))


def create_site_data(features, labels, patients=None, row_counts=None, reviewed=None):
    row_counts, no_rows = np.array(row_counts or [len(labels)]), np.zeros(len(labels), bool)
    return SiteData(
        tuple("abc"[: len(row_counts)]),
        row_counts,
        features.astype(np.float32),
        labels.astype(np.int64),
        reviewed=no_rows if reviewed is None else reviewed,
        held_out=no_rows,
        capacity=row_counts,
        patients=patients,
    )


def create_start(learner, data, noise_multiplier, stage=1, previous_state=None):
    patient_count, row_count = int(data.patient_indices.max()) + 1, len(data.labels)
    prevalence = np.bincount(data.labels, minlength=learner.network.class_count) / row_count
    counts = patient_count, row_count / patient_count
    return StageStart(0, stage, 4, *counts, prevalence, noise_multiplier, previous_state or {})


def create_context(learner, data, arrays, round_index):
    task = Task(Phase.TRAIN, 1, round_index, 0, arrays | IDENTITY)
    return TaskContext(task, learner.network, data, np.arange(len(data.sites)))


def train_stages(learner, data, noise_multiplier, stage_count=1):
    """Return the state after each stage, with the noise that the fields declare."""
    rng, states = np.random.default_rng(1), [{}]
    for stage in range(1, stage_count + 1):
        start = create_start(learner, data, noise_multiplier, stage, states[-1])
        state = learner.begin_stage(start)
        for round_index in range(learner.round_count):
            arrays = learner.get_task_arrays(state, round_index)
            reply = learner.train_locally(create_context(learner, data, arrays, round_index))
            sums = {}
            for name, field in learner.get_reply_fields(round_index).items():
                assert field.find_problem(reply[name]) is None
                std = field.mechanism.sensitivity / math.sqrt(field.mechanism.budget_fraction)
                sums[name] = reply[name].sum(0) + rng.normal(0, noise_multiplier * std, field.shape)
            for values in state.values():
                values.flags.writeable = False
            state = learner.apply_sums(state, round_index, sums, start.patient_count)
        states.append(state)
    return states[1:]


def predict_probabilities(learner, state, data):
    inputs, row_indices = ScaledInputs(data.features, IDENTITY), np.arange(len(data.labels))
    model = learner.get_model(state)
    return np.exp(learner.network.predict_log_probabilities(model, inputs, row_indices))


def sample_logistic_rows(row_count, intercept, slope=1.5):
    """Return features, labels and the true probabilities of class 1."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((row_count, WIDTH))
    risks = expit(slope * features[:, 0] + intercept)
    return features, rng.random(row_count) < risks, risks


@pytest.mark.parametrize("name", PRIVATE_LEARNERS)
def test_options_accept_every_plain_key(name):
    plain_options = LEARNERS[name].Options().model_dump()
    assert build_learner(name, **plain_options).round_count == plain_options["rounds"]
    assert build_learner(name).options.learning_rate is None


@pytest.mark.parametrize("rounds", [None, 1, 4, 5, 23])
def test_rounds_spend_exactly_the_budget(rounds):
    learner = build_learner(rounds=rounds)
    fields = [learner.get_reply_fields(index) for index in range(learner.round_count)]
    fractions = [field.mechanism.budget_fraction for each in fields for field in each.values()]
    assert sum(fractions) == pytest.approx(1)


@pytest.mark.parametrize("weight_scale", [1, 1e3, 1e20])
@pytest.mark.parametrize("kind", ["linear", "mlp", "custom"])
def test_removing_a_patient_changes_each_field_by_at_most_its_sensitivity(kind, weight_scale):
    learner, rng = build_learner(kind=kind, class_count=3), np.random.default_rng(0)
    patients = np.repeat(np.arange(12), [300, 40, 1, 1, 1, 1, 2, 3, 5, 8, 40, 50])
    features, labels = rng.standard_normal((len(patients), WIDTH)), rng.integers(3, size=452)
    features[patients < 2], labels[patients < 2] = 50, 0  # Rows whose gradients add up.
    data = create_site_data(features, labels, patients)
    state = learner.begin_stage(create_start(learner, data, 1))
    changes = []
    for round_index in (0, learner.round_count - 1):
        arrays = learner.get_task_arrays(state, round_index)
        arrays["weights"] = weight_scale * learner.network.initialize_weights(3)
        reply = learner.compute_reply(create_context(learner, data, arrays, round_index))
        for patient in (0, 1, 2):
            mask = patients != patient
            neighbour = create_site_data(features[mask], labels[mask], patients[mask])
            other = learner.compute_reply(create_context(learner, neighbour, arrays, round_index))
            for name, field in learner.get_reply_fields(round_index).items():
                change = np.linalg.norm(reply[name] - other[name])
                changes.append(change / field.mechanism.sensitivity)
    assert np.max(changes) <= 1 + 1e-5
    assert weight_scale > 1 or max(changes) > 0.99


def test_reply_does_not_depend_on_the_other_sites_of_the_block():
    learner, (features, labels, _) = build_learner(kind="mlp"), sample_logistic_rows(60, 0)
    patients = np.arange(60) % 7
    block = create_site_data(features, labels, patients, row_counts=[25, 35])
    state = learner.begin_stage(create_start(learner, block, 1))
    for round_index in (0, learner.round_count - 1):
        context = create_context(
            learner, block, learner.get_task_arrays(state, round_index), round_index
        )
        alone = learner.compute_reply(replace(context, site_indices=np.array([1])))
        for name, values in learner.compute_reply(context).items():
            np.testing.assert_allclose(values[1:], alone[name], atol=1e-5)


def test_row_errors_are_the_gradients_of_the_noisy_label_likelihood():
    learner, rng = build_learner(class_count=3), np.random.default_rng(0)
    labels, reviewed = rng.integers(3, size=20), np.arange(20) % 4 == 0
    data = create_site_data(np.zeros((20, WIDTH)), labels, reviewed=reviewed)
    prevalence = np.array([0.6, 0.3, 0.1])
    logits = torch.tensor(rng.normal(0, 2, (20, 3)), requires_grad=True)
    rate_logits = torch.full((20,), -1.0, dtype=torch.float64, requires_grad=True)
    rates = rate_logits.sigmoid() * torch.tensor(~reviewed)
    likelihoods = (1 - rates) * logits.softmax(1)[range(20), labels]
    (likelihoods + rates * torch.tensor(prevalence[labels])).log().sum().neg().backward()
    arrays = {"error_rate": expit([-1.0]), "label_prevalence": prevalence}
    context = create_context(learner, data, arrays, 0)
    errors, excess_rates = compute_row_errors(context, logits.numpy(force=True), np.arange(20))
    np.testing.assert_allclose(errors, logits.grad, atol=1e-9)
    np.testing.assert_allclose(-excess_rates, rate_logits.grad, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}])
@pytest.mark.parametrize("name", ["fedavg", "site-em"])
def test_probabilities_of_a_rare_class_are_calibrated(name, options):
    features, labels, risks = sample_logistic_rows(8000, intercept=-4)
    learner, data = build_learner(name, rounds=20, **options), create_site_data(features, labels)
    state = train_stages(learner, data, noise_multiplier=2, stage_count=3)[-1]
    predicted = predict_probabilities(learner, state, data)[:, 1]
    assert labels.mean() < 0.05
    assert predicted.mean() == pytest.approx(labels.mean(), rel=0.1)
    is_high = risks > 0.15
    assert predicted[is_high].mean() == pytest.approx(risks[is_high].mean(), rel=0.2)


def test_later_stages_continue_and_average_out_the_noise():
    features, labels, risks = sample_logistic_rows(1000, intercept=0)
    learner, data = build_learner(rounds=10), create_site_data(features, labels)
    first, *_, last = train_stages(learner, data, noise_multiplier=30, stage_count=8)
    resumed = learner.begin_stage(create_start(learner, data, 30, 2, first))
    np.testing.assert_allclose(
        learner.get_model(resumed)["weights"], learner.get_model(first)["weights"]
    )
    first_error, last_error = (
        np.abs(predict_probabilities(learner, state, data)[:, 1] - risks).mean()
        for state in (first, last)
    )
    assert last_error < 0.7 * first_error


@pytest.mark.parametrize("kind", ["mlp", "deep", "custom"])
def test_hidden_layers_learn_a_nonlinear_boundary(kind):
    features = np.random.default_rng(0).standard_normal((1500, WIDTH))
    labels = np.abs(features[:, 0]) > 0.7
    learner, data = build_learner(kind=kind, rounds=40), create_site_data(features, labels)
    state = train_stages(learner, data, noise_multiplier=1, stage_count=2)[-1]
    assert (predict_probabilities(learner, state, data).argmax(1) == labels).mean() > 0.85


def test_rate_backs_off_on_correlated_inputs_without_noise():
    features, labels, risks = sample_logistic_rows(2000, intercept=0)
    learner, data = build_learner("fedavg"), create_site_data(3 * features[:, [0] * WIDTH], labels)
    [state] = train_stages(learner, data, noise_multiplier=0)
    assert np.abs(predict_probabilities(learner, state, data)[:, 1] - risks).mean() < 0.03


def test_site_em_estimates_the_error_rate_and_predicts_true_classes():
    features, true_labels, risks = sample_logistic_rows(4000, intercept=0, slope=6)
    rng = np.random.default_rng(2)
    labels = np.where(rng.random(4000) < 0.3, rng.integers(2, size=4000), true_labels)
    data, errors = create_site_data(features, labels), {}
    for name in ("fedavg", "site-em"):
        learner = build_learner(name, rounds=20)
        state = train_stages(learner, data, noise_multiplier=1, stage_count=4)[-1]
        errors[name] = np.abs(predict_probabilities(learner, state, data)[:, 1] - risks).mean()
    assert learner.get_error_rate(state) == pytest.approx(0.3, abs=0.1)
    assert errors["site-em"] < 0.6 * errors["fedavg"]


def test_initial_weights_depend_on_the_seed():
    learner = build_learner()
    start = create_start(learner, create_site_data(*sample_logistic_rows(20, 0)[:2]), 0)
    first, second = (learner.begin_stage(replace(start, seed=seed))["iterate"] for seed in (1, 2))
    assert not np.array_equal(first, second)

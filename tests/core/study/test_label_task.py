"""Each task's losses and gradients against literal formulas, and the text of its labels."""

import math

import numpy as np
import pytest
import torch

from fedmend.errors import InvalidError
from fedmend.learning.likelihood import compute_logit_gradients
from fedmend.study.label_task import LABEL_TASKS, UNKNOWN, MultilabelTask
from tests.support.studies import make_study

CLASSES = ("effusion", 'a "nodule"', "ödema")


def draw_rows(task, row_count=20):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(row_count, len(task.classes)))
    lowest = UNKNOWN if task.label_shape else 0
    return logits, rng.integers(lowest, task.class_count, (row_count, *task.label_shape))


def list_label_probabilities(task, logits, label):
    """Return (entry index, value, its probability) for each known entry of one row's `label`."""
    if not task.label_shape:
        return [((), label, math.exp(logits[label]) / sum(map(math.exp, logits)))]
    return [
        ((index,), value, 1 / (1 + math.exp(-logit if value else logit)))
        for index, (logit, value) in enumerate(zip(logits, label, strict=True))
        if value != UNKNOWN
    ]


@pytest.fixture(params=LABEL_TASKS)
def task(request):
    return LABEL_TASKS[request.param](CLASSES)


def test_loss_and_residuals_match_the_literal_cross_entropy(task):
    logits, labels = draw_rows(task)
    expected = [
        -sum(math.log(p) for *_, p in list_label_probabilities(task, *row))
        for row in zip(logits, labels, strict=True)
    ]
    tensor = torch.tensor(logits, requires_grad=True)
    losses = task.compute_losses(tensor, torch.tensor(labels))
    assert losses.tolist() == pytest.approx(expected)
    (gradient,) = torch.autograd.grad(losses.sum(), tensor)
    residuals = task.compute_residuals(tensor.detach().T, torch.tensor(labels)).T
    assert residuals.numpy() == pytest.approx(gradient.numpy())


def test_conversions_of_outputs_agree(task):
    logits, _ = draw_rows(task)
    probabilities = task.to_probabilities(logits)
    log_probabilities = task.to_log_probabilities(torch.tensor(logits)).numpy()
    assert np.exp(log_probabilities) == pytest.approx(probabilities)
    assert task.to_probabilities(task.to_logits(log_probabilities)) == pytest.approx(probabilities)
    assert task.expand_outputs(task.select_outputs(probabilities)) == pytest.approx(probabilities)


def test_noisy_label_gradient_matches_finite_differences(task):
    logits, labels = draw_rows(task, 6)
    prevalence = np.random.default_rng(1).dirichlet(np.ones(task.class_count), task.label_shape)

    def compute_loss(row_logits, label, rate=0.3):
        return -sum(
            math.log(rate * prevalence[*index, value] + (1 - rate) * p)
            for index, value, p in list_label_probabilities(task, row_logits, label)
        )

    gradients, _ = compute_logit_gradients(task, logits, labels, np.full(6, 0.3), prevalence)
    for row, label, gradient in zip(logits, labels, gradients, strict=True):
        steps = 1e-6 * np.eye(len(row))
        expected = [
            (compute_loss(row + h, label) - compute_loss(row - h, label)) / 2e-6 for h in steps
        ]
        assert gradient == pytest.approx(expected, abs=1e-6)


def test_labels_survive_as_text_under_reordered_classes(task):
    reversed_task = type(task)(tuple(name.upper() for name in CLASSES[::-1]))
    for label in draw_rows(task)[1]:
        text = task.format_label(label)
        assert (task.parse_label(text) == label).all()
        expected = label[::-1] if task.label_shape else len(CLASSES) - 1 - label
        assert (reversed_task.parse_label(text) == expected).all()


def test_supplying_an_unknown_label_is_not_a_change():
    task = MultilabelTask(CLASSES)
    old, new = np.array([[1, UNKNOWN, 0], [1, 0, 0]]), np.array([[1, 1, 0], [0, UNKNOWN, 1]])
    assert task.find_changes(old, new).tolist() == [[False] * 3, [True, False, True]]
    assert task.find_changed_rows(old, new).tolist() == [False, True]
    assert task.describe_label(task.format_label([1, UNKNOWN, 1])) == "effusion, ödema"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "ordinal", "classes": ["a", "b"]}, "needs 3 classes or more, got 2"),
        ({"task": "multilabel", "evaluation": {"positive_class": "a"}}, "does not apply"),
        ({"task": "regression"}, "multilabel"),
    ],
)
def test_invalid_task_is_refused(changes, message):
    with pytest.raises(InvalidError, match=message):
        make_study(**changes)

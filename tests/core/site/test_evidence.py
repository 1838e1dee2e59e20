from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from torch import nn

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import ConflictError
from fedmend.site import evidence, label_ranking, worklist
from fedmend.site.predictions import Predictions
from fedmend.site.task_context import TaskContext
from fedmend.study.ledger import Grant
from fedmend.study.tasks import Replies
from tests.support.modules import build_reference_module
from tests.support.studies import get_first_step, make_site_data, make_study, run_engine


class AlwaysDropoutModel(nn.Module):
    """Applies dropout even in eval mode, and does not end in a linear layer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 16), nn.Linear(16, 3)

    def forward(self, inputs):
        return 0.7 * self.last(nn.functional.dropout(self.first(inputs).relu(), 0.3, True))


class Bfloat16Rounding(nn.Module):
    def forward(self, inputs):
        return inputs.bfloat16().float()


MODELS = {
    "always-dropout": lambda *_: AlwaysDropoutModel(),
    "dropout": lambda *_: nn.Sequential(
        nn.Linear(6, 9), nn.Dropout(), Bfloat16Rounding(), nn.Linear(9, 3)
    ),
}


def make_engine(**overrides):
    overrides = {"selector": "audit", "budget": {"stages": 1, "reviews_per_stage": 40}} | overrides
    return Engine(StudyComponents.from_spec(make_study(**overrides), models=MODELS), 0)


def make_noisy_site_data(row_counts, error_interval=4):
    """Return site data with a wrong label in one of `error_interval` rows, and a mask of those."""
    site_data = make_site_data(row_counts)
    is_wrong = np.arange(len(site_data.labels)) % error_interval == 0
    site_data.labels[is_wrong] = (
        site_data.labels[is_wrong] + 1 + np.arange(is_wrong.sum()) % 2
    ) % 3
    return site_data, is_wrong


def run_assessment(engine, site_data):
    """Run `engine` to its first assess task, and return that task's context and reply arrays."""
    plan, replies = get_first_step(engine, site_data, "assess")
    context = TaskContext(
        plan.task, engine.components.network, site_data, np.arange(len(site_data.sites))
    )
    return context, Replies.concatenate(replies).arrays


def test_measures_equal_torch_reference():
    site_data, _ = make_noisy_site_data([40, 25])
    site_data.reviewed[:12] = True
    context, reply = run_assessment(make_engine(), site_data)
    network = context.network
    state = network.weights.unpack_tensors(torch.tensor(context.task.arrays["weights"]))
    module = build_reference_module(network).cpu()
    module.load_state_dict(state)
    for site_index, row_indices in enumerate(np.split(np.arange(65), [40])):
        logits = module(torch.tensor(context.inputs[row_indices]))
        labels, head = torch.tensor(site_data.labels[row_indices]), module[-1]
        loss = nn.functional.cross_entropy(logits, labels)
        gradient = torch.column_stack(torch.autograd.grad(loss, [head.weight, head.bias]))
        entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
        agreement = (logits.topk(2).indices == labels[:, None]).double().mean(0)
        assert reply["loss"][site_index] == pytest.approx(loss.item(), rel=1e-5)
        assert reply["entropy"][site_index] == pytest.approx(entropy.item(), rel=1e-5)
        np.testing.assert_allclose(reply["head_gradient"][site_index], gradient, atol=1e-5)
        np.testing.assert_allclose(reply["agreement"][site_index], agreement)
    assert reply["reviewed"].tolist() == [12, 0]
    assert np.abs(reply["label_scores"].sum((1, 2)) - [28, 25]).max() < 5


@pytest.mark.parametrize(
    "model",
    [
        {"kind": "linear"},
        {"hidden": [8, 8], "batch_norm": True},
        {"kind": "custom", "name": "dropout"},
        {"kind": "custom", "name": "always-dropout"},
    ],
    ids=["linear", "batch-norm", "dropout-and-rounding", "dropout-in-eval-mode"],
)
def test_honest_report_is_consistent_with_head_gradient(model):
    steps = run_engine(make_engine(model=model), make_noisy_site_data([40, 25, 9])[0])
    selection = next(result.selection for *_, result in steps if result.selection)
    for scores in selection.scores.values():
        assert abs(scores["report_gap"]) < 1e-4
        assert not scores["barred"]


def test_half_precision_report_is_not_contradicted():
    engine, (site_data, _) = make_engine(), make_noisy_site_data([40, 25, 9])
    context, reply = run_assessment(engine, site_data)
    situation = next(
        result.situation for *_, result in run_engine(engine, site_data) if result.situation
    )
    rounded = {
        name: torch.tensor(reply[name]).bfloat16().double().numpy()
        for name in ("loss", "entropy", "head_gradient")
    }
    rounded_evidence = evidence.build_evidence(rounded, context.network, context.task.arrays)
    selection = engine.components.selector.select(
        replace(situation, evidence=situation.evidence | rounded_evidence)
    )
    assert all(
        scores["report_gap"] and not scores["contradicted"] for scores in selection.scores.values()
    )


def test_measures_and_ranking_are_independent_of_block():
    engine, (site_data, _) = make_engine(), make_noisy_site_data([40, 25, 9])
    context, block_reply = run_assessment(engine, site_data)
    priorities = site_data.memory["row.priority"].copy()
    (single_reply,) = execute_task(engine.components, site_data, context.task, ["site-1"])
    for name, values in single_reply.arrays.items():
        np.testing.assert_allclose(values[0], block_reply[name][1], atol=1e-5)
    np.testing.assert_allclose(site_data.memory["row.priority"], priorities, atol=1e-3)


def test_worklist_starts_with_wrong_labels():
    site_data, is_wrong = make_noisy_site_data([200, 200])
    run_assessment(make_engine(options={"rounds": 20}), site_data)
    row_indices = worklist.select_rows(
        site_data.memory,
        site_data.labels,
        site_data.row_site_indices == 0,
        Grant(1, "site-0", 40, 0, ""),
    )
    assert is_wrong[row_indices].mean() > 0.9


def test_ranking_equals_posterior_of_noise_model():
    rng = np.random.default_rng(0)
    prevalence, values = np.array([0.7, 0.25, 0.05]), np.array([1, 2, 5])
    logits, labels = rng.normal(0, 2, (20, 3)), rng.integers(3, size=20)
    ranking = label_ranking.rank_labels(labels, logits, prevalence, values)
    for index, label in enumerate(labels):
        predicted, label_prevalence = np.exp(log_softmax(logits[index])), prevalence[label]
        odds = (1 - predicted[label]) / predicted[label]
        assert ranking.score[index] == pytest.approx(
            np.log(odds * label_prevalence / (1 - label_prevalence))
        )
        # To first order in the noise rate 0.2, a label is kept, or else drawn from the prevalence.
        joint = predicted * np.where(np.arange(3) == label, 1, 0.2 * label_prevalence)
        value_sum = sum(joint[true] * values[true] for true in range(3) if true != label)
        assert ranking.priority[index] == pytest.approx(np.log(value_sum / joint.sum()))


def test_uninformative_model_scores_rare_and_common_labels_alike():
    prevalence = np.array([0.97, 0.03])
    ranking = label_ranking.rank_labels(
        np.arange(2), np.log([prevalence] * 2), prevalence, np.ones(2)
    )
    np.testing.assert_allclose(ranking.score, 0, atol=1e-12)


def test_early_model_raises_scores_of_memorized_labels():
    site_data, is_wrong = make_noisy_site_data([200, 200])
    context, _ = run_assessment(make_engine(options={"rounds": 32}), site_data)
    memorized = log_softmax(2 * np.eye(3)[site_data.labels[context.row_indices]], axis=1)
    scores, is_wrong = Predictions(context, memorized).ranking.score, is_wrong[context.row_indices]
    assert np.quantile(scores[is_wrong], 0.1) > np.quantile(scores[~is_wrong], 0.9)


def test_early_model_is_mean_of_first_sixteenth_of_rounds():
    steps = run_engine(make_engine(options={"rounds": 48}), make_site_data([30, 30]))
    tasks = [plan.task for plan, *_ in steps if plan and plan.task.stage == 1]
    round_weights = [task.arrays["weights"] for task in tasks if task.phase == "train"]
    early_weights = tasks[-1].arrays["early.weights"]
    np.testing.assert_allclose(early_weights, np.mean(round_weights[1:4], axis=0), atol=1e-6)


def test_counts_over_fewer_than_min_rows_are_zeroed():
    site_data, _ = make_noisy_site_data([40, 40], error_interval=1)
    site_data.reviewed[:4] = site_data.reviewed[44:] = True
    _, reply = run_assessment(make_engine(), site_data)
    assert reply["disputed"][0] == 0 < reply["disputed"][1]
    assert not (reply["label_scores"] % 5).any()


def test_worklist_is_random_slice_of_unranked_rows_then_ranked_rows():
    memory = {"row.lot": np.array([5, 1, 0, 4, 2, 3]), "row.priority": np.array([1, 9, 8, 3, 0, 2])}
    labels, eligible = np.array([1, 0, 0, 0, 1, 0]), np.arange(6) != 2

    def select_rows(*terms, **keywords):
        return worklist.select_rows(
            memory, labels, eligible, Grant(1, "a", *terms, "", **keywords)
        ).tolist()

    assert select_rows(4, 2) == [4, 5, 1, 3]
    assert select_rows(3, 0, label_quotas=(1, 2)) == [0, 1, 4]
    assert len(select_rows(9, 0)) == 5
    patients = np.array([0, 1, 1, 1, 0, 2])
    assert worklist.select_rows(
        memory, labels, eligible, Grant(1, "a", 4, 1, ""), patients
    ).tolist() == [4, 1, 5]
    with pytest.raises(ConflictError, match="has not assessed"):
        worklist.select_rows({}, labels, eligible, Grant(1, "a", 4, 2, ""))

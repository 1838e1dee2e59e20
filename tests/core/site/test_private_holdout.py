from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedmend.engine.assessment import evaluate_model
from fedmend.engine.holdout_reviews import allocate_holdout_reviews
from fedmend.evaluation.comparison import compare_stages
from fedmend.evaluation.decision import DecisionRule
from fedmend.evaluation.denoising import project_counts
from fedmend.models.architectures import build_network
from fedmend.privacy.plan import PrivacyPlan
from fedmend.site import private_holdout
from fedmend.site.task_context import TaskContext
from fedmend.study.ledger import Ledger
from fedmend.study.tasks import Phase, Replies, Task
from tests.support.predictions import compute_population_measures, draw_predictions
from tests.support.studies import make_site_data, make_study

BUDGET = {"stages": 3, "reviews_per_stage": 10, "holdout_reviews": 5}
RULE = DecisionRule(1, 0.2)


def evaluate_tables(tables, noise_std, class_count=2, **changes):
    spec = make_study(classes=list(map(str, range(class_count))), **changes)
    model = SimpleNamespace(spec=spec, arrays=RULE.to_arrays())
    replies = Replies(tuple(map(str, range(len(tables)))), {"held_out_table": np.array(tables)})
    return evaluate_model(0, model, replies, None, noise_stds={"held_out_table": noise_std})


def draw_tables(rng, site_count, row_count, noise_std):
    tables = np.array(
        [
            private_holdout.count_patients(
                RULE, *draw_predictions(rng, row_count), np.arange(row_count)
            )
            for _ in range(site_count)
        ]
    )
    return tables + rng.normal(0, noise_std, tables.shape)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("class_count", [2, 3, 40])
@pytest.mark.parametrize(("scale", "threshold"), [(1, 0.2), (np.nan, 0.2), (1e4, np.nan), (1, -3)])
def test_removing_a_patient_changes_each_field_by_at_most_its_sensitivity(
    class_count, scale, threshold
):
    spec = make_study(classes=list(map(str, range(class_count))), budget=BUDGET)
    network, site_data = build_network(spec, {}), make_site_data([120], hold_out_every=1)
    arrays = network.initialize_model(0) | DecisionRule(1, threshold).to_arrays()
    arrays |= {"centre": np.full(6, 100, np.float32), "spread": np.full(6, 20, np.float32)}
    arrays["weights"] *= scale

    def compute_sums(rows):
        subset = replace(
            site_data,
            total_row_counts=np.array([len(rows)]),
            features=site_data.features[rows],
            labels=site_data.labels[rows] % class_count,
            reviewed=rows % 3 > 0,
            held_out=site_data.held_out[rows],
            patients=np.where(rows % 2, 0, rows // 4 + 1),
            memory={},
        )
        context = TaskContext(Task(Phase.ASSESS, 1, 0, 0, arrays), network, subset, np.array([0]))
        return private_holdout.compute_sums(spec, context)

    before, after = compute_sums(np.arange(120)), compute_sums(np.arange(0, 120, 2))
    fields = private_holdout.get_reply_fields(PrivacyPlan(spec, has_evidence=True))
    assert fields.keys() == before.keys() == {"held_out_table", "checked_table"}
    assert sum(field.mechanism.budget_fraction for field in fields.values()) == 1 / 4
    for name, field in fields.items():
        assert field.find_problem(before[name]) is None
        assert 0 < np.linalg.norm(before[name] - after[name]) <= field.mechanism.sensitivity + 1e-9


def test_projection_keeps_the_total_and_leaves_empty_bins_empty():
    assert project_counts(np.array([0.5, -2, 30, -0.5, 0.5, 9])).tolist() == pytest.approx(
        [0, 0, 29.25, 0, 0, 8.25]
    )
    assert not project_counts(np.array([1.0, -2])).any()


def test_table_without_noise_gives_exact_decisions_and_nearly_exact_scores():
    probabilities, labels = draw_predictions(np.random.default_rng(0), 5000)
    table = private_holdout.count_patients(RULE, probabilities, labels, np.arange(5000))
    metrics, _ = evaluate_tables([table], 0)
    risks = probabilities[:, 1]
    assert metrics.accuracy == pytest.approx(((risks >= 0.2) == labels).mean())
    assert metrics.get_value("auroc") == pytest.approx(roc_auc_score(labels, risks), abs=0.01)
    assert metrics.get_value("mean_risk") == pytest.approx(risks.mean(), abs=0.005)
    metrics, rule = evaluate_tables([table], 0, evaluation={"sensitivity": 0.9})
    assert metrics.get_value("sensitivity") == pytest.approx(0.9)
    assert (risks[labels == 1] >= rule["threshold"]).mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("table", "recall"),
    [([[10.0, 0, 10], [30, 20, 10]], (0.75, 1, 0.5)), ([[20.0], [60]], (None,) * 40)],
)
def test_table_of_many_classes_gives_accuracy(table, recall):
    metrics, rule = evaluate_tables([table], 1, len(recall))
    assert (metrics.accuracy, metrics.recall, rule) == (0.75, recall, {})


@pytest.mark.parametrize("noise_std", [1.2, 4])
def test_intervals_allow_for_noise(noise_std):
    rng, expected = np.random.default_rng(0), compute_population_measures()
    runs = [evaluate_tables(draw_tables(rng, 4, 150, noise_std), noise_std)[0] for _ in range(100)]
    for name, value in expected.items():
        coverage = np.mean(
            [run.measures[name].low <= value <= run.measures[name].high for run in runs]
        )
        assert coverage >= 0.88, name
    assert compare_stages(*runs[:2]).changes.keys() == expected.keys()


def test_one_site_cannot_dominate_with_cells_that_cancel():
    tables = draw_tables(np.random.default_rng(0), 20, 100, 1)
    honest, _ = evaluate_tables(tables, 1)
    tables[0, 1, [0, -1]] = 1e300, -1e300
    assert evaluate_tables(tables, 1)[0].accuracy == pytest.approx(honest.accuracy, abs=0.05)


def test_holdout_reviews_follow_noisy_patient_counts():
    replies = Replies(("a", "b"), {"held_out_table": np.array([[[30.2, -1]], [[-2, 0.5]]])})
    rng = np.random.default_rng(0)
    assert allocate_holdout_reviews(10, replies, np.full(2, 99), Ledger(0), rng) == {"a": 10}

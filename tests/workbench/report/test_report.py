import re

import numpy as np
import pytest
from scipy.stats import t as student_t

from fedmend_workbench.report.comparison import ACCURACY, Comparison
from fedmend_workbench.report.page import render_report
from fedmend_workbench.report.series import Series

GAINS = {"random": 0, "good": 0.05, "bad": -0.05}


def make_comparison(seed_count, stage_count, gains=GAINS, class_count=10, constant_accuracy=0.1):
    rng = np.random.default_rng(0)
    review_counts = np.tile(100 * np.arange(stage_count + 1), (seed_count, 1))

    def make_arm_results(gain):
        accuracy = 0.7 + gain + rng.normal(0, 0.001, review_counts.shape)
        return {
            **dict.fromkeys(["accuracy", "balanced_accuracy", "auroc", "seconds"], accuracy),
            **dict.fromkeys(["brier", "constant_brier"], 1 - accuracy),
            **dict.fromkeys(
                ["sensitivity", "specificity", "mean_risk"],
                accuracy if class_count == 2 else np.full(accuracy.shape, None),
            ),
            "weighted_kappa": np.full(accuracy.shape, None),
            "constant_accuracy": np.full(accuracy.shape, constant_accuracy),
            **{
                f"errors_{name}": 500 + offset - review_counts if gain > 0 else accuracy * np.nan
                for name, offset in (("estimate", 20), ("low", -10), ("high", 90))
            },
            "roc": [[None] * stage_count + [[[0, 0], [0.2, 0.7], [1, 1]]]] * seed_count,
            "calibration": [[None] * stage_count + [[[0.2, 0.3, 0.1, 0.5, 40]]]] * seed_count,
            **dict.fromkeys(["reviewed", "fixed", "unreliable_reviews"], review_counts),
            "errors": 500 - review_counts,
            "broken": 0 * review_counts,
            "honest_share": [[None] * (stage_count + 1)] * seed_count,
            "correlations": [
                [{}] + [{"loss": seed / 10}] * stage_count for seed in range(seed_count)
            ],
        }

    setting = dict.fromkeys(["sites", "unreliable_sites", "rows", "test_rows"], 900)
    setting |= {"classes": class_count, "task": "multiclass"}
    methods = {arm: {"selector": "loss", "learner": "fedavg"} for arm in gains}
    summary = {
        "setting": setting | {"budget": 100, "clean_learner": "fedavg", "methods": methods},
        **{
            f"clean_{key}": [0.8] * seed_count for key in ("accuracy", "balanced_accuracy", "auroc")
        },
        "arms": {arm: make_arm_results(gain) for arm, gain in gains.items()},
    }
    return Comparison(summary, "random")


def test_paired_test_matches_textbook_formula():
    values, baseline = np.random.default_rng(0).normal(size=(2, 7, 5))
    series, differences = Series.from_values(values, baseline), values - baseline
    mean, standard_error = differences.mean(axis=0), differences.std(axis=0, ddof=1) / np.sqrt(7)
    assert series.difference == pytest.approx(mean)
    assert series.p_value == pytest.approx(2 * student_t.sf(np.abs(mean / standard_error), df=6))
    assert series.margin_of_error == pytest.approx(standard_error * student_t.ppf(0.975, df=6))
    assert series.standard_deviation == pytest.approx(np.std(values, axis=0, ddof=1))


def test_findings_follow_the_sign_and_need_several_seeds():
    assert make_comparison(5, 1).list_findings() == [
        "Errors fixed, against random at p < 0.05: no clear difference for good, bad.",
        "Accuracy, against random at p < 0.05: better for good; worse for bad.",
    ]
    assert "One seed is too few" in make_comparison(1, 1).list_findings()[0]
    assert "Two seeds are too few" in make_comparison(2, 1).list_findings()[0]


def test_average_over_stages_excludes_stage_zero():
    comparison = make_comparison(3, 2)
    expected = 100 * comparison.summary["arms"]["good"]["accuracy"][:, 1:].mean()
    assert comparison.average_over_stages("good", ACCURACY).mean == pytest.approx([expected])


def test_correlations_are_averaged_over_seeds():
    assert make_comparison(3, 2).get_correlations("good")["loss"].format_mean(0, 2) == "0.10 ± 0.10"


@pytest.mark.parametrize(
    ("class_count", "constant_accuracy", "expected"),
    [(2, 0.9, "AUROC"), (10, 0.6, "balanced accuracy (%)"), (10, 0.12, "accuracy (%)")],
)
def test_tables_lead_with_the_measure_that_suits_the_task(class_count, constant_accuracy, expected):
    comparison = make_comparison(3, 2, GAINS, class_count, constant_accuracy)
    assert comparison.build_table()[0][-2] == expected
    columns, rows = comparison.build_model_table()
    assert ("sensitivity (%)" in columns) == (class_count == 2)
    assert rows[-1][0] == "constant guess"
    assert rows[-1][columns.index("accuracy (%)")] == f"{100 * constant_accuracy:.2f}"


def test_ordered_classes_are_compared_by_weighted_kappa():
    comparison = make_comparison(3, 2)
    comparison.summary["clean_weighted_kappa"] = [0.9] * 3
    for results in comparison.summary["arms"].values():
        results["weighted_kappa"] = results["accuracy"] - 0.72
    columns, rows = comparison.build_table()
    assert (columns[-2], rows[0][-2][:5]) == ("weighted kappa", "-0.02")


def test_multilabel_results_are_given_by_label():
    comparison = make_comparison(2, 0, {"random": 0, "good": 0.05})
    comparison.summary["setting"] |= {"task": "multilabel", "class_names": ["mass", "edema"]}
    for results in comparison.summary["arms"].values():
        results["auroc_by_class"] = [[[0.8, None]]] * 2
        results["fixed_by_class"] = [[[4, 1]], [[6, 1]]]
        results["errors_by_class"] = [[[7, 2]]] * 2
        results["errors_estimate_by_class"] = [[[[8, 3, 20], [1, 0, 5]]]] * 2
    assert comparison.headline.key == "auroc"
    assert comparison.build_label_table()[1][1:3] == [
        ["mass", "good", "0.800", "5 ± 1", "7", "8 (3 to 20)"],
        ["edema", "random", "-", "1", "2", "-"],
    ]


def test_error_estimate_is_beside_the_truth_and_is_a_guess_before_any_review():
    assert make_comparison(3, 2).build_error_table([0, 2])[1] == [
        ["good", "0", "500", "520 (the model's guess)", "490 to 590", "3 of 3"],
        ["good", "2", "300", "320", "290 to 390", "3 of 3"],
    ]


def test_table_omits_counts_that_are_always_zero():
    columns, rows = make_comparison(3, 2).build_table()
    assert "at unreliable sites" in columns
    assert "errors made" not in columns
    assert [row[-1][:1] for row in rows] == ["", "+", "-"]


@pytest.mark.parametrize(
    ("seed_count", "stage_count", "gains", "chart_count"),
    [(4, 2, GAINS, 7), (1, 0, GAINS, 3), (1, 1, {"random": 0}, 4)],
)
def test_report_is_self_contained_and_escapes_text(seed_count, stage_count, gains, chart_count):
    page = render_report(
        "<b>title", "# </pre><script>", make_comparison(seed_count, stage_count, gains)
    )
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * chart_count
    assert ("mean loss on its labels" in page) == bool(stage_count)
    assert "<script" not in page
    assert "<b>" not in page
    assert not re.search(r"\bnan\b", page)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2], ""),
        ([1 + 1e-15, 2 + 1e-15], ""),
        ([2, 3], "+1 (p = 0.500)"),
        ([2, 3.0001], "+1 (p = 0.500)"),
        ([0, 5], "+1 (p = 1.000)"),
        ([2, 3, 4 + 1e-12], "+1 (p = 0.250)"),
        ([3], "+2"),
        ([np.nan, 3], ""),
    ],
)
def test_degenerate_differences_are_formatted_without_warnings(values, expected):
    baseline = np.array([[1.0], [2.0], [3.0]])[: len(values)]
    series = Series.from_values(np.array(values, float)[:, None], baseline)
    assert series.format_difference(0, 0) == expected

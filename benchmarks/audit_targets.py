"""Compare `audit` with other selectors: errors fixed, accuracy, and reviews by kind of site.

DATA is an .npz file as `fedmend simulate` reads it. The cases based on HUMAN and CLINICAL need its
`site` and `y_given` arrays. For `hospitals` and `clean`, DATA is a study file and its tables.
No time is measured. Finished runs are stored in --cache, so an interrupted case resumes.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
from scipy.stats import ttest_rel

from fedmend_workbench.commands.simulate import DEFAULT_CACHE_DIRECTORY
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.scenario.spec import Scenario
from fedmend_workbench.simulation.run_cache import RunCache
from fedmend_workbench.simulation.sweep import Sweep

BASELINES = ["gpaec", "random", "uniform"]
MEASURES = ["auroc", "balanced_accuracy", "brier", "constant_brier", "mean_risk"]
HUMAN = {"noise": {"kind": "file"}, "budget": {"stages": 5, "reviews_per_stage": 1_000}}
PAPER = {
    "sites": {"count": 1_000, "partition": "shards"},
    "noise": {"kind": "matrix", "rate": [0.1, 1.0]},
    "unreliable": {"share": 0.2, "behaviour": "inflate"},
    "budget": {"stages": 11, "reviews_per_stage": 2_000, "max_sites_per_stage": 40},
}
SMALL = {
    "sites": {"count": 8, "partition": "dirichlet"},
    "budget": {"stages": 3, "reviews_per_stage": 800},
}
MATRIX = SMALL | {"noise": {"kind": "matrix", "rate": [0, 0.6]}}
CLINICAL = {"noise": {"kind": "file"}, "budget": {"stages": 3, "reviews_per_stage": 100}}
CASES = {
    "clinical": (CLINICAL, ["uniform"]),
    "human": (HUMAN, [*BASELINES, "oracle"]),
    "paper": (PAPER, [*BASELINES, "oracle"]),
    **{
        behaviour: (HUMAN | {"unreliable": {"sites": 4, "behaviour": behaviour}}, [])
        for behaviour in ("inflate", "consistent", "forge", "idle")
    },
    "unusual": (HUMAN | {"unusual": {"rows": 2_500, "classes": [3, 5], "shift": 0.5}}, []),
    "matrix": (MATRIX, BASELINES),
    "flips": (SMALL | {"noise": {"kind": "flip", "rate": [0, 0.6]}}, BASELINES),
    "slips": (MATRIX | {"reviewers": {"error_rate": 0.1}}, BASELINES),
    "clean": ({"budget": {"stages": 3, "reviews_per_stage": 60}}, []),
    "hospitals": ({"noise": {"kind": "symmetric", "rate": 0.3}}, BASELINES),
}


def build_scenario(options):
    """Return the scenario of `options.case`, with one arm per selector."""
    tables, baselines = CASES[options.case]
    source, *files = (str(path.resolve()) for path in options.data)
    data = {"source": source, "rows": options.rows}
    if files:
        data = {"study": source, "sites": {Path(file).stem: file for file in files}}
    if options.case == "hospitals":
        tables = {"noise": tables["noise"] | {"clean_sites": options.clean}}
    names = options.arm or ["audit", *baselines]
    arms = [{"name": name, "selector": name, "learner": options.learner} for name in names]
    privacy = {"epsilon": options.epsilon, "secure_aggregation": options.secure}
    return Scenario.from_dict(
        tables | {"data": data, "arms": arms, "privacy": privacy}, options.case
    )


def compute_metrics(summary, budget, clean_sites):
    """Return each arm's metrics from a sweep's `summary`. `budget` is the total of reviews."""
    arms = summary["arms"]
    accuracy = {name: np.array(arm["accuracy"]) * 100 for name, arm in arms.items()}
    clean_accuracy = np.mean(summary["clean_accuracy"]) * 100
    metrics = {"accuracy_on_true_labels": clean_accuracy}
    for name, arm in arms.items():
        before, *_, after = accuracy[name].mean(axis=0)
        reviewed = _get_final_values(arm, "reviewed")
        metrics[name] = {
            "accuracy_before": before,
            "accuracy_after": after,
            "gap_closed": (after - before) / (clean_accuracy - before),
            "fixed": _get_final_values(arm, "fixed").mean(),
            "fixed_by_class": _get_final_values(arm, "fixed_by_class").mean(0)[:2].tolist(),
            **{key: _get_final_values(arm, key).mean() for key in MEASURES},
            **(_compute_coverage(arm) if name == "audit" else {}),
            "budget_spent": reviewed.mean() / budget,
            "to_unreliable": _get_final_values(arm, "unreliable_reviews").sum() / reviewed.sum(),
            "most_to_unreliable": (_get_final_values(arm, "unreliable_reviews") / reviewed).max(),
            **{f"reviews_to_{site}": _compute_mean_granted(arm, site) for site in clean_sites},
        }
    if "audit" in arms and (baselines := [name for name in BASELINES if name in arms]):
        metrics["audit"] |= _compare_with_baselines(
            accuracy["audit"], [accuracy[name] for name in baselines]
        )
    if {"audit", "random"} <= arms.keys():
        is_matched = accuracy["audit"].mean(axis=0) >= metrics["random"]["accuracy_after"]
        review_ratios = (
            np.mean(arms["audit"]["reviewed"], axis=0)
            / _get_final_values(arms["random"], "reviewed").mean()
        )
        metrics["audit"]["reviews_to_match_random"] = (
            review_ratios[is_matched][0] if is_matched.any() else None
        )
    return metrics


def _compare_with_baselines(audit_accuracy, baselines):
    """Run a one-sided paired t-test at each stage after a review, with Bonferroni correction."""
    audit_accuracy, baseline_accuracy = audit_accuracy[:, 1:], np.array(baselines)[:, :, 1:]
    p_values = ttest_rel(
        np.broadcast_to(audit_accuracy, baseline_accuracy.shape),
        baseline_accuracy,
        axis=1,
        alternative="less",
    ).pvalue
    return {
        "smallest_lead": (audit_accuracy - baseline_accuracy).mean(axis=1).min(),
        "corrected_p_of_trailing": min(np.nanmin(p_values, initial=1) * p_values.size, 1),
    }


def _compute_coverage(arm):
    """Return how often the intervals hold the truth in each stage, and the last one's ends."""
    low, errors, high = (np.array(arm[key]) for key in ("errors_low", "errors", "errors_high"))
    return {
        "coverage": ((low <= errors) & (errors <= high)).mean(0).tolist(),
        **{
            key: np.mean(arm[key], 0).round(3).tolist()
            for key in ("site_coverage", "class_coverage")
        },
        "last_interval": [low[:, -1].mean(), high[:, -1].mean()],
    }


def _get_final_values(arm, key):
    return np.array(arm[key], float)[:, -1]


def _compute_mean_granted(arm, site):
    return np.mean([sum(stage.get(site, 0) for stage in run) for run in arm["grants"]])


def run_benchmark(options):
    """Run the sweep that the command line `options` describe, and return its metrics."""
    scenario = build_scenario(options)
    corpus = load_corpus(scenario.data, options.cache / "features")
    sweep = Sweep.from_scenario(scenario, corpus, scenario.arms, options.seeds)
    summary = sweep.run(RunCache(options.cache / "runs"), options.jobs, None)
    budget = (scenario.budget or corpus.study.budget).total
    return compute_metrics(summary, budget, ["unusual"] if scenario.unusual else options.clean)


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("data", type=Path, nargs="+", metavar="DATA")
    parser.add_argument("--learner", help="default: the default learner of a study")
    parser.add_argument("--epsilon", type=float, default=math.inf, help="default: no noise")
    parser.add_argument("--secure", action="store_true", help="use secure aggregation")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rows", type=int, help="use only this many training rows")
    parser.add_argument("--arm", action="append", help="run only this selector; repeatable")
    parser.add_argument("--clean", action="append", default=[], help="a site that gets no noise")
    parser.add_argument("--jobs", type=int, help="parallel runs; default: one per core")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE_DIRECTORY)
    parser.add_argument("--json", action="store_true")
    return parser


if __name__ == "__main__":
    options = build_parser().parse_args()
    print(json.dumps(run_benchmark(options), indent=None if options.json else 2))

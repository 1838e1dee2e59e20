"""Measure every learner under every kind of label noise: the figures in docs/learners.md.

DATA is a .npz file as docs/simulate.md describes. Human noise needs its `y_given` and `site`, and
asymmetric noise needs ten classes. Finished runs are cached, so an interrupted part resumes.
"""

import argparse
import json
import math
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedmend.allocator import configure_allocator
from fedmend.errors import FedmendError
from fedmend.learning import LEARNERS
from fedmend.study.spec import DEFAULT_LEARNER
from fedmend_workbench.commands.simulate import DEFAULT_CACHE_DIRECTORY
from fedmend_workbench.datasets.corpus import Samples
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.scenario.arms import build_components
from fedmend_workbench.scenario.build import build_instance
from fedmend_workbench.scenario.spec import Scenario
from fedmend_workbench.simulation.driver import Simulation
from fedmend_workbench.simulation.run_cache import RunCache
from fedmend_workbench.simulation.sweep import Sweep

FLIP_SCENARIO = {"sites": {"count": 100}, "noise": {"kind": "flip", "rate": 0.4}}
NOISE_SCENARIOS = {
    "flip": FLIP_SCENARIO,
    "flip, 10 sites": FLIP_SCENARIO | {"sites": {"count": 10}},
    "symmetric": FLIP_SCENARIO | {"noise": {"kind": "symmetric", "rate": 0.4}},
    "asymmetric": FLIP_SCENARIO | {"noise": {"kind": "asymmetric", "rate": 0.4}},
    "human": {"noise": {"kind": "file"}},
}
PAPER_SCENARIO = {
    "sites": {"count": 1_000, "partition": "shards"},
    "noise": {"kind": "matrix", "rate": [0.1, 1.0]},
}
SKEWED_SCENARIO = PAPER_SCENARIO | {"sites": {"count": 20, "partition": "dirichlet"}}
TUNING_GRIDS = {
    "fedlnl": {
        "learning_rate": [0.45, 0.15],
        "concentration": [10.0, 1.0],
        "diversity": [0.01, 0.1],
    },
    "fedcorr": {"learning_rate": [0.45, 0.15], "proximal": [5.0, 0.1], "confidence": [0.5, 0.3]},
    "rofl": {"learning_rate": [0.45, 0.15], "noise_rate": [0.2, 0.4], "entropy_weight": [0.8, 0.3]},
    "fedlsr": {"learning_rate": [0.45, 0.15], "consistency": [0.4, 4], "entropy_weight": [0, 0.6]},
    "volminnet": {"learning_rate": [0.45, 0.15], "layer_rate": [10, 100], "volume": [1e-4, 1e-2]},
    "s-adaptation": {"learning_rate": [0.45, 0.15], "layer_rate": [10, 1], "warm_up": [0.25, 0.1]},
    "dividemix": {
        "learning_rate": [0.45, 0.15],
        "unlabelled_weight": [25, 0],
        "confidence_penalty": [False, True],
    },
}
"""Two levels of three options per learner. The best trial of `tune` is the learner's default."""
HALF_FACTORIAL_DESIGN = (0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)
"""The level of each of the three options, for each trial."""
RARE_CLASS_FRACTION = 0.02


def make_arm(learner, name=None, **options):
    return {"name": name or learner, "learner": learner, "selector": "random", "options": options}


ALL_ARMS = [
    *map(make_arm, ["fedavg", *(name for name in LEARNERS if name != "fedavg"), "known-matrix"]),
    make_arm("fedlnl", "fedlnl-lambda-0", diversity=0),
]
COMPARISON_ARMS = [make_arm("fedavg"), make_arm(DEFAULT_LEARNER)]


def run_arms(args, tables, arms, data=None, transform_corpus=lambda corpus: corpus):
    """Return {arm: {metric: values per seed}}, and the first arm's accuracies on true labels."""
    tables = tables | {"data": data or str(args.data), "arms": arms, "budget": {"stages": 0}}
    scenario = Scenario.from_dict(tables, "the benchmark")
    corpus = transform_corpus(load_corpus(scenario.data, args.cache / "features"))
    sweep = Sweep.from_scenario(scenario, corpus, scenario.arms, args.seeds)
    summary = sweep.run(RunCache(args.cache / "runs"), args.jobs, None)
    scales = {"accuracy": 100, "recall": 100, "seconds": 1}
    results = {
        name: {key: scale * np.array(runs[key], float)[:, 0] for key, scale in scales.items()}
        for name, runs in summary["arms"].items()
    }
    return results, 100 * np.array(summary["clean_accuracy"])


def format_mean(values):
    """Format the mean of `values` and, if there are several, their standard deviation."""
    return f"{values.mean():.1f}" + (f" ± {values.std(ddof=1):.1f}" if len(values) > 1 else "")


def format_time_ratio(runs, baseline_runs):
    """Format the median ratio over seeds, since a process's first training is slower."""
    return f"{np.median(runs['seconds'] / baseline_runs['seconds']):.2f}"


def format_comparison(results):
    """Return the cells that compare the default learner with `fedavg`."""
    baseline_runs, default_runs = results["fedavg"], results[DEFAULT_LEARNER]
    return {
        "fedavg": format_mean(baseline_runs["accuracy"]),
        "default": format_mean(default_runs["accuracy"]),
        "difference": format_mean(default_runs["accuracy"] - baseline_runs["accuracy"]),
        "CPU time": format_time_ratio(default_runs, baseline_runs),
    }


def run_comparison(args, tables, data=None):
    return format_comparison(run_arms(args, tables, COMPARISON_ARMS, data)[0])


def tune_learners(args):
    """Run four trials for each learner in `TUNING_GRIDS`, scored on 10% of the training rows."""
    data = {"source": str(args.data), "validation": 0.1}
    for learner, grid in TUNING_GRIDS.items():
        trials = [
            {key: grid[key][level] for key, level in zip(grid, levels, strict=True)}
            for levels in HALF_FACTORIAL_DESIGN
        ]
        arms = [make_arm(learner, f"trial-{index}", **trial) for index, trial in enumerate(trials)]
        results, _ = run_arms(args, FLIP_SCENARIO, [make_arm("fedavg"), *arms], data)
        for arm in arms:
            accuracy = format_mean(results[arm["name"]]["accuracy"])
            yield f"{learner} {arm['options']}", {"accuracy": accuracy}


def measure_noise_table(args):
    """Measure every learner under each of `NOISE_SCENARIOS`."""
    columns = {
        noise: run_arms(args, tables, ALL_ARMS)[0] for noise, tables in NOISE_SCENARIOS.items()
    }
    for name, runs in columns["flip"].items():
        row = {noise: format_mean(results[name]["accuracy"]) for noise, results in columns.items()}
        yield name, row | {"CPU time": format_time_ratio(runs, columns["flip"]["fedavg"])}


def measure_reference_gap(args):
    """Measure the two learners that should come within 2 points of `known-matrix`."""
    arms = [*map(make_arm, ["fedavg", "known-matrix", "fedlnl", DEFAULT_LEARNER])]
    for noise in ("flip", "flip, 10 sites"):
        results, _ = run_arms(args, NOISE_SCENARIOS[noise], arms)
        yield noise, {name: format_mean(runs["accuracy"]) for name, runs in results.items()}


def subsample_class(rare_class, is_binary, corpus):
    """Reduce `rare_class` to 2% of the training rows. Test rows are kept, to measure its recall."""
    labels = corpus.train.labels
    is_rare = labels == rare_class
    rare_row_count = math.ceil(RARE_CLASS_FRACTION / (1 - RARE_CLASS_FRACTION) * (~is_rare).sum())
    is_kept = ~is_rare | (np.cumsum(is_rare) <= rare_row_count)
    train = Samples(corpus.train.features[is_kept], labels[is_kept])
    corpus = replace(corpus, train=train, given_labels=None, row_sites=None)
    if not is_binary:
        return corpus
    train, test = (
        samples and replace(samples, labels=1 * (samples.labels == rare_class))
        for samples in (train, corpus.test)
    )
    return replace(corpus, classes=("no", "yes"), train=train, test=test)


def run_gap_comparison(args, tables):
    """Like `run_comparison`, plus the closed fraction of the gap to true labels."""
    results, clean_accuracies = run_arms(args, tables, COMPARISON_ARMS)
    baseline, default = (results[arm["name"]]["accuracy"].mean() for arm in COMPARISON_ARMS)
    clean = clean_accuracies.mean()
    note = f"{(default - baseline) / (clean - baseline):.0%} of the way to {clean:.1f}"
    return format_comparison(results) | {"note": note}


def measure_targets(args):
    """Compare the default learner with `fedavg` on noisy labels, true labels and a rare class."""
    yield "1,000 skewed sites, noisy", run_gap_comparison(args, PAPER_SCENARIO)
    yield "1,000 skewed sites, true labels", run_comparison(args, PAPER_SCENARIO | {"noise": {}})
    yield "the file's sites, human noise", run_comparison(args, NOISE_SCENARIOS["human"])
    yield "the file's sites, true labels", run_comparison(args, {})
    for name, is_binary in {"a class of 2%": False, "two classes, one of 2%": True}.items():
        transform = partial(subsample_class, args.rare, is_binary)
        tables = {"sites": {"count": 20}}
        results, _ = run_arms(args, tables, COMPARISON_ARMS, transform_corpus=transform)
        class_index = 1 if is_binary else args.rare
        recalls = [format_mean(runs["recall"][:, class_index]) for runs in results.values()]
        yield name, format_comparison(results) | {"note": "its recall: " + " and ".join(recalls)}


def measure_many_classes(args):
    """Compare the default learner with `fedavg` on DATA with many classes."""
    yield "20 skewed sites, noisy", run_gap_comparison(args, SKEWED_SCENARIO)
    yield "20 skewed sites, true labels", run_comparison(args, SKEWED_SCENARIO | {"noise": {}})
    yield "1,000 skewed sites, noisy", run_gap_comparison(args, PAPER_SCENARIO)
    yield "20 sites, flips", run_gap_comparison(args, FLIP_SCENARIO | {"sites": {"count": 20}})


def fit_calibration_slope(risks, labels):
    """Return the slope of a logistic regression of the binary `labels` on logit(`risks`)."""
    logits, signs = logit(risks.astype(float).clip(1e-7, 1 - 1e-7)), 1 - 2 * labels

    def compute_loss(parameters):
        return np.logaddexp(0, signs * (parameters[0] * logits + parameters[1])).mean()

    return minimize(compute_loss, [1, 0]).x[0]


def score_risks(instance, arm):
    """Train `arm` on an `instance` with two classes. Return the model's kind and its metrics."""
    simulation = Simulation(instance, build_components(instance.build_study_spec(arm)), {})
    result, _ = simulation.run_stage(simulation.engine.initialize_state())
    model, labels = simulation.engine.export_model(result.state), instance.test_set.labels
    risks = model.predict_probabilities(instance.test_set.features)[:, 1]
    prevalence = instance.given_labels.mean()
    return model.spec.model.kind, {
        "AUROC": roc_auc_score(labels, risks),
        "balanced accuracy": balanced_accuracy_score(labels, risks > prevalence),
        "Brier": np.mean((risks - labels) ** 2),
        "constant's Brier": labels.var(),
        "slope": fit_calibration_slope(risks, labels),
        "training risk": model.predict_probabilities(instance.features)[:, 1].mean(),
        "training prevalence": prevalence,
        "test risk": risks.mean(),
        "test prevalence": labels.mean(),
    }


def measure_calibration(args):
    """Score the default on two classes. DATA has `y_given`, or is a study file with `--sites`."""
    tables = {"data": str(args.data), **NOISE_SCENARIOS["human"]}
    if args.sites:
        tables = {"data": get_consortium_data(args)}
    tables |= {"arms": [make_arm(DEFAULT_LEARNER)], "budget": {"stages": 0}}
    scenario = Scenario.from_dict(tables, "the benchmark")
    corpus = load_corpus(scenario.data, args.cache / "features")
    if len(corpus.classes) != 2:
        sys.exit(f"calibration needs 2 classes, and DATA has {len(corpus.classes)}")
    instances = (build_instance(scenario, corpus, seed) for seed in range(args.seeds))
    kinds, runs = zip(*(score_risks(each, scenario.arms[0]) for each in instances), strict=True)
    means = {name: f"{np.mean([run[name] for run in runs]):.3f}" for name in runs[0]}
    yield " or ".join(sorted(set(kinds))), means


def get_consortium_data(args):
    return {"study": str(args.data), "sites": {path.stem: str(path) for path in args.sites}}


def measure_consortium(args):
    """Compare on real sites: DATA is a study file, and each of `--sites` is one site's data."""
    data = get_consortium_data(args)
    yield "as labelled", run_comparison(args, {}, data)
    noise = {"kind": "symmetric", "rate": [0, 0.4]}
    yield "up to 40% wrong", run_comparison(args, {"noise": noise}, data)


def measure_images(args):
    """Measure every learner with the CNN. DATA is the name of a published image set."""
    data = {"source": str(args.data), "rows": 3_000, "image_size": 14, "validation": 0.2}
    tables = {
        "model": {"kind": "cnn"},
        "sites": {"count": 4},
        "options": {"rounds": 60, "batch_size": 16, "max_local_steps": 5, "learning_rate": 0.05},
        "noise": {"kind": "flip", "rate": 0.4},
    }
    fedsgd_arm = make_arm("fedsgd", max_local_steps=1)
    arms = [fedsgd_arm if arm["name"] == "fedsgd" else arm for arm in ALL_ARMS]
    results, clean_accuracies = run_arms(args, tables, arms, data)
    yield "fedavg on true labels", {"accuracy": format_mean(clean_accuracies)}
    for name, runs in results.items():
        yield name, {"accuracy": format_mean(runs["accuracy"])}


BENCHMARK_PARTS = {
    "table": measure_noise_table,
    "reference": measure_reference_gap,
    "targets": measure_targets,
    "classes": measure_many_classes,
    "calibration": measure_calibration,
    "tune": tune_learners,
    "consortium": measure_consortium,
    "images": measure_images,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=BENCHMARK_PARTS)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sites", type=Path, nargs="+", default=[], help="if DATA is a study file")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rare", type=int, default=3, help="the class that `targets` makes rare")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE_DIRECTORY)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    configure_allocator()
    rows = BENCHMARK_PARTS[args.part](args)
    if args.json:
        print(json.dumps(dict(rows), indent=2))
        return
    for name, cells in rows:
        print(name, *(f"{key}: {cell}" for key, cell in cells.items()), sep=" | ", flush=True)


if __name__ == "__main__":
    try:
        main()
    except FedmendError as error:
        sys.exit(str(error))

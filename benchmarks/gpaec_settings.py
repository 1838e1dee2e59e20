"""Compare GPAEC's first stage with random selection, under variations of a scenario.

Each selector's metric is the expected errors fixed per review; `random`'s is the exact mean.
`per-kernel` scores each probe's kernel on its own, as the paper's Algorithm 1 reads. `reversed`
prefers the most consistent sites and drops the diversity term, to show the effect of the sign of r.
"""

import argparse
import json
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.stats import rankdata, ttest_rel
from sklearn.cluster import KMeans

from fedmend.selection.gpaec import Gpaec
from fedmend.selection.inconsistency import GroupScores, score_group
from fedmend.selection.reported import HighestLoss
from fedmend.selection.whole_sites import highest_first
from fedmend.settings import Settings
from fedmend.terminal import print_table
from fedmend_workbench.commands.simulate import DEFAULT_CACHE_DIRECTORY
from fedmend_workbench.datasets.corpus import Samples, make_class_names
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.scenario.arms import build_components
from fedmend_workbench.scenario.build import build_instance
from fedmend_workbench.scenario.spec import Arm, Scenario
from fedmend_workbench.simulation.driver import Simulation
from fedmend_workbench.simulation.jobs import limit_to_one_thread
from fedmend_workbench.simulation.results import compute_correlations

DEFAULT_SCENARIO_FILE = Path(__file__).parents[1] / "scenarios" / "fashion-mnist.toml"
SETTINGS = {
    "as given": {},
    "symmetric noise": {"kind": "symmetric"},
    "pair flips": {"kind": "flip"},
    "800 sites clean": {"clean_sites": 800},
    "dirichlet": {"partition": "dirichlet"},
    "iid": {"partition": "iid"},
    "iid, pair flips": {"partition": "iid", "kind": "flip"},
    "iid, 800 sites clean": {"partition": "iid", "clean_sites": 800},
    "200 classes": {"split": 20},
    "unreduced": {"components": None},
}


class PerKernelGpaec(Gpaec):
    """GPAEC with the scores averaged over probes, instead of the kernels."""

    def score_groups(self, situation):
        sketches, losses = situation.evidence["sketches"], situation.evidence["loss"]
        probe_scores = [score_group(probe[None], losses) for probe in sketches.swapaxes(0, 1)]
        means = {
            name: np.mean([vars(scores)[name] for scores in probe_scores], axis=0)
            for name in vars(probe_scores[0])
        }
        return [(np.arange(len(losses)), GroupScores(**means))]


def select_most_consistent(situation, scores):
    """Select the sites with the smallest inconsistency and loss residual in `scores`."""

    def rank_magnitudes(name):
        return rankdata([abs(scores[site][name]) for site in situation.sites])

    return highest_first(
        situation, "score", -rank_magnitudes("inconsistency") - rank_magnitudes("loss_residual")
    )


def split_classes(corpus, cluster_count):
    """Return `corpus` with each class split by k-means into `cluster_count` classes."""
    datasets = corpus.train, corpus.test
    labels = [dataset.labels * cluster_count for dataset in datasets]
    for label in range(len(corpus.classes)):
        rows = [dataset.features[dataset.labels == label] for dataset in datasets]
        clusters = KMeans(cluster_count, random_state=0).fit(rows[0])
        for dataset, new_labels, features in zip(datasets, labels, rows, strict=True):
            new_labels[dataset.labels == label] += clusters.predict(features)
    train, test = (
        Samples(dataset.features, new_labels)
        for dataset, new_labels in zip(datasets, labels, strict=True)
    )
    return replace(corpus, classes=make_class_names(*labels), train=train, test=test)


def measure_first_stage(instance):
    """Run the first stage of `instance`, and return the metrics of each selector."""
    components = build_components(
        instance.build_study_spec(Arm(name="gpaec", selector="gpaec", learner="fedsgd"))
    )
    simulation = Simulation(instance, components, {})
    result, _ = simulation.run_stage(simulation.engine.initialize_state())
    fixable_rates = instance.compute_error_rates(instance.given_labels) * ~instance.unreliable_mask

    def compute_fix_rate(selection):
        site_indices = [instance.sites.index(grant.site) for grant in selection.grants]
        return np.average(
            fixable_rates[site_indices], weights=[grant.reviews for grant in selection.grants]
        )

    situation, selection = result.situation, result.selection
    correlations = compute_correlations(instance, instance.given_labels, selection.scores)
    is_honest = [grant.site not in instance.unreliable_sites for grant in selection.grants]
    return {
        "r": correlations["inconsistency"],
        "honest": np.mean(is_honest),
        "random": np.average(fixable_rates, weights=instance.row_counts),
        "loss": compute_fix_rate(HighestLoss(Settings()).select(situation)),
        "gpaec": compute_fix_rate(selection),
        "per-kernel": compute_fix_rate(PerKernelGpaec(Settings()).select(situation)),
        "reversed": compute_fix_rate(select_most_consistent(situation, selection.scores)),
    }


def measure_setting(scenario, get_corpus, overrides, seed_count):
    """Apply `overrides` to `scenario`, and average the metrics over `seed_count` seeds."""

    def apply_overrides(settings):
        keys = settings.get_keys() & {*overrides}
        return settings.model_copy(update={key: overrides[key] for key in keys})

    tables = {name: apply_overrides(getattr(scenario, name)) for name in ("data", "sites", "noise")}
    scenario = scenario.model_copy(update=tables)
    corpus = get_corpus(scenario.data.components)
    if "split" in overrides:
        corpus = split_classes(corpus, overrides["split"])
    runs = [
        measure_first_stage(build_instance(scenario, corpus, seed)) for seed in range(seed_count)
    ]
    values = {name: [run[name] for run in runs] for name in runs[0]}
    means = {name: float(np.mean(samples)) for name, samples in values.items()}
    return means | {"p": float(ttest_rel(values["gpaec"], values["random"]).pvalue)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", nargs="?", type=Path, default=DEFAULT_SCENARIO_FILE)
    parser.add_argument("--setting", action="append", choices=SETTINGS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="two seeds of the first setting")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    names, seed_count = (["as given"], 2) if args.quick else (args.setting or SETTINGS, args.seeds)
    limit_to_one_thread()
    scenario = Scenario.load(args.scenario)

    @cache
    def get_corpus(components):
        data = scenario.data.model_copy(update={"components": components})
        return load_corpus(data, DEFAULT_CACHE_DIRECTORY / "features")

    metrics = {}
    for name in names:
        metrics[name] = measure_setting(scenario, get_corpus, SETTINGS[name], seed_count)
        print(f"{name}: {metrics[name]}", file=sys.stderr)
    if args.json:
        print(json.dumps(metrics, indent=2))
    else:
        rows = [
            [name, *(f"{value:.3f}" for value in row.values())] for name, row in metrics.items()
        ]
        print_table(["setting", *next(iter(metrics.values()))], rows)


if __name__ == "__main__":
    main()

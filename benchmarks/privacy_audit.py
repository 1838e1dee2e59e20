"""Measure what the coordinator can learn about patients, at ε = 8 and without noise.

Three attacks run in process on the product's own output: gradient matching, a canary audit, and the
difference of two exported models. Each TABLE is one site of the UCI heart disease data, or of
--study. Without any, the tables are those in $FEDMEND_HEART_DATA or in ../shared/data/heart beside
the checkout, or else scikit-learn's diabetes table. An audit can only find leaks.
"""

import argparse
import json
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import privacy_audit_matching as matching
import privacy_audit_study as study
import torch
from privacy_audit_canaries import audit_canaries

from fedmend.arrays import Arrays, Floats
from fedmend.engine.state_machine import Engine
from fedmend.errors import InvalidError
from fedmend.models.scaling import ScaledInputs
from fedmend.seeds import create_generator
from fedmend.site.site_data import SiteData
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase

EPSILONS = {"default": 8.0, "no_noise": math.inf}
DATA_VARIABLE = "FEDMEND_HEART_DATA"
DEFAULT_DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared/data/heart"
MLP = {"kind": "mlp"}
ATTACKS = [
    ({}, ("sketches", "updates")),
    ({"model": MLP}, ("updates",)),
    ({"model": MLP, "selector": "gpaec"}, ("sketches",)),
]
"""Changes to the study, and the replies that are attacked, if it sends them."""
CONTROL_NOISE_SCALE = 1e-6
POPULATION_DRAW_COUNT = 20
ADDED_PATIENT_COUNT = 5


def get_training_stds(site_data: SiteData) -> Floats:
    """Return each feature's standard deviation over all training rows, or 1 if it is constant."""
    stds = np.nanstd(site_data.features[~site_data.held_out], 0)
    return np.where(stds > 0, stds, 1)


def attack_replies(
    spec: StudySpec,
    site_data: SiteData,
    sources: tuple[str, ...],
    arguments: argparse.Namespace,
    noise_scale: float = 1,
) -> list[dict[str, Any]]:
    """Run `spec`, and count the training records that each of `sources` gives back.

    The attack is told each site's exact row count. A missing value counts as the imputed one.
    """
    steps = []
    for step in study.run_study(spec, site_data, arguments.seed, noise_scale):
        steps.append(step)
        if sources == ("sketches",) and step.task.phase is Phase.PROBE:
            break
    scaling, row_counts = steps[-1].state.groups["scaling"], site_data.training_row_counts
    inputs = ScaledInputs(site_data.features, scaling)
    units = scaling["spread"] / get_training_stds(site_data)
    observers = {"sketches": matching.observe_sketches, "updates": matching.observe_updates}
    results = []
    for source in sources:
        if not (observations := observers[source](steps, row_counts)):
            continue
        # The control only has to show that the attack works, so one site suffices.
        site_indices = range(len(row_counts)) if noise_scale == 1 else [row_counts.argmin()]
        counts = {}
        for index in site_indices:
            rows = site_data.get_training_row_indices(np.array([index]))
            guesses, labels = matching.reconstruct_rows(
                observations, index, len(rows), arguments.steps, arguments.seed
            )
            records = inputs[rows] * units, site_data.labels[rows]
            recovered_count = matching.count_recovered((guesses * units, labels), records)
            counts[site_data.sites[index]] = [recovered_count, len(rows)]
        recovered_count, record_count = np.sum([*counts.values()], 0).tolist()
        results.append(
            {
                "model": steps[-1].components.spec.model.kind,
                "selector": spec.selector,
                "source": source,
                "recovered": recovered_count,
                "records": record_count,
                "by_site": counts,
            }
        )
    return results


def guess_from_population(site_data: SiteData, seed: int) -> float:
    """Return the fraction of records recovered by guessing records of the other sites."""
    features, is_training = site_data.features, ~site_data.held_out
    values = np.nan_to_num((features - np.nanmean(features, 0)) / get_training_stds(site_data))
    rng, recovered_count = create_generator(seed, "population"), 0
    for index in range(len(site_data.sites)):
        is_at_site = site_data.row_site_indices == index
        rows, other_rows = np.flatnonzero(is_at_site & is_training), np.flatnonzero(~is_at_site)
        for guesses in rng.choice(other_rows, (POPULATION_DRAW_COUNT, len(rows))):
            recovered_count += matching.count_recovered(
                (values[guesses], site_data.labels[guesses]), (values[rows], site_data.labels[rows])
            )
    return recovered_count / POPULATION_DRAW_COUNT / int(is_training.sum())


def export_first_model(spec: StudySpec, site_data: SiteData, seed: int) -> Arrays:
    """Return the arrays of the model that can be exported after the first stage's training."""
    step = next(s for s in study.run_study(spec, site_data, seed) if "model" in s.state.groups)
    return Engine(step.components, seed).export_model(step.state).arrays


def difference_models(spec: StudySpec, site_data: SiteData, seed: int) -> dict[str, float]:
    """Solve for an added patient's values, from the feature means in two exported models.

    The attack is told each feature's row count, and both studies have the same seed and secrets.
    """
    features, is_training = site_data.features, ~site_data.held_out
    value_counts = np.isfinite(features[is_training]).sum(0)
    candidate_rows = np.flatnonzero(is_training & np.isfinite(features).all(1))
    rows = create_generator(seed, "added").choice(candidate_rows, ADDED_PATIENT_COUNT, False)
    after, guesses = export_first_model(spec, site_data, seed)["centre"].astype(float), []
    for row in rows:
        mask = np.arange(len(features)) != row
        names = ("features", "labels", "reviewed", "held_out")
        without_patient = replace(
            site_data,
            total_row_counts=np.bincount(site_data.row_site_indices[mask]),
            **{name: getattr(site_data, name)[mask] for name in names},
        )
        before = export_first_model(spec, without_patient, seed)["centre"].astype(float)
        guesses.append(before + value_counts * (after - before))
    errors = np.abs(guesses - features[rows]) / get_training_stds(site_data)
    return {
        "patients": len(rows),
        "patients_recovered": int((errors < matching.TOLERANCE).all(1).sum()),
        "values_recovered": float((errors < matching.TOLERANCE).mean()),
        "median_error_in_stds": float(np.median(errors)),
    }


def audit_arm(
    spec: StudySpec, site_data: SiteData, epsilon: float, arguments: argparse.Namespace
) -> dict[str, Any]:
    """Run every attack at `epsilon`. "records_recovered" is that of the most successful one."""
    attacks = []
    for changes, sources in ATTACKS:
        attacked_spec = study.update_spec(spec, epsilon, **changes)
        attacks += attack_replies(attacked_spec, site_data, sources, arguments)
    canaries = audit_canaries(epsilon, spec.privacy.delta, arguments.seed)
    return {
        "epsilon": study.format_epsilon(epsilon),
        "records_recovered": max(attack["recovered"] / attack["records"] for attack in attacks),
        "epsilon_lower_bound": canaries["epsilon_lower_bound"],
        "gradient_matching": attacks,
        "canaries": canaries,
        "differencing": difference_models(
            study.update_spec(spec, epsilon), site_data, arguments.seed
        ),
    }


def load_data(arguments: argparse.Namespace) -> tuple[str, StudySpec, study.Tables]:
    """Return a description of the data, its study and its tables."""
    paths = arguments.tables
    if not paths:
        directory = os.environ.get(DATA_VARIABLE)
        paths = sorted(Path(directory or DEFAULT_DATA_DIRECTORY).glob("*.csv"))
        if directory and not paths:
            raise ValueError(f"{DATA_VARIABLE} = {directory!r} has no .csv files")
    if not paths and not arguments.study:
        return "scikit-learn's diabetes table", *study.load_diabetes_tables()
    spec = study.build_table_spec(study.HEART_FEATURES, id="patient", label="disease")
    if arguments.study:
        spec = StudySpec.from_toml(arguments.study.read_text(), str(arguments.study))
    if spec.data.kind != "table" or len(spec.classes) != 2 or len(spec.model.hidden) > 1:
        raise ValueError("--study must have a table, 2 classes and at most 1 hidden layer")
    return ", ".join(path.name for path in paths), spec, study.load_tables(spec, paths)


def print_results(results: dict[str, Any]) -> None:
    def print_attacks(attacks: list[dict[str, Any]]) -> None:
        for attack in attacks:
            print("  {model}, {selector}, {source}: {recovered} of {records}".format_map(attack))

    print(f"Data: {results['data']}")
    print(f"Guessing from the population recovers {results['population_guess']:.2%} of records.")
    for name in EPSILONS:
        arm = results[name]
        print(
            f"\n{name}, ε = {arm['epsilon']}: {arm['records_recovered']:.2%} of records recovered"
        )
        print_attacks(arm["gradient_matching"])
        for key in ("canaries", "differencing"):
            print(f"  {key}: " + ", ".join(f"{k} {value:.5g}" for k, value in arm[key].items()))
    print("\nControl, a private study with its noise removed, at the smallest site:")
    print_attacks(results["clipping_only"])
    print(f"\n{results['cpu_seconds']:.0f} CPU seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, metavar="TABLE")
    parser.add_argument("--study", type=Path, help="the study file of the tables")
    parser.add_argument("--steps", type=int, default=500, help="steps of gradient matching")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    torch.set_num_threads(1)
    try:
        description, spec, tables = load_data(arguments)
    except (InvalidError, OSError, ValueError) as error:
        parser.error(str(error))
    site_data = study.build_site_data(tables, spec.data.holdout_fraction, arguments.seed)
    results: dict[str, Any] = {
        "data": description,
        "delta": spec.privacy.delta,
        "population_guess": guess_from_population(site_data, arguments.seed),
    }
    for name, epsilon in EPSILONS.items():
        results[name] = audit_arm(spec, site_data, epsilon, arguments)
    control_spec = study.update_spec(spec, EPSILONS["default"], model=MLP, selector="gpaec")
    results["clipping_only"] = attack_replies(
        control_spec, site_data, ("sketches", "updates"), arguments, CONTROL_NOISE_SCALE
    )
    results["cpu_seconds"] = time.process_time()
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print_results(results)


if __name__ == "__main__":
    main()

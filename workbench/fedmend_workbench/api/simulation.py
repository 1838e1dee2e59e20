"""`simulate`, and the results that it returns."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd

from fedmend.api.arguments import ArgumentError, format_value
from fedmend.arrays import Array
from fedmend.names import describe_invalid_name
from fedmend_workbench.datasets.corpus import Corpus, Samples
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.scenario.spec import MAX_SEEDS, Scenario
from fedmend_workbench.simulation.run_cache import RunCache
from fedmend_workbench.simulation.sweep import Sweep
lazy from fedmend_workbench.api.rows import LabelledRows

_IN_MEMORY_SOURCE = "samples"
"""The `data.source` of a scenario whose rows are arguments of `simulate`."""


class SimulationResults(dict[str, Any]):
    """What `fedmend simulate --json` prints, indexed as `["arms"][arm][key][seed][stage]`."""

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each arm, seed and stage, with those columns and one for each key."""
        return pd.DataFrame(
            {"arm": arm, "seed": seed, "stage": stage}
            | {key: values[seed][stage] for key, values in results.items()}
            for arm, results in self["arms"].items()
            for seed, stages in enumerate(results["reviewed"])
            for stage in range(len(stages))
        )


def simulate(
    scenario: str | os.PathLike[str] | Mapping[str, Any] | Scenario,
    samples: ArrayLike | None = None,
    labels: ArrayLike | str | None = None,
    *,
    sites: ArrayLike | str | None = None,
    groups: ArrayLike | str | None = None,
    given_labels: ArrayLike | str | None = None,
    seed_count: int | None = None,
    arm_names: Iterable[str] = (),
    process_count: int | None = 1,
    scheduler_address: str | None = None,
    cache_directory: str | os.PathLike[str] | None = None,
    show_progress: bool = False,
) -> SimulationResults:
    """Simulate a study in memory, for each arm and seed of `scenario`.

    Args:
        scenario: The path of a scenario file, or its tables as a dictionary.
        samples: A data frame or (rows, ...) array to use in place of the scenario's `data`. Each
            of the next four arguments may then be the name of one of its columns.
        labels: The true labels: (rows,) classes, or (rows, labels) of 0 and 1.
        sites: (rows,) each row's site. Without it, the scenario needs `sites.count`.
        groups: (rows,) each row's patient.
        given_labels: The labels with their real errors. They imply `noise.kind = "file"`.
        seed_count: Run seeds 0 to `seed_count` - 1, instead of the scenario's `seeds`.
        arm_names: Run only these arms.
        process_count: The number of parallel runs. 1 runs in this process; None uses every core.
        scheduler_address: Run on this Dask scheduler instead.
        cache_directory: Keeps finished runs and image features between calls.
        show_progress: Report finished runs on standard error.
    """
    for name, count in (("seed_count", seed_count), ("process_count", process_count)):
        if count is not None and not 1 <= count <= MAX_SEEDS:
            raise ArgumentError(f"{name} is {count}; expected 1 to {MAX_SEEDS:,}")
    corpus = None
    if samples is not None and labels is not None:
        corpus = _build_corpus(samples, labels, sites, groups, given_labels)
    elif any(value is not None for value in (samples, labels, sites, groups, given_labels)):
        raise ArgumentError("data in memory needs both `samples` and `labels`")
    scenario = _read_scenario(scenario, corpus)
    arms = scenario.select_arms([arm_names] if isinstance(arm_names, str) else list(arm_names))
    with (
        nullcontext(cache_directory) if cache_directory else TemporaryDirectory(prefix="fedmend-")
    ) as directory:
        corpus = corpus or load_corpus(scenario.data, Path(directory, "features"))
        sweep = Sweep.from_scenario(scenario, corpus, arms, seed_count or scenario.seeds)
        run_cache = RunCache(Path(directory, "runs"))
        summary = sweep.run(run_cache, process_count, scheduler_address, show_progress)
    return SimulationResults(json.loads(json.dumps(summary)))  # Only JSON's types, cached or not.


def _read_scenario(
    scenario: str | os.PathLike[str] | Mapping[str, Any] | Scenario, corpus: Corpus | None
) -> Scenario:
    if isinstance(scenario, str | os.PathLike):
        scenario = Scenario.load(Path(scenario))
    if isinstance(scenario, Scenario):
        if not corpus:
            return scenario
        scenario = scenario.model_dump(exclude_unset=True)
    values = dict(scenario)
    if corpus:
        values["data"] = _IN_MEMORY_SOURCE
        if corpus.given_labels is not None:
            values.setdefault("noise", {"kind": "file"})
    parsed = Scenario.from_dict(values, "scenario")
    if corpus and corpus.given_labels is not None and parsed.noise.kind != "file":
        raise ArgumentError(f'`given_labels` needs noise.kind = "file", not {parsed.noise.kind!r}')
    return parsed.model_copy(update={"data": parsed.data.resolve_paths(Path.cwd())})


def _build_corpus(
    samples: Any,
    labels: ArrayLike | str,
    sites: ArrayLike | str | None,
    groups: ArrayLike | str | None,
    given_labels: ArrayLike | str | None,
) -> Corpus:
    rows = LabelledRows.from_arguments(
        ("samples", "labels"), samples, labels, sites, groups, given_labels
    )
    return Corpus(
        rows.spec.classes,
        Samples(rows.features, rows.labels),
        test=None,
        given_labels=rows.given_labels,
        row_sites=_name_sites(rows.sites)[rows.site_indices] if rows.sites else None,
        patients=rows.patients,
    )


def _name_sites(sites: list[Any]) -> Array:
    """Return valid site names: "St Mary's" becomes "St-Mary-s". Failing that, return numbers."""
    if all(isinstance(site, int) and site >= 0 for site in sites):
        return np.array(sites)
    names = [re.sub(r"[^\w.-]+", "-", format_value(site), flags=re.ASCII) for site in sites]
    is_usable = len(set(names)) == len(names) and not any(map(describe_invalid_name, names))
    return np.array(names) if is_usable else np.arange(len(sites))

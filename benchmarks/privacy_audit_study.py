"""The data of privacy_audit.py, and a study run in process that records the coordinator's view."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes

from fedmend.arrays import Floats, Ints
from fedmend.data import load_dataset
from fedmend.engine.components import StudyComponents
from fedmend.engine.state import State
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.seeds import create_generator
from fedmend.site import output_filter, private_tally, worklist
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.ledger import Grant, GrantState, Ledger
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase, Replies, Task

BUDGET = {"stages": 3, "reviews_per_stage": 60}
HEART_FEATURES = [
    *("age", "sex", "chest_pain", "resting_bp", "cholesterol", "fasting_sugar", "resting_ecg"),
    *("max_heart_rate", "exercise_angina", "st_depression"),
]
DIABETES_SITE_COUNT = 4

type Tables = dict[str, tuple[Floats, Ints]]
"""The (rows, features) values and the (rows,) labels, by site name."""


@dataclass(frozen=True)
class Step:
    """One task, the sites' replies, and the coordinator's state after them."""

    components: StudyComponents
    task: Task
    replies: Replies
    state: State


def build_table_spec(features: Sequence[str], **columns: str) -> StudySpec:
    """Return a two-class study of `features`, with the `[data]` keys in `columns`."""
    data = {"kind": "table", "features": features, **columns}
    return StudySpec.from_dict({"classes": ["no", "yes"], "data": data, "budget": BUDGET}, "study")


def load_tables(spec: StudySpec, paths: Sequence[Path]) -> Tables:
    """Read one site from each of `paths`."""
    datasets = {path.stem: load_dataset(spec, path) for path in paths}
    if len(datasets) != len(paths) or len(paths) < 2:
        raise ValueError(f"expected 2 or more tables with distinct names, got {[*map(str, paths)]}")
    return {site: (dataset.features, dataset.labels) for site, dataset in datasets.items()}


def load_diabetes_tables() -> tuple[StudySpec, Tables]:
    """Split scikit-learn's diabetes patients into sites. The label is progression above median."""
    table = load_diabetes(scaled=False)
    features, labels = table.data.astype(np.float32), table.target > np.median(table.target)
    site_rows = np.array_split(np.arange(len(labels)), DIABETES_SITE_COUNT)
    return build_table_spec(table.feature_names), {
        f"site-{index}": (features[rows], labels[rows].astype(np.int64))
        for index, rows in enumerate(site_rows)
    }


def update_spec(spec: StudySpec, epsilon: float, **changes: object) -> StudySpec:
    """Return `spec` with `epsilon`, which may be infinite, and the top-level keys in `changes`."""
    privacy = {"epsilon": epsilon, "delta": spec.privacy.delta}
    values = spec.model_dump(exclude_unset=True) | changes | {"privacy": privacy}
    return StudySpec.from_dict(values, "study")


def build_site_data(tables: Tables, holdout_fraction: float = 0, seed: int = 0) -> SiteData:
    """Concatenate `tables`, in which each row is a patient. Appending a row keeps the hold-out."""
    sites = tuple(sorted(tables))
    features, labels = (np.concatenate([tables[site][part] for site in sites]) for part in (0, 1))
    row_counts = np.array([len(tables[site][1]) for site in sites])
    draws = [create_generator(seed, "holdout", site).random(len(tables[site][1])) for site in sites]
    return SiteData(
        sites=sites,
        total_row_counts=row_counts,
        features=features,
        labels=labels,
        reviewed=np.zeros(len(labels), bool),
        held_out=np.concatenate(draws) < holdout_fraction,
        capacity=np.full(len(sites), UNLIMITED),
    )


def run_study(
    spec: StudySpec, site_data: SiteData, seed: int, noise_scale: float = 1
) -> Iterator[Step]:
    """Yield every step of `spec` on a copy of `site_data`. Simulated reviews confirm the labels.

    The sites' secrets derive from `seed` so that a run is repeatable. No attack reads them.
    """
    site_data = replace(site_data, reviewed=site_data.reviewed.copy(), memory={})
    components, sites = StudyComponents.from_spec(spec), site_data.sites
    secrets = {site: create_generator(seed, "secret", site).bytes(SECRET_BYTES) for site in sites}
    engine, noise = Engine(components, seed), NoiseSource(secrets, noise_scale)
    state, ledger = engine.initialize_state(), Ledger(spec.budget.total)
    while state.phase is not Phase.DONE:
        plan = engine.plan_step(state, sites)
        blocks = (
            [*execute_task(components, site_data, plan.task, plan.sites, noise)] if plan else []
        )
        result = engine.apply_replies(state, blocks, ledger)
        state = result.state
        if plan:
            resolved = components.resolve_model(plan.task.arrays)
            yield Step(resolved, plan.task, Replies.concatenate(blocks), state)
        for grant in result.selection.grants if result.selection else ():
            completed = _review_grant(components, site_data, grant, noise)
            ledger = replace(ledger, grants=(*ledger.grants, completed))


def format_epsilon(epsilon: float) -> float | str:
    """Return `epsilon` as a JSON value. JSON has no infinity."""
    return epsilon if math.isfinite(epsilon) else "inf"


def _review_grant(
    components: StudyComponents, site_data: SiteData, grant: Grant, noise: NoiseSource
) -> Grant:
    is_at_site = site_data.row_site_indices == site_data.sites.index(grant.site)
    is_eligible = is_at_site & ~site_data.held_out & ~site_data.reviewed
    patients = site_data.patient_indices if components.privacy_plan else None
    rows = worklist.select_rows(site_data.memory, site_data.labels, is_eligible, grant, patients)
    site_data.reviewed[rows] = True
    is_random = np.arange(len(rows)) < grant.random_slice
    outcomes = site_data.labels[rows], np.zeros(len(rows), bool), is_random
    grant = grant.with_progress(len(rows)).transition_to(GrantState.COMPLETED)
    if plan := components.privacy_plan:
        counts = private_tally.count_first_reviews(grant, *outcomes)
        return grant.with_tally(private_tally.release_tally(grant, counts, plan, noise))
    tally = output_filter.filter_tally(len(rows), worklist.count_changes(grant, *outcomes))
    return grant.with_tally(tally) if tally else grant

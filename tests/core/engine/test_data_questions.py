"""Whole studies on a clinical table, in which one site may have another unit."""

import math
from dataclasses import replace

import numpy as np
import pytest

from fedmend.engine.components import StudyComponents
from fedmend.engine.state import State
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.site import feature_ranges
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.site.task_context import TaskContext
from fedmend.study.ledger import Ledger
from fedmend.study.tasks import Phase, Task
from tests.support.studies import make_study

COLUMNS = ("age", "grade", "smoker", "protein", "change", "cholesterol")
SI_FACTOR = 1 / 38.67
each_epsilon = pytest.mark.parametrize("epsilon", [8, math.inf])


def make_clinical_sites(sizes, factor=1.0):
    """Return sites with unlike patients. The first site's cholesterol is multiplied by `factor`."""
    rng, row_count = np.random.default_rng(0), sum(sizes)
    shifts = np.repeat(np.resize([-1, 1, 0, 0.5], len(sizes)), sizes)
    normal = rng.normal(size=(len(COLUMNS), row_count))
    features = np.column_stack(
        [
            55 + 8 * (normal[0] + shifts),
            np.where(shifts > 0, 4, 1),
            normal[2] > 2 * shifts,
            np.exp(2 + normal[3] + 0.4 * shifts),
            normal[4] + shifts,
            240 + 45 * normal[5],
        ]
    ).astype(np.float32)
    features[shifts == 0.5, 5] = 0  # Not measured.
    features[: sizes[0], 5] *= factor
    return SiteData(
        sites=tuple(f"site-{index:02}" for index in range(len(sizes))),
        total_row_counts=np.array(sizes),
        features=features,
        labels=(normal[5] + normal[0] / 2 > 0).astype(np.int64),
        reviewed=np.zeros(row_count, bool),
        held_out=np.arange(row_count) % 5 == 4,
        capacity=np.full(len(sizes), UNLIMITED),
    )


def build_engine(epsilon, ranges=None, **changes):
    settings = {
        "classes": ["no", "yes"],
        "selector": "uniform",
        "data": {"kind": "table", "features": COLUMNS, "ranges": ranges},
        "model": {"kind": "linear"},
        "budget": {"stages": 2, "reviews_per_stage": 60},
        "options": {"rounds": 1},
        "privacy": {"epsilon": epsilon},
    }
    return Engine(StudyComponents.from_spec(make_study(**settings | changes)), seed=0)


def run_stage(engine, site_data, state=None):
    """Return the result of the next Assess step, and the columns that each site is told of."""
    state = state or engine.initialize_state()
    noise = NoiseSource({site: site.encode().ljust(SECRET_BYTES) for site in site_data.sites})
    while True:
        plan, replies = engine.plan_step(state, site_data.sites), []
        if plan:
            replies = list(execute_task(engine.components, site_data, plan.task, plan.sites, noise))
            for block in replies:
                plan.validate_replies(block)
        result = engine.apply_replies(state, replies, Ledger(120))
        if state.phase is Phase.ASSESS:
            return result, list_named_columns(engine, site_data, plan.task)
        state = State.from_header(result.state.serialize_header(), result.state.groups)


def list_named_columns(engine, site_data, task):
    named_columns = {}
    for index, site in enumerate(site_data.sites):
        own_rows = replace(
            site_data, held_out=site_data.held_out | (site_data.row_site_indices != index)
        )
        if texts := feature_ranges.list_questions(
            engine.components.spec.data, own_rows, task.arrays
        ):
            named_columns[site] = [text.split("'")[1] for text in texts]
    return named_columns


@each_epsilon
@pytest.mark.parametrize("sizes", [[300, 300], [300, 300, 120, 200], [300, 12, 8], [25] * 40])
def test_unlike_and_small_sites_get_no_question(epsilon, sizes):
    result, named_columns = run_stage(build_engine(epsilon), make_clinical_sites(sizes))
    assert (result.state.questioned_sites, named_columns) == ((), {})
    assert "limited" not in result.selection.advice


@each_epsilon
@pytest.mark.parametrize("factor", [SI_FACTOR, 10, 1e6])
@pytest.mark.parametrize("sizes", [[300, 300, 120, 200], [2000, 200, 200], [150] + [50] * 40])
def test_only_the_site_with_another_unit_is_questioned_and_told_the_column(epsilon, sizes, factor):
    result, named_columns = run_stage(build_engine(epsilon), make_clinical_sites(sizes, factor))
    assert result.state.questioned_sites == ("site-00",)
    assert named_columns == {"site-00": ["cholesterol"]}
    assert "limited at site-00" in result.selection.advice


@each_epsilon
def test_wrong_unit_does_not_win_the_reviews(epsilon):
    engine = build_engine(epsilon, selector="audit", options={"rounds": 20})
    result, _ = run_stage(engine, make_clinical_sites([400] * 3, SI_FACTOR))
    reviews = {grant.site: grant.reviews for grant in result.selection.grants}
    assert reviews.get("site-00", 0) <= 8 < sum(reviews.values())  # A ninth of 60, rounded up.


@each_epsilon
@pytest.mark.parametrize("sizes", [[400, 250], [250, 400]])
def test_two_sites_are_both_questioned_until_one_corrects_its_unit(epsilon, sizes):
    engine = build_engine(epsilon)
    result, named_columns = run_stage(engine, make_clinical_sites(sizes, SI_FACTOR))
    assert result.state.questioned_sites == ("site-00", "site-01")
    assert named_columns == dict.fromkeys(("site-00", "site-01"), ["cholesterol"])  # noqa: RUF024
    assert sum(grant.reviews for grant in result.selection.grants) == 60

    result, _ = run_stage(engine, make_clinical_sites(sizes), result.state)
    assert result.state.questioned_sites == ()
    result, named_columns = run_stage(engine, make_clinical_sites(sizes), result.state)
    assert (result.state.questioned_sites, named_columns) == ((), {})


@each_epsilon
def test_stated_range_decides_between_two_sites(epsilon):
    engine = build_engine(epsilon, ranges={"cholesterol": (80, 700)})
    result, named_columns = run_stage(engine, make_clinical_sites([400, 250], SI_FACTOR))
    assert (result.state.questioned_sites, [*named_columns]) == (("site-00",), ["site-00"])


@each_epsilon
def test_unit_that_changes_in_a_later_stage_is_questioned(epsilon):
    engine = build_engine(epsilon)
    result, _ = run_stage(engine, make_clinical_sites([300, 300]))
    result, _ = run_stage(engine, make_clinical_sites([300, 300], SI_FACTOR), result.state)
    assert result.state.questioned_sites == ("site-00",)


@each_epsilon
def test_one_row_of_9999s_changes_neither_the_accuracy_nor_the_questions(epsilon):
    engine, site_data = (
        build_engine(epsilon, options={"rounds": 20}),
        make_clinical_sites([300] * 2),
    )
    expected, _ = run_stage(engine, site_data)
    site_data.features[0] = 9999
    actual, named_columns = run_stage(engine, site_data)
    assert (actual.state.questioned_sites, named_columns) == ((), {})
    spreads = [result.state.groups["scaling"]["spread"] for result in (actual, expected)]
    np.testing.assert_allclose(
        np.log2(spreads[0] / spreads[1]), 0, atol=1 if epsilon == 8 else 0.02
    )
    assert actual.metrics.accuracy > expected.metrics.accuracy - 0.08 > 0.65


def test_one_patient_changes_the_margins_by_at_most_their_sensitivity():
    data_spec, rng = build_engine(8).components.spec.data, np.random.default_rng(0)
    values = [0, 1, -4, 0.01, 9999, 3e38, np.inf, np.nan]
    site_data = replace(make_clinical_sites([40]), patients=np.minimum(np.arange(40), 9))
    distances = []
    for trial in range(40):
        site_data.features[:] = rng.choice(values, site_data.features.shape) if trial else 9999
        ranges = rng.choice([*values, -20], (2, 6, 2)) if trial else np.zeros((2, 6, 2))
        task = Task(Phase.ASSESS, 1, 0, 0, {feature_ranges.RANGES_KEY: ranges})
        first, second = (
            feature_ranges.compute_margins(
                TaskContext(task, None, replace(site_data, held_out=held_out), np.arange(1)),
                data_spec,
            )[feature_ranges.MARGIN_FIELD]
            for held_out in (np.zeros(40, bool), np.arange(40) >= 9)
        )
        distances.append(np.linalg.norm(first - second))
    (field,) = feature_ranges.get_margin_fields(data_spec, 0.01).values()
    assert max(distances) == pytest.approx(field.mechanism.sensitivity)


@each_epsilon
def test_embeddings_are_not_compared(epsilon):
    engine = build_engine(epsilon, data={"kind": "arrays", "shape": [len(COLUMNS)]})
    result, _ = run_stage(engine, make_clinical_sites([300, 300], SI_FACTOR))
    assert result.state.questioned_sites == ()
    assert feature_ranges.MARGIN_FIELD not in engine.components.get_reply_fields(Phase.ASSESS, 1)

"""Small synthetic studies, and a minimal loop that runs the engine."""

import math

import numpy as np

from fedmend.engine.task_execution import execute_task
from fedmend.site.site_data import UNLIMITED, SiteData
from fedmend.study.ledger import Ledger
from fedmend.study.spec import StudySpec

CLASS_COUNT = 3


def make_study(shape=(6,), **changes):
    """Return a study that adds no noise, unless `changes` replace its "privacy" table."""
    settings = {
        "classes": ["a", "b", "c"],
        "selector": "gpaec",
        "learner": "fedavg",
        "data": {"kind": "arrays", "shape": shape},
        "model": {"hidden": [8]},
        "budget": {"stages": 2, "reviews_per_stage": 10},
        "options": {"rounds": 5},
        "privacy": {"epsilon": math.inf},
    }
    return StudySpec.from_dict(settings | changes, "test")


def make_blobs(row_count, shape=(6,), seed=0):
    """Return features and labels of three separable classes, with mean 100 and scale 20."""
    centres = np.random.default_rng(99).normal(size=(CLASS_COUNT, *shape)) * 3
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASS_COUNT, size=row_count)
    features = 100 + 20 * (centres[labels] + rng.normal(size=(row_count, *shape)))
    return features.astype(np.float32), labels


def make_findings(row_count, seed=0):
    """Return 6 features and 3 independent labels, with prevalences of about 0.4, 0.2 and 0.1."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((row_count, CLASS_COUNT)) < [0.4, 0.2, 0.1]).astype(np.int64)
    features = 2.5 * np.tile(labels, 2) + rng.normal(size=(row_count, 2 * CLASS_COUNT))
    return features.astype(np.float32), labels


def make_site_data(sizes, shape=(6,), hold_out_every=0):
    features, labels = make_blobs(sum(sizes), shape)
    held_out = np.zeros(len(labels), bool)
    if hold_out_every:
        held_out[::hold_out_every] = True
    return SiteData(
        sites=tuple(f"site-{index}" for index in range(len(sizes))),
        total_row_counts=np.array(sizes),
        features=features,
        labels=labels,
        reviewed=np.zeros(len(labels), bool),
        held_out=held_out,
        capacity=np.full(len(sizes), UNLIMITED),
    )


def run_engine(engine, site_data, state=None, get_responders=lambda state: None):
    """Yield (plan, replies, result) for each step. `get_responders` may restrict who replies."""
    state, ledger = state or engine.initialize_state(), Ledger(engine.components.spec.budget.total)
    while state.phase != "done":
        plan, replies = engine.plan_step(state, site_data.sites), []
        if plan:
            responders = get_responders(state) or plan.sites
            replies = list(execute_task(engine.components, site_data, plan.task, responders))
            for block in replies:
                plan.validate_replies(block)
        result = engine.apply_replies(state, replies, ledger)
        yield plan, replies, result
        state = result.state


def get_first_step(engine, site_data, phase):
    """Return the plan and the replies of the first step in `phase`."""
    steps = run_engine(engine, site_data)
    return next((plan, replies) for plan, replies, _ in steps if plan and plan.task.phase == phase)

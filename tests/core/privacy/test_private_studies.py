"""What a private study refuses, and that every selector completes one."""

import math
import re
import tomllib

import numpy as np
import pytest
from torch import nn

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import InvalidError
from fedmend.learning import LEARNERS
from fedmend.learning.private import PRIVATE_LEARNERS
from fedmend.privacy.noise import NoiseSource
from fedmend.selection import SELECTORS
from fedmend.site.output_filter import release_with_noise
from fedmend.study.tasks import Field, Phase, Task
from tests.support.private_studies import (
    SECRETS,
    SITES,
    build_private_components,
    run_private_study,
)
from tests.support.studies import make_blobs, make_site_data, make_study


class BatchCentring(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


def build_module(layer):
    return lambda shape, class_count: nn.Sequential(
        nn.Linear(*shape, 4), layer(), nn.Linear(4, class_count)
    )


CUSTOM_MODELS = {
    "batch-norm": build_module(lambda: nn.BatchNorm1d(4)),
    "batch-centring": build_module(BatchCentring),
}


def test_output_filter_refuses_a_field_without_a_mechanism():
    plan, fields = build_private_components().privacy_plan, {"age": Field((), "float64", "")}
    with pytest.raises(InvalidError, match="'age' declares no privacy mechanism"):
        release_with_noise(fields, {"age": np.ones(2)}, SITES, plan, NoiseSource(SECRETS), b"")


def test_private_task_is_refused_without_a_noise_source():
    task, site_data = Task(Phase.DESCRIBE, 1, 0, 0), make_site_data([10, 10])
    with pytest.raises(TypeError, match="`noise`"):
        next(execute_task(build_private_components(), site_data, task, SITES))


@pytest.mark.parametrize(
    "changes",
    [
        *({"learner": name} for name in LEARNERS if name not in PRIVATE_LEARNERS),
        {"model": {"batch_norm": True}},
        {"model": {"kind": "cnn", "batch_norm": True}, "shape": (1, 8, 8)},
        *({"model": {"kind": "custom", "name": name}} for name in CUSTOM_MODELS),
    ],
    ids=str,
)
def test_refusal_gives_the_line_that_lifts_it(changes):
    if changes.get("learner") == "known-matrix":
        changes = changes | {"options": {"matrix": np.eye(3).tolist()}}
    with pytest.raises(InvalidError, match=changes.get("learner", "model")) as refusal:
        build_private_components(CUSTOM_MODELS, **changes)
    line, header = re.search(r"`([^`]+)` under `([^`]+)`", str(refusal.value)).groups()
    spec = make_study(**changes, **tomllib.loads(f"{header}\n{line}"))
    assert spec.privacy.epsilon == math.inf
    assert StudyComponents.from_spec(spec, models=CUSTOM_MODELS).privacy_plan is None


@pytest.mark.parametrize("selector", SELECTORS)
def test_every_selector_completes_a_private_study(selector):
    components = build_private_components(
        selector=selector, learner="site-em", model={}, options={"rounds": 10}
    )
    site_data = make_site_data([300, 200], hold_out_every=5)
    true_labels = site_data.labels.copy()
    site_data.labels[::7] = (true_labels[::7] + 1) % 3
    result, ledger = run_private_study(components, site_data, true_labels)
    assert {grant.stage for grant in ledger.grants} == {1, 2}
    assert site_data.reviewed.sum() == components.spec.budget.total
    features, labels = make_blobs(200, seed=1)
    model = Engine(components, seed=0).export_model(result.state)
    assert (model.predict_probabilities(features).argmax(1) == labels).mean() > 0.9

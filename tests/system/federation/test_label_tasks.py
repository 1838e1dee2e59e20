"""Multi-label and ordinal studies, from a site's table to the exported model, over gRPC."""

import json
import math

import numpy as np
import pytest

import fedmend
from fedmend.study.spec import StudySpec
from tests.support.site_fixtures import run_agent_command, write_rows

pytestmark = pytest.mark.anyio
NAMES = ["low", "middle", "high"]
FEATURES = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)
TRUE_LABELS = {
    "multilabel": (FEATURES > 0.3).astype(int),
    "ordinal": np.digitize(FEATURES[:, 0], [-0.5, 0.5]),
}


def make_rows(task_name):
    """Return a table in which every sixth row is wrong, and a multi-label one has blank cells."""
    rows = []
    for index, label in enumerate(TRUE_LABELS[task_name]):
        row = {"id": index, **dict(zip("abc", FEATURES[index].tolist(), strict=True))}
        is_wrong = index % 6 == 0
        if task_name == "ordinal":
            rows.append(row | {"label": NAMES[(label + is_wrong) % 3]})
        else:
            row |= {"low": label[0] ^ is_wrong, "middle": label[1]}
            rows.append(row | {"high": label[2] if index % 4 else ""})
    return rows


@pytest.mark.parametrize(
    ("task_name", "epsilon"), [("multilabel", 8), ("multilabel", math.inf), ("ordinal", 8)]
)
async def test_study_corrects_labels_and_exports_a_model(federation, tmp_path, task_name, epsilon):
    values = {
        "name": "findings",
        "task": task_name,
        "classes": NAMES,
        "data": {"kind": "table", "id": "id", "features": list("abc")},
        "model": {"kind": "linear"},
        "budget": {"stages": 1, "reviews_per_stage": 40},
        "options": {"rounds": 8},
        "privacy": {"epsilon": epsilon},
    }
    spec, truth = StudySpec.from_dict(values, "study"), TRUE_LABELS[task_name]
    await federation.start_coordinator()
    for index, site in enumerate(["north", "south"]):
        data_path = write_rows(tmp_path / f"{site}.csv", make_rows(task_name)[index::2])
        await federation.enroll_site(site, data_path, max_epsilon=epsilon)
    await federation.create_study(spec, seed=1)
    federation.start_agents()
    study = await federation.complete_study(
        spec.name, lambda sample, _: spec.label_task.format_label(truth[int(sample)])
    )

    assert study.budget.spent == 40
    north = federation.site_directories["north"]  # Every wrong row is here.
    history = json.loads(run_agent_command(north, "labels", "--json"))
    fixed_count = sum(int(entry["id"]) % 6 == 0 for entry in history)
    assert fixed_count > len(history) / 2  # A third of its rows are wrong.
    assert json.loads(run_agent_command(north, "labels", "held", "--json")) == []
    assert "shared" in run_agent_command(north, "compare")
    disclosure = run_agent_command(north, "disclose", spec.name)
    assert ("`middle`" in disclosure) == (task_name == "multilabel")
    (grant,) = (await federation.call_operator("grants", spec.name, site="north")).grants
    assert grant.noisy == spec.privacy.adds_noise
    if not grant.noisy:
        assert grant.changed == fixed_count
        assert grant.label_changes == {"low": fixed_count, "middle": 0, "high": 0}

    await federation.call_operator("export", spec.name, model_path := tmp_path / "m.safetensors")
    predicted = fedmend.load_model(model_path).predict(FEATURES)
    expected = truth if task_name == "multilabel" else np.take(NAMES, truth)
    assert (predicted == expected).mean() > 0.7

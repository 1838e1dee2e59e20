import json

import numpy as np
import pandas as pd
import pytest
import tomli_w
from typer.testing import CliRunner

import fedmend
from fedmend.errors import InvalidError
from fedmend_workbench.commands.app import app

SCENARIO = {
    "model": {"kind": "linear"},
    "options": {"rounds": 5},
    "budget": {"stages": 1, "reviews_per_stage": 30},
    "arms": [{"name": "even", "selector": "uniform", "learner": "fedavg"}],
}


def make_frame():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=300)
    given = np.where(rng.random(300) < 0.2, 1 - truth, truth)
    columns = {"x": rng.normal(size=300) + 4 * truth, "truth": truth, "given": given}
    return pd.DataFrame(columns | {"hospital": rng.choice(["St Mary's", "north"], 300)})


def remove_timings(results):
    for arm in results["arms"].values():
        del arm["seconds"]
    return results


def test_frame_file_and_command_give_the_same_results(tmp_path, capfd):
    frame = make_frame()
    arrays = {"x_train": frame[["x"]], "y_train": frame["truth"], "y_given": frame["given"]}
    sites = np.where(frame["hospital"] == "north", "north", "St-Mary-s")
    np.savez(tmp_path / "rows.npz", site=sites, **arrays)
    path = tmp_path / "scenario.toml"
    path.write_text(tomli_w.dumps(SCENARIO | {"data": "rows.npz", "noise": {"kind": "file"}}))

    from_file = fedmend.simulate(str(path))
    from_frame = fedmend.simulate(SCENARIO, frame, "truth", sites="hospital", given_labels="given")
    assert capfd.readouterr() == ("", "")
    options = "--json", "--jobs", "1", "--cache", str(tmp_path / "cache")
    printed = json.loads(CliRunner().invoke(app, ["simulate", str(path), *options]).stdout)
    assert remove_timings(from_file) == remove_timings(from_frame) == remove_timings(printed)

    table = from_frame.to_frame()
    assert table[["arm", "seed", "stage", "reviewed"]].to_numpy().tolist() == [
        ["even", 0, 0, 0],
        ["even", 0, 1, 30],
    ]
    assert table["fixed"].tolist() == printed["arms"]["even"]["fixed"][0] != [0, 0]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"labels": None}, "needs both `samples` and `labels`"),
        ({}, {"labels": "outcome"}, "samples has no column 'outcome'"),
        ({}, {"sites": None}, "give `count`"),
        ({}, {"given_labels": [2] * 300}, "given_labels has the class 2"),
        ({"noise": {"kind": "none"}}, {"given_labels": "given"}, 'needs noise.kind = "file"'),
        ({"budgett": {}}, {}, "did you mean 'budget'"),
        ({}, {"seed_count": 0}, "seed_count is 0"),
        ({}, {"arm_names": ["evenn"]}, "did you mean 'even'"),
    ],
)
def test_invalid_argument_is_named(changes, options, message):
    options = {"labels": "truth", "sites": "hospital"} | options
    with pytest.raises(InvalidError, match=message):
        fedmend.simulate(SCENARIO | changes, make_frame(), **options)

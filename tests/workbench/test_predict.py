import json
from dataclasses import replace

import numpy as np
import openpyxl
import pytest
import torch
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from fedmend.data.sheets import read_sheet, write_sheet
from fedmend.errors import InvalidError
from fedmend.evaluation.decision import DecisionRule, pack_rules
from fedmend.models.architectures import build_network
from fedmend.models.export import ExportedModel
from fedmend.user_code import load_function
from fedmend_workbench.cli import app
from tests.support.samples import make_data_study, make_noise, save_image

TABLE_DATA = {"kind": "table", "id": "patient", "features": ["age", "pulse"]}
CSV_TEXT = "Pulse;Age;Patient\n70;80,5;007\n90;?;=1+1\n"


def export_model(path, spec, custom_models=None, centre=0.0, spread=1.0):
    network = build_network(spec, custom_models or {})
    scaling = {
        name: np.full(spec.data.input_shape[0], value, np.float32)
        for name, value in (("centre", centre), ("spread", spread))
    }
    model = ExportedModel(spec, network.initialize_model(3) | scaling, network)
    path.write_bytes(model.to_bytes())
    return model


def invoke_predict(*arguments):
    return CliRunner().invoke(app, ["predict", *map(str, arguments)])


def get_predictions(*arguments):
    rows = json.loads(invoke_predict(*arguments, "--json").stdout)["predictions"]
    return [row["id"] for row in rows], [list(row["probabilities"].values()) for row in rows]


@pytest.fixture
def input_files(tmp_path):
    (tmp_path / "new.csv").write_text(CSV_TEXT)
    return tmp_path / "model.safetensors", tmp_path / "new.csv"


def test_table_is_predicted_with_the_columns_scaling_and_classes_of_the_study(
    input_files, tmp_path
):
    model = export_model(
        input_files[0],
        make_data_study(model={"kind": "linear"}, **TABLE_DATA),
        centre=60,
        spread=10,
    )
    weights, bias = model.network.weights.unpack_tensors(
        torch.tensor(model.arrays["weights"])
    ).values()
    expected = (torch.tensor([[2.05, 1], [0, 3]]) @ weights.T + bias).softmax(1).numpy()
    names = [["cat", "dog"][index] for index in expected.argmax(axis=1)]
    ids, probabilities = get_predictions(*input_files)
    assert ids == ["007", "=1+1"]
    assert_allclose(probabilities, expected, atol=1e-5)
    assert invoke_predict(*input_files).stdout.splitlines()[1].split()[:2] == ["007", names[0]]

    invoke_predict(*input_files, "--out", tmp_path / "out.xlsx")
    sheet = [row for _, row in read_sheet(tmp_path / "out.xlsx", ["id", "prediction", "p(dog)"])]
    assert [(row["id"], row["prediction"]) for row in sheet] == list(zip(ids, names, strict=True))
    assert_allclose([float(row["p(dog)"]) for row in sheet], expected[:, 1], atol=1e-5)
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[3]
    assert [cell.data_type for cell in cells] == ["s", "s", "n", "n"]


def test_images_are_predicted_from_a_directory_or_a_single_file(input_files, tmp_path):
    model = export_model(
        input_files[0], make_data_study(model={"kind": "cnn"}, kind="images", shape=[1, 8, 8])
    )
    for seed, name in enumerate(["a.png", "later/b.tif"]):
        save_image(tmp_path / "new" / name, make_noise(seed))
    expected = model.predict_probabilities(np.float32([[make_noise(0)], [make_noise(1)]]) / 255)
    ids, probabilities = get_predictions(input_files[0], tmp_path / "new")
    assert ids == ["a.png", "later/b.tif"]
    assert_allclose(probabilities, expected, atol=1e-5)
    assert_allclose(
        get_predictions(input_files[0], tmp_path / "new/a.png")[1], expected[:1], atol=1e-5
    )


def test_arrays_are_predicted_with_a_custom_model(input_files, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef build(shape, classes): return torch.nn.Linear(*shape, classes)"
    )
    spec = make_data_study(model={"kind": "custom", "name": "mine"}, kind="arrays", shape=[3])
    model = export_model(input_files[0], spec, {"mine": load_function(tmp_path / "net.py:build")})
    np.savez(tmp_path / "new.npz", x=np.eye(3))
    arguments = input_files[0], tmp_path / "new.npz"
    assert "'mine'" in str(invoke_predict(*arguments).exception)
    _, probabilities = get_predictions(*arguments, "--model", f"mine={tmp_path}/net.py:build")
    assert_allclose(probabilities, model.predict_probabilities(np.eye(3)), atol=1e-5)


def test_invalid_output_suffix_is_rejected_before_loading(input_files):
    assert "must end in .csv" in str(invoke_predict(*input_files, "--out", "scores.txt").exception)


def test_output_path_equal_to_an_input_is_rejected(input_files):
    export_model(input_files[0], make_data_study(**TABLE_DATA))
    assert "is an input" in str(invoke_predict(*input_files, "--out", input_files[1]).exception)
    assert input_files[1].read_text() == CSV_TEXT


@pytest.mark.parametrize(("threshold", "expected"), [(0.001, "cat"), (0.999, "dog")])
def test_prediction_follows_the_exported_threshold(input_files, threshold, expected):
    model = export_model(input_files[0], make_data_study(**TABLE_DATA), centre=60, spread=100)
    arrays = model.arrays | DecisionRule(0, threshold).to_arrays()
    input_files[0].write_bytes(replace(model, arrays=arrays).to_bytes())
    output = json.loads(invoke_predict(*input_files, "--json").stdout)
    assert (output["positive_class"], output["threshold"]) == ("cat", threshold)
    assert [row["prediction"] for row in output["predictions"]] == [expected] * 2
    result = invoke_predict(*input_files)
    assert result.stdout.split()[:5] == ["id", "prediction", "p(cat)", "007", expected]
    assert f"p(cat) >= {threshold}" in result.stderr


def test_model_with_an_invalid_threshold_is_rejected(input_files):
    model = export_model(input_files[0], make_data_study(**TABLE_DATA))
    arrays = model.arrays | DecisionRule(0, 1.5).to_arrays()
    input_files[0].write_bytes(replace(model, arrays=arrays).to_bytes())
    with pytest.raises(InvalidError, match=r"threshold=1\.5"):
        ExportedModel.load(input_files[0])


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_output_replaces_only_earlier_predictions(input_files, tmp_path, name):
    export_model(input_files[0], make_data_study(**TABLE_DATA))
    path = tmp_path / name
    for _ in range(2):
        assert invoke_predict(*input_files, "--out", path).exit_code == 0
    for columns in (["id", "prediction"], ["id", "prediction", "p(cat)", "my notes"], ["a"]):
        write_sheet(path, columns, [["x"] * len(columns)])
        content = path.read_bytes()
        error = invoke_predict(*input_files, "--out", path).exception
        assert "exists and is not a sheet of predictions" in str(error)
        assert path.read_bytes() == content


def test_multilabel_prediction_lists_the_labels_that_reach_their_thresholds(input_files, tmp_path):
    spec = make_data_study(["a", "b", "c"], **TABLE_DATA).model_copy(update={"task": "multilabel"})
    model = export_model(input_files[0], spec, centre=60, spread=100)
    arrays = model.arrays | pack_rules(DecisionRule(1, value) for value in (0.01, 0.99, 0.01))
    input_files[0].write_bytes(replace(model, arrays=arrays).to_bytes())
    output = json.loads(invoke_predict(*input_files, "--json").stdout)
    assert output["threshold"] == [0.01, 0.99, 0.01]
    assert [row["prediction"] for row in output["predictions"]] == [["a", "c"]] * 2
    assert invoke_predict(*input_files).stdout.splitlines()[1].split() == ["007", "a;", "c"]
    invoke_predict(*input_files, "--out", tmp_path / "out.csv")
    assert read_sheet(tmp_path / "out.csv", ["prediction"])[0][1] == {"prediction": "a; c"}

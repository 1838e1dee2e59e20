"""The .pt and .onnx exports, applied by a program that does not import fedmend."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

from fedmend.study.spec import StudySpec
from fedmend_workbench.commands.app import app
from tests.support.exports import PATIENTS, TABLE_DATA, export_model
from tests.support.samples import make_noise, save_image

CONSUMER_FILE = Path(__file__).parents[1] / "support" / "portable_consumer.py"
RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "v1"
CLASSES = ["a", "b", "c"]
STUDIES = {
    "table": {"classes": CLASSES[:2], "data": TABLE_DATA, "model": {"hidden": [5, 4]}},
    "multilabel": {"task": "multilabel", "data": TABLE_DATA, "model": {"kind": "linear"}},
    "images": {
        "task": "ordinal",
        "data": {"kind": "images", "shape": [3, 8, 8]},
        "model": {"kind": "cnn", "batch_norm": True},
    },
}


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Return, by case, the output of `fedmend predict` and those of the other program."""
    directory = tmp_path_factory.mktemp("portable")
    PATIENTS.to_csv(directory / "table.csv", index=False)
    for seed in range(3):
        save_image(directory / "images" / f"{seed}.png", make_noise(seed, (8, 8, 3)))
    cases = {
        "released": (RELEASED_DIRECTORY / "model.safetensors", RELEASED_DIRECTORY / "samples.csv")
    }
    for name, settings in STUDIES.items():
        spec = StudySpec.from_dict({"classes": CLASSES, "budget": {"stages": 0}} | settings, name)
        export_model(model_file := directory / f"{name}.safetensors", spec)
        cases[name] = model_file, directory / ("images" if name == "images" else "table.csv")
    expected, arguments = {}, []
    for name, (model_file, source) in cases.items():
        expected[name] = json.loads(run_command("predict", model_file, source, "--json"))
        for suffix in (".pt", ".onnx"):
            run_command("convert", model_file, directory / f"{name}{suffix}")
            arguments += [directory / f"{name}{suffix}", source]
    output = subprocess.check_output([sys.executable, "-I", CONSUMER_FILE, *arguments])
    return expected, json.loads(output), directory


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
@pytest.mark.parametrize("name", ["released", *STUDIES])
def test_export_predicts_what_fedmend_predicts(results, name, suffix):
    expected, actual = results[0][name]["predictions"], results[1][name + suffix]
    probabilities = [list(row["probabilities"].values()) for row in expected]
    assert np.ptp(probabilities, axis=0).min() > 1e-3
    assert_allclose(actual["probabilities"], probabilities, atol=1e-5)
    assert actual["predictions"] == [row["prediction"] for row in expected]


@pytest.mark.parametrize("name", ["table", "multilabel"])
def test_onnx_gives_no_result_for_an_unknown_category(results, name):
    categories = np.array([["never", "?"], ["often", "1"], ["NA", "never"]], object)
    inputs = {"features": np.ones((3, 2), np.float32), "categories": categories}
    probabilities, labels = ReferenceEvaluator(str(results[2] / f"{name}.onnx")).run(None, inputs)
    is_invalid = [False, True, True]
    assert np.isnan(probabilities).all(1).tolist() == is_invalid
    assert (labels == -1).reshape(3, -1).all(1).tolist() == is_invalid


def test_card_states_classes_threshold_privacy_and_inputs(results):
    card = json.loads((results[2] / "table.onnx.json").read_text())
    assert (card["classes"], card["positive_class"], card["threshold"]) == (["a", "b"], "a", 0.4)
    assert (card["privacy"]["epsilon"], card["privacy"]["delta"]) == (8, 1e-5)
    assert card["inputs"]["categories"]["columns"] == ["smoker", "pain"]
    assert sys.prefix.encode() not in (results[2] / "table.onnx").read_bytes()
    released_card = json.loads((results[2] / "released.pt.json").read_text())
    assert released_card["privacy"]["differential_privacy"] is False

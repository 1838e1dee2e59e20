"""Each source of a site's own predictions gives the samples' probabilities, or a clear error."""

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image
from scipy.special import softmax

from fedmend.data import DataError, SiteMapping, load_dataset
from fedmend.data.predictions import load_predictions
from fedmend.models.architectures import build_network
from fedmend.models.export import ExportedModel
from tests.support.studies import make_study

TABLE = {"kind": "table", "id": "id", "features": ["x", "y"]}
HEADER = "id,x,y,label,p_no,p_yes"
ROWS = ["r1,1,2,no,0.9,0.1", "r2,3,4,,,", "r3,5,-6,yes,0.25,0.75"]
"""The second row has no label, so it is no sample."""
EXPECTED = np.float32([[0.9, 0.1], [0.25, 0.75]])


def make_given_study(data=TABLE, **changes):
    settings = {"classes": ["no", "yes"], "data": data, "model": {"kind": "given"}}
    return make_study(**settings | changes)


def write_lines(path, *lines):
    path.write_text("\n".join(lines))
    return path


def read_predictions(data_path, source=None, spec=None, mapping=None):
    spec = spec or make_given_study()
    dataset = load_dataset(spec, data_path, mapping=mapping)
    return load_predictions(spec, dataset, data_path, source, mapping=mapping)


@pytest.fixture
def table_path(tmp_path):
    return write_lines(tmp_path / "data.csv", HEADER, *ROWS)


def test_columns_of_the_table_skip_rows_that_are_not_samples(table_path):
    np.testing.assert_array_equal(read_predictions(table_path), EXPECTED)


def test_columns_follow_the_study_and_the_site_mapping(tmp_path):
    lines = "id;x;y;label;RISK;healthy", "r1;1;2;no;0,1;0,9", "r3;5;6;yes;0,75;0,25"
    spec = make_given_study(model={"kind": "given", "probability_columns": ["healthy", "ill"]})
    mapping = SiteMapping(columns={"ill": "RISK"})
    actual = read_predictions(write_lines(tmp_path / "data.csv", *lines), None, spec, mapping)
    np.testing.assert_array_equal(actual, EXPECTED)


def test_columns_of_a_manifest_follow_its_sorted_and_merged_rows(tmp_path):
    for level, name in enumerate("ab"):
        Image.new("L", (8, 8), 100 + level).save(tmp_path / f"{name}.png")
    rows = "b.png,yes,0.25,0.75", "b.png,yes,0.25,0.75", "a.png,no,0.9,0.1"
    manifest = write_lines(tmp_path / "manifest.csv", "file,label,p_no,p_yes", *rows)
    spec = make_given_study({"kind": "images", "shape": [1, 8, 8]})
    np.testing.assert_array_equal(read_predictions(manifest, spec=spec), EXPECTED)


def test_archive_supplies_the_array_named_probabilities(tmp_path):
    path, spec = tmp_path / "data.npz", make_given_study({"kind": "arrays", "shape": [4]})
    arrays = {"x": np.eye(3, 4), "y": ["no", "", "yes"]}
    np.savez(path, **arrays, probabilities=[EXPECTED[0], [np.nan] * 2, EXPECTED[1]])
    np.testing.assert_array_equal(read_predictions(path, spec=spec), EXPECTED)
    np.savez(path, **arrays)
    with pytest.raises(DataError, match="the array 'probabilities'"):
        read_predictions(path, spec=spec)


def test_labels_of_a_multilabel_study_need_not_sum_to_one(tmp_path):
    path = write_lines(tmp_path / "data.csv", "id,x,y,no,yes,p_no,p_yes", "r1,1,2,1,1,0.75,1")
    assert read_predictions(path, spec=make_given_study(task="multilabel")).tolist() == [[0.75, 1]]


def test_separate_table_is_joined_by_id(table_path, tmp_path):
    lines = "p_yes,id,p_no", "0.5,r9,0.5", "0.75,r3,0.25", "0.1,r1,0.9"
    source = write_lines(tmp_path / "predictions.csv", *lines)
    np.testing.assert_array_equal(read_predictions(table_path, source), EXPECTED)


def test_function_gets_the_features_and_ids(table_path, tmp_path):
    write_lines(
        tmp_path / "own.py",
        "def predict(features, ids):",
        "    assert ids == ['r1', 'r3'] and not features.flags.writeable",
        "    return [[x / 10, 1 - x / 10] for x in features[:, 0]]",
    )
    actual = read_predictions(table_path, tmp_path / "own.py:predict")
    np.testing.assert_allclose(actual, [[0.1, 0.9], [0.5, 0.5]], rtol=1e-6)


def test_onnx_model_is_applied_to_the_unscaled_features(table_path, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
        own (float[N, 2] x) => (float[N, 2] probabilities, float[N, 2] other) {
            probabilities = Softmax(x)
            other = Neg(x)
        }"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "model.onnx")
    expected = softmax([[1, 2], [5, -6]], axis=1)
    np.testing.assert_allclose(read_predictions(table_path, source), expected, rtol=1e-5)


def test_exported_model_must_have_the_columns_of_the_study(table_path, tmp_path):
    spec, source = make_given_study(model={"kind": "linear"}), tmp_path / "model.safetensors"
    network = build_network(spec, {})
    arrays = network.initialize_model(0) | {
        "weights": np.float32([1, 0, 0, 1, 0, 0]),
        "centre": np.zeros(2, np.float32),
        "spread": np.full(2, 2, np.float32),
    }
    source.write_bytes(ExportedModel(spec, arrays, network).to_bytes())
    expected = softmax([[0.5, 1], [2.5, -3]], axis=1)
    np.testing.assert_allclose(read_predictions(table_path, source), expected, rtol=1e-5)
    with pytest.raises(DataError, match=r"data.features \('x', 'y'\), but the study \('y', 'x'\)"):
        read_predictions(table_path, source, make_given_study(TABLE | {"features": ["y", "x"]}))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "r1,1,2,no,0.7,0.1"], "1 rows do not sum to 1, such as sample 'r1': 0.8"),
        ([HEADER, ROWS[0], "r2,1,2,no,,1"], "NaN, such as sample 'r2': nan for the class 'no'"),
        ([HEADER, ROWS[0], "r2,1,2,no,,"], "NaN, such as sample 'r2'"),
        ([HEADER, "r1,1,2,no,90,10"], "outside 0 to 1"),
        ([HEADER, "r1,1,2,no,high,0"], "'high'"),
        (["id,x,y,label,p_no", "r1,1,2,no,1"], "p_yes"),
    ],
)
def test_invalid_columns_raise_an_error_with_the_cause(tmp_path, lines, message):
    with pytest.raises(DataError, match=message):
        read_predictions(write_lines(tmp_path / "data.csv", *lines))


@pytest.mark.parametrize(
    ("location", "text", "message"),
    [
        ("p.csv", "id,p_no,p_yes\nr1,1,0", "no row for 1 of 2 samples, such as 'r3'"),
        ("p.csv", "p_no,p_yes\n1,0\n0,1", "no column 'id'"),
        ("p.csv", "id,p_no,p_yes\nr1,1,0\nr3,1,0\nr1,0,1", "r1"),
        ("p.py:f", "f = lambda x, ids: x[:, 0]", r"shape \[2\]; expected \[2, 2\]"),
        ("p.py:f", "f = lambda x, ids: [[1, 0]]", r"shape \[1, 2\]; expected \[2, 2\]"),
        ("p.py:f", "f = lambda x, ids: ids", "not an array of numbers"),
        ("p.py:f", "f = lambda x, ids: 1 / 0", "ZeroDivisionError"),
        ("p.onnx", "text", "cannot be run as an ONNX model"),
        ("p.safetensors", "text", "cannot be read"),
    ],
)
def test_invalid_source_raises_an_error_with_the_cause(table_path, location, text, message):
    write_lines(table_path.with_name(location.partition(":")[0]), text)
    with pytest.raises(DataError, match=message):
        read_predictions(table_path, table_path.with_name(location))

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedmend
from fedmend.errors import ConflictError, InvalidError
from tests.support.exports import PATIENTS, TABLE_DATA, export_model
from tests.support.samples import make_data_study


@pytest.fixture
def model(tmp_path):
    export_model(tmp_path / "model.safetensors", make_data_study(**TABLE_DATA))
    return fedmend.load_model(str(tmp_path / "model.safetensors"))


def test_frames_and_arrays_are_read_as_the_same_file_is(model, tmp_path):
    PATIENTS.to_csv(tmp_path / "new.csv", index=False)
    expected = model.predict_proba(tmp_path / "new.csv")
    assert len(np.unique(expected, axis=0)) == len(PATIENTS)
    columns = TABLE_DATA["features"]
    for samples in (
        PATIENTS,
        PATIENTS.iloc[:, ::-1].rename(columns=str.upper).assign(notes=[{}] * len(PATIENTS)),
        PATIENTS.convert_dtypes().assign(patient=0),
        PATIENTS.astype({"smoker": "category"}),
        PATIENTS.astype(object).fillna("?"),
        PATIENTS[columns].to_numpy(),
        PATIENTS[columns].to_numpy().tolist(),
        PATIENTS.to_dict("list"),
        pa.table(PATIENTS),
    ):
        assert_allclose(model.predict_proba(samples), expected, atol=1e-6)
    assert model.predict_proba(PATIENTS[:0]).shape == (0, 2)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(PATIENTS), expected, atol=1e-6)


def test_prediction_uses_the_threshold_and_frame_keeps_ids_and_index(model):
    samples = PATIENTS.set_axis(list("abcde"))
    frame = model.predict_frame(samples)
    is_positive = frame[f"p({model.card['positive_class']})"] >= model.card["threshold"]
    assert list(frame) == ["id", "prediction", "p(cat)", "p(dog)"]
    assert frame["id"].equals(samples["patient"])
    assert_array_equal(model.predict(samples), np.where(is_positive, "cat", "dog"))
    assert_array_equal(frame["prediction"], model.predict(samples))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (PATIENTS.rename(columns={"age": "ages"}), "no column named 'age' .is it 'ages'"),
        (PATIENTS.assign(smoker="often"), "row 1, column 'smoker': 'often' is not one of"),
        (PATIENTS.assign(age=np.inf), "column 'age': 'inf' is not a usable number"),
        (np.zeros((2, 7)), r"shape \(2, 7\); expected a data frame, or rows of the 4 columns"),
        (pd.concat([PATIENTS] * 2, axis=1), "distinct names"),
    ],
)
def test_invalid_samples_are_named(model, samples, message):
    with pytest.raises(ValueError, match=f"^samples.*{message}"):
        model.predict(samples)


def test_pixels_are_uint8_or_fractions(tmp_path):
    export_model(tmp_path / "m.safetensors", make_data_study(kind="images", shape=[1, 4, 4]))
    model = fedmend.load_model(tmp_path / "m.safetensors")
    pixels = np.arange(32, dtype=np.uint8).reshape(2, 4, 4) * 8
    assert_allclose(model.predict_proba(pixels), model.predict_proba(pixels[:, None] / 255))
    with pytest.raises(ValueError, match=r"is 8\.0; expected a pixel from 0 to 1"):
        model.predict(pixels.astype(float))
    with pytest.raises(ValueError, match=r"one row must be \[1, 4, 4\]"):
        model.predict(pixels.reshape(2, 16))


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt", "out.pt.json", "out.onnx"])
def test_save_keeps_an_unrelated_file(model, tmp_path, name):
    (tmp_path / name).write_text('{"format": "mine"}')
    with pytest.raises(ConflictError, match=f"{name} exists and is not"):
        model.save(tmp_path / name.removesuffix(".json"))
    assert [path.read_text() for path in tmp_path.glob("out.*")] == ['{"format": "mine"}']


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_save_replaces_an_earlier_export(model, tmp_path, name):
    assert (
        model.save(tmp_path / name) == model.save(tmp_path / name) == sorted(tmp_path.glob("out*"))
    )


def test_unknown_suffix_is_rejected(model, tmp_path):
    with pytest.raises(InvalidError, match=r"must end in \.safetensors, \.pt or \.onnx"):
        model.save(tmp_path / "model.pkl")

"""Models of text, images and volumes, whose samples pass through a pretrained encoder."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from PIL import Image

import fedmend
from fedmend.data import load_dataset
from fedmend.models.encoders.loading import load_encoder
from tests.support.encoders import save_image_encoder, save_text_encoder
from tests.support.exports import PATIENTS, TABLE_DATA, export_model
from tests.support.samples import make_data_study, make_noise, save_image
from tests.support.volumes import save_nifti

IMAGES = np.stack([make_noise(seed, (16, 16, 3)) for seed in range(3)])


@pytest.fixture(scope="module")
def image_encoder(tmp_path_factory):
    return save_image_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def image_directory(tmp_path):
    for index, pixels in enumerate(IMAGES):
        save_image(tmp_path / "images" / f"{index}.png", pixels)
    return tmp_path / "images"


def load_untrained_model(directory, spec):
    export_model(directory / "model.safetensors", spec)
    return fedmend.load_model(directory / "model.safetensors")


def assert_onnx_predicts(expected, model, directory, **inputs):
    assert np.ptp(expected, axis=0).min() > 1e-3
    path, _ = model.save(directory / "model.onnx")
    assert_allclose(ReferenceEvaluator(str(path)).run(None, inputs)[0], expected, atol=1e-5)


def test_text_is_read_from_a_frame_and_enters_onnx_as_features(tmp_path):
    encoder = save_text_encoder(tmp_path / "encoder")
    spec = make_data_study(**TABLE_DATA, text="report", encoder=encoder)
    model = load_untrained_model(tmp_path, spec)
    frame = PATIENTS.assign(report=["no effusion", None, "mass " * 30, "4.5", "clear"])
    frame.to_csv(path := tmp_path / "new.csv", index=False)
    assert_allclose(model.predict_proba(frame), expected := model.predict_proba(path), atol=1e-6)
    assert_onnx_predicts(
        expected,
        model,
        tmp_path,
        features=frame[["age", "pulse"]].to_numpy(np.float32),
        categories=frame[["smoker", "pain"]]
        .convert_dtypes()
        .astype(str)
        .fillna("")
        .to_numpy(object),
        text_features=load_dataset(spec, path, labelled=False).features[:, spec.data.text_slice],
    )


def test_onnx_contains_the_frozen_image_encoder(image_encoder, image_directory, tmp_path):
    spec = make_data_study(kind="images", encoder=image_encoder)
    model, encoder = load_untrained_model(tmp_path, spec), load_encoder(spec.data.encoder)
    pixel_values = np.stack([encoder.preprocess(Image.fromarray(pixels)) for pixels in IMAGES])
    expected = model.predict_proba(image_directory)
    assert_onnx_predicts(expected, model, tmp_path, features=pixel_values)
    with pytest.raises(ValueError, match="give the path of the files"):
        model.predict(IMAGES)


def test_fine_tuned_encoder_is_exported_whole(image_encoder, image_directory, tmp_path):
    spec = make_data_study(model={"encoder": image_encoder}, kind="images", shape=[3, 16, 16])
    model, pixels = load_untrained_model(tmp_path, spec), IMAGES.transpose(0, 3, 1, 2)
    assert_allclose(
        model.predict_proba(pixels), expected := model.predict_proba(image_directory), atol=1e-6
    )
    assert_onnx_predicts(expected, model, tmp_path, features=np.float32(pixels / 255))
    tensors = torch.load(model.save(tmp_path / "model.pt")[0])
    pretrained = load_encoder(spec.model.encoder).module.state_dict()
    changed = [n for n, tensor in pretrained.items() if not tensor.equal(tensors[f"encoder.{n}"])]
    assert "encoder.layer.1.mlp.fc1.weight" in changed
    assert not any(name.startswith(("embeddings", "encoder.layer.0")) for name in changed)


def test_volumes_are_predicted_from_files(image_encoder, tmp_path):
    spec = make_data_study(kind="volumes", encoder=image_encoder)
    model = load_untrained_model(tmp_path, spec)
    for seed in range(2):
        save_nifti(tmp_path / "scans" / f"{seed}.nii.gz", make_noise(seed, (3, 16, 16)))
    dataset = load_dataset(spec, tmp_path / "scans", labelled=False)
    frame = model.predict_frame(tmp_path / "scans")
    assert frame["id"].tolist() == ["0.nii.gz", "1.nii.gz"]
    assert_allclose(frame[["p(cat)", "p(dog)"]], model.predict_proba(dataset.features), atol=1e-6)

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from fedmend.data import inspect_source, load_dataset
from fedmend.data.images import backbone
from fedmend.errors import InvalidError, NotFoundError
from tests.support.samples import make_data_study, make_noise, save_image


def test_features_match_published_network():
    from transformers import ResNetModel

    images = make_noise(0, (2, 3, 32, 32))
    mean, std = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    inputs = torch.tensor((images / 255 - mean) / std, dtype=torch.float32)
    with torch.no_grad():
        expected = ResNetModel.from_pretrained(backbone.HUB_NAME)(inputs).pooler_output.flatten(1)
    assert_allclose(backbone.embed_images(images), expected, atol=1e-3)
    grey = images[:, :1]
    assert_allclose(
        backbone.embed_images(grey / 255), backbone.embed_images(grey.repeat(3, 1)), atol=1e-3
    )


def test_moved_image_is_not_embedded_again(tmp_path, monkeypatch):
    spec = make_data_study(kind="images", shape=[3, 32, 32], backbone="resnet-50")
    image_directory, cache_directory = tmp_path / "scans", tmp_path / "cache"
    for seed, name in enumerate(["cat/a.png", "dog/b.png"]):
        save_image(image_directory / name, make_noise(seed, (32, 32, 3)))
    batch_sizes, embed_images = [], backbone.embed_images

    def record_batch(images, store):
        batch_sizes.append(len(images))
        return embed_images(images, store)

    monkeypatch.setattr(backbone, "embed_images", record_batch)

    expected_digest = inspect_source(spec, image_directory).digest
    first = load_dataset(spec, image_directory, cache_directory=cache_directory)
    assert (first.features.shape, first.digest) == ((2, 2_048), expected_digest)
    (image_directory / "dog/b.png").rename(image_directory / "cat/b.png")
    save_image(image_directory / "dog/c.png", make_noise(2, (32, 32, 3)))
    assert_array_equal(
        load_dataset(spec, image_directory, cache_directory=cache_directory).features[:2],
        first.features,
    )
    assert batch_sizes == [2, 1]


def test_weights_directory_without_published_weights_raises_error(tmp_path, monkeypatch):
    from transformers import ResNetConfig, ResNetModel, logging

    logging.set_verbosity_warning()
    monkeypatch.setenv(backbone.WEIGHTS_DIRECTORY_VARIABLE, str(tmp_path))
    with pytest.raises(NotFoundError, match=backbone.WEIGHTS_DIRECTORY_VARIABLE):
        backbone.embed_images(make_noise(0, (1, 3, 32, 32)))
    ResNetModel(ResNetConfig(hidden_sizes=[8], depths=[1])).save_pretrained(tmp_path)
    with pytest.raises(InvalidError, match="published weights"):
        backbone.embed_images(make_noise(0, (1, 3, 32, 32)))
    assert (logging.get_verbosity(), logging.set_tqdm_hook(None)) == (logging.WARNING, None)

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from fedmend.errors import InvalidError, NotFoundError
from fedmend.models.encoders.loading import load_encoder, pin_encoder
from fedmend.models.encoders.store import DIRECTORIES_VARIABLE, EncoderStore
from fedmend.study.encoder_spec import EncoderSpec
from tests.support import encoders
from tests.support.samples import make_data_study, make_noise

DINOV2, MINILM = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"
IMAGE = Image.fromarray(make_noise(0, (40, 50, 3)))
LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def image_spec(tmp_path):
    return EncoderSpec(**encoders.save_image_encoder(tmp_path / "encoder"))


@pytest.fixture(scope="module")
def minilm_spec():
    return pin_encoder(MINILM)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def encode_image(directory):
    encoder = load_encoder(pin_encoder(str(directory)))
    return encoder.encode([encoder.preprocess(IMAGE)])


def test_dinov2_gives_class_token_of_its_own_preprocessing():
    from transformers import AutoImageProcessor, AutoModel

    spec = pin_encoder(DINOV2)
    assert (spec.modality, spec.width, len(spec.revision)) == ("image", 384, 40)
    directory, encoder = EncoderStore().find_directory(spec), load_encoder(spec)
    inputs = AutoImageProcessor.from_pretrained(directory)(IMAGE, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(directory)(**inputs).last_hidden_state[:, 0]
    assert_allclose(encoder.encode([encoder.preprocess(IMAGE)]), expected, atol=1e-3)


def test_minilm_gives_normalized_mean_of_tokens(minilm_spec):
    from transformers import AutoModel, AutoTokenizer

    texts = ["No effusion.", "The heart is mildly enlarged. " * 30, "Größe: 4,5 mm"]
    directory = EncoderStore().find_directory(minilm_spec)
    model, tokenizer = (
        AutoModel.from_pretrained(directory),
        AutoTokenizer.from_pretrained(directory),
    )
    assert 128 < len(tokenizer(texts[1]).input_ids) < 256  # Beyond tokenizer.json's truncation.
    with torch.no_grad():
        states = [model(**tokenizer(text, return_tensors="pt"))[0][0] for text in texts]
    expected = [tokens.mean(0) / tokens.mean(0).norm() for tokens in states]
    assert_allclose(load_encoder(minilm_spec).encode(texts), np.stack(expected), atol=1e-5)


def test_cached_encoder_loads_with_no_request(minilm_spec):
    requests = []
    hooks = huggingface_hub.get_session().event_hooks["request"]
    hooks.append(requests.append)
    try:
        load_encoder.__wrapped__(minilm_spec)
        assert not requests
        huggingface_hub.model_info(MINILM)
        assert requests
    finally:
        hooks.remove(requests.append)


def test_store_fetches_allowed_name_once_and_verifies_it(image_spec, tmp_path, monkeypatch):
    spec = image_spec.model_copy(update={"name": "lab/tiny", "revision": "a" * 40})
    snapshot, names = tmp_path / "cache/models--lab--tiny/snapshots" / spec.revision, []

    def fetch_snapshot(store, name, revision, patterns):
        names.append(name)
        return shutil.copytree(image_spec.name, snapshot, dirs_exist_ok=True)

    monkeypatch.setattr(EncoderStore, "fetch_snapshot", fetch_snapshot)
    allowing, refusing = (
        EncoderStore((), tmp_path / "cache", (name,)) for name in ("Lab/*", "x/*")
    )
    assert allowing.find_directory(spec) == allowing.find_directory(spec) == snapshot
    assert (allowing.permits(spec), refusing.permits(spec)) == (True, False)
    with pytest.raises(NotFoundError, match=r"`policy\.encoders` does not allow"):
        refusing.find_directory(spec)
    assert names == ["lab/tiny"]
    with pytest.raises(InvalidError, match="but the study's is 0000"):
        allowing.find_directory(spec.model_copy(update={"digest": "0" * 64}))


def test_site_reads_only_directories_that_it_lists(image_spec, tmp_path, monkeypatch):
    assert not EncoderStore(allowed_names=("*",)).permits(image_spec)
    copy = shutil.move(image_spec.name, tmp_path / "copy")
    (copy / "README.md").write_text("Other files do not matter.")
    assert EncoderStore((tmp_path, copy), allowed_names=()).find_directory(image_spec) == copy
    monkeypatch.setenv(DIRECTORIES_VARIABLE, str(copy))
    assert EncoderStore().find_directory(image_spec) == copy


@pytest.mark.parametrize("change", ["weights", "preprocessing"])
def test_other_files_are_refused(image_spec, tmp_path, change):
    if change == "weights":
        encoders.save_image_encoder(tmp_path / "encoder", seed=1)
    else:
        update_json(tmp_path / "encoder/preprocessor_config.json", resample=0)
    with pytest.raises(NotFoundError, match=f"The files differ in: {image_spec.name}"):
        load_encoder(image_spec)


def test_library_that_preprocesses_differently_is_refused(image_spec, monkeypatch):
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, **_: resize(image, size, 0))
    with pytest.raises(InvalidError, match="install the versions"):
        load_encoder(image_spec)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never runs"),
        ({"attn_implementation": "lab/kernel"}, "remote kernel"),
        ({"num_hidden_layers": 3}, "lack 'encoder.layer.2"),
    ],
)
def test_remote_code_and_absent_weights_are_refused(image_spec, tmp_path, values, cause):
    (tmp_path / "encoder/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update_json(tmp_path / "encoder/config.json", **values)
    with pytest.raises(InvalidError, match=cause):
        pin_encoder(image_spec.name)
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_and_wrong_modality_are_refused(image_spec, tmp_path):
    with pytest.raises(InvalidError, match=image_spec.name):
        pin_encoder(image_spec.name, modality="text")
    (tmp_path / "encoder/model.safetensors").rename(tmp_path / "encoder/pytorch_model.bin")
    with pytest.raises(InvalidError, match="Pickled weights are not read"):
        pin_encoder(image_spec.name)


def test_classifier_without_pooler_gives_class_token(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

    config = ViTConfig(**LAYERS, intermediate_size=8, image_size=8, patch_size=4)
    encoders.save_random_model(tmp_path, ViTForImageClassification, config)
    (processor := ViTImageProcessorPil(size=8)).save_pretrained(tmp_path)
    model, state = ViTForImageClassification.from_pretrained(tmp_path), torch.get_rng_state()
    expected = model.vit(**processor(IMAGE, return_tensors="pt")).last_hidden_state[:, 0]
    assert_allclose(encode_image(tmp_path), expected.detach(), atol=1e-5)
    assert torch.equal(torch.get_rng_state(), state)


def test_image_text_model_gives_its_vision_tower(tmp_path):
    from transformers import SiglipConfig, SiglipImageProcessorPil, SiglipModel

    layers = LAYERS | {"intermediate_size": 8}
    config = SiglipConfig(text_config=layers, vision_config=layers | {"image_size": 16})
    encoders.save_random_model(tmp_path, SiglipModel, config)
    (processor := SiglipImageProcessorPil(size={"height": 16, "width": 16})).save_pretrained(
        tmp_path
    )
    inputs = processor(IMAGE, return_tensors="pt")
    expected = SiglipModel.from_pretrained(tmp_path).get_image_features(**inputs).pooler_output
    assert_allclose(encode_image(tmp_path), expected.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({}, lambda states: states.mean(0)),
        (
            {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False},
            lambda states: states[0],
        ),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_long_text_is_mean_of_equal_windows(tmp_path, settings, pool):
    from transformers import AutoTokenizer

    encoders.save_text_encoder(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(settings))
    encoder = load_encoder(pin_encoder(str(tmp_path)))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)

    def encode_windows(*windows):
        states = [encoder.module(**tokenizer(text, return_tensors="pt"))[0][0] for text in windows]
        total = sum(map(pool, states))
        return total / total.norm()

    windows = ["a b " * 11, "c d " * 11, "e f " * 11]  # 66 tokens, and a window holds 30.
    expected = [encode_windows("z"), encode_windows(*windows), encode_windows("g " * 30)]
    actual = encoder.encode(["z", "".join(windows), "g " * 30])
    assert_allclose(actual, np.stack(expected), atol=1e-5)


TABLE = {"name": "x", "digest": "0" * 64, "modality": "image", "width": 4, "probe": [0] * 4}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"kind": "images", "encoder": DINOV2}, f"fedmend encoder pin {DINOV2} >> study.toml"),
        ({"kind": "images", "encoder": {"name": DINOV2}}, "is not pinned"),
        ({"kind": "images", "backbone": DINOV2}, f"fedmend encoder pin {DINOV2}"),
        ({"kind": "images", "encoder": TABLE, "shape": [3, 8, 8]}, "remove `shape`"),
        ({"kind": "images", "encoder": TABLE, "slices": 2}, "'volumes' only, not 'images'"),
        ({"kind": "volumes"}, "volumes need an encoder"),
        ({"kind": "table", "text": "report"}, "`text` needs an encoder"),
        ({"kind": "table", "text": "report", "encoder": TABLE}, "of modality 'text'"),
        ({"kind": "table", "features": ["age"], "encoder": TABLE}, "needs `text`"),
    ],
)
def test_invalid_encoder_keys_are_refused(data, cause):
    with pytest.raises(InvalidError, match=cause):
        make_data_study(**data)

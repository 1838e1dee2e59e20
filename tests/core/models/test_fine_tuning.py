"""Studies that start from pretrained weights: a file's, a custom model's own, or an encoder's."""

import hashlib
import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.engine.task_execution import execute_task
from fedmend.errors import FedmendError, InvalidError
from fedmend.models import encoder_network
from fedmend.models.architectures import build_network
from fedmend.models.export import ExportedModel
from fedmend.privacy.noise import SECRET_BYTES, NoiseSource
from fedmend.study.ledger import Ledger
from fedmend.study.spec import StudySpec
from tests.support.encoders import pin_table, save_image_encoder
from tests.support.studies import make_blobs, make_site_data, make_study

IMAGE_SHAPE = (1, 8, 8)
CUSTOM = {"kind": "custom", "name": "ours"}


def run_study(model, site_data=None, models=None, epsilon=math.inf, **options):
    """Return the model of a study with no reviews, and the shapes of all weights that travelled."""
    site_data = site_data or make_site_data([200, 200])
    spec = make_study(
        site_data.features.shape[1:],
        model=model,
        selector="audit",
        budget={"stages": 0},
        options={"rounds": 10} | options,
        privacy={"epsilon": epsilon},
    )
    engine = Engine(StudyComponents.from_spec(spec, models=models or {}), 0)
    noise = NoiseSource(dict.fromkeys(site_data.sites, bytes(SECRET_BYTES)))
    state, sizes = engine.initialize_state(), set()
    while plan := engine.plan_step(state, site_data.sites):
        replies = list(execute_task(engine.components, site_data, plan.task, plan.sites, noise))
        sizes |= {
            plan.task.arrays[key].size for key in ("weights", "buffers") & plan.task.arrays.keys()
        }
        state = engine.apply_replies(state, replies, Ledger(0)).state
    return engine.export_model(state), sizes - {0}


def get_state(model):
    return model.network.build_module(model.arrays).state_dict()


def list_changed_names(state, original):
    return [name for name in original if not torch.equal(state[name], original[name])]


def compute_accuracy(model):
    features, labels = make_blobs(300, seed=1)
    return (model.predict_probabilities(features).argmax(1) == labels).mean()


def make_mlp_tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"0.weight": (8, 6), "0.bias": (8,), "1.weight": (3, 8), "1.bias": (3,)}
    return {
        f"layer{key}": torch.randn(shape, generator=generator) / 3 for key, shape in shapes.items()
    }


def make_scaling():
    return {"centre": torch.full((6,), 100.0), "spread": torch.full((6,), 60.0)}


def name_weights_file(path, **keys):
    """Return the `[model]` table and the mapping with which an MLP starts from `path`."""
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return {"model": {"hidden": [8], "weights": digest, **keys}, "models": {"base": path}}


def save_weights(directory, tensors, **keys):
    save_file(tensors, path := directory / "base.safetensors")
    return name_weights_file(path, **keys)


@pytest.mark.parametrize("epsilon", [math.inf, 8])
def test_zero_learning_rate_returns_the_pretrained_model(tmp_path, epsilon):
    tensors = make_mlp_tensors()
    model, sizes = run_study(**save_weights(tmp_path, tensors), epsilon=epsilon, learning_rate=0)
    assert not sizes
    assert not list_changed_names(get_state(model), tensors)
    features = make_blobs(5)[0] / 10  # Beyond the clip of standardized inputs.
    hidden = (torch.tensor(features) @ tensors["layer0.weight"].T + tensors["layer0.bias"]).relu()
    expected = (hidden @ tensors["layer1.weight"].T + tensors["layer1.bias"]).softmax(1)
    np.testing.assert_allclose(model.predict_probabilities(features), expected, atol=1e-5)


@pytest.mark.parametrize(("epsilon", "tolerance"), [(math.inf, 0.02), (8, 1e-6)])
def test_training_starts_at_the_pretrained_weights_and_decays_towards_them(
    tmp_path, epsilon, tolerance
):
    tensors = make_mlp_tensors()
    options = {"learning_rate": 1e-9, "weight_decay": 1e8}
    model, _ = run_study(**save_weights(tmp_path, tensors), epsilon=epsilon, **options)
    torch.testing.assert_close(dict(get_state(model)), tensors, atol=tolerance, rtol=0)


def test_stages_without_noise_never_start_at_the_same_weights(tmp_path):
    arguments = save_weights(tmp_path, make_mlp_tensors())
    network = build_network(make_study(model=arguments["model"]), arguments["models"])
    assert (network.initialize_model(0)["weights"] != network.initialize_model(1)["weights"]).all()


@pytest.mark.parametrize("epsilon", [math.inf, 8])
def test_only_the_selected_layers_travel_and_change(tmp_path, epsilon):
    tensors = make_mlp_tensors()
    arguments = save_weights(tmp_path, tensors | make_scaling(), train=["layer1"])
    model, sizes = run_study(**arguments, epsilon=epsilon, rounds=20)
    assert sizes == {8 * 3 + 3}
    assert list_changed_names(get_state(model), tensors) == ["layer1.weight", "layer1.bias"]
    assert model.arrays["spread"].tolist() == [60] * 6
    assert compute_accuracy(model) > 0.9


def test_layers_that_the_file_omits_are_new_and_trained(tmp_path):
    tensors = {key: value for key, value in make_mlp_tensors().items() if "layer0" in key}
    model, sizes = run_study(**save_weights(tmp_path, tensors, train=[], standardize=True))
    assert sizes == {8 * 3 + 3}
    assert compute_accuracy(model) > 0.9


def test_study_continues_from_an_export_and_its_export_loads(tmp_path):
    first_model, _ = run_study({"hidden": [8]})
    (first_path := tmp_path / "first.safetensors").write_bytes(first_model.to_bytes())
    arguments = name_weights_file(first_path)
    second_model, _ = run_study(**arguments, epsilon=8, rounds=1, learning_rate=1e-9)
    (second_path := tmp_path / "second.safetensors").write_bytes(second_model.to_bytes())
    features = make_blobs(20)[0]
    np.testing.assert_allclose(
        ExportedModel.load(second_path, arguments["models"]).predict_probabilities(features),
        first_model.predict_probabilities(features),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({}, {"weights": "0" * 64}, r"no file .* digest 0{64}; .*base.safetensors has the digest"),
        ({}, {"weights": "base.safetensors"}, "sha256sum"),
        ({}, {"hidden": [9]}, r"'layer0.bias' has shape \[8\], but the model needs \[9\]"),
        ({}, {"train": ["layer2"]}, "model.train: unknown layer 'layer2'"),
        ({}, {"weights": None, "train": ["layer1"]}, "set model.weights"),
        ({"extra": torch.ones(1)}, {}, "has no tensor 'extra'"),
        ({"layer1.bias": torch.full((3,), math.nan)}, {}, "'layer1.bias' holds NaN"),
        ({"layer1.bias": None}, {}, "lacks 'layer1.bias'"),
        ({"layer0.weight": None, "layer0.bias": None}, {}, "lacks 'layer0.weight'"),
        ({"centre": torch.ones(2), "spread": torch.ones(2)}, {}, "'centre' has 2 values"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, changes, keys, message):
    tensors = {k: v for k, v in (make_mlp_tensors() | changes).items() if v is not None}
    with pytest.raises(InvalidError, match=message):
        run_study(**save_weights(tmp_path, tensors, **keys))


@pytest.fixture(scope="module")
def own_module():
    """A pretrained module whose first two layers, a BatchNorm among them, are frozen."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        module(torch.randn(50, 6))
    module[:2].requires_grad_(False)
    return module


@pytest.mark.parametrize("epsilon", [math.inf, 8])
def test_custom_model_keeps_its_own_weights_and_frozen_statistics(own_module, epsilon):
    models = {"ours": lambda shape, class_count: deepcopy(own_module).append(nn.Linear(8, 3))}
    model, sizes = run_study(CUSTOM, models=models, epsilon=epsilon)
    assert sizes == {(8 * 8 + 8) + (8 * 3 + 3)}
    state, original = get_state(model), own_module.state_dict()
    assert list_changed_names(state, original) == ["2.weight", "2.bias"]
    assert torch.cosine_similarity(state["2.weight"], original["2.weight"]).min() > 0.8
    assert compute_accuracy(model) > 0.9


def test_frozen_custom_model_is_assessed_without_training(own_module):
    module = deepcopy(own_module[:2]).append(nn.Linear(8, 3)).requires_grad_(False).eval()
    models = {"ours": lambda shape, class_count: deepcopy(module)}
    model, sizes = run_study(CUSTOM | {"standardize": False}, models=models, epsilon=8)
    features = make_blobs(5)[0]
    expected = module(torch.tensor(features)).softmax(1)
    np.testing.assert_allclose(model.predict_probabilities(features), expected, atol=1e-5)
    assert not sizes


def test_custom_model_of_a_released_study_holds_values_and_not_offsets(own_module):
    text = make_study(model=CUSTOM).to_toml().replace("format = 2\n", "")
    spec = StudySpec.from_definition(text, "released")
    network = build_network(spec, {"ours": lambda *_: deepcopy(own_module)})
    assert not network.offset_names
    assert network.buffers.size == 16


@pytest.fixture(scope="module")
def encoder_table(tmp_path_factory):
    return save_image_encoder(tmp_path_factory.mktemp("encoder"))


def make_image_sites():
    site_data = make_site_data([30, 30], IMAGE_SHAPE)
    return replace(site_data, features=(site_data.features / 300).clip(0, 1))


def load_reference_encoder(table):
    from transformers import AutoModel

    return AutoModel.from_pretrained(table["name"]).eval()


def get_encoder_state(model):
    return {key.removeprefix("encoder."): value for key, value in get_state(model).items()}


@pytest.mark.parametrize("epsilon", [math.inf, 8])
def test_last_block_of_an_encoder_trains_on_outputs_computed_once(
    encoder_table, monkeypatch, epsilon
):
    embed, row_counts = encoder_network.EncoderClassifier._embed, []

    def count_and_embed(self, images):
        row_counts.append(len(images))
        return embed(self, images)

    monkeypatch.setattr(encoder_network.EncoderClassifier, "_embed", count_and_embed)
    monkeypatch.setattr(encoder_network, "_MAX_MEMORY_BYTES", 0)
    site_data = make_image_sites()
    model, sizes = run_study({"encoder": encoder_table}, site_data, epsilon=epsilon, rounds=3)
    assert sum(count for count in row_counts if count > 1) == 60
    reference = load_reference_encoder(encoder_table)
    last_block = [name for name in reference.state_dict() if name.startswith("encoder.layer.1.")]
    state = get_encoder_state(model)
    assert list_changed_names(state, reference.state_dict()) == last_block
    assert sizes == {sum(state[name].numel() for name in [*last_block, "head.weight", "head.bias"])}

    reference.load_state_dict(state, strict=False)
    pixels = (torch.tensor(site_data.features) - state["pixel_mean"]) / state["pixel_std"]
    with torch.no_grad():
        features = reference(pixels).pooler_output
        exported = model.network.build_module(model.arrays)(torch.tensor(site_data.features))
    features *= state["feature_norm"] / features.norm(dim=1, keepdim=True)
    expected = (features @ state["head.weight"].T + state["head.bias"]).softmax(1)
    np.testing.assert_allclose(model.predict_probabilities(site_data.features), expected, atol=1e-4)
    np.testing.assert_allclose(exported.softmax(1), expected, atol=1e-4)


def test_zero_learning_rate_returns_the_weights_of_an_encoder(encoder_table):
    model_table = {"encoder": encoder_table, "train_blocks": "all"}
    model, _ = run_study(model_table, make_image_sites(), learning_rate=0)
    reference = load_reference_encoder(encoder_table).state_dict()
    assert not list_changed_names(get_encoder_state(model), reference)


@pytest.mark.parametrize("family", ["ViT", "ResNet"])
def test_other_encoders_train_all_their_blocks_with_noise(tmp_path, family):
    import transformers

    sizes = {
        "ViT": {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 4},
        "ResNet": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    }
    config = getattr(transformers, f"{family}Config")(**sizes[family], image_size=16)
    module = getattr(transformers, f"{family}Model")(config)
    module(torch.rand(4, 3, 16, 16))  # BatchNorm gets statistics.
    module.save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    table = pin_table(tmp_path)
    model_table = {"encoder": table, "train_blocks": "all"}
    model, _ = run_study(model_table, make_image_sites(), epsilon=8, rounds=1)
    reference = load_reference_encoder(table)
    changed_names = list_changed_names(get_encoder_state(model), reference.state_dict())
    assert changed_names == [name for name, _ in reference.named_parameters()]


def test_invalid_encoder_settings_are_refused(encoder_table):
    for keys, site_data, message in [
        ({"train_blocks": 3}, make_image_sites(), "train_blocks is 3, but the encoder has 2"),
        ({"encoder": encoder_table | {"digest": "0" * 64}}, make_image_sites(), "digest 0{12}"),
        ({}, make_site_data([30, 30]), r"samples have shape \[6\]"),
        ({}, make_site_data([30, 30], (1, 2, 2)), r"on images of shape \[1, 2, 2\]"),
        ({}, make_site_data([30, 30], IMAGE_SHAPE), "pixels from 0 to 1"),
    ]:
        with pytest.raises(FedmendError, match=message):
            run_study({"encoder": encoder_table} | keys, site_data)

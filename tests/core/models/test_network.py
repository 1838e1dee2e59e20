import math

import numpy as np
import pytest
import torch

from fedmend.engine.components import StudyComponents
from fedmend.engine.state_machine import Engine
from fedmend.errors import InvalidError
from fedmend.models.architectures import build_network
from fedmend.models.export import ExportedModel
from tests.support.modules import build_reference_module
from tests.support.studies import make_blobs, make_site_data, make_study, run_engine


def test_initial_weights_equal_integer_arithmetic_on_the_raw_pcg64_stream():
    network = build_network(make_study(model={"kind": "linear"}), {})
    words = [int(word) for word in np.random.PCG64(7).random_raw(9)]
    halves = [half for word in words for half in (word & 0xFFFFFFFF, word >> 32)]
    signed_values = [(half - (half >> 31 << 32)) >> 8 for half in halves]
    scale = np.float32(math.sqrt(3 / 6) / 2**23)
    expected = [np.float32(value) * scale for value in signed_values] + [0] * 3
    assert network.initialize_weights(7).tolist() == expected


def test_dense_forward_pass_equals_the_reference_module():
    network = build_network(make_study((2, 3), model={"hidden": [5, 4]}), {})
    module, inputs = build_reference_module(network), network.to_tensor(make_blobs(9, (2, 3))[0])
    output = network.forward(dict(module.named_parameters()), inputs, training=False)
    torch.testing.assert_close(output.logits, module(inputs))
    assert output.hidden.shape == (9, 4)


def test_cnn_layer_shapes_match_the_paper():
    network = build_network(make_study((3, 32, 32), model={"kind": "cnn"}), {})
    shapes = [shape for shape in network.weights.shapes.values() if len(shape) > 1]
    assert shapes == [(32, 3, 5, 5), (64, 32, 5, 5), (64, 64, 5, 5), (128, 1024), (3, 128)]


def build_random_frozen_model(input_shape, class_count):
    frozen_layer = torch.nn.Linear(*input_shape, 4).requires_grad_(False)
    return torch.nn.Sequential(frozen_layer, torch.nn.Linear(4, class_count))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (build_random_frozen_model, "new values for its frozen '0.weight'"),
        (lambda *_: None, "not a Module"),
    ],
)
def test_invalid_custom_model_raises_invalid_error(factory, message):
    with pytest.raises(InvalidError, match=message):
        build_network(make_study(model={"kind": "custom", "name": "ours"}), {"ours": factory})


@pytest.fixture(scope="module")
def exported_model():
    spec = make_study(model={"hidden": [8], "batch_norm": True}, budget={"stages": 0})
    engine = Engine(StudyComponents.from_spec(spec), 0)
    *_, (_, _, last_result) = run_engine(engine, make_site_data([60, 60]))
    return engine.export_model(last_result.state)


def test_loaded_model_predicts_the_same_as_the_exported_model(exported_model, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(exported_model.to_bytes())
    features, _ = make_blobs(20, seed=1)
    loaded_model = ExportedModel.load(path)
    assert loaded_model.spec == exported_model.spec
    np.testing.assert_array_equal(
        loaded_model.predict_probabilities(features), exported_model.predict_probabilities(features)
    )


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda data: data[:-9], "cannot be read"),
        (lambda data: data.replace(b"model-1", b"model-9"), "not a model that this release"),
        (lambda data: data.replace(b"    8,", b"    9,"), "do not fit"),
    ],
)
def test_corrupt_model_file_raises_invalid_error(exported_model, tmp_path, corrupt_bytes, message):
    (path := tmp_path / "model.safetensors").write_bytes(corrupt_bytes(exported_model.to_bytes()))
    with pytest.raises(InvalidError, match=message):
        ExportedModel.load(path)

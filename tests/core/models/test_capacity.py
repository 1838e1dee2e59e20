import math

import numpy as np
import pytest

from fedmend.models.capacity import prefers_linear_model
from fedmend.models.export import ExportedModel
from tests.support.learners import compute_accuracy, make_engine, run_training
from tests.support.studies import make_site_data


@pytest.mark.parametrize("prevalence", [[0.5, 0.5], [0.95, 0.05], [0.1] * 10, [0.5, 0.5, 0]])
@pytest.mark.parametrize("input_shape", [(10,), (3, 4, 5)])
def test_model_is_linear_below_200_nats_per_input(prevalence, input_shape):
    entropy = -sum(fraction * math.log(fraction) for fraction in prevalence if fraction)
    row_count = 200 * math.prod(input_shape) / entropy
    assert prefers_linear_model(0.99 * row_count, np.array(prevalence), input_shape)
    assert not prefers_linear_model(1.01 * row_count, np.array(prevalence), input_shape)


def test_model_is_linear_if_all_labels_are_equal():
    assert prefers_linear_model(1e9, np.array([1.0, 0.0]), (2,))


@pytest.mark.parametrize(
    ("model", "site_row_count", "expected_kind", "expected_weight_count"),
    [
        ({}, 200, "linear", 7 * 3),
        ({}, 600, "mlp", 7 * 128 + 129 * 3),
        ({"kind": "linear"}, 600, "linear", 7 * 3),
        ({"hidden": [8]}, 200, "mlp", 7 * 8 + 9 * 3),
    ],
)
def test_engine_trains_and_exports_the_resolved_kind(
    model, site_row_count, expected_kind, expected_weight_count, tmp_path
):
    engine, site_data = make_engine("site-em", model=model), make_site_data([site_row_count] * 3)
    state = run_training(engine, site_data)
    assert compute_accuracy(engine, state, site_data.features, site_data.labels) > 0.95
    path = tmp_path / "model.safetensors"
    path.write_bytes(engine.export_model(state).to_bytes())
    exported = ExportedModel.load(path)
    assert exported.spec.model.kind == expected_kind
    assert exported.arrays["weights"].size == expected_weight_count

"""Quantization against a literal version, and compressed training against exact training."""

import numpy as np
import pytest

from fedmend.engine import compression
from fedmend.engine.quantization import (
    BLOCK_SIZE,
    FIFTEEN_LEVELS,
    FIVE_LEVELS,
    THREE_LEVELS,
    add_decoded,
    decode_arrays,
)
from fedmend.errors import InvalidError
from fedmend.models import dense
from fedmend.study.tasks import Replies
from tests.support.training import train_study

QUANTIZERS = THREE_LEVELS, FIVE_LEVELS, FIFTEEN_LEVELS
MODEL = {"hidden": [64]}


@pytest.fixture(autouse=True)
def compress_small_models(monkeypatch):
    monkeypatch.setattr(compression, "MIN_WEIGHT_COUNT", 1_000)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
@pytest.mark.parametrize("value_count", [1, BLOCK_SIZE, 300 * BLOCK_SIZE + 7])
def test_values_decode_to_nearest_level_of_their_block(quantizer, value_count):
    values = np.random.default_rng(0).standard_t(3, value_count).astype(np.float32)
    values[BLOCK_SIZE : 2 * BLOCK_SIZE] = 0
    errors = values.copy()
    decoded = decode_arrays(quantizer.extract_quantized("x", errors))["x"][:value_count]
    for start in range(0, value_count, BLOCK_SIZE):
        block = values[start : start + BLOCK_SIZE]
        levels = np.linspace(-1, 1, quantizer.level_count) * abs(block).max()
        expected = levels[abs(block[:, None] - levels).argmin(1)]
        np.testing.assert_allclose(decoded[start : start + BLOCK_SIZE], expected, 1e-5, 1e-5)
    np.testing.assert_allclose(decoded + errors, values, 1e-5, 1e-5)


def test_encoding_of_another_length_raises_invalid_error():
    with pytest.raises(InvalidError, match="do not encode 500 values"):
        add_decoded(np.zeros(500, np.float32), FIVE_LEVELS.create_zeros("x", 100), "x")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_update_is_rejected_by_the_coordinator(value):
    update = np.full(1_092, value, np.float32)
    encoded = FIFTEEN_LEVELS.extract_quantized("weights", update)
    plan = train_study(model=MODEL).plans[0]
    with pytest.raises(InvalidError, match="NaN or infinity"):
        plan.validate_replies(Replies(("a",), {key: array[None] for key, array in encoded.items()}))


def test_rounding_errors_do_not_accumulate(monkeypatch):
    encode_reply, exact_updates = compression.Compression.encode_reply, []

    def record_and_encode(self, context, fields, reply):
        exact_updates.extend(reply["weights"][:1].copy() if "weights" in reply else [])
        return encode_reply(self, context, fields, reply)

    monkeypatch.setattr(compression.Compression, "encode_reply", record_and_encode)
    result = train_study(model=MODEL, options={"rounds": 40})
    sent_updates = [
        decode_arrays({key: array[0] for key, array in block.arrays.items()})["weights"]
        for (block,) in result.replies
    ]
    errors = np.array(sent_updates)[:, : len(result.weights)] - exact_updates
    # Independent errors would have a sum as long as the norm of all of them.
    assert np.linalg.norm(errors.sum(0)) < 0.15 * np.linalg.norm(errors)


@pytest.mark.parametrize(
    ("learner", "tables", "max_bits"),
    [
        ("site-em", {"options": {"rounds": 40}}, 2),
        ("dividemix", {}, 4.6),
        ("fedavg", {"privacy": {"epsilon": 8}, "options": {"rounds": 10}}, 4.6),
    ],
)
def test_compressed_training_is_smaller_and_as_accurate(learner, tables, max_bits):
    compressed = train_study(learner, model=MODEL, **tables)
    exact = train_study(learner, compression=False, model=MODEL, **tables)
    (compressed_block,), (exact_block,) = compressed.replies[0], exact.replies[0]
    names = exact_block.arrays.keys() - compressed_block.arrays.keys()
    assert names
    for name in names:
        byte_count = sum(
            compressed_block.arrays[name + key].nbytes for key in (".codes", ".scales")
        )
        assert 8 * byte_count / exact_block.arrays[name].size < max_bits
        # The first round has the same task, so the same noise is there before the rounding.
        decoded = decode_arrays({key: array[0] for key, array in compressed_block.arrays.items()})
        update = exact_block.arrays[name][0]
        assert np.corrcoef(decoded[name][: len(update)], update)[0, 1] > 0.6
    assert compressed.accuracy > exact.accuracy - 0.02


def test_decoding_on_each_access_gives_the_same_model(monkeypatch):
    monkeypatch.setattr(dense, "BLOCK_VALUE_COUNT", 2_500)  # Blocks of two sites and of one.
    expected = train_study(model=MODEL).weights
    monkeypatch.setattr(compression, "_MAX_DECODED_BYTES", 0)
    np.testing.assert_array_equal(train_study(model=MODEL).weights, expected)


def test_small_model_is_sent_exactly():
    plan = train_study(model={"hidden": [8]}).plans[1]
    assert (plan.weights_delta, list(plan.fields)) == (None, ["weights"])

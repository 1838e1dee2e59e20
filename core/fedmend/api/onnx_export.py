"""A model as one ONNX graph, from raw columns or pixels to probabilities and a prediction."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fedmend.data.images import backbone
from fedmend.errors import InvalidError, NotFoundError
from fedmend.evaluation.decision import get_rules
from fedmend.models.encoders.loading import load_encoder
from fedmend.models.export import ExportedModel
from fedmend.models.scaling import MAX_SCALED_VALUE
from fedmend.study.data_spec import DataSpec
lazy from fedmend.api.onnx_tables import (
    MATCHES,
    TableEncoder,
    add_category_input,
    create_table_inputs,
    list_columns,
)

try:
    import onnx
    import onnxscript  # noqa: F401  # torch.onnx.export needs it.
except ImportError:
    raise NotFoundError("an .onnx file needs: pip install 'fedmend[onnx]'") from None

CARD_KEY = "fedmend_card"
"""The key of the graph's metadata that holds the card."""
_OPSET_VERSION = 20
"""Equal takes strings from version 19."""
_OUTPUT_NAMES = ("probabilities", "prediction")


def serialize_onnx(model: ExportedModel, card: dict[str, Any]) -> bytes:
    """Return `model` as the contents of an .onnx file, and describe its inputs in `card`."""
    data = model.spec.data
    image_encoder = _ImageEncoder(data) if _has_image_encoder(data) else None
    examples = _create_example_inputs(data, image_encoder)
    row_count = torch.export.Dim("rows")
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                _Predictor(model, image_encoder).cpu().eval(),
                kwargs={"inputs": examples},
                input_names=list(examples),
                output_names=_OUTPUT_NAMES,
                dynamic_shapes={"inputs": {name: {0: row_count} for name in examples}},
                opset_version=_OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InvalidError(f"torch cannot convert this model to ONNX: {cause}") from error
    assert program
    proto = program.model_proto
    if data.categories:
        add_category_input(proto.graph, data)
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths.
    card["inputs"] = _describe_inputs(data, examples)
    onnx.helper.set_model_props(proto, {CARD_KEY: json.dumps(card)})
    return bytes(proto.SerializeToString())


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide torch's internal deprecations, and its notes that torchvision is not installed."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)


def _has_image_encoder(data: DataSpec) -> bool:
    return data.kind == "images" and bool(data.backbone or data.encoder)


def _create_example_inputs(
    data: DataSpec, image_encoder: _ImageEncoder | None
) -> dict[str, Tensor]:
    """Return the inputs of `_Predictor`, with two rows: torch would take one for a constant."""
    if data.kind != "table":
        shape = image_encoder.input_shape if image_encoder else data.input_shape
        return {"features": torch.zeros(2, *shape)}
    return create_table_inputs(data, 2)


def _describe_inputs(data: DataSpec, examples: dict[str, Tensor]) -> dict[str, Any]:
    inputs: dict[str, Any] = {
        name: {"type": "float32", "shape": ["rows", *example.shape[1:]]}
        for name, example in examples.items()
        if name != MATCHES
    }
    if columns := list_columns(data, are_categorical=False):
        inputs["features"]["columns"] = columns
    if columns := list_columns(data, are_categorical=True):
        inputs["categories"] = {
            "type": "string",
            "shape": ["rows", len(columns)],
            "columns": columns,
        }
    return inputs


class _Predictor(nn.Module):
    """The steps of `ExportedModel.predict_probabilities` and `predict_classes`, in torch."""

    def __init__(self, model: ExportedModel, image_encoder: _ImageEncoder | None) -> None:
        super().__init__()
        self.data, self.task = model.spec.data, model.spec.label_task
        self.network = model.network.build_module(model.arrays)
        self.clips_inputs = model.network.clips_inputs
        shape = (-1,) + (1,) * (len(self.data.input_shape) - 1)
        self.centre = nn.Buffer(torch.tensor(model.arrays["centre"]).reshape(shape))
        self.inverse_spread = nn.Buffer(1 / torch.tensor(model.arrays["spread"]).reshape(shape))
        self.encoder = TableEncoder(self.data) if self.data.kind == "table" else image_encoder
        self.rules = [rule for rule in get_rules(self.task, model.arrays) if rule]
        thresholds = [rule.threshold for rule in self.rules]
        self.thresholds = nn.Buffer(torch.tensor(thresholds, dtype=torch.float64))

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        samples = self.encoder(inputs) if self.encoder else inputs["features"]
        scaled = (samples - self.centre) * self.inverse_spread
        scaled = torch.where(scaled.isnan(), 0, scaled)
        if self.clips_inputs:
            scaled = scaled.clamp(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        probabilities, labels = self._apply_rules(self.network(scaled))
        if isinstance(self.encoder, TableEncoder) and self.data.categories:
            # A graph cannot raise an error, and an unknown category is not a missing value.
            is_invalid = self.encoder.find_invalid_rows(inputs)
            probabilities = probabilities.masked_fill(is_invalid[:, None], torch.nan)
            labels = labels.masked_fill(is_invalid[:, None] if labels.ndim > 1 else is_invalid, -1)
        return probabilities, labels

    def _apply_rules(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self.task.label_shape:
            probabilities = logits.sigmoid()
            return probabilities, (probabilities.double() >= self.thresholds).long()
        probabilities = logits.softmax(1)
        if not self.rules:
            return probabilities, probabilities.argmax(1)
        positive_class = self.rules[0].positive_class
        is_positive = probabilities[:, positive_class].double() >= self.thresholds
        return probabilities, torch.where(is_positive, positive_class, 1 - positive_class)


class _ImageEncoder(nn.Module):
    """A copy of a study's frozen backbone, or of its encoder without the processor."""

    def __init__(self, data: DataSpec) -> None:
        super().__init__()
        self.encoder: Any = load_encoder(data.encoder) if data.encoder else None
        self.module = deepcopy(self.encoder.module if self.encoder else backbone.load_network())
        self.input_shape = data.shape
        if self.encoder:
            self.input_shape = self.encoder.preprocess(Image.new("RGB", (256, 256))).shape

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        if self.encoder:
            return self.encoder.pool(self.module(pixel_values=inputs["features"]))
        return backbone.apply_network(self.module, inputs["features"])

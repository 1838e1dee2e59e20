"""The export format: one safetensors file, with the study's TOML in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedmend.arrays import Array, Arrays, Floats, Ints
from fedmend.errors import InvalidError
from fedmend.evaluation.decision import RULE_KEYS, DecisionRule, get_rules, predict_labels
from fedmend.models.architectures import build_network
from fedmend.models.encoders.store import EncoderStore
from fedmend.models.network import Network
from fedmend.study.spec import StudySpec
from fedmend.user_code import ModelSource

MODEL_FORMAT = "fedmend-model-1"


@dataclass(frozen=True)
class ExportedModel:
    """A trained model, with the study spec that defines its classes and inputs."""

    spec: StudySpec
    arrays: Arrays
    """The arrays named by `MODEL_KEYS`, the feature scaling's "centre" and "spread", and those of
    the decision rules, if any."""
    network: Network
    training: dict[str, Any] = field(default_factory=dict)
    """The result of `card.describe_training`, if the exporter knew it."""

    @property
    def decision_rule(self) -> DecisionRule | None:
        """The rule of a single label with two classes. Format version 1 stored none."""
        return None if self.spec.label_task.label_shape else DecisionRule.from_arrays(self.arrays)

    def predict_classes(self, probabilities: Floats) -> Ints:
        """Return the (rows, *label_shape) labels for `probabilities`, by threshold or argmax."""
        return predict_labels(self.spec.label_task, probabilities, self.arrays)

    def predict_probabilities(self, features: Array) -> Floats:
        """Return (rows, classes) probabilities for unscaled `features`, where NaN means missing.

        Raises `InvalidError` unless `features` has the shape (rows, *spec.data.input_shape).
        """
        if features.shape[1:] != (input_shape := self.spec.data.input_shape):
            raise InvalidError(
                f"samples are {list(features.shape[1:])}; the model takes {list(input_shape)}"
            )
        network, row_indices = self.network, np.arange(len(features))
        inputs = network.prepare_inputs(features, self.arrays)
        log_probabilities = network.predict_log_probabilities(self.arrays, inputs, row_indices)
        return network.label_task.select_outputs(np.exp(log_probabilities))

    def to_bytes(self) -> bytes:
        """Serialize the model as the contents of a safetensors file."""
        metadata = {"format": MODEL_FORMAT, "study": self.spec.to_toml()}
        if self.training:
            metadata["training"] = json.dumps(self.training)
        return safetensors.numpy.save(self.arrays, metadata)

    @classmethod
    def load(
        cls,
        path: Path,
        models: Mapping[str, ModelSource] = {},
        encoders: EncoderStore | None = None,
    ) -> Self:
        """Load the file at `path`, finding a custom model's code or pretrained weights in `models`.

        Raises `InvalidError` if the file is unreadable, has another format, or holds arrays whose
        shapes do not match its study's model.
        """
        try:
            metadata = _read_metadata(path)
            if metadata.get("format") != MODEL_FORMAT:
                raise InvalidError(f"{path}: not a model that this release of fedmend exports")
            arrays = safetensors.numpy.load_file(path)
            training = dict(json.loads(metadata.get("training", "{}")))
        except (OSError, SafetensorError, TypeError, ValueError) as error:
            raise InvalidError(f"{path}: cannot be read as an exported model: {error}") from None
        spec = StudySpec.from_definition(metadata.get("study", ""), str(path))
        model = cls(spec, arrays, build_network(spec, models, encoders), training)
        model._validate_arrays(path)
        return model

    def _validate_arrays(self, path: Path) -> None:
        task = self.spec.label_task
        expected_shapes = {key: a.shape for key, a in self.network.initialize_model(0).items()}
        expected_shapes |= dict.fromkeys(("centre", "spread"), self.spec.data.input_shape[:1])
        if task.label_shape or (task.class_count == 2 and "threshold" in self.arrays):
            expected_shapes |= dict.fromkeys(RULE_KEYS, task.label_shape or (1,))
        if {key: values.shape for key, values in self.arrays.items()} != expected_shapes:
            raise InvalidError(f"{path}: its arrays do not fit the model that its study describes")
        for rule in filter(None, get_rules(task, self.arrays)):
            if not (rule.positive_class in (0, 1) and 0 <= rule.threshold <= 1):
                raise InvalidError(
                    f"{path}: {rule} needs a class of 0 or 1 and a threshold of 0 to 1"
                )


def is_model_file(path: Path) -> bool:
    """Return whether `path` is an exported model. Only its header is read."""
    try:
        return _read_metadata(path).get("format") == MODEL_FORMAT
    except OSError, SafetensorError:
        return False


def _read_metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "numpy") as file:
        return file.metadata() or {}

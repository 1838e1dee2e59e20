"""The model card: what a program without fedmend must know to apply and to judge a model.

docs/python.md lists its keys. They are a stored format.
"""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fedmend.evaluation.decision import get_rules
from fedmend.models.export import ExportedModel
from fedmend.models.scaling import MAX_SCALED_VALUE
from fedmend.study.data_spec import DataSpec
from fedmend.study.metrics import Metrics
from fedmend.study.spec import PrivacySpec, StudySpec

CARD_FORMAT = "fedmend-card-1"


def describe_training(
    spec: StudySpec, metrics: Metrics | None, privacy_note: str | None = None
) -> dict[str, Any]:
    """Return the `ExportedModel.training` of a model whose evaluation gave `metrics`.

    It names no site. `privacy_note` states why the guarantee is not simply that of `spec`.
    """
    return {"metrics": metrics and _describe_metrics(spec, metrics), "privacy_note": privacy_note}


def build_card(model: ExportedModel) -> dict[str, Any]:
    """Return the card of `model`, as JSON values."""
    spec, task = model.spec, model.spec.label_task
    positive_class, threshold = None, None
    if task.label_shape:
        threshold = model.arrays["threshold"].tolist()
    elif rule := get_rules(task, model.arrays)[0]:
        positive_class, threshold = spec.classes[rule.positive_class], rule.threshold
    return {
        "format": CARD_FORMAT,
        "fedmend_version": version("fedmend"),
        "study": spec.name,
        "task": spec.task,
        "classes": list(spec.classes),
        "positive_class": positive_class,
        "threshold": threshold,
        "metrics": model.training.get("metrics"),
        "privacy": _describe_privacy(spec.privacy) | {"note": model.training.get("privacy_note")},
        "learner": spec.learner,
        "model": spec.model.model_dump(mode="json", exclude_none=True),
        "samples": _describe_samples(spec.data),
        "scaling": _describe_scaling(model),
        "activation": "sigmoid" if task.label_shape else "softmax",
    }


def list_missing_codes(data: DataSpec, column: str) -> list[float]:
    """Return the numbers that mean "unknown" in the numeric `column` of a table."""
    markers = [*data.missing, *(data.missing_by_column or {}).get(column, ())]
    return [float(text) for text in markers if re.fullmatch(r"-?\d+(\.\d+)?", text.strip())]


def _describe_metrics(spec: StudySpec, metrics: Metrics) -> dict[str, Any]:
    is_noisy = spec.privacy.adds_noise and not metrics.trusted
    return {
        "source": "test set" if metrics.trusted else "held-out rows",
        "has_privacy_noise": is_noisy,
        "review_stages": metrics.stage,
        **_describe_measures(metrics, spec.classes),
        "labels": {name: _describe_measures(part, ()) for name, part in metrics.labels.items()},
    }


def _describe_measures(metrics: Metrics, classes: Sequence[str]) -> dict[str, Any]:
    # Format version 1 stored only these two values, with no interval.
    values = {"accuracy": metrics.accuracy, "balanced_accuracy": metrics.balanced_accuracy}
    measures = {name: {"value": value} for name, value in values.items() if value is not None}
    return {
        "rows": metrics.rows,
        "measures": measures | {name: value._asdict() for name, value in metrics.measures.items()},
        "recall": dict(zip(classes, metrics.recall, strict=False)),
    }


def _describe_privacy(privacy: PrivacySpec) -> dict[str, Any]:
    return {
        "differential_privacy": privacy.adds_noise,
        "epsilon": privacy.epsilon if privacy.adds_noise else None,
        "delta": privacy.delta if privacy.adds_noise else None,
        "secure_aggregation": privacy.secure_aggregation,
    }


def _describe_samples(data: DataSpec) -> dict[str, Any]:
    keys = {"kind", "text", "window", "backbone", "encoder", "plane", "slices", "pooling"}
    description = data.model_dump(mode="json", include=keys, exclude_none=True)
    description["shape"] = list(data.input_shape)
    if data.backbone:
        description["image_shape"] = list(data.shape)
    if data.kind == "table":
        description["columns"] = [
            {"name": name, "categories": list(data.categories[name])}
            if name in data.categories
            else {"name": name, "missing_codes": list_missing_codes(data, name)}
            for name in data.features
        ]
    return description


def _describe_scaling(model: ExportedModel) -> str:
    if not model.network.clips_inputs:
        return "nan_to_num(x)"
    limit = f"{MAX_SCALED_VALUE:g}"
    return f"clip(nan_to_num((x - centre) / spread), -{limit}, {limit}), along axis 1"

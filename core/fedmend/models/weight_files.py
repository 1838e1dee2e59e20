"""Files of pretrained weights, which a study names by digest and each machine holds locally."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedmend.arrays import Arrays
from fedmend.errors import InvalidError
from fedmend.models.fine_tuning import get_layer_name
from fedmend.study.spec import StudySpec
from fedmend.user_code import ModelSource
lazy from fedmend.models.export import ExportedModel

_SCALING_KEYS = ("centre", "spread")


def load_weights_file(
    module: nn.Module, spec: StudySpec, sources: Mapping[str, ModelSource]
) -> tuple[list[str], Arrays | None]:
    """Load the file of `sources` that has the digest `spec.model.weights` into `module`.

    Return the names of the parameters that the file lacks, and its feature scaling, if it has one.
    Raises InvalidError if there is no such file, or if its tensors do not fit.
    """
    path = _find_file(spec.model.weights or "", sources)
    try:
        tensors = _read_tensors(path, spec, sources)
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise InvalidError(f"{name!r} holds NaN or infinity")
        scaling = _pop_scaling(tensors, spec.data.input_shape)
        return _copy_tensors(tensors, module), scaling
    except (InvalidError, OSError, SafetensorError) as error:
        raise InvalidError(f"model.weights: {path}: {error}") from None


def _find_file(digest: str, sources: Mapping[str, ModelSource]) -> Path:
    findings = []
    for path in (source for source in sources.values() if isinstance(source, Path)):
        try:
            with path.open("rb") as file:
                actual_digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            findings.append(f"{path}: {error.strerror}")
            continue
        if actual_digest == digest:
            return path
        findings.append(f"{path} has the digest {actual_digest}")
    hint = "name it under [models] in site.toml, or with --model NAME=FILE.safetensors"
    raise InvalidError(
        f"model.weights: no file on this machine has the digest {digest}; "
        + "; ".join([*findings, hint])
    )


def _read_tensors(
    path: Path, spec: StudySpec, sources: Mapping[str, ModelSource]
) -> dict[str, Tensor]:
    """Return the named tensors of a `state_dict`, or of a model that a study exported."""
    with safe_open(path, "pt") as file:
        is_export = "study" in (file.metadata() or {}) and "counters" in file.offset_keys()
    if not is_export:
        return safetensors.torch.load_file(path)
    model = ExportedModel.load(path, sources)
    check_same_task(model.spec, spec)
    scaling_keys = _SCALING_KEYS if model.network.clips_inputs else ()
    scaling = {key: torch.tensor(model.arrays[key]) for key in scaling_keys}
    return model.network.build_module(model.arrays).state_dict() | scaling


def check_same_task(model_spec: StudySpec, spec: StudySpec) -> None:
    """Raise InvalidError unless a model of `model_spec` has the inputs and outputs of `spec`."""
    for key, actual, expected in (
        ("classes", model_spec.classes, spec.classes),
        ("labels of shape", model_spec.label_task.label_shape, spec.label_task.label_shape),
        ("data.features", model_spec.data.features, spec.data.features),
        ("data.categories", model_spec.data.categories, spec.data.categories),
    ):
        if actual != expected:
            raise InvalidError(f"the model has {key} {actual}, but the study {expected}")


def _pop_scaling(tensors: dict[str, Tensor], input_shape: tuple[int, ...]) -> Arrays | None:
    if not tensors.keys() >= {*_SCALING_KEYS}:
        return None
    scaling = {key: tensors.pop(key).float().flatten().numpy() for key in _SCALING_KEYS}
    for key, values in scaling.items():
        if values.shape != input_shape[:1]:
            raise InvalidError(
                f"{key!r} has {len(values)} values, but a sample has {input_shape[0]} features"
            )
    if np.any(scaling["spread"] <= 0):
        raise InvalidError(f"'spread' must be positive, got {scaling['spread'].min():g}")
    return scaling


def _copy_tensors(tensors: Mapping[str, Tensor], module: nn.Module) -> list[str]:
    """Copy `tensors` into `module`, and return the parameters of the last layers that they omit."""
    targets = module.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        if name not in targets:
            raise InvalidError(
                f"the model has no tensor {name!r}; its {len(targets)} tensors begin with "
                f"{', '.join([*targets][:4])}"
            )
        if tensor.shape != targets[name].shape:
            raise InvalidError(
                f"{name!r} has shape {list(tensor.shape)}, but the model needs "
                f"{list(targets[name].shape)}. To train new last layers, omit them from the file"
            )
        targets[name].detach().copy_(tensor)
    loaded_ids = {id(targets[name]) for name in tensors}  # Tied weights have several names.
    loaded_layers = {get_layer_name(name) for name in tensors}
    names = [name for name, tensor in targets.items() if tensor.is_floating_point()]
    missing_names = [name for name in names if id(targets[name]) not in loaded_ids]
    for index, name in enumerate(missing_names, len(names) - len(missing_names)):
        if not index or name != names[index] or get_layer_name(name) in loaded_layers:
            raise InvalidError(f"lacks {name!r}; only whole layers at the end may be omitted")
    return [name for name, tensor in module.named_parameters() if id(tensor) not in loaded_ids]

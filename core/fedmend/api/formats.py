"""The file formats in which a model is saved, and the guard against replacing other files."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

lazy import torch
lazy from torch import Tensor

from fedmend.errors import InvalidError
from fedmend.files import check_output_file, write_atomically
from fedmend.models.card import CARD_FORMAT, build_card
from fedmend.models.export import ExportedModel, is_model_file
lazy from fedmend.api.onnx_export import serialize_onnx

NATIVE_SUFFIX = ".safetensors"
_SCALING_KEYS = ("centre", "spread")


def build_state_dict(model: ExportedModel) -> dict[str, Tensor]:
    """Return copies, on the CPU, of the network's named tensors and of any scaling."""
    tensors = model.network.build_module(model.arrays).state_dict()
    scaling_keys = _SCALING_KEYS if model.network.clips_inputs else ()
    if shared_keys := tensors.keys() & scaling_keys:
        raise InvalidError(f"the scaling needs the name of the model's tensor {min(shared_keys)!r}")
    scaling = {key: torch.tensor(model.arrays[key]) for key in scaling_keys}
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in (tensors | scaling).items()
    }


def _serialize_state_dict(model: ExportedModel, card: dict[str, Any]) -> bytes:
    card["architecture"] = str(model.network.build_module(model.arrays)).splitlines()
    torch.save(build_state_dict(model), buffer := io.BytesIO())
    return buffer.getvalue()


def _serialize_onnx(model: ExportedModel, card: dict[str, Any]) -> bytes:
    return serialize_onnx(model, card)  # The call imports onnx, which is optional.


_PORTABLE_SERIALIZERS = {
    ".onnx": _serialize_onnx,
    ".pt": _serialize_state_dict,
    ".pth": _serialize_state_dict,
}
"""By suffix. Each takes the model and its card, to which it adds the format's own keys."""


def is_portable_path(path: Path) -> bool:
    """Return whether the suffix of `path` names a format that needs no fedmend to read."""
    return path.suffix.lower() in _PORTABLE_SERIALIZERS


def check_model_path(path: Path) -> None:
    """Raise unless `save_model` would create its files, or replace earlier exports."""
    if is_portable_path(path):
        check_output_file(path, "an export with its model card", _matches_card)
        check_output_file(_get_card_path(path), "a model card", _is_card_file)
    elif path.suffix.lower() == NATIVE_SUFFIX:
        check_output_file(path, "an exported model", is_model_file)
    else:
        raise InvalidError(f"{path}: the name must end in {NATIVE_SUFFIX}, .pt or .onnx")


def save_model(model: ExportedModel, path: Path) -> list[Path]:
    """Write `model` to `path`, with its card if the format is portable. Return the files."""
    check_model_path(path)
    if is_portable_path(path):
        card = build_card(model)
        contents = {path: _PORTABLE_SERIALIZERS[path.suffix.lower()](model, card)}
        card["sha256"] = hashlib.sha256(contents[path]).hexdigest()
        contents[_get_card_path(path)] = json.dumps(card, indent=2).encode() + b"\n"
    else:
        contents = {path: model.to_bytes()}
    for output_path, content in contents.items():
        with write_atomically(output_path) as file:
            file.write(content)
    return list(contents)


def _get_card_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _is_card_file(path: Path) -> bool:
    return bool(json.loads(path.read_bytes())["format"] == CARD_FORMAT)


def _matches_card(path: Path) -> bool:
    expected_digest = json.loads(_get_card_path(path).read_bytes())["sha256"]
    with path.open("rb") as file:
        return bool(hashlib.file_digest(file, "sha256").hexdigest() == expected_digest)

"""Applies exports with only their cards, as a program without fedmend would.

The arguments are pairs of an export and its samples. It prints the results by file name.
"""

import json
import re
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import torch
from onnx.reference import ReferenceEvaluator
from PIL import Image


def read_images(directory):
    images = [np.asarray(Image.open(path)) for path in sorted(directory.iterdir())]
    return np.float32(images).transpose(0, 3, 1, 2) / 255


def read_table(path):
    return pd.read_csv(path, dtype=str, na_values="?")


def run_onnx(path, source):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    card = json.loads(next(p.value for p in model.metadata_props if p.key == "fedmend_card"))
    inputs = {}
    for name, description in card["inputs"].items():
        if source.is_dir():
            inputs[name] = read_images(source)
        elif description["type"] == "string":
            inputs[name] = read_table(source)[description["columns"]].fillna("").to_numpy(object)
        else:
            inputs[name] = read_table(source)[description["columns"]].to_numpy(np.float32)
    return card, *ReferenceEvaluator(model).run(["probabilities", "prediction"], inputs)


def encode_column(cells, column):
    if "categories" not in column:
        numbers = cells.to_numpy(np.float32)
        return np.where(np.isin(numbers, column["missing_codes"]), np.nan, numbers)
    one_hot = cells.str.removesuffix(".0").to_numpy(object)[:, None] == column["categories"]
    return np.where(one_hot.any(1, keepdims=True), one_hot, np.nan)


def run_state_dict(path, source):
    card, tensors = json.loads(Path(f"{path}.json").read_text()), torch.load(path)
    if source.is_dir():
        samples = read_images(source)
    else:
        table, columns = read_table(source), card["samples"]["columns"]
        samples = np.column_stack([encode_column(table[c["name"]], c) for c in columns])
    shape = (-1,) + (1,) * (samples.ndim - 2)
    centre, spread = (tensors.pop(key).reshape(shape) for key in ("centre", "spread"))
    inputs = ((torch.tensor(samples).float() - centre) / spread).nan_to_num().clamp(-10, 10)
    layers = re.findall(r"\((\w+)\): (.+)", "\n".join(card["architecture"]))
    network = torch.nn.Sequential(
        OrderedDict((name, eval(code, dict(vars(torch.nn)))) for name, code in layers)
    )
    network.load_state_dict(tensors)
    logits = network.eval()(inputs).detach()
    if card["activation"] == "sigmoid":
        return card, logits.sigmoid().numpy(), logits.sigmoid().numpy() >= card["threshold"]
    probabilities = logits.softmax(1).numpy()
    if card["threshold"] is None:
        return card, probabilities, probabilities.argmax(1)
    index = card["classes"].index(card["positive_class"])
    is_positive = probabilities[:, index] >= card["threshold"]
    return card, probabilities, np.where(is_positive, index, 1 - index)


def apply_export(path, source):
    card, probabilities, labels = (run_onnx if path.suffix == ".onnx" else run_state_dict)(
        path, source
    )
    classes = np.array(card["classes"])
    predictions = [classes[label == 1 if label.ndim else label].tolist() for label in labels]
    return {"probabilities": probabilities.tolist(), "predictions": predictions}


if __name__ == "__main__":
    paths = list(map(Path, sys.argv[1:]))
    pairs = zip(paths[::2], paths[1::2], strict=True)
    print(json.dumps({path.name: apply_export(path, source) for path, source in pairs}))
    assert not any(name.startswith("fedmend") for name in sys.modules)

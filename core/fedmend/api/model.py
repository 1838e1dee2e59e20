"""`load_model`, and the `Model` that it returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd
lazy from torch import Tensor

from fedmend.api import formats
from fedmend.api.arguments import get_column_names
from fedmend.api.samples import read_samples
from fedmend.arrays import Array, Floats
from fedmend.data import load_dataset
from fedmend.models.card import build_card
from fedmend.models.export import ExportedModel
from fedmend.user_code import ModelSource, load_model_source

type PathLike = str | os.PathLike[str]
type Samples = ArrayLike | PathLike

PREDICTION_COLUMNS = ("id", "prediction")
_DECIMAL_COUNT = 6


def load_model(
    path: PathLike,
    *,
    models: Mapping[str, ModelSource | str] = {},
    cache_directory: PathLike | None = None,
) -> Model:
    """Load the .safetensors file that `fedmend study export` or `Model.save` wrote.

    Args:
        path: The file.
        models: By name, a custom model's function or "FILE.py:FUNCTION", and the .safetensors file
            of pretrained weights.
        cache_directory: Keeps the encoded images and texts between calls.
    """
    sources = {
        name: source if callable(source) else load_model_source(Path(source))
        for name, source in models.items()
    }
    cache_path = None if cache_directory is None else Path(cache_directory)
    return Model(ExportedModel.load(Path(path), sources), cache_path)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained model with its preprocessing.

    Its methods take `samples` as a data frame, an array, or the path of anything that `fedmend
    predict` reads. Values are unscaled, with NaN where missing.
    """

    exported: ExportedModel
    cache_directory: Path | None = None

    def __repr__(self) -> str:
        spec = self.exported.spec
        return f"<Model of study {spec.name!r}: {spec.model.kind}, {len(spec.classes)} classes>"

    @property
    def classes_(self) -> Array:
        """The (classes,) names, in the order of the columns of `predict_proba`."""
        return np.array(self.exported.spec.classes)

    @property
    def card(self) -> dict[str, Any]:
        """The model card: classes, threshold, metrics, privacy and inputs."""
        return build_card(self.exported)

    def predict_proba(self, samples: Samples) -> Floats:
        """Return the (rows, classes) probabilities of `samples`."""
        return self.exported.predict_probabilities(self._read_samples(samples)[1])

    def predict(self, samples: Samples) -> Array:
        """Return (rows,) class names or, for a multi-label model, (rows, classes) of 0 and 1.

        With two classes or several labels, it applies the card's threshold, which is not 0.5.
        """
        labels = self.exported.predict_classes(self.predict_proba(samples))
        return labels if labels.ndim > 1 else self.classes_[labels]

    def predict_columns(self, samples: Samples) -> dict[str, list[Any]]:
        """Return the columns of `fedmend predict --out`: id, prediction, and each p(CLASS).

        A multi-label model's prediction is a list of the labels that reach their thresholds.
        """
        ids, features = self._read_samples(samples)
        probabilities = self.exported.predict_probabilities(features)
        labels, classes = self.exported.predict_classes(probabilities), self.classes_
        if labels.ndim > 1:
            predictions = [classes[row == 1].tolist() for row in labels]
        else:
            predictions = classes[labels].tolist()
        names = [*PREDICTION_COLUMNS, *(f"p({name})" for name in classes)]
        rounded = probabilities.astype(float).round(_DECIMAL_COUNT).T.tolist()
        return dict(zip(names, [ids, predictions, *rounded], strict=True))

    def predict_frame(self, samples: Samples) -> pd.DataFrame:
        """Return `predict_columns` as a data frame, with the index of `samples` if it is one."""
        index = samples.index if isinstance(samples, pd.DataFrame) else None
        return pd.DataFrame(self.predict_columns(samples), index)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the network's named tensors, and the scaling's "centre" and "spread"."""
        return formats.build_state_dict(self.exported)

    def save(self, path: PathLike) -> list[Path]:
        """Write the model in the format that the suffix names: .safetensors, .pt or .onnx.

        The last two get a card, `path` + ".json". Return the files written. An existing file is
        replaced only if it is an export in the same format.
        """
        return formats.save_model(self.exported, Path(path))

    def _read_samples(self, samples: Any) -> tuple[list[Any], Floats]:
        """Return the ids and features of `samples`. Without an id column, ids count from 1."""
        spec = self.exported.spec
        if isinstance(samples, str | os.PathLike):
            dataset = load_dataset(
                spec, Path(samples), cache_directory=self.cache_directory, labelled=False
            )
            return dataset.ids, dataset.features
        features = read_samples(spec, samples, "samples", self.cache_directory)
        if spec.data.id in (get_column_names(samples) or ()):
            return np.asarray(samples[spec.data.id]).tolist(), features
        return list(range(1, len(features) + 1)), features

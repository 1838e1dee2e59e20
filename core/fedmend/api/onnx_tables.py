"""The part of an ONNX graph that turns a table's raw columns into a network's inputs.

Torch has no strings. It exports a graph whose input `MATCHES` marks which known spelling each
categorical cell has, and `add_category_input` then derives that input from the strings.
"""

from typing import NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedmend.data.names import DEFAULT_MISSING_MARKERS
from fedmend.models.card import list_missing_codes
from fedmend.study.data_spec import DataSpec

MATCHES = "category_matches"
_CAPITALIZED_MISSING_MARKERS = ("NA", "N/A", "NaN", "NULL")


class _Spelling(NamedTuple):
    text: str
    column_index: int
    """Among the categorical columns."""
    input_index: int
    """The category's index in the network's inputs, or -1 for a missing value."""


def list_columns(data: DataSpec, *, are_categorical: bool) -> list[str]:
    """Return the names of the categorical columns of `data`, or of the numeric ones."""
    return [name for name in data.features if (name in data.categories) == are_categorical]


def create_table_inputs(data: DataSpec, row_count: int) -> dict[str, Tensor]:
    """Return example inputs of `TableEncoder`, omitting those that have no column."""
    examples = {
        "features": torch.zeros(row_count, len(data.features) - len(data.categories)),
        MATCHES: torch.zeros(row_count, len(_list_spellings(data)), dtype=torch.bool),
        "text_features": torch.zeros(row_count, data.text_slice.stop - data.text_slice.start),
    }
    return {name: example for name, example in examples.items() if example.numel()}


class TableEncoder(nn.Module):
    """Joins a table's inputs in the network's order, with NaN for each missing value."""

    def __init__(self, data: DataSpec) -> None:
        super().__init__()
        numeric = list_columns(data, are_categorical=False)
        codes = [list_missing_codes(data, name) for name in numeric]
        code_count = max(map(len, codes), default=0)
        padded_codes = [row + [np.nan] * (code_count - len(row)) for row in codes]
        self.missing_codes = nn.Buffer(torch.tensor(padded_codes).reshape(len(codes), code_count).T)

        categorical = list_columns(data, are_categorical=True)
        self.category_column_count = len(categorical)
        slices = [*(data.feature_slices[name] for name in numeric + categorical), data.text_slice]
        positions = torch.cat([torch.arange(part.start, part.stop) for part in slices])
        self.order = nn.Buffer(positions.argsort())

        # Both matrices are (spellings, one-hot inputs).
        spellings = torch.tensor([spelling[1:] for spelling in _list_spellings(data)]).reshape(
            -1, 2
        )
        one_hot_positions = positions[len(numeric) : data.text_slice.start]
        widths = [len(data.categories[name]) for name in categorical]
        one_hot_columns = torch.from_numpy(np.repeat(np.arange(len(widths)), widths))
        self.names_category = nn.Buffer((spellings[:, 1:] == one_hot_positions).float())
        is_missing = (spellings[:, :1] == one_hot_columns) & (spellings[:, 1:] < 0)
        self.means_missing = nn.Buffer(is_missing.float())

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        parts = dict(inputs)
        for codes in self.missing_codes:
            parts["features"] = parts["features"].masked_fill(parts["features"] == codes, np.nan)
        if MATCHES in parts:
            matches = parts[MATCHES].float()
            one_hot = matches @ self.names_category
            parts[MATCHES] = one_hot.masked_fill(matches @ self.means_missing > 0, np.nan)
        return torch.cat(list(parts.values()), 1).index_select(1, self.order)

    def find_invalid_rows(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the (rows,) mask of rows that have an unknown category."""
        return inputs[MATCHES].long().sum(1) < self.category_column_count


def add_category_input(graph: onnx.GraphProto, data: DataSpec) -> None:
    """Replace the input `MATCHES` with "categories", a string for each categorical column."""
    texts, column_indices, _ = zip(*_list_spellings(data), strict=True)
    constants = {"spelling_columns": np.array(column_indices), "spellings": np.array(texts, object)}
    for name, values in constants.items():
        graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    gather = onnx.helper.make_node("Gather", ["categories", "spelling_columns"], ["cells"], axis=1)
    graph.node.insert(0, gather)
    graph.node.insert(1, onnx.helper.make_node("Equal", ["cells", "spellings"], [MATCHES]))
    strings = onnx.helper.make_tensor_value_info(
        "categories", onnx.TensorProto.STRING, ["rows", len(data.categories)]
    )
    next(value for value in graph.input if value.name == MATCHES).CopyFrom(strings)


def _list_spellings(data: DataSpec) -> list[_Spelling]:
    spellings = []
    for column_index, name in enumerate(list_columns(data, are_categorical=True)):
        markers = [*data.missing, *(data.missing_by_column or {}).get(name, ())]
        markers += [*DEFAULT_MISSING_MARKERS, *_CAPITALIZED_MISSING_MARKERS]
        indices = dict.fromkeys(markers, -1)
        start = data.feature_slices[name].start
        indices |= {text: index for index, text in enumerate(data.categories[name], start)}
        # pandas writes 1 as "1.0" in a column that has a missing value.
        decimals = {f"{text}.0": i for text, i in indices.items() if text.lstrip("-").isdecimal()}
        spellings += [_Spelling(text, column_index, i) for text, i in (decimals | indices).items()]
    return spellings

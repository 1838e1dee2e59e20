"""The commands that take an exported model: `fedmend predict` and `fedmend convert`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmend.errors import InvalidError
from fedmend.files import check_output_file
from fedmend.terminal import JsonFlag, escape_control_characters, print_json, print_table
from fedmend.user_code import parse_model_options
lazy from fedmend.api.formats import check_model_path
lazy from fedmend.api.model import PREDICTION_COLUMNS, load_model
lazy from fedmend.data import sheets
lazy from fedmend.data.sheets.grid import ColumnSpec

ModelArgument = Annotated[
    Path, typer.Argument(metavar="model", help="The .safetensors file that a study exported.")
]
ModelSourceOption = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="NAME=FILE.py:FUNCTION",
        help="A custom model's code, or NAME=FILE.safetensors for pretrained weights. Repeatable.",
    ),
]

type Columns = dict[str, list[Any]]
"""The result of `Model.predict_columns`."""


def predict(
    model_file: ModelArgument,
    data_path: Annotated[
        Path,
        typer.Argument(
            metavar="data",
            help="A table, an .npz file, an image or volume, or a directory or manifest of them.",
        ),
    ],
    output_file: Annotated[
        Path | None,
        typer.Option("--out", help="Write every class's probability to a .csv, .tsv or .xlsx."),
    ] = None,
    model_options: ModelSourceOption = None,
    cache_directory: Annotated[
        Path | None,
        typer.Option("--cache", help="A directory in which to keep encoded samples between runs."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Apply an exported model, with its classes and preprocessing, to new samples."""
    if output_file:  # Validate first, since loading a directory of images can take hours.
        _check_predictions_path(output_file, [model_file, data_path])
    sources = parse_model_options(model_options or [])
    model = load_model(model_file, models=sources, cache_directory=cache_directory)
    columns, card = model.predict_columns(data_path), model.card
    if card["positive_class"] and not as_json:
        name = escape_control_characters(card["positive_class"])
        print(
            f"The prediction is {name} where p({name}) >= {card['threshold']:.4g}.", file=sys.stderr
        )
    if output_file:
        sheets.write_sheet(output_file, list(columns), _iterate_text_rows(columns))
    if as_json:
        _print_predictions_json(columns, card)
    elif output_file:
        print(f"Wrote {len(columns['id']):,} predictions to {output_file}")
    else:
        _print_predictions_table(columns, card)


def convert_model(
    model_file: ModelArgument,
    output_file: Annotated[Path, typer.Argument(metavar="OUT", help="A .onnx or .pt file.")],
    model_options: ModelSourceOption = None,
) -> None:
    """Save an exported model as ONNX or as a PyTorch state_dict, with its model card."""
    check_model_path(output_file)
    model = load_model(model_file, models=parse_model_options(model_options or []))
    print(f"Wrote {' and '.join(map(str, model.save(output_file)))}.")


def _iterate_text_rows(columns: Columns) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `columns`, with a list of predicted labels joined into one cell."""
    texts = ("; ".join(cell) if isinstance(cell, list) else cell for cell in columns["prediction"])
    return zip(*(columns | {"prediction": texts}).values(), strict=True)


def _print_predictions_json(columns: Columns, card: dict[str, Any]) -> None:
    predictions = [
        {
            "id": sample_id,
            "prediction": prediction,
            "probabilities": dict(zip(card["classes"], probabilities, strict=True)),
        }
        for sample_id, prediction, *probabilities in zip(*columns.values(), strict=True)
    ]
    summary = {key: card[key] for key in ("classes", "positive_class", "threshold")}
    print_json(summary | {"predictions": predictions})


def _print_predictions_table(columns: Columns, card: dict[str, Any]) -> None:
    """Print the positive class's probability, or else the highest, or none for several labels."""
    rows = _iterate_text_rows(columns)
    if name := card["positive_class"]:
        index = len(PREDICTION_COLUMNS) + card["classes"].index(name)
        heading = f"p({escape_control_characters(name)})"
        print_table(
            [*PREDICTION_COLUMNS, heading], ([*row[:2], f"{row[index]:.3f}"] for row in rows)
        )
    elif card["threshold"]:
        print_table(PREDICTION_COLUMNS, ([row[0], row[1] or "none"] for row in rows))
    else:
        cells = ([*row[:2], f"{max(row[2:]):.3f}"] for row in rows)
        print_table([*PREDICTION_COLUMNS, "probability"], cells)


def _check_predictions_path(output_file: Path, input_paths: list[Path]) -> None:
    sheets.check_output_path(output_file)
    if output_file.exists() and any(
        path.exists() and output_file.samefile(path) for path in input_paths
    ):
        raise InvalidError(f"{output_file} is an input; give --out another name")
    check_output_file(output_file, "a sheet of predictions", _is_predictions_sheet)


def _is_predictions_sheet(path: Path) -> bool:
    """Return whether `path` has the columns that `predict` writes, and none that a user added."""
    block = next(sheets.read_blocks(path, ColumnSpec(PREDICTION_COLUMNS, includes_unused=True)))
    other_names = block.columns.keys() - PREDICTION_COLUMNS
    return bool(other_names) and all(name.startswith("p(") for name in other_names)

"""Load the predictions that a site supplies to a study whose `model.kind` is "given"."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedmend.arrays import Array, Floats
from fedmend.data import load_dataset
from fedmend.data.dataset import Dataset
from fedmend.data.load_context import DataError, quote_text
from fedmend.data.mapping import SiteMapping
from fedmend.data.row_buffer import iterate_blocks
from fedmend.errors import InvalidError, NotFoundError
from fedmend.files import CORRUPT_ZIP_ERRORS
from fedmend.models.encoders.store import EncoderStore
from fedmend.models.probabilities import check_probabilities
from fedmend.study.data_spec import DataSpec
from fedmend.study.spec import StudySpec
from fedmend.user_code import ModelSource, get_script_path, load_function
lazy from fedmend.models.export import ExportedModel
lazy from fedmend.models.weight_files import check_same_task

ARRAY_NAME = "probabilities"
"""The name of the predictions in a .npz file, and among an ONNX model's outputs."""


def load_predictions(
    spec: StudySpec,
    dataset: Dataset,
    data_source: Path,
    source: Path | None = None,
    *,
    mapping: SiteMapping | None = None,
    models: Mapping[str, ModelSource] = {},
    encoders: EncoderStore | None = None,
) -> Floats:
    """Return the (rows, classes) probabilities of the samples of `dataset`.

    Args:
        spec: The study, which names the classes and their columns.
        dataset: The samples that were loaded from `data_source`.
        data_source: Holds the probabilities too, if `source` is None.
        source: A table with sample ids, a .onnx or .safetensors model, or `FILE.py:FUNCTION`.
        mapping: The site's own column names and decimal mark.
        models: The code and weights that a .safetensors model may refer to.
        encoders: Where its encoder may come from.

    Raises:
        DataError: Names the source, and the first problem with its predictions.
    """
    mapping = mapping or SiteMapping()
    try:
        if source is None:
            values = _read_own_rows(spec, dataset, data_source, mapping)
        elif get_script_path(source):
            features = dataset.features.view()
            features.flags.writeable = False
            values = load_function(source)(features, [*dataset.ids])
        elif source.suffix.lower() == ".onnx":
            values = _run_onnx_model(source, dataset.features)
        elif source.suffix.lower() == ".safetensors":
            model = ExportedModel.load(source, models, encoders)
            check_same_task(model.spec, spec)
            values = model.predict_probabilities(dataset.features)
        else:
            values = _read_rows_by_id(spec, dataset, source, mapping)
        return check_probabilities(
            values,
            spec.label_task,
            len(dataset),
            lambda row_index: f"sample {quote_text(dataset.ids[row_index])}",
        )
    except DataError:
        raise
    except InvalidError as error:
        raise DataError(source or data_source, [str(error)]) from None


def _read_own_rows(spec: StudySpec, dataset: Dataset, source: Path, mapping: SiteMapping) -> Array:
    """Read the probabilities from the rows of `source` that the samples came from."""
    if dataset.source_rows is None:
        raise InvalidError(
            "has no probability columns; name a table, a model or a function for the study "
            f"{spec.name!r} under [predictions] in site.toml"
        )
    if spec.data.kind == "arrays":
        return _read_array(source, int(dataset.source_rows.max()) + 1)[dataset.source_rows]
    table = _read_columns(spec, source, mapping, id_column=None)
    assert table.source_rows is not None
    # A row whose probabilities are all blank may be absent from `table`.
    row_count = max(table.source_rows.max(), dataset.source_rows.max()) + 1
    values = np.full((row_count, len(spec.classes)), np.nan, np.float32)
    values[table.source_rows] = table.features
    return values[dataset.source_rows]


def _read_array(path: Path, min_row_count: int) -> Array:
    try:
        with np.load(path) as archive:
            values: Array = archive[ARRAY_NAME]
    except (*CORRUPT_ZIP_ERRORS, KeyError, OSError, ValueError) as error:
        raise InvalidError(f"cannot read the array {ARRAY_NAME!r}: {error}") from None
    if values.ndim != 2 or len(values) < min_row_count:
        raise InvalidError(
            f"{ARRAY_NAME!r} has shape {list(values.shape)}; expected a row for each sample"
        )
    return values


def _read_rows_by_id(spec: StudySpec, dataset: Dataset, path: Path, mapping: SiteMapping) -> Array:
    id_column = spec.data.id or "id"
    table = _read_columns(spec, path, mapping, id_column)
    if table.has_positional_ids:
        raise InvalidError(f"has no column {mapping.get_column(id_column)!r} of sample ids")
    if missing_ids := [sample for sample in dataset.ids if sample not in table.row_index_by_id]:
        raise InvalidError(
            f"has no row for {len(missing_ids):,} of {len(dataset):,} samples, "
            f"such as {quote_text(missing_ids[0])}"
        )
    return table.features[[table.row_index_by_id[sample] for sample in dataset.ids]]


def _read_columns(
    spec: StudySpec, path: Path, mapping: SiteMapping, id_column: str | None
) -> Dataset:
    """Read the sheet at `path` as a table whose features are the probability columns."""
    columns = spec.model.get_probability_columns(spec.classes)
    data = DataSpec.from_dict({"kind": "table", "id": id_column, "features": columns}, "model")
    site_columns = {name: mapping.get_column(name) for name in filter(None, (*columns, id_column))}
    return load_dataset(
        spec.model_copy(update={"data": data}),
        path,
        labelled=False,
        mapping=SiteMapping(columns=site_columns, decimal=mapping.decimal),
    )


def _run_onnx_model(path: Path, features: Floats) -> Array:
    """Return the model's output `ARRAY_NAME`, or else its last one, for its only input."""
    try:
        from onnx.reference import ReferenceEvaluator
    except ImportError:
        raise NotFoundError("an ONNX model needs: pip install 'fedmend[onnx]'") from None
    try:
        model = ReferenceEvaluator(str(path))
        input_name = model.input_names[0]
        output_name = ARRAY_NAME if ARRAY_NAME in model.output_names else model.output_names[-1]
        blocks = (model.run([output_name], {input_name: rows}) for rows in iterate_blocks(features))
        return np.concatenate([next(iter(outputs)) for outputs in blocks])
    except Exception as error:  # Each operator raises its own types.
        raise InvalidError(
            f"cannot be run as an ONNX model on float32 samples of shape "
            f"{list(features.shape[1:])}: {str(error).partition('\n')[0]}"
        ) from None

"""Read a dataset from a sheet with one sample per row."""

import numpy as np

from fedmend.arrays import Floats
from fedmend.data import sheets, views
from fedmend.data.dataset import Dataset
from fedmend.data.label_columns import report_cells
from fedmend.data.load_context import LoadContext, format_list
from fedmend.data.names import DEFAULT_MISSING_MARKERS, NameIndex
from fedmend.data.row_buffer import RowBuffer, canonicalize_features
from fedmend.data.sample_sheet import SampleSheet
from fedmend.data.sheets.grid import SheetBlock
from fedmend.data.sheets.numbers import NumberParser
from fedmend.data.texts import TextColumn

_INVALID_CAUSE = (
    "is not a usable number; if it means unknown, empty the cell or add it to `missing`"
)
_AMBIGUOUS_CAUSE = (
    "could hold decimals or thousands, which is ambiguous; save it with no thousands marks, "
    "or set `decimal` in the site's mapping"
)


def read_table(context: LoadContext) -> Dataset:
    """Read the sheet `context.source`. Categorical columns are one-hot encoded."""
    data_spec, mapping = context.spec.data, context.mapping
    id_column = mapping.get_column(data_spec.id or "")
    id_columns = [id_column] if id_column else []
    sheet = SampleSheet(
        context,
        [mapping.get_column(name) for name in (*data_spec.features, data_spec.text) if name],
        list(filter(None, [id_column, context.group])) if context.labelled else [],
        id_columns,
    )
    number_parser = NumberParser(mapping.decimal)
    buffer = RowBuffer((data_spec.text_slice.start,), context.cache_directory)
    text_column = TextColumn(context) if data_spec.text else None
    for block in sheet.read_blocks():
        buffer.append_rows(_parse_features(context, block, number_parser))
        if text_column:
            text_column.append_block(block)
    ids = context.parse_ids(sheet.keys.get(id_column, []), sheet.format_location)
    patients = None
    if context.group:
        patient_texts = sheet.keys.get(context.group, [])
        patients = context.resolve_patients(patient_texts, sheet.format_location)
    features = buffer.to_array()
    dataset = Dataset(
        ids or context.make_positional_ids(sheet.get_positions().tolist()),
        features,
        sheet.labels,
        lambda row_index: views.render_features(data_spec, features[row_index]),
        patients=patients,
        source_rows=sheet.row_numbers,
    )
    return text_column.extend_dataset(dataset) if text_column else dataset


def _parse_features(context: LoadContext, block: SheetBlock, number_parser: NumberParser) -> Floats:
    """Return the (rows, inputs) `features` of `block`, and report its invalid cells."""
    data_spec, mapping = context.spec.data, context.mapping
    numeric_features = [name for name in data_spec.features if name not in data_spec.categories]
    number_parser.detect_decimal_marks(block, list(map(mapping.get_column, numeric_features)))
    columns = np.empty((data_spec.text_slice.start, len(block.row_numbers)), np.float32)
    for name, feature_slice in data_spec.feature_slices.items():
        if name in data_spec.categories:
            columns[feature_slice] = _encode_one_hot(context, block, name).T
            continue
        column = mapping.get_column(name)
        values, is_invalid, is_ambiguous = number_parser.parse_column(
            block, column, context.get_missing_markers(name)
        )
        if conversion := mapping.units.get(name):
            values = values * conversion.factor + conversion.offset
            is_invalid = is_invalid | (np.abs(values) > np.finfo(np.float32).max)
        if is_invalid.any():
            values = np.where(is_invalid, np.nan, values)
        columns[feature_slice] = canonicalize_features(values)
        report_cells(context, block, column, is_invalid, _INVALID_CAUSE)
        report_cells(context, block, column, is_ambiguous, _AMBIGUOUS_CAUSE)
    return columns.T


def _encode_one_hot(context: LoadContext, block: SheetBlock, name: str) -> Floats:
    """Return the feature as (rows, categories), with NaN rows for missing and unknown values."""
    categories, column = context.spec.data.categories[name], context.mapping.get_column(name)
    category_names = NameIndex(categories, context.mapping.categories.get(name))
    missing_markers = NameIndex([*context.get_missing_markers(name), *DEFAULT_MISSING_MARKERS])
    texts, codes = sheets.factorize_column(block, column)
    matches = [category_names.find_index(text) for text in texts]
    category_by_code = np.array([-1 if index is None else index for index in matches], np.int64)
    is_unknown_code = (category_by_code < 0) & np.array(
        [missing_markers.find_index(text) is None for text in texts], bool
    )
    cause = f"is not one of {format_list(categories)}"
    report_cells(context, block, column, is_unknown_code[codes], cause)
    unknown_texts = [texts[code] for code in np.flatnonzero(is_unknown_code)]
    context.suggest_codes(["categories", name], categories, unknown_texts)
    category_indices = category_by_code[codes]
    one_hot: Floats = (category_indices[:, None] == np.arange(len(categories))).astype(np.float32)
    one_hot[category_indices < 0] = np.nan
    return one_hot

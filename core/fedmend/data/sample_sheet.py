"""Read the rows of a table or manifest that are samples, with their labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from fedmend.arrays import Bools, Ints
from fedmend.data import limits, sheets
from fedmend.data.label_columns import LabelColumns, list_layouts
from fedmend.data.load_context import LoadContext
from fedmend.data.names import DEFAULT_MISSING_MARKERS
from fedmend.data.sheets.grid import ColumnSpec, MissingColumnsError, SheetBlock
from fedmend.errors import InvalidError

_REPEAT_COLUMNS = ("redcap_repeat_instrument", "Repeat Instrument")
"""REDCap fills this column in the rows that it adds for each instance of a repeating form."""


class SampleSheet:
    """Reads `context.source` once. Column names are the site's.

    Args:
        context: The load to read for.
        value_columns: Required columns that hold a sample's content.
        key_columns: Required columns whose text is collected in `keys`.
        optional_key_columns: Like `key_columns`, if the sheet has them.
    """

    def __init__(
        self,
        context: LoadContext,
        value_columns: Sequence[str],
        key_columns: Sequence[str],
        optional_key_columns: Sequence[str] = (),
    ) -> None:
        self._context = context
        self._value_columns = value_columns
        self._key_columns = {*key_columns, *optional_key_columns}
        data_spec, mapping = context.spec.data, context.mapping
        self._label_columns: LabelColumns
        code_tables = [data_spec.categories, mapping.classes, *mapping.categories.values()]
        codes = [code for table in code_tables for codes in table.values() for code in codes]
        self._column_spec = ColumnSpec(
            [*key_columns, *value_columns],
            [*optional_key_columns, *_REPEAT_COLUMNS],
            [*context.spec.classes, *codes],
        )
        self._omitted_row_numbers: dict[str, list[int]] = {}
        self.keys: dict[str, list[str]] = {}
        """The text of each key column, for the samples."""
        self.labels = context.make_unknown_labels(0)
        self.row_numbers: Ints = np.empty(0, np.int64)
        """The number of each sample's row in the sheet."""

    def format_location(self, row_index: int) -> str:
        """Return the text that identifies the sample at `row_index` in an error message."""
        return f"row {self.row_numbers[row_index]}"

    def get_positions(self) -> Ints:
        """Return each sample's 1-based position among the non-empty rows, omitted ones included."""
        omitted = sorted(chain.from_iterable(self._omitted_row_numbers.values()))
        return 1 + np.arange(len(self.labels)) + np.searchsorted(omitted, self.row_numbers)

    def read_blocks(self) -> Iterator[SheetBlock]:
        """Yield the samples in blocks. The attributes are complete once the iterator ends."""
        context, key_bytes = self._context, 0
        label_blocks, row_number_blocks = [self.labels], [self.row_numbers]
        for block in self._open_blocks():
            _report_ragged_rows(context, block)
            block, labels = self._select_samples(block)
            yield block
            label_blocks.append(labels)
            row_number_blocks.append(block.row_numbers)
            for name in block.columns.keys() & self._key_columns:
                cells = sheets.get_column_text(block, name)
                key_bytes += cells.nbytes
                limits.check_limit(key_bytes, limits.MAX_LIST_BYTES, "bytes of ids and paths")
                self.keys.setdefault(name, []).extend(cells.to_pylist())
        self.labels = np.concatenate(label_blocks)
        self.row_numbers = np.concatenate(row_number_blocks)
        for description, numbers in self._omitted_row_numbers.items():
            context.note_omitted_rows(len(numbers), description, f"row {numbers[0]}")
        if self._omitted_row_numbers and not len(self.labels):
            raise InvalidError("contains no samples: no row has both a label and values")
        if context.seeks_patient_column:
            context.unused_columns.update(
                sheets.read_unused_columns(context.source, self._column_spec, self.row_numbers)
            )

    def _open_blocks(self) -> Iterator[SheetBlock]:
        """Find a header that has the columns of one of the study's layouts of labels."""
        context, required = self._context, self._column_spec.required
        errors: list[MissingColumnsError] = []
        for layout in list_layouts(context):
            if errors and set(layout.names) & set(required):
                continue
            self._label_columns = layout
            self._column_spec = replace(self._column_spec, required=[*required, *layout.names])
            try:
                blocks = sheets.read_blocks(context.source, self._column_spec)
                return chain(list(islice(blocks, 1)), blocks)
            except MissingColumnsError as error:
                errors.append(error)
        name_by_column = {column: name for name, column in context.mapping.columns.items()}
        suggestions = errors[0].suggestions.items()
        context.suggest_mapping(
            ["columns"], {name_by_column.get(column, column): cell for column, cell in suggestions}
        )
        raise errors[0]

    def _select_samples(self, block: SheetBlock) -> tuple[SheetBlock, Ints]:
        """Return the rows of `block` that are samples, and their labels."""
        context = self._context
        labels, is_unlabelled = self._label_columns.parse_labels(block)
        is_repeat = np.zeros(len(labels), bool)
        for name in block.columns.keys() & _REPEAT_COLUMNS:
            is_empty = np.all([_mask_blanks(block, name) for name in self._value_columns], axis=0)
            is_repeat = ~_mask_blanks(block, name) & (is_unlabelled | is_empty)
        masks = {"REDCap repeat rows": is_repeat, "rows with no label": is_unlabelled & ~is_repeat}
        if context.labelled and context.spec.data.text and not context.spec.data.features:
            is_empty = _mask_blanks(block, self._value_columns[0])
            masks["rows with no text"] = is_empty & ~is_repeat & ~is_unlabelled
        for description, mask in masks.items():
            if numbers := block.row_numbers[mask].tolist():
                self._omitted_row_numbers.setdefault(description, []).extend(numbers)
        is_sample = ~np.any(list(masks.values()), axis=0)
        return block if is_sample.all() else block.select_rows(is_sample), labels[is_sample]


def _mask_blanks(block: SheetBlock, column_name: str) -> Bools:
    texts, codes = sheets.factorize_column(block, column_name)
    return np.isin([text.lower() for text in texts], DEFAULT_MISSING_MARKERS)[codes]


def _report_ragged_rows(context: LoadContext, block: SheetBlock) -> None:
    context.problems.add_rows(
        "long rows",
        block.long_row_numbers,
        lambda row_number: sheets.describe_ragged_row(row_number, "more"),
    )
    if context.spec.data.kind == "table":  # In a manifest, a missing cell cannot shift a feature.
        context.problems.add_rows(
            "short rows",
            block.short_row_numbers,
            lambda row_number: sheets.describe_ragged_row(row_number, "fewer"),
        )

"""The ways in which a sheet's columns give each row's label."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fedmend.arrays import Bools, Ints
from fedmend.data import sheets
from fedmend.data.dataset import UNLABELLED
from fedmend.data.load_context import LoadContext, format_list, quote_text
from fedmend.data.names import DEFAULT_MISSING_MARKERS, NameIndex
from fedmend.data.presence import INVALID_PRESENCE_CAUSE, parse_presence
from fedmend.data.sheets.grid import SheetBlock

_ONE_HOT_CELLS = NameIndex(
    ["0", "1"], {"0": ["0", "false", "no", *DEFAULT_MISSING_MARKERS], "1": ["1", "true", "yes"]}
)


class LabelColumns(Protocol):
    """One layout of labels. Column names are the site's."""

    names: Sequence[str]

    def parse_labels(self, block: SheetBlock) -> tuple[Ints, Bools]:
        """Return the labels of `block`, and a mask of its unlabelled rows. Report invalid cells."""


def list_layouts(context: LoadContext) -> list[LabelColumns]:
    """Return the layouts that a sheet of the study may have, the preferred one first."""
    if not context.labelled:
        return [_NoColumns(context)]
    if context.label_shape:
        return [_MultilabelColumns(context)]
    return [_ClassColumn(context), _OneHotColumns(context)]


def report_cells(
    context: LoadContext, block: SheetBlock, column_name: str, mask: Bools, cause: str
) -> None:
    """Record a problem for each cell of the column where `mask` is true."""

    def format_message(row_index: int) -> str:
        cell = quote_text(str(block.columns[column_name][row_index].as_py()).strip())
        return f"row {block.row_numbers[row_index]}, column {column_name!r}: {cell} {cause}"

    kind = f"bad cells in column {column_name!r}"
    context.problems.add_rows(kind, np.flatnonzero(mask), format_message)


class _NoColumns:
    """Samples to predict, none of which is left out for lack of a label."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self.names: Sequence[str] = []

    def parse_labels(self, block: SheetBlock) -> tuple[Ints, Bools]:
        row_count = len(block.row_numbers)
        return self._context.make_unknown_labels(row_count), np.zeros(row_count, bool)


class _ClassColumn:
    """The column `data.label` names each row's class."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self.names: Sequence[str] = [context.mapping.get_column(context.spec.data.label)]

    def parse_labels(self, block: SheetBlock) -> tuple[Ints, Bools]:
        texts, codes = sheets.factorize_column(block, self.names[0])
        is_blank = self._context.mask_blank_labels(texts)[codes]
        row_numbers, labels = block.row_numbers[~is_blank], np.full(len(codes), UNLABELLED)
        labels[~is_blank] = self._context.resolve_labels(
            texts, codes[~is_blank], lambda index: f"row {row_numbers[index]}"
        )
        return labels, is_blank


class _OneHotColumns:
    """Each class has a column of 0 and 1, and a row marks one of them."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self.names: Sequence[str] = [
            next(iter(context.mapping.classes.get(name, ())), name) for name in context.spec.classes
        ]

    def parse_labels(self, block: SheetBlock) -> tuple[Ints, Bools]:
        is_marked = np.empty((len(self.names), len(block.row_numbers)), bool)
        for class_index, name in enumerate(self.names):
            texts, codes = sheets.factorize_column(block, name)
            bits = np.array([_ONE_HOT_CELLS.find_index(text) for text in texts], float)[codes]
            report_cells(self._context, block, name, np.isnan(bits), "is not 0 or 1")
            is_marked[class_index] = bits == 1
        self._context.problems.add_rows(
            "rows with several classes",
            np.flatnonzero(is_marked.sum(axis=0) > 1),
            lambda index: (
                f"row {block.row_numbers[index]}: a sample has one class, but several are marked: "
                + format_list(np.array(self.names)[is_marked[:, index]].tolist())
                + '; if it may have several, the study needs task = "multilabel"'
            ),
        )
        is_blank = ~is_marked.any(axis=0)
        return np.where(is_blank, UNLABELLED, is_marked.argmax(axis=0)), is_blank


class _MultilabelColumns:
    """Each label has a column that says whether it is present, absent or unknown."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self.names: Sequence[str] = list(map(context.mapping.get_column, context.spec.classes))

    def parse_labels(self, block: SheetBlock) -> tuple[Ints, Bools]:
        context = self._context
        labels = context.make_unknown_labels(len(block.row_numbers))
        for index, (label, column) in enumerate(zip(context.spec.classes, self.names, strict=True)):
            texts, codes = sheets.factorize_column(block, column)
            values, is_invalid = parse_presence(context, label, texts)
            report_cells(context, block, column, is_invalid[codes], INVALID_PRESENCE_CAUSE)
            labels[:, index] = values[codes]
        return labels, (labels == UNLABELLED).all(axis=1)

"""Header detection and blocks of cells, shared by all sheet formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import pyarrow as pa

from fedmend.arrays import Bools, Ints
from fedmend.data import limits
from fedmend.data.load_context import format_list, quote_text
from fedmend.data.names import NameIndex, suggest_names
from fedmend.errors import InvalidError

HEADER_SEARCH_ROWS = 50
"""The number of leading rows that are searched for the header."""


class MissingColumnsError(InvalidError):
    """A header lacks required columns. `suggestions` maps their names to similar header cells."""

    def __init__(self, message: str, suggestions: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.suggestions = suggestions or {}


@dataclass(frozen=True)
class SheetBlock:
    """Consecutive rows of a sheet, excluding empty rows."""

    row_numbers: Ints
    """1-based, as a spreadsheet program shows them."""
    columns: dict[str, pa.Array]
    """Keyed by the requested names. The cells are strings, unless the format is typed."""
    separator: str = ""
    """Empty unless the sheet is a text file."""
    short_row_numbers: list[int] = field(default_factory=list)
    """Rows with fewer cells than the header. Their missing cells are read as empty."""
    long_row_numbers: list[int] = field(default_factory=list)
    """Rows with text beyond the header's last column."""
    native_number_masks: dict[str, Bools] = field(default_factory=dict)
    """For workbooks only: which cells of each column are stored as numbers."""

    def select_rows(self, mask: Bools) -> SheetBlock:
        """Return the block of the rows where `mask` is true."""
        return replace(
            self,
            row_numbers=self.row_numbers[mask],
            columns={name: cells.filter(mask) for name, cells in self.columns.items()},
            native_number_masks={name: old[mask] for name, old in self.native_number_masks.items()},
        )


@dataclass(frozen=True)
class SheetHeader:
    """The position of a sheet's header, and of the requested columns in it."""

    row_number: int
    column_count: int
    column_indices: dict[str, int]


@dataclass(frozen=True)
class ColumnSpec:
    """The names of the columns to read. They also distinguish the header from title rows."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    vocabulary: Sequence[str] = ()
    """Text that cells are expected to contain, which helps to detect a text file's encoding."""
    includes_unused: bool = False
    """If true, all other named columns are also read, keyed by their header cells."""

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.required, *self.optional]))

    def count_matches(self, leading_rows: Sequence[Sequence[str]]) -> int:
        """Return the highest number of these columns that one of `leading_rows` names."""
        return self._find_best_row(leading_rows)[1]

    def find_header(self, leading_rows: Sequence[Sequence[str]]) -> SheetHeader:
        """Return the row of `leading_rows` that names the most columns.

        Raises InvalidError if it lacks a required column or names a requested column twice.
        """
        if (row_index := self._find_best_row(leading_rows)[0]) is None:
            raise InvalidError("the sheet is empty")
        cells = [cell.strip() for cell in leading_rows[row_index]]
        limits.check_limit(len(cells), limits.MAX_COLUMNS, "columns")
        column_count = max(number for number, cell in enumerate(cells, 1) if cell)
        return SheetHeader(row_index + 1, column_count, self._find_column_indices(cells))

    def _find_best_row(self, leading_rows: Sequence[Sequence[str]]) -> tuple[int | None, int]:
        """Return the best row's index and match count. The index is None if all rows are empty."""
        names = NameIndex(self.names)
        best_index, best_count = None, 0
        for row_index, row in enumerate(leading_rows):
            count = len({names.find_index(cell) for cell in row[: limits.MAX_COLUMNS]} - {None})
            if count > best_count or (best_index is None and "".join(row).strip()):
                best_index, best_count = row_index, count
            # A title is unlikely to name three columns, so later rows need not be compared.
            if best_count >= min(len(self.names), max(3, len(self.required))):
                break
        return best_index, best_count

    def _find_column_indices(self, header_cells: Sequence[str]) -> dict[str, int]:
        requested_names = self.names
        names = NameIndex(requested_names)
        column_indices: dict[str, int] = {}
        unmatched_cells = []
        for column_index, cell in enumerate(header_cells):
            if (name_index := names.find_index(cell)) is None:
                unmatched_cells.append(cell)
                if cell and self.includes_unused:
                    column_indices[cell] = column_index
                continue
            first_index = column_indices.setdefault(requested_names[name_index], column_index)
            if first_index != column_index:
                raise InvalidError(
                    f"columns {first_index + 1} and {column_index + 1} are both named "
                    f"{quote_text(cell)}; rename one"
                )
        if missing_names := [name for name in self.required if name not in column_indices]:
            matches = suggest_names(missing_names[:HEADER_SEARCH_ROWS], unmatched_cells)
            descriptions = [
                f"{name!r} (is it {quote_text(matches[name])}?)" if name in matches else repr(name)
                for name in missing_names
            ]
            header_text = format_list([quote_text(cell) for cell in header_cells if cell])
            raise MissingColumnsError(
                f"no column named {format_list(descriptions)}; the header has {header_text}",
                matches,
            )
        return column_indices


def to_string_array(cells: Sequence[str]) -> pa.Array:
    """Return `cells` as an Arrow string array."""
    return pa.array(cells, pa.string())


def may_contain(cells: pa.Array, substring: str) -> bool:
    """Return whether `substring` occurs in the data buffer of the string array `cells`.

    This is much faster than a search per cell. It can give false positives, since the buffer may
    include bytes of null cells or of cells outside a slice.
    """
    data, pattern = bytes(cells.buffers()[2] or b""), substring.encode()
    return pattern[0] in data and pattern in data  # A single-byte search is many times faster.

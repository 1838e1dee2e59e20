"""Read and write delimited text, such as CSV and TSV.

The reader selects the separator under which the header matches the most expected columns.
"""

import csv
import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedmend.arrays import Bools, Ints
from fedmend.data import limits
from fedmend.data.load_context import quote_text
from fedmend.data.sheets.encoding import open_text
from fedmend.data.sheets.grid import (
    HEADER_SEARCH_ROWS,
    ColumnSpec,
    SheetBlock,
    SheetHeader,
    may_contain,
)
from fedmend.errors import InvalidError

SEPARATORS = ",;\t|"
_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"

_Part = tuple[Ints, pa.Table]
"""The numbers and the cells of rows that have the same number of cells."""

# A spreadsheet program evaluates a cell that starts with = + - or @. If it splits at a different
# separator, a cell can also start after that separator. Each such position is escaped with an
# apostrophe, which goes before any existing apostrophes so that the escaping is reversible.
_FORMULA_START = re.compile(r"((?:^|[,;\t\r\n])[ \"]*)('*[=+\-@])")
_ESCAPED_FORMULA_PATTERN = r"((?:^|[,;\t\r\n])[ \"]*)'('*[=+\-@])"
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def write_delimited(file: IO[bytes], rows: Iterable[Sequence[str | float]], separator: str) -> None:
    """Write `rows` to `file` as UTF-8, escaping cells that could be evaluated as formulas."""
    # Without the byte-order mark, Excel reads the file in a legacy encoding.
    text_file = io.TextIOWrapper(file, "utf-8-sig", newline="")
    csv.writer(text_file, delimiter=separator).writerows(map(_escape_formula, row) for row in rows)
    text_file.detach()


def _escape_formula(cell: str | float) -> str | float:
    if isinstance(cell, str) and not cell.isalnum() and not _NEGATIVE_NUMBER.fullmatch(cell):
        return _FORMULA_START.sub(r"\1'\2", cell)
    return cell


def unescape_formulas(cells: pa.Array) -> pa.Array:
    """Remove from `cells` the apostrophes that `write_delimited` inserts."""
    return pc.replace_substring_regex(cells, _ESCAPED_FORMULA_PATTERN, r"\1\2")


def read_delimited(path: Path, column_spec: ColumnSpec) -> Iterator[SheetBlock]:
    """Yield the columns `column_spec` of the text file at `path`, in blocks."""
    try:
        with open_text(path, [*column_spec.names, *column_spec.vocabulary]) as file:
            text = "".join(_read_line(file) for _ in range(HEADER_SEARCH_ROWS))
            separator, header = _detect_header(text, column_spec)
            for parts in _parse_file(text, file, separator, header.column_count):
                yield _build_block(parts, header, separator)
    except EOFError, zlib.error, gzip.BadGzipFile:
        raise InvalidError("the gzip file is truncated or corrupt") from None


def _read_line(file: TextIO) -> str:
    line = file.readline(limits.MAX_LINE_CHARACTERS + 1)
    limits.check_limit(len(line), limits.MAX_LINE_CHARACTERS, "characters per line")
    return line


def _detect_header(text: str, column_spec: ColumnSpec) -> tuple[str, SheetHeader]:
    """Return the separator and the header that best match `column_spec` in the leading `text`."""
    separators = [separator for separator in SEPARATORS if separator in text] or [","]
    rows_by_separator = {separator: _split_rows(text, separator) for separator in separators}
    separator = max(separators, key=lambda key: column_spec.count_matches(rows_by_separator[key]))
    if "\0" in text and not column_spec.count_matches(rows_by_separator[separator]):
        raise InvalidError("not a CSV, TSV or Parquet file, or a workbook")
    return separator, column_spec.find_header(rows_by_separator[separator])


def _split_rows(text: str, separator: str) -> list[list[str]]:
    text = re.sub(_ESCAPED_FORMULA_PATTERN, r"\1\2", text) if "'" in text else text
    rows: dict[int, list[str]] = {}
    for row_numbers, table in _parse_text(_trim_before_quotes(text, separator), separator, 1, 1):
        cells = pa.chunked_array([chunk for column in table for chunk in column.chunks]).to_pylist()
        rows |= {number: cells[index :: len(table)] for index, number in enumerate(row_numbers)}
    return [rows[number] for number in sorted(rows)]


def _parse_file(text: str, file: TextIO, separator: str, width: int) -> Iterator[list[_Part]]:
    """Yield the rows of `text` and then of `file`, a block at a time. Most have `width` cells."""
    row_number = 1
    while text := text + file.read(limits.BLOCK_BYTES) + _read_line(file):
        parts = _parse_text(text, separator, width, row_number)
        if '"' in text and not _has_simple_quotes(text, parts):
            text = _complete_quoted_cells(text, file, separator, row_number)
            parts = _parse_text(_trim_before_quotes(text, separator), separator, width, row_number)
        row_number, text = row_number + _count_rows(parts), ""
        yield parts


def _parse_text(text: str, separator: str, width: int, first_row_number: int) -> list[_Part]:
    """Parse `text` into one part for each number of cells per row, starting with `width`."""
    limits.check_limit(width, limits.MAX_COLUMNS, "columns")
    other_rows: defaultdict[int, dict[int, str]] = defaultdict(dict)

    def defer_row(row: pyarrow.csv.InvalidRow) -> str:
        other_rows[row.actual_columns][row.number - 1] = row.text
        return "skip"

    names = [str(index) for index in range(width)]
    data = text.encode() or b"\n"
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator, ignore_empty_lines=False, invalid_row_handler=defer_row
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )
    other_indices = [index for rows in other_rows.values() for index in rows]
    row_indices = np.delete(np.arange(len(table) + len(other_indices)), other_indices)
    parts = [(first_row_number + row_indices, table)]
    for other_width, rows in other_rows.items():
        ((_, table),) = _parse_text("\n".join([*rows.values(), ""]), separator, other_width, 1)
        parts.append((first_row_number + np.fromiter(rows, np.int64), table))
    return parts


def _count_rows(parts: list[_Part]) -> int:
    return sum(len(table) for _, table in parts)


def _has_simple_quotes(text: str, parts: list[_Part]) -> bool:
    """Return whether all quotes in `text` are paired, follow no space and enclose no line break."""
    line_count = text.count("\n", 0, -1) + 1
    return ' "' not in text and not text.count('"') % 2 and _count_rows(parts) == line_count


def _compile_quoted_cell(separator: str) -> re.Pattern[str]:
    """Return a regex for a cell's leading spaces and its quoted text, which may be unclosed."""
    return re.compile(rf'(?<![^{separator}\n]) *("(?:[^"]++|"")*+(")?)')


def _trim_before_quotes(text: str, separator: str) -> str:
    return _compile_quoted_cell(separator).sub(r"\1", text) if ' "' in text else text


def _complete_quoted_cells(text: str, file: TextIO, separator: str, row_number: int) -> str:
    """Return `text`, extended from `file` to the end of a row whose quoted cell it ends within.

    Raises InvalidError for an unbalanced quote, which would merge later rows into one cell.
    """
    pattern, position = _compile_quoted_cell(separator), 0
    while match := pattern.search(text, position):
        is_open = not match[2] and len(match[1]) < limits.MAX_LINE_CHARACTERS
        if is_open and (continuation := file.read(len(match[1])) + _read_line(file)):
            text += continuation
            continue
        position = match.end()
        ends_cell = text[position : position + 1] in ("", separator, "\n")
        if not match[2] or ("\n" in match[1] and not ends_cell):
            preceding_text = _trim_before_quotes(text[: match.start()], separator)
            row_number += _count_rows(_parse_text(preceding_text + "x", separator, 1, 1)) - 1
            raise InvalidError(f"row {row_number}: a quotation mark is unbalanced")
    return text


def _build_block(parts: list[_Part], header: SheetHeader, separator: str) -> SheetBlock:
    """Return the requested columns of the non-empty rows of `parts` that are below `header`."""
    tables, number_arrays, short_row_numbers, long_row_numbers = [], [], [], []
    for row_numbers, table in parts:
        row_count = int(row_numbers.max(initial=0)) - header.row_number
        limits.check_limit(row_count, limits.MAX_ROWS, "rows")
        start = int(np.searchsorted(row_numbers, header.row_number, "right"))
        row_numbers, table = row_numbers[start:], table.slice(start)
        if not (has_text := _mask_rows_with_text(table.columns, len(table))).all():
            row_numbers, table = row_numbers[has_text], table.filter(has_text)
        columns = table.columns
        if (missing_count := header.column_count - len(columns)) > 0:
            short_row_numbers += row_numbers.tolist()
            columns += [pa.repeat("", len(table))] * missing_count
        is_long = _mask_rows_with_text(columns[header.column_count :], len(table))
        long_row_numbers += row_numbers[is_long].tolist()
        tables.append(pa.table({name: columns[at] for name, at in header.column_indices.items()}))
        number_arrays.append(row_numbers)
    filled_tables = [table for table in tables if len(table)] or tables[:1]
    table, row_numbers = pa.concat_tables(filled_tables), np.concatenate(number_arrays)
    if len(filled_tables) > 1:
        table, row_numbers = table.take(row_numbers.argsort()), np.sort(row_numbers)
    cells = {name: table[name].combine_chunks() for name in header.column_indices}
    _check_encoding(cells, row_numbers)
    return SheetBlock(
        row_numbers, cells, separator, sorted(short_row_numbers), sorted(long_row_numbers)
    )


def _mask_rows_with_text(columns: Sequence[pa.ChunkedArray], row_count: int) -> Bools:
    has_text = np.zeros(row_count, bool)
    for column in columns:
        if has_text.all():
            break
        has_text |= pc.utf8_length(pc.utf8_trim_whitespace(column)).to_numpy() > 0
    return has_text


def _check_encoding(columns: Mapping[str, pa.Array], row_numbers: Ints) -> None:
    for name, cells in columns.items():
        if may_contain(cells, _REPLACEMENT_CHARACTER):
            row_index = pc.index(pc.match_substring(cells, _REPLACEMENT_CHARACTER), True).as_py()
            if row_index >= 0:
                raise InvalidError(
                    f"row {row_numbers[row_index]}, column {name!r}: "
                    f"{quote_text(cells[row_index].as_py())} is not valid in the encoding of the "
                    "rest of the file; save the file as CSV UTF-8"
                )

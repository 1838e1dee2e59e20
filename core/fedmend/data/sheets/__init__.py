"""Read and write sheets: CSV, TSV, xlsx and Parquet. Reading detects the format from content."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmend.arrays import Ints
from fedmend.data import limits
from fedmend.data.sheets import delimited
from fedmend.data.sheets.grid import ColumnSpec, SheetBlock
from fedmend.errors import InvalidError
from fedmend.files import write_atomically
lazy from fedmend.data.sheets import parquet, workbook, workbook_writer

Record = tuple[int, dict[str, str]]
"""A row's 1-based number in the sheet, and its cells by column name."""

_SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t"}
_MAX_UNUSED_ROWS = 5_000


def read_blocks(path: Path, column_spec: ColumnSpec) -> Iterator[SheetBlock]:
    """Return an iterator over the columns `column_spec` of the sheet at `path`, in blocks."""
    if path.is_dir():
        return parquet.read_parquet(path, column_spec)
    if path.exists() and not path.is_file():
        raise InvalidError("not a file; expected a CSV, TSV or Parquet file, or a workbook")
    with path.open("rb") as file:
        signature = file.read(4)
    if signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return workbook.read_workbook(path, column_spec)
    if signature == b"PAR1":
        return parquet.read_parquet(path, column_spec)
    return delimited.read_delimited(path, column_spec)


def read_unused_columns(
    path: Path, column_spec: ColumnSpec, row_numbers: Sequence[int] | Ints
) -> dict[str, list[str]]:
    """Return the text of the columns outside `column_spec`, for the leading `row_numbers`.

    Returns no columns if they are unreadable, since a study does not depend on them.
    """
    try:
        block = next(read_blocks(path, replace(column_spec, includes_unused=True)))
        is_selected = np.isin(block.row_numbers, row_numbers[:_MAX_UNUSED_ROWS])
        return {
            name: get_column_text(block, name).filter(is_selected).to_pylist()
            for name in block.columns
            if name not in column_spec.names
        }
    except InvalidError, StopIteration:
        return {}


def get_column_text(block: SheetBlock, column_name: str) -> pa.Array:
    """Return the column `column_name` of `block` as strings, cleaned by `clean_cells`."""
    cells = block.columns[column_name]
    if cells.type == pa.float64():
        # Avoids 4.417e+10. The casts fail unless all values are whole, and exact in float64.
        with suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64()).cast(pa.float64()).cast(pa.int64())
    return clean_cells(cells.cast(pa.string()), block)


def factorize_column(block: SheetBlock, column_name: str) -> tuple[list[str], Ints]:
    """Return the cleaned text of the column's distinct cells, and each row's index into them."""
    encoded = block.columns[column_name].cast(pa.string()).dictionary_encode("encode")
    return clean_cells(encoded.dictionary, block).to_pylist(), encoded.indices.to_numpy()


def clean_cells(cells: pa.Array, block: SheetBlock) -> pa.Array:
    """Trim `cells` and replace nulls with "". Unescape formulas if `block` is from a text file."""
    cells = pc.utf8_trim_whitespace(cells).fill_null("")
    return delimited.unescape_formulas(cells) if block.separator else cells


def describe_ragged_row(row_number: int, comparison: Literal["more", "fewer"]) -> str:
    """Return the error message for a row whose cell count differs from the header's."""
    return (
        f"row {row_number}: {comparison} cells than the header has; "
        "look for an extra or missing separator"
    )


def _read_records(path: Path, column_spec: ColumnSpec) -> Iterator[Record]:
    """Yield the columns `column_spec` of each non-empty row of `path`, as cleaned text."""
    total_bytes = 0
    for block in read_blocks(path, column_spec):
        if block.long_row_numbers:
            raise InvalidError(describe_ragged_row(block.long_row_numbers[0], "more"))
        columns = [get_column_text(block, name) for name in block.columns]
        total_bytes += sum(column.nbytes for column in columns)
        limits.check_limit(total_bytes, limits.MAX_LIST_BYTES, "bytes of cells")
        rows = zip(*(column.to_pylist() for column in columns), strict=True)
        for row_number, cells in zip(block.row_numbers.tolist(), rows, strict=True):
            yield row_number, dict(zip(block.columns, cells, strict=True))


def read_sheet(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    vocabulary: Sequence[str] = (),
) -> list[Record]:
    """Return the `required` and `optional` columns of each non-empty row, as stripped text.

    `vocabulary` is text that cells may contain, such as class names; see `open_text`.
    Raises InvalidError, prefixed with `path`, if the file is unreadable or lacks a required column.
    """
    try:
        return list(_read_records(path, ColumnSpec(required, optional, vocabulary)))
    except InvalidError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidError(f"{path}: {error.strerror or error}") from None


def check_output_path(path: Path) -> str:
    """Return the lowercase suffix of `path`, which selects the format that `write_sheet` writes.

    Raises InvalidError if the suffix is unsupported or the parent directory does not exist.
    """
    suffix = path.suffix.lower()
    if suffix not in (*_SEPARATOR_BY_SUFFIX, ".xlsx"):
        raise InvalidError(f"{path}: the name must end in .csv, .tsv or .xlsx")
    if not path.parent.is_dir():
        raise InvalidError(f"{path}: the directory {path.parent} does not exist")
    return suffix


def write_sheet(
    path: Path,
    columns: Sequence[str],
    rows: Iterable[Sequence[Any]],
    choices: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Atomically write the header `columns` and `rows` to `path`, readable by its owner only.

    No cell is written as a formula, and `read_sheet` returns each cell's original text. In a
    workbook, only floats are stored as numbers, and each column in `choices` has a drop-down list.
    """
    suffix = check_output_path(path)
    converted_rows = (
        [cell if type(cell) in (str, float) else _format_cell(cell) for cell in row] for row in rows
    )
    with write_atomically(path) as file:
        if suffix == ".xlsx":
            workbook_writer.write_workbook(file, columns, converted_rows, choices or {})
        else:
            separator = _SEPARATOR_BY_SUFFIX[suffix]
            delimited.write_delimited(file, chain([columns], converted_rows), separator)


def _format_cell(cell: object) -> str:
    return "" if cell is None else str(cell)

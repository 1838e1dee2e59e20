"""Read a few rows of a sheet as text, to show them to a reviewer."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedmend.arrays import Bools
from fedmend.data import sheets
from fedmend.data.ids import restore_integers
from fedmend.data.load_context import quote_text
from fedmend.data.sheets.grid import ColumnSpec, SheetBlock
from fedmend.errors import InvalidError
from fedmend.names import normalize_name


def check_columns(path: Path, columns: Sequence[str]) -> None:
    """Raise InvalidError unless the sheet at `path` has all of `columns`."""
    with _open_blocks(path, columns) as blocks:
        next(blocks, None)


def read_cells_by_row(
    path: Path, columns: Sequence[str], row_numbers: Collection[int]
) -> dict[int, dict[str, str]]:
    """Return the `columns` of the rows with the 1-based `row_numbers`, by row number."""
    cells_by_row: dict[int, dict[str, str]] = {}
    with _open_blocks(path, columns) as blocks:
        for block in blocks:
            mask = np.isin(block.row_numbers, list(row_numbers))
            cells_by_row.update(_select_rows(block, columns, mask))
    return cells_by_row


def read_cells_by_id(
    path: Path, columns: Sequence[str], id_column: str, samples: Collection[str]
) -> dict[str, dict[str, str]]:
    """Return the `columns` of the rows whose `id_column` is one of `samples`, by id.

    Raises InvalidError if no id matches, or if rows with one id have different cells.
    """
    cells_by_sample: dict[str, dict[str, str]] = {}
    with _open_blocks(path, [id_column, *columns]) as blocks:
        for block in blocks:
            ids = restore_integers(sheets.get_column_text(block, id_column).to_pylist())
            mask = np.array([sample in samples for sample in ids], bool)
            matched_ids = (sample for sample in ids if sample and sample in samples)
            rows = _select_rows(block, columns, mask)
            for sample, (row_number, cells) in zip(matched_ids, rows, strict=True):
                if cells_by_sample.setdefault(sample, cells) != cells:
                    raise InvalidError(f"row {row_number} repeats the id {quote_text(sample)}")
        if samples and not cells_by_sample:
            raise InvalidError(f"column {id_column!r} has none of the worklist's ids")
    return cells_by_sample


@contextmanager
def _open_blocks(path: Path, columns: Sequence[str]) -> Iterator[Iterator[SheetBlock]]:
    """Yield the blocks of `columns`, and prefix errors with `path`."""
    column_spec = ColumnSpec(list({normalize_name(name): name for name in columns[::-1]}.values()))
    try:
        yield sheets.read_blocks(path, column_spec)
    except InvalidError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidError(f"{path}: {error.strerror or error}") from None


def _select_rows(
    block: SheetBlock, columns: Sequence[str], mask: Bools
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the number and the text of each row of `block` where `mask` is true."""
    if ragged_numbers := set(block.long_row_numbers) & set(block.row_numbers[mask].tolist()):
        raise InvalidError(sheets.describe_ragged_row(min(ragged_numbers), "more"))
    block = block.select_rows(mask)
    texts = {
        normalize_name(name): sheets.get_column_text(block, name).to_pylist()
        for name in block.columns
    }
    for index, row_number in enumerate(block.row_numbers.tolist()):
        yield row_number, {name: texts[normalize_name(name)][index] for name in columns}

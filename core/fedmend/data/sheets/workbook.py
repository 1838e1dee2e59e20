"""Read workbooks: xlsx, including Strict Open XML, and xls, xlsb and ods."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from fedmend.data.load_context import format_list, quote_text
from fedmend.data.sheets.grid import (
    HEADER_SEARCH_ROWS,
    ColumnSpec,
    SheetBlock,
    SheetHeader,
    to_string_array,
)
from fedmend.data.sheets.workbook_xml import prepare_workbook
from fedmend.errors import InvalidError
from fedmend.files import CORRUPT_ZIP_ERRORS

_CELLS_PER_BLOCK = 1 << 19


def read_workbook(path: Path, column_spec: ColumnSpec) -> Iterator[SheetBlock]:
    """Yield the columns `column_spec`, in blocks, of the visible sheet that matches them best."""
    try:
        with CalamineWorkbook.from_filelike(prepare_workbook(path)) as workbook:
            sheet = _select_sheet(workbook, column_spec)
    except (CalamineError, SyntaxError, ValueError, *CORRUPT_ZIP_ERRORS) as error:
        cause = "has a password" if isinstance(error, PasswordError) else "is corrupt"
        raise InvalidError(
            f"not a readable xlsx, xls or ods workbook: it {cause}, or is another kind of file"
        ) from None
    header = column_spec.find_header(_read_leading_rows(sheet))
    rows = islice(enumerate(_iterate_rows(sheet), 1), header.row_number, None)
    non_empty_rows = (row for row in rows if any(str(value).strip() for value in row[1]))
    for batch in batched(non_empty_rows, _CELLS_PER_BLOCK // header.column_count, strict=False):
        yield _build_block(batch, header)


def _select_sheet(workbook: CalamineWorkbook, column_spec: ColumnSpec) -> CalamineSheet:
    sheets = [
        workbook.get_sheet_by_name(metadata.name, load_merged_cells=False)
        for metadata in workbook.sheets_metadata
        if (metadata.typ, metadata.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    ]
    if not sheets:
        raise InvalidError("the workbook has no visible sheet")
    counts = [column_spec.count_matches(_read_leading_rows(sheet)) for sheet in sheets]
    best_sheets = [sheets[index] for index, count in enumerate(counts) if count == max(counts)]
    if len(best_sheets) > 1 and max(counts) >= len(column_spec.required):
        titles = format_list([quote_text(sheet.name) for sheet in best_sheets])
        raise InvalidError(f"several sheets have the columns ({titles}); hide all but one")
    return best_sheets[0]


def _iterate_rows(sheet: CalamineSheet) -> Iterator[list[Any]]:
    """Yield each row from the first, padded with the empty columns left of the sheet's data."""
    if sheet.end:
        for row in sheet.iter_rows(preserve_errors=True):
            yield [""] * (sheet.end[1] + 1 - len(row)) + row


def _read_leading_rows(sheet: CalamineSheet) -> list[list[str]]:
    return [
        list(map(_format_cell, row)) for row in islice(_iterate_rows(sheet), HEADER_SEARCH_ROWS)
    ]


def _build_block(rows: Sequence[tuple[int, list[Any]]], header: SheetHeader) -> SheetBlock:
    columns, masks = {}, {}
    for name, index in header.column_indices.items():
        values = [row[index] for _, row in rows]
        columns[name] = to_string_array(list(map(_format_cell, values)))
        masks[name] = np.array([type(value) in (int, float) for value in values], bool)
    return SheetBlock(np.array([number for number, _ in rows]), columns, native_number_masks=masks)


def _format_cell(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        # A workbook keeps 15 digits. The notation marks a longer id as rounded.
        return str(int(value)) if abs(value) < 1e15 else f"{value:.16E}"
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return value.value if isinstance(value, CellError) else str(value)

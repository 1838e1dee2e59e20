"""Write Excel workbooks (xlsx)."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.datavalidation import DataValidation

from fedmend.data import limits
from fedmend.data.load_context import quote_text
from fedmend.errors import InvalidError

# Limits of the xlsx format.
MAX_SHEET_ROWS = 1 << 20
MAX_CELL_CHARACTERS = 32_767

_ESCAPE_START = re.compile("_(?=x[0-9A-Fa-f]{4}_)")
"""Excel reads _xHHHH_ as one character, unless its first underscore is escaped."""


def write_workbook(
    file: IO[bytes],
    columns: Sequence[str],
    rows: Iterable[Sequence[str | float]],
    choices: Mapping[str, Sequence[str]],
) -> None:
    """Write the header `columns` and `rows` to `file`, with drop-down lists for `choices`.

    Raises InvalidError if the xlsx format cannot store that many rows, or some cell's text.
    """
    rows = list(rows)
    limits.check_limit(len(rows) + 1, MAX_SHEET_ROWS, "rows in a workbook; write CSV instead")
    for text in map(str, chain(columns, *choices.values(), chain.from_iterable(rows))):
        if len(text) > MAX_CELL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(text):
            raise InvalidError(
                f"a workbook cannot hold the text {quote_text(text)}; write CSV instead"
            )
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Sheet1")
    sheet.freeze_panes = "A2"
    for column_number, name in enumerate(columns, 1):
        column_letter = get_column_letter(column_number)
        sheet.column_dimensions[column_letter].width = max(14, len(name) + 3)
        if name in choices:
            sheet.data_validations.append(_create_drop_down(workbook, choices[name], column_letter))
    header_cells = [_create_text_cell(sheet, name) for name in columns]
    for cell in header_cells:
        cell.font = Font(bold=True)
    sheet.append(header_cells)
    for row in rows:
        sheet.append(
            [_create_text_cell(sheet, cell) if isinstance(cell, str) else cell for cell in row]
        )
    workbook.save(file)


def _create_drop_down(workbook: Any, values: Sequence[str], column_letter: str) -> Any:
    """Write `values` to a hidden sheet, and return a validation rule that refers to them.

    A list inside the rule would be limited to 255 characters, and could contain no commas.
    """
    sheet = workbook.create_sheet(f"choices{column_letter}")
    sheet.sheet_state = "hidden"
    for value in values:
        sheet.append([_create_text_cell(sheet, value)])
    source_range = f"{sheet.title}!$A$1:$A${len(values)}"
    target_range = f"{column_letter}2:{column_letter}{MAX_SHEET_ROWS}"
    return DataValidation(type="list", formula1=source_range, allow_blank=True, sqref=target_range)


def _create_text_cell(sheet: Any, text: str) -> Any:
    cell = WriteOnlyCell(sheet, _ESCAPE_START.sub("_x005F_", text) or None)
    cell.data_type = "s"  # Otherwise a leading = makes a formula.
    cell.number_format = "@"  # Keeps the cell as text after it is edited.
    return cell

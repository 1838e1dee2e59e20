"""Parse numbers written in any common locale.

Only a cell such as 1,234 or 1.234 is ambiguous. It is resolved from the decimal marks that other
cells of its column use or, if those use none, that the sheet's other numeric columns use.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedmend.arrays import Bools, Floats
from fedmend.data.names import DEFAULT_MISSING_MARKERS
from fedmend.data.sheets.grid import SheetBlock, may_contain, to_string_array
from fedmend.names import normalize_name

_NUMERIC_STARTS = range(ord("+"), ord("9") + 1)
"""The ASCII codes of signs, decimal marks and digits."""
_OPPOSITE_MARK = {".": ",", ",": "."}
_GROUPING_ONLY_MARKS = "'’ \u00a0\u202f\u2009"
"""Thousands separators that are never decimal marks."""


def _build_ambiguous_pattern(mark: str) -> str:
    """Return a regex for cells in which `mark` could separate either thousands or decimals."""
    return rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"


def _build_grouped_pattern(grouping_marks: str, decimal_marks: str) -> str:
    """Return a regex for cells in which one of `grouping_marks` can separate thousands."""
    return rf"^[+-]?[1-9]\d{{0,2}}([{grouping_marks}]\d{{3}})+([{decimal_marks}]\d*)?$"


def _match_cells(cells: pa.Array, pattern: str) -> Bools:
    is_match: Bools = pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(False)
    return is_match


def _mask_native_numbers(block: SheetBlock, column_name: str) -> pa.Array:
    """Return the column with nulls in the cells that a workbook stores as numbers."""
    cells, masks = block.columns[column_name], block.native_number_masks
    return pc.if_else(masks[column_name], None, cells) if masks else cells


def _find_decimal_marks(cells: pa.Array) -> set[str]:
    """Return the marks that at least one of `cells` uses unambiguously for decimals."""

    def has_decimal(subset: pa.Array, mark: str) -> bool:
        subset = pc.utf8_trim_whitespace(subset)
        is_decimal = _match_cells(subset, rf"^[^{mark}]*[{mark}]\d+([eE][+-]?\d+)?$")
        return bool((is_decimal & ~_match_cells(subset, _build_ambiguous_pattern(mark))).any())

    # The first 256 cells usually decide, which avoids a scan of the whole column.
    candidates = [mark for mark in _OPPOSITE_MARK if may_contain(cells, mark)]
    return {
        mark for mark in candidates if has_decimal(cells[:256], mark) or has_decimal(cells, mark)
    }


class NumberParser:
    """Parses the numeric columns of one sheet. If `decimal_mark` is None, it is detected."""

    def __init__(self, decimal_mark: str | None) -> None:
        self._stated_marks = {decimal_mark} if decimal_mark else set()
        self._column_decimal_marks: dict[str, set[str]] = {}
        self._sheet_decimal_marks: set[str] = set()
        self._separator = ""

    def detect_decimal_marks(self, block: SheetBlock, column_names: Sequence[str]) -> None:
        """Record the decimal marks in `column_names`. Call this before parsing each `block`."""
        self._separator = block.separator
        for name in column_names:
            marks = self._column_decimal_marks.setdefault(name, set())
            if pa.types.is_string((cells := _mask_native_numbers(block, name)).type):
                marks |= _find_decimal_marks(cells)
        self._sheet_decimal_marks = set().union(*self._column_decimal_marks.values())

    def parse_column(
        self, block: SheetBlock, column_name: str, missing_markers: Sequence[str]
    ) -> tuple[Floats, Bools, Bools]:
        """Parse the column `column_name` of `block`, in which `missing_markers` mean no value.

        Returns:
            Three arrays of shape (rows,): the float64 values, NaN where missing; a mask of cells
            that are not numbers or overflow float32; and a mask of ambiguous cells.
        """
        cells = _mask_native_numbers(block, column_name)
        markers = [*map(normalize_name, missing_markers)]
        is_invalid = is_ambiguous = np.zeros(len(cells), bool)
        values = self._cast_plain_cells(column_name, cells, markers)
        if values is None:
            cells, is_invalid, is_ambiguous = self._rewrite_as_plain(column_name, cells, markers)
            values = _cast_cells(cells)
        if block.native_number_masks:
            is_native = block.native_number_masks[column_name]
            native = _cast_cells(pc.if_else(is_native, block.columns[column_name], None))
            values = np.where(is_native, native, values)
        if codes := [float(text) for text in markers if re.fullmatch(r"-?\d+(\.\d+)?", text)]:
            values = np.where(np.isin(values, codes), np.nan, values)
        return values, is_invalid | (np.abs(values) > np.finfo(np.float32).max), is_ambiguous

    def _get_decimal_marks(self, column_name: str) -> set[str]:
        column_marks = self._column_decimal_marks[column_name]
        return self._stated_marks or column_marks or self._sheet_decimal_marks

    def _is_decimal_mark(self, column_name: str, mark: str) -> bool:
        marks = self._get_decimal_marks(column_name)
        return marks == {mark} if marks else (mark, self._separator) == (".", ",")

    def _cast_plain_cells(
        self, column_name: str, cells: pa.Array, markers: list[str]
    ) -> Floats | None:
        """Cast `cells` directly, or return None if they need `_rewrite_as_plain` first."""
        if pa.types.is_string(cells.type):
            is_missing = ~_mask_numeric_starts(cells)
            for marker in markers:
                if marker and ord(marker[0]) in _NUMERIC_STARTS:
                    is_missing |= pc.equal(cells, marker).fill_null(False).to_numpy(False)
            if is_missing.any():
                texts = cells.filter(is_missing).unique().drop_null().to_pylist()
                if {text.lower() for text in texts} - {*markers, *DEFAULT_MISSING_MARKERS}:
                    return None
                validity = pa.array(np.append(np.zeros(cells.offset, bool), ~is_missing))
                cells = _replace_buffer(cells, 0, validity.buffers()[1])
            if may_contain(cells, ".") and not self._is_decimal_mark(column_name, "."):
                return None
            if self._is_decimal_mark(column_name, ","):
                cells = _replace_commas_with_points(cells)
        try:
            return _cast_cells(cells)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            return None

    def _rewrite_as_plain(
        self, column_name: str, cells: pa.Array, markers: list[str]
    ) -> tuple[pa.Array, Bools, Bools]:
        """Remove whitespace, booleans, thousands separators and decimal commas from `cells`.

        Returns the cells, null where there is no number, and masks of invalid and ambiguous ones.
        """
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells.cast(pa.string()))).fill_null("")
        is_missing = pc.is_in(cells, to_string_array([*markers, *DEFAULT_MISSING_MARKERS]))
        cells, is_missing = pc.if_else(is_missing, None, cells), is_missing.to_numpy(False)
        for pattern, replacement in (("^−", "-"), ("^true$", "1"), ("^false$", "0")):
            cells = pc.replace_substring_regex(cells, pattern, replacement)
        is_ambiguous = np.zeros(len(cells), bool)
        is_grouped = _match_cells(cells, _build_grouped_pattern(_GROUPING_ONLY_MARKS, ".,"))
        cells = _remove_marks(cells, _GROUPING_ONLY_MARKS, is_grouped)
        ambiguous_masks = {
            mark: _match_cells(cells, _build_ambiguous_pattern(mark)) for mark in _OPPOSITE_MARK
        }
        decimal_marks = self._get_decimal_marks(column_name)
        if not decimal_marks and self._is_point_implied(cells):
            decimal_marks = {"."}
            is_ambiguous |= ambiguous_masks[","]
        for mark, opposite_mark in _OPPOSITE_MARK.items():
            is_grouped = _match_cells(cells, _build_grouped_pattern(mark, opposite_mark))
            # A column with only cells such as 1.025 may have been exported in a different locale.
            is_supported = self._stated_marks or (~ambiguous_masks[mark] & ~is_missing).any()
            if not (decimal_marks == {opposite_mark} and is_supported):
                is_grouped &= ~ambiguous_masks[mark]
                if decimal_marks != {mark}:
                    is_ambiguous |= ambiguous_masks[mark]
            cells = _remove_marks(cells, mark, is_grouped)
        cells = _replace_commas_with_points(cells)
        is_number = _match_cells(cells, r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$")
        return pc.if_else(is_number, cells, None), ~is_number & ~is_missing, is_ambiguous

    def _is_point_implied(self, cells: pa.Array) -> bool:
        """Return whether 1.234 is a decimal in `cells`, when no cell of the sheet settles it."""
        if self._separator not in ("\t", "|"):
            return self._separator == ","
        if _match_cells(cells, r"^[+-]?\d{4,}$").any():  # Thousands are not separated.
            return True
        # Beside 3.250, a decimal 12 would be written 12.000, and 950 is of another magnitude.
        has_padding = _match_cells(cells, r"\.\d\d0$").any()
        return not _match_cells(cells, r"^[+-]?[1-9]\d*$" if has_padding else r"^[+-]?\d{3}$").any()


def _cast_cells(cells: pa.Array) -> Floats:
    values: Floats = cells.cast(pa.float64(), safe=False).to_numpy(False)
    return values


def _replace_commas_with_points(cells: pa.Array) -> pa.Array:
    """Replace in the whole data buffer at once, which is valid since no cell's length changes."""
    data = bytes(cells.buffers()[2] or b"").replace(b",", b".")
    return _replace_buffer(cells, 2, pa.py_buffer(data))


def _replace_buffer(cells: pa.Array, index: int, buffer: pa.Buffer) -> pa.Array:
    """Return `cells` with another validity (`index` 0) or data (2) buffer. No text is copied."""
    buffers = cells.buffers()
    buffers[index] = buffer
    return pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)


def _mask_numeric_starts(cells: pa.Array) -> Bools:
    """Return a mask of the strings whose first byte can start a number."""
    _, offset_buffer, data = cells.buffers()
    if not data:
        return np.zeros(len(cells), bool)
    offsets = np.frombuffer(offset_buffer, np.int32, len(cells) + 1, 4 * cells.offset)
    starts = np.frombuffer(data, np.uint8).take(offsets[:-1], mode="clip")
    is_numeric = (starts >= _NUMERIC_STARTS.start) & (starts < _NUMERIC_STARTS.stop)
    has_text = np.diff(offsets) > 0
    if cells.null_count:
        has_text &= cells.is_valid().to_numpy(False)
    return np.asarray(is_numeric & has_text)


def _remove_marks(cells: pa.Array, marks: str, mask: Bools) -> pa.Array:
    return pc.if_else(mask, pc.replace_substring_regex(cells, f"[{marks}]", ""), cells)

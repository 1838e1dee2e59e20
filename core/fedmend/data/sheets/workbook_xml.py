"""Check an xlsx file's size, and rewrite as text the few cells that calamine would misread."""

import io
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from fedmend.data import limits

_UNCOMPUTED_FORMULA_TEXT = b"#formula never computed: open and save the workbook"
_CELL = re.compile(rb"<(\w+:|)c\b([^>]*)(?<!/)>(.*?)</\1c>", re.DOTALL)
_FILLED_CELL_ADDRESS = re.compile(rb'c r="([A-Z]+)(\d+)"[^>/]*>')
_FORMULA_OR_LONG_INTEGER = re.compile(rb"f>|f [^>]*/>|v>\d{16}")
_ESCAPE_OR_ITS_START = re.compile(rb"_(?:(x005[Ff]_|x000[9A-Fa-f]_)|(?=x[0-9A-Fa-f]{4}_))")


def prepare_workbook(path: Path) -> IO[bytes]:
    """Return the workbook at `path` in memory. Raise LimitError if it is too large to load."""
    limits.check_limit(path.stat().st_size, limits.MAX_WORKBOOK_BYTES, "bytes in a workbook")
    if not zipfile.is_zipfile(path):
        return io.BytesIO(path.read_bytes())
    output = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(output, "w") as target:
        byte_count = limits.check_uncompressed_size(source)
        limits.check_limit(byte_count, limits.MAX_WORKBOOK_BYTES, "bytes in a workbook")
        width_by_style = _find_padded_styles(source)
        for name in dict.fromkeys(source.namelist()):
            xml = source.read(name)
            if re.search(r"(worksheets/[^/]+|sharedstrings)\.xml$", name, re.IGNORECASE):
                _check_extent(xml)
                if width_by_style or _FORMULA_OR_LONG_INTEGER.search(xml):
                    xml = _CELL.sub(partial(_rewrite_cell, width_by_style), xml)
                # Programs escape only whitespace and "_". In tile_x1024_y0, _x1024_ is literal.
                xml = _ESCAPE_OR_ITS_START.sub(lambda match: b"_" + (match[1] or b"x005F_"), xml)
            target.writestr(name, xml)
    output.seek(0)
    return output


def _find_padded_styles(archive: zipfile.ZipFile) -> dict[bytes, int]:
    """Return the digit count of each style with a format such as 000, which shows 7 as 007."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = {
        number_format.get("numFmtId"): number_format.get("formatCode", "")
        for number_format in styles.iterfind("{*}numFmts/*")
    }
    return {
        b"%d" % index: len(code)
        for index, style in enumerate(styles.iterfind("{*}cellXfs/*"))
        if re.fullmatch("00+", code := codes.get(style.get("numFmtId"), ""))
    }


def _check_extent(xml: bytes) -> None:
    """Bound the rectangle around a sheet's values, all of which calamine allocates."""
    if addresses := _FILLED_CELL_ADDRESS.findall(xml):
        letters, row_numbers = map(set, zip(*addresses, strict=True))
        last_letters = max(letters, key=lambda text: (len(text), text))
        width = sum((code - 64) * 26**power for power, code in enumerate(last_letters[::-1]))
        unit = "cells between A1 and a sheet's last value"
        limits.check_limit(width * max(map(int, row_numbers)), limits.MAX_SHEET_CELLS, unit)


def _rewrite_cell(width_by_style: dict[bytes, int], match: re.Match[bytes]) -> bytes:
    """Keep an integer's leading zeros and all its digits, and mark a formula with no result."""
    prefix, attribute_text, content = match.groups()
    attributes = dict(re.findall(rb"(\w+)=[\"']([^\"']*)", attribute_text))
    if attributes.get(b"t", b"n") != b"n":
        return match[0]
    value = re.search(rb"[<:]v>([^<]+)</", content)
    width = width_by_style.get(attributes.get(b"s", b"0"), 0)
    integer = value and re.fullmatch(rb"(-?\d+)(\.0)?", value[1])
    if integer and (width or (len(integer[1]) > 15 and not integer[2])):
        text = integer[1].zfill(width)
    elif not value and re.search(rb"[<:]f\b", content):
        text = _UNCOMPUTED_FORMULA_TEXT
    else:
        return match[0]
    address = b' r="%s"' % attributes[b"r"] if b"r" in attributes else b""
    return b'<%sc%s t="str"><%sv>%s</%sv></%sc>' % (prefix, address, prefix, text, prefix, prefix)

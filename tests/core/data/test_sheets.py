import csv
import re
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from fedmend.data import limits
from fedmend.data.sheets import read_sheet, write_sheet
from fedmend.errors import InvalidError, LimitError

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "x;=1", "x,=1", "x\n=1", '"=1']
CELLS = st.text("=+-@'\",;\t\n a0.é", max_size=8).map(str.strip)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
@given(cells=st.lists(st.tuples(CELLS, CELLS), max_size=5))
def test_written_cells_are_read_back_unchanged(tmp_path_factory, suffix, cells):
    path = tmp_path_factory.mktemp("sheet") / f"out.{suffix}"
    rows = [[f"00{index}", *pair] for index, pair in enumerate(cells)]
    write_sheet(path, ["id", "=a", "b"], rows)
    records = read_sheet(path, ["id", "=a", "b"])
    assert [(number, list(record.values())) for number, record in records] == list(
        enumerate(rows, 2)
    )


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@pytest.mark.parametrize("separator", ",;\t")
def test_written_text_has_no_formula_under_any_separator(tmp_path, suffix, separator):
    write_sheet(tmp_path / f"out.{suffix}", ["id", "=title"], [[text, text] for text in FORMULAS])
    with (tmp_path / f"out.{suffix}").open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
    assert [cell for cell in cells if re.match(r"\s*[=+\-@]", cell)] == []


def test_workbook_has_text_cells_and_drop_down_list(tmp_path):
    path = tmp_path / "out.xlsx"
    write_sheet(
        path, ["id", "answer"], [[text, None] for text in FORMULAS], {"answer": ["=a", "b"]}
    )
    visible, hidden = openpyxl.load_workbook(path).worksheets
    assert {cell.data_type for cell in (*visible["A"], *hidden["A"])} == {"s"}
    assert [cell.value for cell in hidden["A"]] == ["=a", "b"]
    assert "B5" in visible.data_validations.dataValidation[0].sqref
    assert path.stat().st_mode & 0o077 == 0


def test_failed_write_leaves_existing_file_unchanged(tmp_path):
    path = tmp_path / "out.xlsx"
    path.write_text("old")
    with pytest.raises(InvalidError, match="write CSV instead"):
        write_sheet(path, ["id"], [["\x01"]])
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_records_have_sheet_row_numbers_and_short_rows_are_padded(tmp_path):
    path = tmp_path / "list.csv"
    path.write_text('Worklist\n\n ID ;Answer\n007;"two\nlines"\n\n008\n')
    assert read_sheet(path, ["id", "answer"], ["reader"]) == [
        (4, {"id": "007", "answer": "two\nlines"}),
        (6, {"id": "008", "answer": ""}),
    ]


def test_zip_bomb_raises_limit_error(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RESIDENT_BYTES", 1 << 20)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(2 << 20))
    with pytest.raises(LimitError, match="200 times its size"):
        read_sheet(tmp_path / "bomb.xlsx", ["id"])


def test_text_like_an_xml_escape_survives_a_workbook(tmp_path):
    ids = ["tile_x1024_y0", "_x000D_", "_x005F_x0041_", "_x0041_x0042_"]
    write_sheet(tmp_path / "a.xlsx", ["id"], [[sample] for sample in ids])
    assert [record["id"] for _, record in read_sheet(tmp_path / "a.xlsx", ["id"])] == ids
    # Calamine alone decodes escapes as Excel does.
    sheet = CalamineWorkbook.from_path(tmp_path / "a.xlsx").get_sheet_by_index(
        0, load_merged_cells=False
    )
    assert [row[0] for row in sheet.to_python()] == ["id", *ids]


@given(
    rows=st.lists(st.lists(st.text('a", \n', max_size=4), min_size=1, max_size=3), max_size=70),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_ragged_and_quoted_rows_match_the_csv_module(tmp_path_factory, rows, quoting):
    path = tmp_path_factory.mktemp("sheet") / "a.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, quoting=quoting).writerows([["x", "y", "z"], *rows])
    expected = [
        (number, dict(zip("xyz", [*map(str.strip, row), "", ""], strict=False)))
        for number, row in enumerate(rows, 2)
        if "".join(row).strip()
    ]
    assert read_sheet(path, ["x", "y", "z"]) == expected

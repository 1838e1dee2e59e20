import zipfile

import openpyxl
from numpy.testing import assert_array_equal

from fedmend.data import inspect_source, load_dataset
from tests.support.samples import make_data_study
from tests.support.tables import (
    CLEAN_CSV,
    ID_SPEC,
    NAN,
    ROWS,
    SPEC,
    make_id_rows,
    save_csv,
    save_workbook,
)


def test_workbook_gives_same_digest_and_duplicate_sheet_is_reported(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Patients")
    body = [[7, 63, "yes", 2.3, "NA"], [], [7.0, None, "No", "-0,5", "sévère"]]
    for row in [["Ward 3"], ROWS[0], *body, ["008", "41", None, 1.125, "NA"]]:
        sheet.append(row)
    sheet["A3"].number_format = "000"
    workbook.save(tmp_path / "data.xlsx")
    assert (
        load_dataset(SPEC, tmp_path / "data.xlsx").digest
        == load_dataset(SPEC, save_csv(tmp_path, CLEAN_CSV)).digest
    )
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "data.xlsx")
    assert "several sheets" in inspect_source(SPEC, tmp_path / "data.xlsx").problems[0]


def test_native_workbook_numbers_do_not_determine_decimal_mark(tmp_path):
    spec = make_data_study(kind="table", features=["x", "y"])
    rows = [["x", "y", "label"], [1.125, 0.5, "cat"], ["213.202", 2, "cat"], [950, 3, "cat"]]
    (problem,) = inspect_source(spec, save_workbook(tmp_path / "a.xlsx", rows)).problems
    assert "row 3, column 'x': '213.202' could hold decimals or thousands" in problem
    rows.append(["1.234,5", 4, "cat"])
    actual = load_dataset(spec, save_workbook(tmp_path / "a.xlsx", rows)).features[:, 0]
    assert actual.tolist() == [1.125, 213_202, 950, 1_234.5]


def test_formula_uses_saved_result_and_is_reported_without_one(tmp_path):
    spec = make_data_study(kind="table", features=["x"])
    cells = [5, "=1+1", 6, '=""', "=2+2"]
    path = save_workbook(tmp_path / "a.xlsx", [["x", "label"], *([cell, "cat"] for cell in cells)])
    problems = inspect_source(spec, path).problems
    assert [problem[:5] for problem in problems] == ["row 3", "row 5", "row 6"]
    assert "formula never computed" in problems[0]
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            text = old.read(name).decode().replace('><f>""', ' t="str"><f>""')
            text = text.replace("1+1</f><v />", "1+1</f><v>2</v>")
            text = text.replace("2+2</f><v />", "2+2</f><v>4</v>")
            new.writestr(name, text)
    assert_array_equal(load_dataset(spec, tmp_path / "b.xlsx").features[:, 0], [5, 2, 6, NAN, 4])


def rewrite_workbook(path, *replacements):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            for old, new in replacements:
                text = text.replace(old, new)
            archive.writestr(name, text)


def test_strict_workbook_with_odd_styles_and_escapes_is_read(tmp_path):
    cells = ["P1_x000D_", "tile_x1024_x0000_", "a_x005F_x000D_", 4_417_002_938_100_007, 5]
    path = save_workbook(tmp_path / "a.xlsx", [[], *([None, *row] for row in make_id_rows(cells))])
    transitional, strict = "http://schemas.openxmlformats.org", "http://purl.oclc.org/ooxml"
    rewrite_workbook(
        path,
        (f"{transitional}/spreadsheetml/2006", f"{strict}/spreadsheetml"),
        (f"{transitional}/officeDocument/2006", f"{strict}/officeDocument"),
        ('patternType="gray125"', 'patternType="unknown"'),
        ("<v>5</v>", "<v>9007199254740993</v>"),
    )
    dataset = load_dataset(ID_SPEC, path)
    assert dataset.ids == ["P1", cells[1], "a_x000D_", "4417002938100007", "9007199254740993"]
    assert dataset.find_row_index("P1_x000D_", dataset.compute_row_digest(0)) == 0
    rewrite_workbook(path, ("4417002938100007", "4.4170029381E+15"))
    (problem,) = inspect_source(ID_SPEC, path).problems
    assert problem.startswith("row 6: the id '4.4170029381000000E+15' was rounded")


def test_workbook_error_cell_and_distant_cell_are_reported(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", [["id", "x", "label"], ["a", "#DIV/0!", "cat"]])
    assert "'#DIV/0!' is not a usable number" in inspect_source(ID_SPEC, path).problems[0]
    rewrite_workbook(path, ('r="C2"', 'r="XFD1048576"'))
    assert "33,554,432 cells" in inspect_source(ID_SPEC, path).problems[0]

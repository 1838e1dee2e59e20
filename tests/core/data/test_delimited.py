import csv
import gzip

import pytest

from fedmend.data import inspect_source, limits, load_dataset
from tests.support.samples import make_data_study
from tests.support.tables import (
    CLEAN_CSV,
    ROWS,
    SPEC,
    format_csv,
    save_csv,
)


@pytest.fixture(params=[limits.BLOCK_BYTES, 1], ids=["whole", "streamed"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", request.param)
    monkeypatch.setattr(limits, "RESIDENT_BYTES", request.param)


CSV_VARIANTS = {
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "decimal commas": CLEAN_CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": format_csv([[cell.replace(".", ",") for cell in row] for row in ROWS]),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "separator hint": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "BOM": CLEAN_CSV.encode("utf-8-sig"),
    "Unicode text": CLEAN_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without BOM": CLEAN_CSV.encode("utf-16-be"),
    "cp1252": CLEAN_CSV.encode("cp1252"),
    "Macintosh": CLEAN_CSV.replace("\n", "\r").encode("mac_roman"),
    "gzip": gzip.compress(CLEAN_CSV.encode("cp1252")),
    "SAS": CLEAN_CSV.replace("?", ".").replace(",,", ",.,"),
    "unlabelled rows": CLEAN_CSV.replace("\n7,", "\n9,1,no,1,\nTotal,n=3,,,?\n7,"),
    "REDCap": format_csv(
        [
            [*ROWS[0], "redcap_repeat_instrument"],
            *([*row, ""] for row in ROWS[1:]),
            ["007", "", "", "", "", "vitals"],
            ["008", "", "", "", "NA", "vitals"],
        ]
    ),
    "long quoted cell": format_csv([[*ROWS[0], "x"], *([*row, 'a"\n' * 60] for row in ROWS[1:])]),
    "cp1252 and NUL in other columns": format_csv([["Zoë\0", *row] for row in ROWS])
    .encode()
    .replace("ë".encode(), "ë".encode("cp1252")),
    "dates in other columns": format_csv([[*row, "01/02/2024"] for row in ROWS]),
    "decomposed accents": CLEAN_CSV.replace("é", "e\u0301"),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no last newline": CLEAN_CSV.rstrip(),
    "capitals": CLEAN_CSV.upper().replace("ST_", "ST "),
    "spaces": CLEAN_CSV.replace(",", " ,\u00a0"),
    "quotes after spaces": format_csv(ROWS, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "empty rows": "\n" + CLEAN_CSV.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Ward 3, exported on Monday; age in years\n\n" + CLEAN_CSV,
    "trailing separators": CLEAN_CSV.replace("\n", ",,\n"),
    "other columns": format_csv([["a,\nb", *reversed(row)] for row in ROWS]),
    "R": CLEAN_CSV.replace("?", "NA").replace(",,", ",NA,"),
    "other spellings": CLEAN_CSV.replace("63", "+6.3E1").replace("-", "\u2212"),
}


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_table_variant_gives_same_digest(tmp_path, name):
    expected_digest = load_dataset(SPEC, save_csv(tmp_path, CLEAN_CSV)).digest
    assert load_dataset(SPEC, save_csv(tmp_path, CSV_VARIANTS[name])).digest == expected_digest


@pytest.mark.usefixtures("block_size")
def test_all_problems_are_reported_with_sheet_row_numbers(tmp_path):
    valid_rows = "".join(f"g{index},50,no,1,NA\n" for index in range(60))
    invalid_rows = "007,old,no,1,NA\n\n,50,pipe,1,mild\n9,50,no,1,NA,x\n10,50,no,1\n"
    report = inspect_source(
        SPEC, save_csv(tmp_path, f"Title\n{CLEAN_CSV}{valid_rows}{invalid_rows}")
    )
    assert (report.rows, report.classes, report.digest) == (66, {"sévère": 1, "NA": 64}, None)
    assert sorted(problem.partition(";")[0] for problem in report.problems) == [
        "row 66, column 'age': 'old' is not a usable number",
        "row 66: duplicate id '007', first at row 3",
        "row 68, column 'smoker': 'pipe' is not one of no, yes",
        "row 68: no id",
        "row 68: unknown class 'mild'",
        "row 69: more cells than the header has",
        "row 70: fewer cells than the header has",
    ]
    assert report.notes == ["rows with no label left out: 1, the first at row 70"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (CLEAN_CSV.splitlines()[0], "no samples"),
        (CLEAN_CSV.replace("smoker", "smokes"), "no column named 'smoker' (is it 'smokes'?)"),
        (CLEAN_CSV.replace("label", "label,Age"), "columns 2 and 6 are both named"),
        (
            CLEAN_CSV.replace("label", "label,note").replace("NA\n", 'NA,"x\n', 1),
            "row 2: a quotation",
        ),
        (b"\x89PNG\0\0\0\r", "not a CSV"),
        (
            CLEAN_CSV.encode().replace(b"008", b"00\xe9"),
            "row 4, column 'patient': '00\ufffd' is not",
        ),
        (
            CLEAN_CSV.replace("age", "âge").encode("cp1252"),
            "'age'; the header has 'patient', 'âge'",
        ),
        (gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12], "gzip file is truncated"),
        (CLEAN_CSV.replace("7,?", '"7,?').replace("008", '"008"'), "row 3: a quotation"),
        (CLEAN_CSV.replace("008", "4.41700E+15"), "row 4: the id '4.41700E+15' was rounded"),
        (CLEAN_CSV.replace(",NA", ",").replace("sévère", "?"), "no row has both a label"),
        (CLEAN_CSV.replace("63", "2024-02-01"), "'2024-02-01' is not a usable number"),
        (b"PK\x03\x04 cut short", "not a readable xlsx"),
        (b"PAR1 cut short", "not a readable Parquet"),
        (b"\xd0\xcf\x11\xe0", "not a readable xlsx, xls"),
        (CLEAN_CSV + "x" * (limits.MAX_LINE_CHARACTERS + 1), "characters per line"),
        (CLEAN_CSV + "x" * 1_001 + ",1,no,1,NA", "characters per id"),
        ("x," * limits.MAX_COLUMNS + CLEAN_CSV, "16,384 columns"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_is_reported_with_cause(tmp_path, content, cause):
    (problem,) = inspect_source(SPEC, save_csv(tmp_path, content)).problems
    assert cause in problem


@pytest.mark.parametrize("name", ["semicolons", "other columns"])
def test_row_count_above_limit_is_reported(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    assert inspect_source(SPEC, save_csv(tmp_path, CSV_VARIANTS[name])).problems == [
        "more than the limit of 2 rows"
    ]


@pytest.mark.parametrize(
    ("encoding", "classes", "sample"),
    [
        ("cp1252", ["cat", "dog"], "Hélène"),
        ("cp1250", ["złośliwy", "łagodny"], "Paweł"),
        ("cp1251", ["да", "нет"], "Иванов"),
        ("cp932", ["陽性", "陰性"], "山田"),
    ],
)
def test_windows_code_page_is_decoded(tmp_path, encoding, classes, sample):
    spec = make_data_study(classes, kind="table", id="id", features=["x"])
    content = f"id,x,label\n{sample},1,{classes[1]}\nb,2,{classes[0]}\n".encode(encoding)
    dataset = load_dataset(spec, save_csv(tmp_path, content))
    assert (dataset.ids, dataset.labels.tolist()) == ([sample, "b"], [1, 0])

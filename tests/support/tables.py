"""A small table, and functions that save tables in each format."""

import csv
import io

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet

from tests.support.samples import make_data_study

SPEC = make_data_study(
    ["sévère", "NA"],
    kind="table",
    id="patient",
    features=["age", "smoker", "st_depression"],
    categories={"smoker": ["no", "yes"]},
)

CLEAN_CSV = """\
patient,age,smoker,st_depression,label
007,63,yes,2.3,NA
7,?,no,-0.5,sévère
008,41,,1.125,NA
"""

ROWS = list(csv.reader(io.StringIO(CLEAN_CSV)))

NAN = np.nan


def save_csv(tmp_path, content):
    path = tmp_path / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def save_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def save_parquet(tmp_path, **columns):
    defaults = {
        "patient": ["a"],
        "age": [63],
        "smoker": ["no"],
        "st_depression": [1],
        "label": ["NA"],
    }
    pyarrow.parquet.write_table(pa.table(defaults | columns), tmp_path / "data.parquet")
    return tmp_path / "data.parquet"


ID_SPEC = make_data_study(kind="table", id="id", features=["x"])


def make_id_rows(ids):
    return [["id", "x", "label"], *([sample, index, "cat"] for index, sample in enumerate(ids))]

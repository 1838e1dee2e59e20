from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fedmend.data import fingerprint_source, inspect_source, load_dataset
from tests.support.tables import CLEAN_CSV, NAN, ROWS, SPEC, format_csv, save_csv, save_workbook


def test_clean_table_gives_expected_ids_labels_and_features(tmp_path):
    dataset = load_dataset(SPEC, save_csv(tmp_path, CLEAN_CSV))
    assert (dataset.ids, dataset.labels.tolist()) == (["007", "7", "008"], [1, 0, 1])
    expected = [[63, 0, 1, 2.3], [NAN, 1, 0, -0.5], [41, NAN, NAN, 1.125]]
    assert_array_equal(dataset.features, np.float32(expected), strict=True)
    assert dataset.render_row(1) == {"age": "", "smoker": "no", "st_depression": "-0.5"}


RECORDS = st.lists(
    st.tuples(
        st.text("07A-", min_size=1, max_size=4) | st.dates(date(1901, 1, 1)).map(str),
        st.none() | st.integers(-(10**7), 10**7),
        st.sampled_from(["no", "yes", None]),
        st.none() | st.integers(-(10**6), 10**6).map(lambda number: number / 100),
        st.sampled_from(SPEC.classes),
        st.dates(date(1901, 1, 1)),
    ),
    min_size=1,
    max_size=6,
    unique_by=lambda record: record[0],
)


@given(records=RECORDS, separator=st.sampled_from(",;\t|"), mark=st.sampled_from(".,"))
def test_every_format_round_trips_values(tmp_path_factory, records, separator, mark):
    directory, header = tmp_path_factory.mktemp("formats"), [*ROWS[0], "seen"]
    text_rows = [
        ["" if cell is None else str(cell).replace(".", mark) for cell in row] for row in records
    ]
    workbook_rows = [
        [date.fromisoformat(row[0]) if len(row[0]) > 4 else row[0], *row[1:]] for row in records
    ]
    table = pa.table(list(map(list, zip(*records, strict=True))), names=header)
    pyarrow.parquet.write_table(table, directory / "a.parquet")
    save_csv(directory, format_csv([header, *text_rows], delimiter=separator))
    save_workbook(directory / "a.xlsx", [header, *workbook_rows])
    one_hot = {"no": [1, 0], "yes": [0, 1], None: [None, None]}
    expected = np.float32([[row[1], *one_hot[row[2]], row[3]] for row in records])
    for path in directory.iterdir():
        dataset = load_dataset(SPEC, path)
        assert dataset.ids == [row[0] for row in records]
        assert [SPEC.classes[label] for label in dataset.labels] == [row[4] for row in records]
        assert_array_equal(dataset.features, expected)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet"])
@given(fraction=st.floats(0, 0.999), random_bytes=st.binary(min_size=1, max_size=3))
def test_corrupt_file_is_reported_or_keeps_row_count(
    tmp_path_factory, name, fraction, random_bytes
):
    path = tmp_path_factory.mktemp("corrupt") / name
    if name == "a.xlsx":
        save_workbook(path, ROWS)
    elif name == "a.parquet":
        pyarrow.parquet.write_table(pa.table(list(zip(*ROWS[1:], strict=True)), ROWS[0]), path)
    else:
        path.write_bytes(CLEAN_CSV.encode())
    content = path.read_bytes()
    offset = int(fraction * len(content))
    path.write_bytes(content[:offset] + random_bytes + content[offset + len(random_bytes) :])
    report = inspect_source(SPEC, path)
    assert report.problems or report.rows == 3


def test_frequent_problem_does_not_hide_other_problems(tmp_path):
    body = "".join(f"p{index},old,no,1,NA\n" for index in range(500))
    problems = inspect_source(
        SPEC, save_csv(tmp_path, CLEAN_CSV + body + "x,1,no,1,mild\n")
    ).problems
    assert len(problems) == 22
    assert problems[-1] == "and 480 more bad cells in column 'age'"
    assert "unknown class 'mild'" in problems[0]


def test_row_digest_depends_only_on_features(tmp_path):
    path = save_csv(tmp_path, CLEAN_CSV)
    before, fingerprint = load_dataset(SPEC, path), fingerprint_source(SPEC, path)
    changed = [ROWS[0], ROWS[3], ["7", "50", *ROWS[2][2:]], [*ROWS[1][:4], "sévère"]]
    after = load_dataset(SPEC, save_csv(tmp_path, format_csv(changed)))
    is_unchanged = [
        before.compute_row_digest(index) == after.compute_row_digest(2 - index)
        for index in range(3)
    ]
    assert is_unchanged == [True, False, True]
    assert fingerprint_source(SPEC, path) != fingerprint


@pytest.mark.parametrize(("old", "new"), [("007", "07"), ("63", "64"), ("2.3,NA", "2.3,sévère")])
def test_digest_depends_on_ids_features_and_labels(tmp_path, old, new):
    expected_digest = load_dataset(SPEC, save_csv(tmp_path, CLEAN_CSV)).digest
    assert (
        load_dataset(SPEC, save_csv(tmp_path, CLEAN_CSV.replace(old, new))).digest
        != expected_digest
    )

import pytest

from fedmend.data import inspect_source, load_dataset
from tests.support.samples import make_data_study
from tests.support.tables import ID_SPEC, SPEC, format_csv, make_id_rows, save_csv, save_parquet


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["44170029381.0", "7,00", "A1"], ["44170029381", "7", "A1"]),
        (["99999", "1e+05", "4.4170029381E10"], ["99999", "100000", "44170029381"]),
        (["1.0", "1.1"], ["1.0", "1.1"]),
        (["1E5", "007", "a.b"], ["1E5", "007", "a.b"]),
    ],
)
def test_float_ids_are_restored_and_former_ids_are_found(tmp_path, cells, expected):
    dataset = load_dataset(ID_SPEC, save_csv(tmp_path, format_csv(make_id_rows(cells))))
    assert dataset.ids == expected
    for index, cell in enumerate(cells):
        assert dataset.find_row_index(cell, dataset.compute_row_digest(index)) == index
        assert dataset.find_row_index(cell, dataset.compute_row_digest(index - 1)) is None


@pytest.mark.parametrize("cell", ["4.417E+11", "4,41700E+15", "4.417e+10", "19007199254740992.0"])
def test_rounded_id_is_reported(tmp_path, cell):
    path = save_csv(tmp_path, format_csv(make_id_rows(["1", cell])))
    (problem,) = inspect_source(ID_SPEC, path).problems
    assert f"row 3: the id '{cell}' was rounded" in problem


def test_parquet_float_ids_are_whole_numbers(tmp_path):
    dataset = load_dataset(SPEC, save_parquet(tmp_path, patient=[44_170_000_000.0]))
    assert dataset.ids == ["44170000000"]


def test_positional_ids_count_unlabelled_rows(tmp_path):
    spec = make_data_study(kind="table", features=["x"])
    assert load_dataset(spec, save_csv(tmp_path, "x,label\n1,cat\n2,\n\n3,dog")).ids == ["1", "3"]

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fedmend.data import DataError, load_dataset
from tests.support.samples import make_data_study
from tests.support.tables import NAN, format_csv, save_csv


def load_first_column(tmp_path, cells, other_cell="1", separator=";", **data):
    spec = make_data_study(kind="table", features=["x", "y"], **data)
    rows = [["x", "y", "label"], *([cell, other_cell, "cat"] for cell in cells)]
    return (
        load_dataset(spec, save_csv(tmp_path, format_csv(rows, delimiter=separator)))
        .features[:, 0]
        .tolist()
    )


@pytest.mark.parametrize(
    ("cells", "other_cell", "separator", "expected"),
    [
        (["1.125", "2"], "1", ",", [1.125, 2]),
        (["1.125", "2"], "0.5", ";", [1.125, 2]),
        (["1,125", "2"], "0,5", ";", [1.125, 2]),
        (["1.125", "950"], "0,5", ";", [1_125, 950]),
        (["1,125", "950"], "0.5", ",", [1_125, 950]),
        (["1.125", "0.5"], "0,5", ";", [1.125, 0.5]),
        (["1.234,5", "1 234,5", "1'234.5", "1,234,567"], "1", ";", [1_234.5] * 3 + [1_234_567]),
        (["1.125", "2"], "1", "\t", [1.125, 2]),
        (["1.250", "1.125"], "1", "\t", [1.25, 1.125]),
        (["1.125", "950", "2000"], "1", "\t", [1.125, 950, 2_000]),
        (["TRUE", "false"], "1", ",", [1, 0]),
    ],
)
def test_decimal_mark_is_inferred_from_other_cells(
    tmp_path, cells, other_cell, separator, expected
):
    assert load_first_column(tmp_path, cells, other_cell, separator) == expected


@pytest.mark.parametrize(
    ("cells", "other_cell", "separator"),
    [
        (["1,125", "950"], "1", ";"),
        (["1.125", "950"], "1", ";"),
        (["1,125", "950"], "1", ","),
        (["1.025", "1.010"], "0,5", ";"),
        (["1.125", "0.5", "0,5"], "1", ";"),
        (["3.251", "950"], "1", "\t"),
        (["3.250", "12"], "1", "|"),
    ],
)
def test_ambiguous_number_raises_data_error(tmp_path, cells, other_cell, separator):
    with pytest.raises(DataError, match=r"row 2, column 'x': .* decimals or thousands"):
        load_first_column(tmp_path, cells, other_cell, separator)


@pytest.mark.parametrize("cell", ["<5", "12%", "1.2.3", "1,2,3", "inf", "1e39", "0x10", "1 2"])
def test_invalid_number_raises_data_error(tmp_path, cell):
    with pytest.raises(DataError, match=r"row 3, column 'x': .* not a usable number"):
        load_first_column(tmp_path, ["1", cell])


def test_numeric_missing_marker_matches_by_value(tmp_path):
    actual = load_first_column(tmp_path, ["-9", "-9.0", "Unknown", "9"], missing=["-9", "unknown"])
    assert_array_equal(actual, [NAN, NAN, NAN, 9])


@pytest.mark.parametrize("mark", ["-", ".", "99,9", "?", "Not Done", "NA", "NaN", " "])
def test_any_missing_marker_gives_nan(tmp_path, mark):
    actual = load_first_column(tmp_path, [mark, "1,5"], missing=["-", ".", "99,9", "?", "not done"])
    assert_array_equal(actual, [NAN, 1.5])


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,"]))
def test_numbers_round_trip_in_every_locale(tmp_path_factory, values, marks):
    translation = str.maketrans(",.", marks)
    cells = [f"{value:,.3f}".translate(translation) for value in [*values, 0.5]]
    actual = load_first_column(tmp_path_factory.mktemp("locale"), cells)
    assert_array_equal(actual[:-1], np.float32([float(f"{value:.3f}") for value in values]))

import re

import numpy as np
import pytest

from fedmend.errors import InvalidError
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.datasets.settings import DataSettings
from fedmend_workbench.scenario.build import build_instance
from fedmend_workbench.scenario.spec import Scenario
from tests.support.scenarios import make_blob_arrays

VALID_ARRAYS = make_blob_arrays(20)
STUDY_TEMPLATE = """
classes = ["no", "yes"]
selector = "uniform"
[data]
kind = "table"
features = ["age", "ward"]
categories = { ward = ["a", "b"] }
TEST
[budget]
stages = 2
reviews_per_stage = 5
"""


def load_npz(directory, arrays, **settings):
    np.savez(
        directory / "x.npz", **{key: array for key, array in arrays.items() if array is not None}
    )
    return load_corpus(DataSettings(source=str(directory / "x.npz"), **settings), directory)


def replace_value(array, row_index, value):
    array = array.astype(float)
    array[row_index] = value
    return array


def test_npz_with_unusual_dtypes_and_layouts_is_normalized(tmp_path):
    overrides = {
        "x_train": np.asfortranarray(VALID_ARRAYS["x_train"], ">f8"),
        "site": [b"x", b"y"] * 10,
    }
    corpus = load_npz(
        tmp_path, VALID_ARRAYS | overrides | {"y_train": VALID_ARRAYS["y_train"][:, None] * 1.0}
    )
    assert (corpus.train.features == VALID_ARRAYS["x_train"]).all()
    assert corpus.train.labels.tolist() == VALID_ARRAYS["y_train"].tolist()
    assert corpus.row_sites[:2].tolist() == ["x", "y"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (
            {"x_train": replace_value(VALID_ARRAYS["x_train"], 7, np.nan)},
            "NaN or infinity in 1 rows, the first",
        ),
        (
            {"x_test": replace_value(VALID_ARRAYS["x_test"], 3, 1e300)},
            "x_test holds NaN or infinity",
        ),
        ({"x_train": np.array([["1"]] * 20)}, "x_train must hold numbers"),
        ({"x_train": np.array([[None]] * 20)}, "not a .npz file of plain arrays"),
        ({"x_test": VALID_ARRAYS["x_test"][:, :5]}, "x_test has rows of shape (5,)"),
        ({"y_train": None}, "has no y_train"),
        ({"y_test": None}, "has no y_test"),
        ({"y_train": VALID_ARRAYS["y_train"][:19]}, "expected 20 labels"),
        ({"y_train": replace_value(VALID_ARRAYS["y_train"], 4, -1)}, "y_train[4] is -1.0"),
        ({"y_given": replace_value(VALID_ARRAYS["y_train"], 4, np.nan)}, "y_given[4] is nan"),
        ({"y_train": replace_value(VALID_ARRAYS["y_train"], 4, 1e9)}, "the limit is 1,000 classes"),
        ({"site": np.zeros(3, int)}, "site must hold an integer or name for each of 20 rows"),
    ],
)
def test_invalid_array_raises_error_that_names_it(tmp_path, arrays, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        load_npz(tmp_path, VALID_ARRAYS | arrays)


@pytest.mark.parametrize(
    ("source", "message"),
    [("absent.npz", "No such file"), ("cifar-10", "did you mean 'cifar10'"), ("x.csv", ".npz")],
)
def test_invalid_source_raises_error_that_names_it(tmp_path, source, message):
    with pytest.raises(InvalidError, match=message):
        load_corpus(DataSettings(source=source), tmp_path)


def test_row_sample_keeps_sites_and_labels_aligned(tmp_path):
    indices = np.arange(20)
    arrays = {"x_train": indices[:, None], "y_train": indices, "y_given": indices, "site": indices}
    corpus = load_npz(tmp_path, arrays, rows=8)
    sampled_indices = corpus.train.features[:, 0].tolist()
    assert len(set(sampled_indices)) == 8
    assert (
        sampled_indices
        == corpus.train.labels.tolist()
        == corpus.given_labels.tolist()
        == corpus.row_sites.tolist()
    )


def test_pca_is_fitted_on_training_rows_only(tmp_path):
    corpus = load_npz(tmp_path, VALID_ARRAYS, components=2)
    centre = VALID_ARRAYS["x_train"].mean(0)
    axes = np.linalg.svd(VALID_ARRAYS["x_train"] - centre)[2][:2]
    expected = np.abs((VALID_ARRAYS["x_test"] - centre) @ axes.T)
    assert np.abs(corpus.test.features) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("test_line", "row_counts"), [("", (32, 8)), ('test = "north.csv"', (40, 20))]
)
def test_study_file_and_site_tables_build_an_instance(tmp_path, test_line, row_counts):
    (tmp_path / "study.toml").write_text(STUDY_TEMPLATE.replace("TEST", test_line))
    (tmp_path / "north.csv").write_text("age,ward,label\n" + "50,a,yes\n" * 20)
    (tmp_path / "east.csv").write_text("Ward;Age;Label\n" + "b;?;No\n" * 20)
    (tmp_path / "s.toml").write_text(
        '[data]\nstudy = "study.toml"\nsites = { north = "north.csv", east = "east.csv" }'
    )
    scenario = Scenario.load(tmp_path / "s.toml")
    instance = build_instance(scenario, load_corpus(scenario.data, tmp_path), 0)
    assert instance.sites == ("east", "north")
    assert (len(instance.true_labels), len(instance.test_set.labels)) == row_counts
    assert set(instance.true_labels[instance.get_row_slice("east")]) == {0}
    np.testing.assert_equal(instance.features[[0, -1]], [[np.nan, 0, 1], [50, 1, 0]])
    spec = instance.build_study_spec(scenario.arms[0])
    assert (spec.selector, spec.budget.total, spec.classes) == ("uniform", 10, ("no", "yes"))


def test_npz_group_gives_patient_indices(tmp_path):
    corpus = load_npz(tmp_path, VALID_ARRAYS | {"group": ["7", "b", "7.0", " B"] * 5})
    assert corpus.patients.tolist() == [0, 1] * 10
    with pytest.raises(InvalidError, match=r"group\[3\] is blank"):
        load_npz(tmp_path, VALID_ARRAYS | {"group": replace_value(np.arange(20), 3, np.nan)})


def test_equal_patient_ids_at_different_sites_are_different_patients(tmp_path):
    (tmp_path / "study.toml").write_text(
        'name = "s"' + STUDY_TEMPLATE.replace("TEST", 'group = "mrn"\ntest = "test.csv"')
    )
    (tmp_path / "a.csv").write_text("mrn,age,ward,label\n1,5,a,no\n2,6,a,no\n1,7,b,yes")
    (tmp_path / "test.csv").write_text("age,ward,label\n5,a,no")
    sites = dict.fromkeys(["x", "y"], tmp_path / "a.csv")
    corpus = load_corpus(DataSettings(study=tmp_path / "study.toml", sites=sites), tmp_path)
    assert corpus.patients.tolist() == [0, 1, 0, 2, 3, 2]

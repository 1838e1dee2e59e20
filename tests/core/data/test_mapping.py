import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedmend.data import SiteMapping, fingerprint_source, inspect_source, load_dataset
from fedmend.errors import InvalidError
from tests.support.samples import make_data_study, make_noise, save_image

SPEC = make_data_study(
    ["no", "yes"],
    kind="table",
    id="patient",
    features=["sex", "cholesterol", "temperature", "smoker"],
    categories={"smoker": ["never", "current"]},
)
STUDY_CSV = """\
patient,sex,cholesterol,temperature,smoker,label
a,0,200,100,never,no
b,1,,50,current,yes
c,0,240,68,,yes
"""
SITE_CSV = """\
MRN,sex,chol (mmol/l),temperature,smoker,label
a,0,5,50,1,N
b,1,0,25,2,Y
d,1,5,25,2,9
c,0,6,34,9,pos
"""
MAPPING_TOML = """
columns = { patient = "mrn", cholesterol = "chol (mmol/l)" }
classes = { no = "N", yes = ["Y", "pos"] }
categories.smoker = { never = 1, current = 2 }
missing = { cholesterol = 0, smoker = 9, label = 9 }
units = { cholesterol = 40, temperature = { factor = 2 } }
"""


def save_csv(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    return tmp_path / "a.csv"


def parse_mapping(text):
    return SiteMapping.from_toml(text, "site.toml")


def test_mapped_table_gives_the_digest_of_the_study_form(tmp_path):
    expected_digest = load_dataset(SPEC, save_csv(tmp_path, STUDY_CSV)).digest
    path, mapping = save_csv(tmp_path, SITE_CSV), parse_mapping(MAPPING_TOML)
    assert load_dataset(SPEC, path, mapping=mapping).digest == expected_digest
    assert inspect_source(SPEC, path, mapping=mapping).digest == expected_digest
    assert fingerprint_source(SPEC, path, mapping=mapping) != fingerprint_source(SPEC, path)


def test_digest_from_before_a_unit_conversion_finds_its_row(tmp_path):
    path = save_csv(tmp_path, STUDY_CSV)
    former_digest = load_dataset(SPEC, path).compute_row_digest(2)
    mapping = parse_mapping("units.temperature = { factor = 1.5, offset = -2 }")
    dataset = load_dataset(SPEC, path, mapping=mapping)
    assert_array_equal(dataset.features[:, 2], [148, 73, 100])
    assert dataset.find_row_index("c", former_digest) == 2
    assert dataset.find_row_index("a", former_digest) is None


@pytest.mark.parametrize(("mark", "expected"), [(".", [3.25, 950]), (",", [3_250, 950])])
def test_decimal_mark_resolves_ambiguous_numbers(tmp_path, mark, expected):
    spec = make_data_study(kind="table", features=["x"])
    path = save_csv(tmp_path, "x\tlabel\n3.250\tcat\n950\tcat")
    dataset = load_dataset(spec, path, mapping=SiteMapping(decimal=mark))
    assert dataset.features.ravel().tolist() == expected


def test_class_codes_apply_to_directories_and_arrays(tmp_path):
    mapping = parse_mapping("classes = { cat = 2, dog = 1 }")
    save_image(tmp_path / "scans/1/a.png", make_noise(0))
    spec = make_data_study(kind="images", shape=[1, 8, 8])
    assert load_dataset(spec, tmp_path / "scans", mapping=mapping).labels.tolist() == [1]
    np.savez(tmp_path / "a.npz", x=[0, 0], y=[1, 2])
    spec = make_data_study(kind="arrays", shape=[1])
    assert load_dataset(spec, tmp_path / "a.npz", mapping=mapping).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("units.cholesterl = 2", "`units`: unknown key 'cholesterl'; did you mean 'cholesterol'"),
        ("units.smoker = 2", "`units`: unknown key 'smoker'"),
        ("categories.smoker.former = 1", "`categories.smoker`: unknown key 'former'"),
        ('classes.no = "Yes"', "'yes' stands for both 'no' and 'yes'"),
        ('columns.cholesterol = "sex"', "'sex' stands for both 'sex' and 'cholesterol'"),
    ],
)
def test_mapping_that_does_not_fit_the_study_is_reported(tmp_path, text, cause):
    path = save_csv(tmp_path, STUDY_CSV)
    (problem,) = inspect_source(SPEC, path, mapping=parse_mapping(text)).problems
    assert cause in problem


def test_zero_factor_is_rejected():
    with pytest.raises(InvalidError, match=r"units\.x\.factor: must not be 0"):
        parse_mapping("units.x = 0")


def test_applying_the_suggestions_makes_a_table_readable(tmp_path):
    path = save_csv(tmp_path, "patient,Gender,CHOL,temp_c,smoker,label\na,0,5,37,1,N\nb,1,6,38,2,Y")
    lines = []
    for _ in range(2):
        notes = inspect_source(SPEC, path, mapping=parse_mapping("\n".join(lines))).notes
        lines += [note.partition("in site.toml: ")[2] for note in notes]
    dataset = load_dataset(SPEC, path, mapping=parse_mapping("\n".join(lines)))
    assert dataset.features.tolist() == [[0, 5, 37, 1, 0], [1, 6, 38, 0, 1]]
    assert dataset.labels.tolist() == [0, 1]


def test_gross_outlier_is_noted_but_skewed_and_rare_values_are_not(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "age": [99, *rng.integers(20, 90, 299)],
        "enzyme": rng.lognormal(3, 1, 300).round(),
        "flag": [1] + [0] * 299,
        "balance": [-9, *rng.integers(-8, 8, 299)],
    }
    spec = make_data_study(kind="table", id="id", features=list(columns))
    rows = [(index, *row, "cat") for index, row in enumerate(zip(*columns.values(), strict=True))]
    text = "\n".join(",".join(map(str, row)) for row in [("id", *columns, "label"), *rows])
    assert inspect_source(spec, save_csv(tmp_path, text)).notes == ["no samples of: dog"]
    notes = inspect_source(spec, save_csv(tmp_path, text + "\nz,9999,9999,9999,9999,dog")).notes
    for name in columns:
        assert any(f"{name!r} is far" in note and "9999 in sample 'z'" in note for note in notes)
        assert any(note.endswith(f'missing.{name} = "9999"') for note in notes)


def test_study_sets_missing_codes_and_plausible_ranges_by_column(tmp_path):
    data = {"kind": "table", "features": ["sex", "chol"]}
    spec = make_data_study(**data, missing_by_column={"chol": ["0"]}, ranges={"chol": [80.1, 600]})
    path = save_csv(tmp_path, "sex,chol,label\n0,0,cat\n1,5.2,dog\n0,80.1,dog")
    expected = np.float32([[0, np.nan], [1, 5.2], [0, 80.1]])
    assert_array_equal(load_dataset(spec, path).features, expected)
    assert "plausible range, 80.1 to 600, in 1 of 3 rows" in inspect_source(spec, path).notes[-1]
    with pytest.raises(InvalidError, match="`ranges` names 'age'"):
        make_data_study(**data, ranges={"age": [0, 120]})

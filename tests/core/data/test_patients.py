import numpy as np
import pytest

from fedmend.data import inspect_source, load_dataset
from fedmend.data.images import pixels
from fedmend.data.patients import index_patients
from fedmend.data.sheets import write_sheet
from tests.support.samples import make_data_study, make_noise, save_dicom, save_image

SPELLINGS = ["7", "8", "7.0", " 007 ", "Ab1", "aB1"]
PATIENT_INDICES = [0, 1, 0, 0, 2, 2]


def save_source(directory, source_format, patient_ids):
    """Write one sample per patient id. Return the source's path and its `[data]` table."""
    indices = range(len(patient_ids))
    if source_format in ("csv", "xlsx"):
        rows = [[index, patient_ids[index], "cat"] for index in indices]
        write_sheet(directory / f"a.{source_format}", ["x", "group", "label"], rows)
        return directory / f"a.{source_format}", {"kind": "table", "features": ["x"]}
    if source_format == "npz":
        np.savez(directory / "a.npz", x=indices, y=[0] * len(indices), group=patient_ids)
        return directory / "a.npz", {"kind": "arrays", "shape": [1]}
    if source_format == "torch":
        items = [(index, "cat", index, patient_ids[index]) for index in indices]
        (directory / "a.py").write_text(f"def load_samples():\n    return {items}")
        return directory / "a.py:load_samples", {"kind": "arrays", "shape": [1]}
    data = {"kind": "images", "shape": [1, 8, 8]}
    for index in indices:
        patient_id = patient_ids[index] if source_format == "dicom" else "other"
        save_dicom(directory / f"cat/{index}.dcm", make_noise(index), bits=8, PatientID=patient_id)
    if source_format == "dicom":
        return directory, data
    rows = [[f"cat/{index}.dcm", patient_ids[index], "cat"] for index in reversed(indices)]
    write_sheet(directory / "a.csv", ["file", "group", "label"], rows)
    return directory / "a.csv", data


@pytest.mark.parametrize("source_format", ["csv", "xlsx", "npz", "torch", "manifest", "dicom"])
def test_group_merges_spellings_and_leaves_digest_unchanged(tmp_path, source_format):
    source, data = save_source(tmp_path, source_format, SPELLINGS)
    spec = make_data_study(**data, group="group")
    grouped = load_dataset(spec, source)
    ungrouped = load_dataset(make_data_study(**data, group=""), source)
    assert index_patients(grouped.patients).tolist() == PATIENT_INDICES
    assert (ungrouped.patients, ungrouped.digest) == (None, grouped.digest)
    assert load_dataset(spec, source, is_test_set=True).patients is None
    assert inspect_source(spec, source).patients == 3
    has_default = source_format in ("npz", "torch", "dicom")
    expected_default = grouped.patients if has_default else None
    assert load_dataset(make_data_study(**data), source).patients == expected_default


@pytest.mark.parametrize("blank", [" ", "NA"])
@pytest.mark.parametrize(
    ("source_format", "location"),
    [
        ("csv", "row 3"),
        ("npz", "index 1"),
        ("torch", "index 1"),
        ("manifest", "row 3"),
        ("dicom", "cat/1.dcm"),
    ],
)
def test_blank_group_is_reported_with_its_row(tmp_path, source_format, location, blank):
    source, data = save_source(tmp_path, source_format, ["a", blank, "b"])
    (problem,) = inspect_source(make_data_study(**data, group="group"), source).problems
    assert problem.startswith(f"{location}: no ")
    assert "patient id" in problem


def test_dicom_patients_are_cached_and_other_images_are_own_patients(tmp_path, monkeypatch):
    source, data = save_source(tmp_path / "scans", "dicom", ["a", "a", "ANON", "ANON", "b"])
    save_image(source / "cat/5.png", make_noise(5))
    spec = make_data_study(**data)
    patients = load_dataset(spec, source, cache_directory=tmp_path / "cache").patients
    assert index_patients(patients).tolist() == [0, 0, 1, 2, 3, 4]
    monkeypatch.delattr(pixels, "read_image")
    assert load_dataset(spec, source, cache_directory=tmp_path / "cache").patients == patients


def test_dicom_patient_id_shared_by_all_images_is_ignored(tmp_path):
    source, data = save_source(tmp_path, "dicom", ["trial"] * 3)
    report = inspect_source(make_data_study(**data), source)
    assert report.patients is None
    assert "all images have the same DICOM patient id, so it is ignored" in report.notes


def find_repeat_notes(directory, features, extra_columns, **data):
    names = [f"f{index}" for index in range(features.shape[1])]
    columns = [*features.round(2).T.tolist(), *extra_columns.values(), ["cat"] * len(features)]
    rows = np.random.default_rng(0).permutation(list(zip(*columns, strict=True))).tolist()
    write_sheet(directory / "a.csv", [*names, *extra_columns, "label"], rows)
    report = inspect_source(
        make_data_study(kind="table", features=names, **data), directory / "a.csv"
    )
    assert not report.problems
    return [note for note in report.notes if "repeats of one patient" in note]


def test_repeated_patients_are_noted_with_likely_column(tmp_path):
    rng = np.random.default_rng(0)
    patients = np.arange(400) // 4
    independent = rng.normal(size=(400, 10))
    visits = rng.normal(size=(100, 10))[patients] + 0.1 * independent
    wards = {"ward": rng.integers(30, size=400)}
    (note,) = find_repeat_notes(tmp_path, visits, wards | {"chart": patients})
    assert "set `data.group` to 'chart'" in note
    (note,) = find_repeat_notes(tmp_path, visits, wards)
    assert "of rows nearly equal another" in note
    (note,) = find_repeat_notes(tmp_path, independent, wards | {"Subject ID": patients})
    assert "'Subject ID'" in note
    for group in ("chart", ""):
        assert find_repeat_notes(tmp_path, visits, {"chart": patients}, group=group) == []


@pytest.mark.parametrize("dimension", [1, 2, 3, 5, 12])
@pytest.mark.parametrize("kind", ["normal", "binary", "integer", "low rank", "skewed"])
def test_independent_rows_are_not_noted(tmp_path, kind, dimension):
    rng = np.random.default_rng(dimension)
    normal = rng.normal(size=(600, dimension))
    features = {
        "normal": normal,
        "binary": 1.0 * (normal > 0.5),
        "integer": (3 * normal).round(),
        "low rank": normal @ rng.normal(size=(dimension, 15)),
        "skewed": np.exp(3 * normal) * (normal > -0.3),
    }[kind]
    columns = {"patient": range(600), "ward": rng.integers(40, size=600)}
    assert find_repeat_notes(tmp_path, features, columns) == []

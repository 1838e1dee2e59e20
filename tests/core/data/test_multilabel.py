import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from fedmend.data import DataError, SiteMapping, inspect_source, load_dataset
from fedmend.study.spec import StudySpec
from tests.support.samples import make_noise, save_image

NAN = np.nan
EXPECTED_LABELS = [[1, 0, -1], [0, -1, 1], [0, 0, 0]]


def make_study(**data):
    values = {"task": "multilabel", "classes": ["edema", "pleural effusion", "mass"], "data": data}
    return StudySpec.from_dict(values | {"budget": {"stages": 0}}, "study")


TABLE_SPEC = make_study(kind="table", id="id", features=["age"])
ARRAY_SPEC = make_study(kind="arrays", shape=[1])


def save_text(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "body",
    [
        "a,1,1,0,\nb,2,0,,1\nc,3,,,\nd,4,0,0,0",
        "a,1,1.0,0.0,-1.0\nb,2,0.0,-1.0,1.0\nc,3,-1.0,,\nd,4,0.0,0.0,0.0",
        "a,1,1.0000e+00,0E+00,−1\nb,2,0.0000,-1.0000e+00,1\nc,3,,,\nd,4,0,0,0",
        "a,1,Yes,NO,uncertain\nb,2,false,?,TRUE\nc,3,NA,.,u\nd,4,absent,negative,Unchecked",
    ],
)
def test_blank_and_uncertain_cells_are_unknown(tmp_path, body):
    path = save_text(tmp_path / "a.csv", "id,age,Edema,Pleural_Effusion,Mass\n" + body)
    dataset, report = load_dataset(TABLE_SPEC, path), inspect_source(TABLE_SPEC, path)
    assert (dataset.ids, dataset.labels.tolist()) == (["a", "b", "d"], EXPECTED_LABELS)
    assert report.classes == {"edema": 1, "pleural effusion": 0, "mass": 1}
    assert "rows with no label left out: 1, the first at row 4" in report.notes
    assert "2 of 9 labels are blank or uncertain" in report.notes


def test_typed_parquet_columns_are_read(tmp_path):
    columns = {"id": [1, 2, 3], "age": [1, 2, 3], "edema": [True, False, False]}
    columns |= {"pleural effusion": [0, None, 0], "mass": [NAN, 1.0, 0.0]}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert load_dataset(TABLE_SPEC, tmp_path / "a.parquet").labels.tolist() == EXPECTED_LABELS


def test_site_maps_its_columns_and_codes(tmp_path):
    text = "id,age,edema,PE,mass\na,1,2,,9\nb,2,1,-1,2\nc,3,,1,1"
    path, mapping = save_text(tmp_path / "a.csv", text), {"columns": {"pleural effusion": "PE"}}
    with pytest.raises(DataError, match="row 2, column 'edema': '2' does not mean present"):
        load_dataset(TABLE_SPEC, path, mapping=SiteMapping(**mapping))
    with pytest.raises(DataError, match="'1' stands for both 'absent' and 'present'"):
        load_dataset(TABLE_SPEC, path, mapping=SiteMapping(**mapping, classes={"absent": 1}))
    mapping |= {"classes": {"present": 2, "absent": [1, ""]}, "missing": {"mass": 9}}
    dataset = load_dataset(TABLE_SPEC, path, mapping=SiteMapping(**mapping))
    assert dataset.labels.tolist() == EXPECTED_LABELS


def test_label_that_is_only_ticked_gets_a_note(tmp_path):
    path = save_text(tmp_path / "a.csv", "id,age,edema,pleural effusion,mass\na,1,1,0,0\nb,2,,1,0")
    assert any("never marked absent: edema;" in n for n in inspect_source(TABLE_SPEC, path).notes)


def test_prediction_needs_no_label_columns(tmp_path):
    path = save_text(tmp_path / "a.csv", "id,age\na,1")
    assert load_dataset(TABLE_SPEC, path, labelled=False).labels.tolist() == [[-1, -1, -1]]
    with pytest.raises(DataError, match="no column named 'edema', 'pleural effusion', 'mass'"):
        load_dataset(TABLE_SPEC, path)


def test_archive_has_a_column_for_each_label(tmp_path):
    path, features = tmp_path / "a.npz", np.arange(4)[:, None]
    np.savez(path, x=features, y=[[1, 0, NAN], [0, -1, 1], [NAN, -1, NAN], [0, 0, 0]])
    dataset = load_dataset(ARRAY_SPEC, path)
    assert (dataset.labels.tolist(), dataset.source_rows.tolist()) == (EXPECTED_LABELS, [0, 1, 3])
    assert dataset.features.ravel().tolist() == [0, 1, 3]
    np.savez(path, x=features, y=np.eye(4, 3) / 2)
    with pytest.raises(DataError, match=r"index 2, label 'mass': '0\.5' does not mean"):
        load_dataset(ARRAY_SPEC, path)
    np.savez(path, x=features, y=np.zeros(4))
    with pytest.raises(DataError, match="expected 3 labels for each of the 4 samples"):
        load_dataset(ARRAY_SPEC, path)


def test_function_gives_a_vector_for_each_sample(tmp_path):
    code = "import numpy\ndef load(): return [([0], numpy.array(y)) for y in {}]"
    save_text(tmp_path / "good.py", code.format(EXPECTED_LABELS))
    assert load_dataset(ARRAY_SPEC, tmp_path / "good.py:load").labels.tolist() == EXPECTED_LABELS
    save_text(tmp_path / "bad.py", code.format([[0, 1, 0], [1, 0]]))
    with pytest.raises(DataError, match=r"index 1: the label has shape \[2\]"):
        load_dataset(ARRAY_SPEC, tmp_path / "bad.py:load")


def test_manifest_merges_rows_of_one_image(tmp_path):
    spec = make_study(kind="images", shape=[1, 8, 8])
    for seed, name in enumerate("ab"):
        save_image(tmp_path / f"scans/{name}.png", make_noise(seed))
    text = "file,edema,pleural effusion,mass\nscans/b,1,0,\nscans/a,0,0,0\nscans/b,0,1,"
    dataset = load_dataset(spec, save_text(tmp_path / "a.csv", text))
    assert dataset.labels.tolist() == [[0, 0, 0], [1, 1, -1]]
    assert dataset.source_rows.tolist() == [3, 2]
    with pytest.raises(DataError, match="a multi-label study needs a manifest"):
        load_dataset(spec, tmp_path / "scans")
    assert load_dataset(spec, tmp_path / "scans", labelled=False).labels.shape == (2, 3)

import io
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fedmend.data import fingerprint_source, inspect_source, limits, load_dataset
from fedmend.models.encoders.loading import load_encoder
from tests.support.encoders import save_image_encoder
from tests.support.samples import make_data_study, make_noise, save_dicom
from tests.support.volumes import AXIAL, CT_TAGS, save_enhanced, save_nifti, save_series

LEVELS = make_noise(0, (5, 6, 7))
HOUNSFIELD = 4 * LEVELS.astype(np.int16) - 1_000
WINDOW = [-1_000, 20]
"""Maps `HOUNSFIELD` to `LEVELS`."""


@pytest.fixture(scope="module")
def make_study(tmp_path_factory):
    table = save_image_encoder(tmp_path_factory.mktemp("encoder"))
    return lambda **data: make_data_study(
        kind="volumes", encoder=table, **{"window": WINDOW} | data
    )


def read_slices(spec, path):
    view = load_dataset(spec, path, labelled=False).render_row(0)
    return np.stack([Image.open(io.BytesIO(png)) for png in view])


def save_classic_frames(path):
    geometry = {"ImageOrientationPatient": AXIAL, "ImagePositionPatient": [0, 0, 9]}
    tags = CT_TAGS | geometry | {"GridFrameOffsetVector": [0, -1, -2, -3, -4]}
    return save_dicom(path, HOUNSFIELD[::-1].copy(), **tags)


def save_scaled_nifti(path):
    image = nibabel.Nifti2Image(LEVELS.T[..., None], np.diag([-1, -1, 1, 1]))
    image.header.set_slope_inter(4, -1_000)
    image.to_filename(path := path.with_suffix(".nii"))
    return path


WRITERS = {
    "NIfTI RAS": lambda path: save_nifti(path.with_suffix(".nii.gz"), HOUNSFIELD),
    "NIfTI PIL": lambda path: save_nifti(path.with_suffix(".nii"), HOUNSFIELD, "PIL"),
    "NIfTI-2 with a slope": save_scaled_nifti,
    "axial series": lambda path: save_series(path, HOUNSFIELD),
    "prone, feet first": lambda path: save_series(
        path, HOUNSFIELD[::-1, ::-1], [1, 0, 0, 0, -1, 0], (0, 0, -1)
    ),
    "sagittal series": lambda path: save_series(
        path, HOUNSFIELD.transpose(2, 0, 1)[:, ::-1], [0, 1, 0, 0, 0, -1], (1, 0, 0)
    ),
    "oblique series": lambda path: save_series(
        path, HOUNSFIELD, [1, 0, 0, 0, 0.96, 0.28], (0, -0.28, 0.96)
    ),
    "enhanced": lambda path: save_enhanced(path, HOUNSFIELD),
    "frame offsets": save_classic_frames,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_and_orientation_gives_same_slices(make_study, tmp_path, name):
    path = WRITERS[name](tmp_path / "scan")
    assert_array_equal(read_slices(make_study(), path), LEVELS)
    reference = save_series(tmp_path / "reference", HOUNSFIELD)
    actual, expected = (
        load_dataset(make_study(window=None), source, labelled=False)
        for source in (path, reference)
    )
    assert actual.compute_row_digest(0) == expected.compute_row_digest(0)


def test_planes_are_radiological_views(make_study, tmp_path):
    values = np.full((3, 4, 5), -1_000, np.int16)
    values[0, 0, 0] = 20  # In RAS: leftmost, hindmost and lowest.
    nibabel.Nifti1Image(values, np.eye(4)).to_filename(path := tmp_path / "scan.nii")
    for plane, index in {"axial": [0, 3, 2], "coronal": [3, 4, 2], "sagittal": [2, 4, 3]}.items():
        assert np.argwhere(read_slices(make_study(plane=plane), path)).tolist() == [index]


def test_pixels_are_made_square(make_study, tmp_path):
    nifti = save_nifti(tmp_path / "scans/cat/a.nii", HOUNSFIELD, spacings=(0.7, 1.4, 4.2))
    series = save_series(tmp_path / "b", HOUNSFIELD, step=(0, 0, 4.2), PixelSpacing=[1.4, 0.7])
    for plane, shape in {"axial": (5, 12, 7), "coronal": (6, 30, 7)}.items():
        slices = read_slices(make_study(plane=plane), nifti)
        assert slices.shape == shape
        assert_array_equal(read_slices(make_study(plane=plane), series), slices)
    notes = inspect_source(make_study(plane="coronal"), tmp_path / "scans").notes
    assert "1 volumes were acquired in another plane than `data.plane`, coronal" in notes[0]


def test_levels_come_from_whole_volume_without_padding(make_study, tmp_path):
    values = np.zeros((2, 40, 40), np.uint16)
    values[0, 1:], values[1], values[1, 0, :2] = 100, 500, (4_000, 4_095)
    expected = np.select([values == 4_095, values >= 500, values == 100], [0, 255, 51])
    tags = {"Modality": "MR", "bits": 12}
    paths = [
        save_dicom(tmp_path / "a.dcm", values, PixelPaddingValue=4_095, **tags),
        save_dicom(tmp_path / "b.dcm", 4_095 - values, "MONOCHROME1", PixelPaddingValue=0, **tags),
        save_nifti(tmp_path / "c.nii", np.where(values == 4_095, np.nan, values)),
    ]
    for path in paths:
        assert_array_equal(read_slices(make_study(window=None), path), expected)


def test_colour_frames_keep_their_order(make_study, tmp_path):
    frames = make_noise(0, (3, 6, 7, 3))
    path = save_dicom(tmp_path / "cine.dcm", frames, "RGB", 8)
    assert_array_equal(read_slices(make_study(), path), frames)


@pytest.mark.parametrize(
    ("data", "indices", "pool"),
    [({}, range(5), np.mean), ({"slices": 2, "pooling": "max"}, [1, 3], np.max)],
)
def test_features_are_pooled_over_slices(make_study, tmp_path, data, indices, pool):
    spec, path = make_study(**data), save_nifti(tmp_path / "a.nii", HOUNSFIELD)
    encoder = load_encoder(spec.data.encoder)
    features = encoder.encode([encoder.preprocess(Image.fromarray(LEVELS[i])) for i in indices])
    dataset = load_dataset(spec, path, labelled=False)
    assert_allclose(dataset.features, [pool(features, axis=0)], atol=1e-5)


def test_directories_and_manifest_list_the_same_volumes(make_study, tmp_path):
    spec, root = make_study(), tmp_path / "scans"
    save_nifti(root / "cat/a.nii.gz", HOUNSFIELD)
    save_enhanced(root / "cat/b.dcm", HOUNSFIELD + 4)
    series = save_series(root / "dog/c/2024", HOUNSFIELD + 8)
    (series / "notes.txt").write_text("skipped")
    save_dicom(series / "scout", LEVELS[0, :3], bits=8, ImageType=["ORIGINAL", "LOCALIZER"])
    text = "file,label\ncat/a,cat\ncat/b.dcm,cat\ndog\\c\\2024\\,dog"
    (root / "manifest.csv").write_text(text)
    dataset = load_dataset(spec, root, cache_directory=tmp_path / "cache")
    assert (dataset.ids, dataset.labels.tolist()) == (["a.nii.gz", "b.dcm", "c/2024"], [0, 0, 1])
    assert dataset.patients[0] != dataset.patients[1] == dataset.patients[2]
    assert inspect_source(spec, root / "manifest.csv").digest == dataset.digest

    fingerprint = fingerprint_source(spec, root)
    (tags := pydicom.dcmread(series / "IM2")).RescaleIntercept = -2_000
    tags.save_as(series / "IM2")
    assert fingerprint_source(spec, root) != fingerprint
    changed = load_dataset(spec, root, cache_directory=tmp_path / "cache")
    assert (changed.features == dataset.features).all(axis=1).tolist() == [True, True, False]


def test_missing_slice_gets_a_note(make_study, tmp_path):
    series = save_series(tmp_path / "cat/a", HOUNSFIELD)
    next(
        path for path in series.iterdir() if pydicom.dcmread(path).RescaleIntercept == -1_026
    ).unlink()
    assert "1 volumes have uneven gaps" in inspect_source(make_study(), tmp_path).notes[0]


def add_slices(series, values, **tags):
    for path in save_series(series.parent / ".other", values, **tags).iterdir():
        shutil.move(path, series / f"other{path.name}")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-50])


FAULTS = {
    "contains 2 series": lambda path: add_slices(path, HOUNSFIELD, SeriesInstanceUID="1.9"),
    "same position": lambda path: add_slices(path, HOUNSFIELD),
    "different patient ids": lambda path: add_slices(path, HOUNSFIELD, PatientID="P2"),
    "differ in size": lambda path: add_slices(path, HOUNSFIELD[:, :3]),
    "a: IM1: the pixel data": lambda path: truncate_file(path / "IM1"),
    "x.png: not a DICOM file": lambda path: (path / "x.png").write_text("text"),
    "has a single slice": lambda path: save_series(path.parent / "b", HOUNSFIELD[:1]),
    "needs a directory of its own": lambda path: save_series(path.parent, HOUNSFIELD),
    "b.nii.gz: cannot be read": lambda path: truncate_file(
        save_nifti(path / "b.nii.gz", HOUNSFIELD)
    ),
    "export one 3D volume": lambda path: save_nifti(path / "b.nii", np.zeros((2, 2, 2, 2))),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faulty_volume_is_reported(make_study, tmp_path, cause):
    FAULTS[cause](save_series(tmp_path / "cat/a", HOUNSFIELD))
    assert cause in inspect_source(make_study(), tmp_path).problems[0]


def test_volume_above_limit_is_reported(make_study, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VOXELS", 200)
    for name in "NIfTI RAS", "axial series", "enhanced":
        WRITERS[name](tmp_path / "cat" / name)
    problems = inspect_source(make_study(), tmp_path).problems
    assert ["limit of 200 voxels" in problem for problem in problems] == [True] * 3

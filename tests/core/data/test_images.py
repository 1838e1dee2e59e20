import gzip
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedmend.data import DataError, fingerprint_source, inspect_source, limits, load_dataset
from fedmend.data.images import levels, pixels, reader
from fedmend.errors import InvalidError
from tests.support.samples import make_data_study, make_noise, save_dicom, save_image

SPEC = make_data_study(["dog", "cat", "bird"], kind="images", shape=[1, 8, 8])
IMAGE_PATHS = [
    "cat/a.png",
    "dog/b.png",
    "cat/series 2/c.png",
    "dog/d.png",
    "dog/e.png",
    "cat/f.png",
]


@pytest.fixture
def source(tmp_path):
    """A directory with one subdirectory of images per class."""
    for seed, name in enumerate(IMAGE_PATHS):
        save_image(tmp_path / "scans" / name, make_noise(seed))
    return tmp_path / "scans"


@pytest.fixture
def decoded_names(monkeypatch):
    """The names of the files that have been read."""
    names, read_image = [], pixels.read_image

    def record_read(path, data_spec):
        names.append(path.rpartition("/")[2])
        return read_image(path, data_spec)

    monkeypatch.setattr(pixels, "read_image", record_read)
    return names


def test_directories_map_to_classes_by_name(source):
    dataset = load_dataset(SPEC, source)
    assert dataset.ids == ["a.png", "b.png", "d.png", "e.png", "f.png", "series 2/c.png"]
    assert dataset.labels.tolist() == [1, 0, 0, 0, 1, 1]
    assert_allclose(dataset.features[:, 0], [make_noise(seed) / 255 for seed in (0, 1, 3, 4, 5, 2)])
    report = inspect_source(SPEC, source)
    assert (report.digest, report.classes) == (dataset.digest, {"dog": 3, "cat": 3, "bird": 0})


def test_directory_case_and_ignored_files_leave_digest_unchanged(source):
    expected_digest = load_dataset(SPEC, source).digest
    (source / "cat").rename(source / "Cat ")
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/dog/b.png", "dog/._b.png"):
        save_image(source / name, make_noise(9))
    for name in ("dog/Thumbs.db", ".DS_Store", "README.txt"):
        (source / name).touch()
    report = inspect_source(SPEC, source)
    assert report.digest == expected_digest
    assert "skipped files that are not images: README.txt" in report.notes


def test_manifest_and_directory_give_same_digest(source):
    rows = [f"{name.replace('/', chr(92))};{name[:3].upper()}" for name in reversed(IMAGE_PATHS)]
    (source / "list.csv").write_text("\n".join(["Scans", "File;Label", *rows]))
    assert load_dataset(SPEC, source / "list.csv").digest == load_dataset(SPEC, source).digest


def test_manifest_ids_are_used_and_problems_have_row_numbers(source):
    manifest = source / "list.csv"
    manifest.write_text("id,file,label\n007,cat/a.png,dog\n008,dog/b.png,cat\n")
    dataset = load_dataset(SPEC, manifest)
    assert (dataset.ids, dataset.labels.tolist()) == (["007", "008"], [0, 1])
    manifest.write_text("id,file,label\n1,cat/a.png,cow\n1,dog/b.png,cat\n2,dog/z.png,cat\n")
    assert inspect_source(SPEC, manifest).problems == [
        "row 2: unknown class 'cow'; the classes are dog, cat, bird",
        "row 3: duplicate id '1', first at row 2",
        "row 4 (dog/z.png): cannot be read: No such file or directory",
    ]


def test_id_is_unchanged_when_image_moves_to_another_class(source):
    save_image(source / "dog/a.png", make_noise(20))
    before = load_dataset(SPEC, source)
    (source / "bird").mkdir()
    (source / "dog/a.png").rename(source / "bird/a.png")
    (source / "dog/b.png").rename(source / "cat/b.png")
    after = load_dataset(SPEC, source)
    assert sorted(after.ids) == sorted(before.ids)
    assert not any("dog" in name or "cat" in name for name in after.ids)
    moved_names = set()
    for name, row_index in before.row_index_by_id.items():
        new_index = after.row_index_by_id[name]
        assert after.compute_row_digest(new_index) == before.compute_row_digest(row_index)
        if after.labels[new_index] != before.labels[row_index]:
            moved_names.add(name.partition("~")[0])
    assert moved_names == {"a.png", "b.png"}


def test_all_problems_are_reported_together(source):
    shutil.copy(source / "cat/a.png", source / "dog/a.png")
    save_image(source / "cows/g.png", make_noise(7))
    save_image(source / "top.png", make_noise(8))
    (source / "dog/b.png").write_text("broken")
    with pytest.raises(DataError) as error_info:
        load_dataset(SPEC, source)
    assert error_info.value.problems == inspect_source(SPEC, source).problems
    assert error_info.value.problems == [
        "top.png: not in a class directory",
        "directory 'cows' is not a class; the classes are dog, cat, bird",
        "dog/b.png: not a PNG, JPEG, TIFF or DICOM image",
        "duplicate image and name: cat/a.png, dog/a.png",
    ]


def test_dark_16_bit_image_is_noted_unless_study_has_window(source):
    save_image(source / "dog/b.png", make_noise(0, level_count=4_096, dtype=np.uint16))
    assert "nearly black, such as dog/b.png" in inspect_source(SPEC, source).notes[0]
    windowed = make_data_study(kind="images", shape=[1, 8, 8], window=[0, 4_095])
    assert inspect_source(windowed, source).notes == []


def test_symlink_cycle_is_reported(source):
    (source / "cat/again").symlink_to(source)
    assert "links to a directory that contains it" in inspect_source(SPEC, source).problems[0]


def test_only_changed_files_are_decoded_again(source, tmp_path, decoded_names):
    cache_directory = tmp_path / "cache"
    first = load_dataset(SPEC, source, cache_directory=cache_directory)
    fingerprint = fingerprint_source(SPEC, source)
    first_features = first.features.copy()
    decoded_names.clear()
    assert load_dataset(SPEC, source, cache_directory=cache_directory).digest == first.digest
    assert (decoded_names, fingerprint_source(SPEC, source)) == ([], fingerprint)

    save_image(source / "dog/b.png", make_noise(30, (9, 9)))
    save_image(source / "cat/0.png", make_noise(31))
    (source / "dog/e.png").unlink()
    second = load_dataset(SPEC, source, cache_directory=cache_directory)
    assert sorted(decoded_names) == ["0.png", "b.png"]
    assert fingerprint_source(SPEC, source) != fingerprint
    assert_array_equal(second.features, load_dataset(SPEC, source).features)
    assert_array_equal(first.features, first_features)
    assert len(list(cache_directory.rglob("*.rows"))) == 1
    assert cache_directory.stat().st_mode & 0o077 == 0
    with pytest.raises(InvalidError, match=r"dog/b\.png: changed since it was read"):
        first.render_row(first.row_index_by_id["b.png"])


def test_interrupted_load_resumes_from_cache(source, tmp_path, decoded_names, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1)
    read_image = pixels.read_image

    def read_or_interrupt(path, data_spec):
        if path.endswith("f.png"):
            raise KeyboardInterrupt
        return read_image(path, data_spec)

    with monkeypatch.context() as patch:
        patch.setattr(pixels, "read_image", read_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            load_dataset(SPEC, source, cache_directory=tmp_path / "cache")
    decoded_names.clear()
    resumed = load_dataset(SPEC, source, cache_directory=tmp_path / "cache")
    assert sorted(decoded_names) == ["c.png", "f.png"]
    assert_array_equal(resumed.features, load_dataset(SPEC, source).features)


def test_repeated_failed_loads_keep_at_most_two_generations(source, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1)
    (source / "dog/z.png").write_text("broken")
    for _ in range(5):
        with pytest.raises(DataError):
            load_dataset(SPEC, source, cache_directory=tmp_path / "cache")
    assert len(list(tmp_path.rglob("*.rows"))) == 2
    (source / "dog/z.png").unlink()
    dataset = load_dataset(SPEC, source, cache_directory=tmp_path / "cache")
    assert_array_equal(dataset.features, load_dataset(SPEC, source).features)


@pytest.mark.parametrize("suffix", ["rows", "keys", "patients"])
def test_truncated_cache_file_is_rebuilt(source, tmp_path, suffix):
    expected = load_dataset(SPEC, source, cache_directory=tmp_path / "cache").features.copy()
    (file,) = (tmp_path / "cache").rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:-45])
    assert_array_equal(
        load_dataset(SPEC, source, cache_directory=tmp_path / "cache").features, expected
    )


def test_threaded_decoding_and_page_release_give_same_features(source, monkeypatch):
    expected = np.array(load_dataset(SPEC, source).features)
    monkeypatch.setattr(reader, "_MIN_THREADED_DECODE_SECONDS", -1)
    monkeypatch.setattr(limits, "RESIDENT_BYTES", 0)
    features = load_dataset(SPEC, source).features
    assert_array_equal(features.take([4, 1], axis=0), expected[[4, 1]])
    assert_array_equal(features[:], expected)


MANIFEST_VARIANTS = {
    "one-hot": "file,dog,cat,bird\ncat/a.png,0.0,1.0,0\ndog/b.png,1,0,\ndog/d.png,0,0,0",
    "row per box": "file,x,label\ncat/a.png,1,cat\ndog/b.png,,dog\n./cat/a.png,2,cat",
    "no extension": "file,label\ncat/a,cat\ndog/b,dog",
    "blank labels": "file,label\ncat/a.png,cat\nabsent.png,\ndog/b.png,dog\ndog/d.png,NA",
}


@pytest.mark.parametrize("name", MANIFEST_VARIANTS)
def test_gzipped_manifest_variant_gives_same_digest(source, name):
    (source / "a.csv").write_text("file,label\ncat/a.png,cat\ndog/b.png,dog")
    (source / "b.csv.gz").write_bytes(gzip.compress(MANIFEST_VARIANTS[name].encode()))
    expected_digest = load_dataset(SPEC, source / "a.csv").digest
    assert load_dataset(SPEC, source / "b.csv.gz").digest == expected_digest


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("file,dog,cat,bird\ncat/a.png,1,1,0", "row 2: a sample has one class, but several"),
        ("file,dog,cat,bird\ncat/a.png,1,0.5,0", "column 'cat': '0.5' is not 0 or 1"),
        ("file,label\ncat/a.png,cat\ncat/a.png,dog", "row 2 gives this image another"),
        ("file,label\ncat/a,cat", "cat/a could be .jpg, .png"),
        ("file,dog\ncat/a.png,1", "no column named 'label'"),
    ],
)
def test_ambiguous_manifest_is_reported(source, content, cause):
    save_image(source / "cat/a.jpg", make_noise(0))
    (source / "a.csv").write_text(content)
    (problem,) = inspect_source(SPEC, source / "a.csv").problems
    assert cause in problem


def test_notes_give_the_cause_of_nearly_black_or_white_images(tmp_path):
    values = make_noise(0, level_count=4_096, dtype=np.uint16)
    save_image(tmp_path / "cat/a.png", make_noise(0, level_count=8))
    save_dicom(tmp_path / "cat/b.dcm", values, "MONOCHROME1")
    save_dicom(tmp_path / "cat/c.dcm", values, WindowCenter=9_000, WindowWidth=10)
    assert inspect_source(SPEC, tmp_path).notes[:3] == [
        f"1 images are nearly black, such as cat/a.png: {levels.AS_STORED}",
        f"1 images are nearly white, such as cat/b.dcm: {levels.NOMINAL_RANGE}",
        f"1 images are nearly black, such as cat/c.dcm: {levels.FILE_WINDOW}",
    ]

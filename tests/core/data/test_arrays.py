import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fedmend.data import fingerprint_source, inspect_source, limits, load_dataset
from tests.support.samples import make_data_study

SPEC = make_data_study(kind="arrays", shape=[1, 2, 3])
FEATURES = np.arange(24).reshape(4, 2, 3)
LABELS = np.array([1, 0, 0, 1])


def save_npz(tmp_path, **arrays):
    np.savez_compressed(tmp_path / "data.npz", **{"x": FEATURES, "y": LABELS} | arrays)
    return tmp_path / "data.npz"


@pytest.mark.parametrize(
    "arrays",
    [
        {"y": np.array(["Dog", "cat ", "CAT", "dog"])},
        {"y": np.array([b"dog", b"cat", b"cat", b"dog"])},
        {"y": LABELS.astype(bool)},
        {"y": LABELS.astype(float)[:, None]},
        {"x": np.asfortranarray(FEATURES)},
        {"x": FEATURES.astype(">f8")[..., None]},
        {"ids": np.arange(4)},
    ],
)
def test_equivalent_encodings_give_same_digest(tmp_path, arrays):
    expected = load_dataset(SPEC, save_npz(tmp_path))
    assert_array_equal(expected.features[:, 0], FEATURES)
    assert_array_equal(expected.labels, LABELS)
    assert load_dataset(SPEC, save_npz(tmp_path, **arrays)).digest == expected.digest


def test_integer_labels_are_names_when_all_class_names_are_integers(tmp_path):
    spec = make_data_study(["2", "1"], kind="arrays", shape=[2, 3])
    assert load_dataset(spec, save_npz(tmp_path, y=[1, 2, 2, 1])).labels.tolist() == [1, 0, 0, 1]
    assert "unknown class '0'" in inspect_source(spec, save_npz(tmp_path)).problems[0]


def test_array_above_resident_limit_is_memory_mapped(tmp_path, monkeypatch):
    path = save_npz(tmp_path)
    expected = load_dataset(SPEC, path).digest
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1)
    monkeypatch.setattr(limits, "RESIDENT_BYTES", 30)
    dataset = load_dataset(SPEC, path, cache_directory=tmp_path / "cache")
    assert isinstance(dataset.features, np.memmap)
    assert dataset.digest == expected
    assert dataset.render_row(3).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": FEATURES.reshape(4, 3, 2)}, "shape [3, 2], but the study needs [1, 2, 3]"),
        ({"x": FEATURES.astype(str)}, "real numbers"),
        (
            {"x": np.where(FEATURES == 13, 1e300, FEATURES)},
            "index 2: a value is infinite or too large",
        ),
        ({"x": FEATURES[:0], "y": LABELS[:0]}, "no samples"),
        ({"y": LABELS[:3]}, "each of the 4 samples"),
        ({"y": [0, 1, -1, 0]}, "index 2: unknown class '-1'"),
        ({"y": [0, 1, 0.5, 0]}, "index 2: unknown class '0.5'"),
        ({"y": LABELS.astype(object)}, "Python objects"),
        ({"ids": ["a", "b", "a", "c"]}, "index 2: duplicate id 'a', first at index 0"),
    ],
)
def test_invalid_archive_is_reported_with_cause(tmp_path, arrays, cause):
    (problem,) = inspect_source(SPEC, save_npz(tmp_path, **arrays)).problems
    assert cause in problem


def test_corrupt_byte_is_reported_or_leaves_digest_unchanged(tmp_path):
    path = save_npz(tmp_path)
    content, digest = path.read_bytes(), load_dataset(SPEC, path).digest
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x5A]) + content[offset + 1 :])
        report = inspect_source(SPEC, path)
        assert report.problems or report.digest == digest


def test_loading_npz_imports_no_heavy_library(tmp_path):
    (tmp_path / "study.toml").write_text(SPEC.to_toml())
    save_npz(tmp_path)
    code = """
import pathlib, sys
from fedmend.study.spec import StudySpec
from fedmend.data import fingerprint_source, load_dataset
inputs = StudySpec.load(pathlib.Path("study.toml")), pathlib.Path("data.npz")
fingerprint_source(*inputs), load_dataset(*inputs)
print({"torch", "pandas", "pyarrow", "PIL", "scipy"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"set()\n"


USER_SCRIPT = """
import torch
from torch.utils.data import TensorDataset

def make_tensors():
    return TensorDataset(torch.arange(24).reshape(4, 2, 3), torch.tensor([1, 0, 0, 1]))

def make_images():
    return [(torch.full((1, 2, 3), 51, dtype=torch.uint8), "Dog", "007")]

def make_invalid_dataset():
    return {0: (torch.zeros(2, 3), 0), 5: None}
"""


def test_user_dataset_matches_npz_and_its_errors_are_reported(tmp_path):
    (tmp_path / "user.py").write_text(USER_SCRIPT)
    source = tmp_path / "user.py:make_tensors"
    assert load_dataset(SPEC, source).digest == load_dataset(SPEC, save_npz(tmp_path)).digest
    fingerprint = fingerprint_source(SPEC, source)
    (tmp_path / "user.py").write_text(USER_SCRIPT + "\n")
    assert fingerprint_source(SPEC, source) != fingerprint
    assert "index 1" in inspect_source(SPEC, tmp_path / "user.py:make_invalid_dataset").problems[0]
    assert "AttributeError" in inspect_source(SPEC, tmp_path / "user.py:undefined").problems[0]


def test_user_images_are_scaled_to_unit_range(tmp_path):
    (tmp_path / "user.py").write_text(USER_SCRIPT)
    spec = make_data_study(kind="images", shape=[1, 2, 3])
    dataset = load_dataset(spec, tmp_path / "user.py:make_images")
    assert (dataset.ids, dataset.labels.tolist()) == (["007"], [1])
    assert_array_equal(dataset.features, np.float32(0.2))
    assert dataset.render_row(0).startswith(b"\x89PNG")
    assert inspect_source(spec, tmp_path / "user.py:make_images").digest == dataset.digest
    assert "lie in 0..1" in inspect_source(spec, tmp_path / "user.py:make_tensors").problems[0]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* fork")
def test_user_dataset_can_use_dataloader_workers(tmp_path):
    (tmp_path / "user.py").write_text("""
import numpy, torch

class ImageDataset:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return numpy.full((1, 2, 3), index, "f4"), index % 2

def make_samples():
    return list(torch.utils.data.DataLoader(ImageDataset(), batch_size=None, num_workers=2))
""")
    dataset = load_dataset(SPEC, tmp_path / "user.py:make_samples")
    assert dataset.features[:, 0, 0, 0].tolist() == [0, 1, 2, 3]


def test_medmnist_archive_gives_one_split_with_channels_first(tmp_path):
    images = np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3)
    splits = {"train_images": images, "train_labels": LABELS[:, None]}
    np.savez(tmp_path / "a.npz", **splits, test_images=images[:1], test_labels=[[0]])
    spec = make_data_study(kind="arrays", shape=[3, 2, 2])
    dataset = load_dataset(spec, tmp_path / "a.npz")
    assert_array_equal(dataset.features, images.transpose(0, 3, 1, 2))
    assert_array_equal(dataset.labels, LABELS)
    assert load_dataset(spec, tmp_path / "a.npz", is_test_set=True).labels.tolist() == [0]


@pytest.mark.parametrize("labels", [[1, np.nan, 0, 1], ["dog", "", "cat", "dog"]])
def test_unlabelled_rows_are_left_out(tmp_path, monkeypatch, labels):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 1)
    path = save_npz(tmp_path, y=labels, ids=[5.0, 6.0, 7.0, 8.0])
    dataset = load_dataset(SPEC, path)
    assert (dataset.ids, dataset.labels.tolist()) == (["5", "7", "8"], [1, 0, 1])
    assert_array_equal(dataset.features[:, 0], FEATURES[[0, 2, 3]])
    assert (
        "rows with no label left out: 1, the first at index 1" in inspect_source(SPEC, path).notes
    )

"""Readers for published image sets, in the file formats that their authors distribute."""

import gzip
import math
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmend.arrays import Array, Ints
from fedmend.errors import InvalidError
from fedmend.files import CORRUPT_ZIP_ERRORS
from fedmend_workbench.datasets.corpus import validate_labels

DEBIAN_FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
EMNIST_VARIANTS = ("balanced", "byclass", "bymerge", "digits", "letters")
_CORRUPT_FILE_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError),
    *(pickle.UnpicklingError, struct.error, gzip.BadGzipFile, *CORRUPT_ZIP_ERRORS),
)


@dataclass(frozen=True)
class ImageSet:
    """One split of a published set."""

    images: Array
    """uint8 of shape (rows, channels, height, width), or file paths of shape (rows,)."""
    labels: Ints
    given_labels: Ints | None = None
    """The labels with their real errors, if the set records them."""


TrainTestSplits = tuple[ImageSet, ImageSet]


def read_published_set(name: str, directory: Path | None) -> TrainTestSplits:
    """Read the set `name`, a key of `READERS`, from the `directory` it was unpacked into.

    Raise InvalidError if its files are missing or corrupt.
    """
    if directory is None and name == "fashion-mnist" and DEBIAN_FASHION_MNIST_DIRECTORY.is_dir():
        directory = DEBIAN_FASHION_MNIST_DIRECTORY
    if directory is None or not directory.is_dir():
        cause = f"{directory} is not a directory" if directory else "no directory is given"
        raise InvalidError(
            f"{name}: {cause}; download and unpack the data, "
            "then give `data.folder` or --data-folder"
        )
    try:
        return READERS[name](directory)
    except _CORRUPT_FILE_ERRORS as error:
        raise InvalidError(
            f"{directory}: the {name} files are corrupt or not in the published format: {error}"
        ) from None


def _find_file(directory: Path, *names: str) -> Path:
    """Find one of `names` in `directory` or one level below, where an archive may unpack it."""
    for pattern in (*names, *(f"*/{name}" for name in names)):
        if matches := sorted(path for path in directory.glob(pattern) if path.is_file()):
            return matches[0]
    raise InvalidError(f"{directory}: contains no {names[0]}; unpack the published archive there")


def _build_image_set(images: Array, labels: Any, source: object) -> ImageSet:
    return ImageSet(images, validate_labels(np.asarray(labels), len(images), f"{source}: labels"))


def _read_idx_file(directory: Path, name: str) -> Array:
    path = _find_file(directory, f"{name}.gz", name)
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise ValueError(f"{path.name} holds {len(values):,} of {math.prod(shape):,} values")
    return values.reshape(shape)


def _read_idx_split(directory: Path, prefix: str) -> ImageSet:
    images = _read_idx_file(directory, f"{prefix}-images-idx3-ubyte")
    labels = _read_idx_file(directory, f"{prefix}-labels-idx1-ubyte")
    return _build_image_set(images[:, None], labels, prefix)


def _read_fashion_mnist(directory: Path) -> TrainTestSplits:
    return _read_idx_split(directory, "train"), _read_idx_split(directory, "t10k")


def _read_emnist(variant: str, directory: Path) -> TrainTestSplits:
    def read_split(split: str) -> ImageSet:
        # The images are stored transposed, and `letters` numbers its classes from 1.
        stored = _read_idx_split(directory, f"emnist-{variant}-{split}")
        labels = stored.labels - (variant == "letters")
        return _build_image_set(stored.images.swapaxes(2, 3), labels, split)

    return read_split("train"), read_split("test")


def _read_kuzushiji49(directory: Path) -> TrainTestSplits:
    def read_array(name: str) -> Array:
        with np.load(_find_file(directory, f"k49-{name}.npz")) as archive:
            return np.asarray(archive["arr_0"])

    def read_split(split: str) -> ImageSet:
        images, labels = read_array(f"{split}-imgs"), read_array(f"{split}-labels")
        return _build_image_set(images[:, None], labels, f"k49-{split}")

    return read_split("train"), read_split("test")


class _NumpyStub:
    """Replaces NumPy's classes during unpickling, so that a pickle can run no other code."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _CifarUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_NumpyStub]:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _NumpyStub
        raise pickle.UnpicklingError(f"the pickle references {module}.{name}, which is not allowed")


def _read_cifar_batches(directory: Path, file_names: list[str], label_key: bytes) -> ImageSet:
    images, labels = [], []
    for file_name in file_names:
        with _find_file(directory, file_name).open("rb") as file:
            batch = _CifarUnpickler(file, encoding="bytes").load()
        # An array's state is (version, shape, dtype, is Fortran-ordered, bytes).
        _, shape, _, is_fortran, content = batch[b"data"].state
        pixels = np.frombuffer(content, np.uint8).reshape(shape, order="F" if is_fortran else "C")
        images.append(pixels.reshape(len(pixels), 3, 32, 32))
        labels += batch[label_key]
    return _build_image_set(np.concatenate(images), labels, file_names[0])


def _read_cifar10(directory: Path) -> TrainTestSplits:
    train_files = [f"data_batch_{number}" for number in range(1, 6)]
    train = _read_cifar_batches(directory, train_files, b"labels")
    return train, _read_cifar_batches(directory, ["test_batch"], b"labels")


def _read_cifar100(directory: Path) -> TrainTestSplits:
    train = _read_cifar_batches(directory, ["train"], b"fine_labels")
    return train, _read_cifar_batches(directory, ["test"], b"fine_labels")


def _read_records(path: Path) -> list[list[str]]:
    """Return the whitespace-separated fields of each non-blank line of `path`."""
    return [fields for line in path.read_text("utf-8-sig").splitlines() if (fields := line.split())]


def _build_file_set(label_by_path: dict[Path, int], source: object) -> ImageSet:
    if not label_by_path:
        raise ValueError(f"{source} lists no images")
    paths = np.array(list(map(str, label_by_path)))
    return _build_image_set(paths, list(label_by_path.values()), source)


def _read_tiny_imagenet(directory: Path) -> TrainTestSplits:
    """Use the validation images as the test set, since the test images have no labels."""
    root = _find_file(directory, "wnids.txt").parent
    wnid_records = sorted(_read_records(root / "wnids.txt"))
    label_by_wnid = {wnid: label for label, (wnid,) in enumerate(wnid_records)}
    train_labels = {
        path: label
        for wnid, label in label_by_wnid.items()
        for path in sorted((root / "train" / wnid / "images").glob("*.JPEG"))
    }
    annotations_file = root / "val" / "val_annotations.txt"
    test_labels = {
        root / "val" / "images" / name: label_by_wnid[wnid]
        for name, wnid, *_ in _read_records(annotations_file)
    }
    train = _build_file_set(train_labels, root / "train")
    return train, _build_file_set(test_labels, annotations_file)


def _read_clothing1m(directory: Path) -> TrainTestSplits:
    """Read the images with a verified label. The seller's label, if any, is the given label."""
    root = _find_file(directory, "clean_label_kv.txt").parent
    clean_labels, noisy_labels = (
        {root / key: int(label) for key, label in _read_records(root / f"{kind}_label_kv.txt")}
        for kind in ("clean", "noisy")
    )

    def read_split(split: str) -> ImageSet:
        paths = [root / key for (key,) in _read_records(root / f"clean_{split}_key_list.txt")]
        if unlabelled_paths := [path for path in paths if path not in clean_labels]:
            raise ValueError(f"clean_label_kv.txt has no label for {unlabelled_paths[0]}")
        true_set = _build_file_set({path: clean_labels[path] for path in paths}, split)
        given_set = _build_file_set(
            {path: noisy_labels.get(path, clean_labels[path]) for path in paths}, split
        )
        return ImageSet(true_set.images, true_set.labels, given_set.labels)

    return read_split("train"), read_split("test")


READERS: dict[str, Callable[[Path], TrainTestSplits]] = {
    "cifar10": _read_cifar10,
    "cifar100": _read_cifar100,
    "clothing1m": _read_clothing1m,
    "fashion-mnist": _read_fashion_mnist,
    "kuzushiji49": _read_kuzushiji49,
    "tiny-imagenet": _read_tiny_imagenet,
    **{f"emnist-{variant}": partial(_read_emnist, variant) for variant in EMNIST_VARIANTS},
}

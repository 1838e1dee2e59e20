import gzip
import os
import pickle
import struct

import numpy as np
import pytest
from PIL import Image

from fedmend.data.images import backbone
from fedmend.errors import InvalidError
from fedmend.study.data_spec import BACKBONE_FEATURE_COUNT
from fedmend_workbench.datasets import images
from fedmend_workbench.datasets.load import load_corpus
from fedmend_workbench.datasets.settings import DataSettings

GREY_IMAGES = np.random.default_rng(0).integers(0, 256, (6, 28, 28), np.uint8)
COLOUR_IMAGES = np.random.default_rng(1).integers(0, 256, (6, 3, 32, 32), np.uint8)
LABELS = [2, 0, 1, 1, 0, 2]


def load_published(source, directory, **settings):
    return load_corpus(
        DataSettings(source=source, folder=directory, **settings), directory / "cache"
    )


def assert_samples_equal(samples, pixels, labels):
    assert samples.labels.tolist() == list(labels)
    assert samples.features.dtype == np.float32
    np.testing.assert_allclose(samples.features * 255, pixels, atol=1e-3)


def write_idx(path, values):
    values = np.asarray(values, np.uint8)
    content = struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape)
    content += values.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_idx_set(directory, prefixes, pixels, labels, suffix=".gz"):
    for prefix, row_slice in zip(prefixes, (slice(6), slice(2)), strict=True):
        write_idx(directory / f"{prefix}-images-idx3-ubyte{suffix}", pixels[row_slice])
        write_idx(directory / f"{prefix}-labels-idx1-ubyte{suffix}", labels[row_slice])


def encode_python2_batch(pixels, key, labels):
    """Return a CIFAR batch with the opcodes that Python 2's pickle wrote."""

    def encode_string(value):
        return b"T" + struct.pack("<I", len(value)) + value

    def encode_integer(value):
        return b"J" + struct.pack("<i", value)

    dtype = b"cnumpy\ndtype\n" + encode_string(b"u1") + b"K\0K\1\x87R(K\3" + encode_string(b"|")
    dtype += b"NNN" + encode_integer(-1) + encode_integer(-1) + b"K\0tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + encode_string(b"b")
    array += b"\x87R(K\1" + encode_integer(len(pixels)) + encode_integer(3072) + b"\x86" + dtype
    array += b"\x89" + encode_string(pixels.tobytes()) + b"tb"
    label_list = b"](" + b"".join(map(encode_integer, labels)) + b"e"
    return b"\x80\2}(" + encode_string(b"data") + array + encode_string(key) + label_list + b"u."


def write_jpeg(path, colour, size=(64, 64)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L" if isinstance(colour, int) else "RGB", size, colour).save(path, "JPEG")


@pytest.fixture
def fashion_directory(tmp_path):
    write_idx_set(tmp_path, ("train", "t10k"), GREY_IMAGES, LABELS)
    return tmp_path


@pytest.mark.parametrize("suffix", [".gz", ""])
def test_fashion_mnist_is_read_with_or_without_gzip(tmp_path, suffix):
    write_idx_set(tmp_path, ("train", "t10k"), GREY_IMAGES, LABELS, suffix)
    corpus = load_published("fashion-mnist", tmp_path)
    assert corpus.classes == ("0", "1", "2")
    assert_samples_equal(corpus.train, GREY_IMAGES[:, None], LABELS)
    assert_samples_equal(corpus.test, GREY_IMAGES[:2, None], LABELS[:2])


@pytest.mark.parametrize(("split", "first_label"), [("balanced", 0), ("letters", 1)])
def test_emnist_is_transposed_and_labels_start_at_zero(tmp_path, split, first_label):
    (tmp_path / "gzip").mkdir()
    prefixes = f"emnist-{split}-train", f"emnist-{split}-test"
    write_idx_set(
        tmp_path / "gzip", prefixes, GREY_IMAGES.swapaxes(1, 2), np.add(LABELS, first_label)
    )
    assert_samples_equal(
        load_published(f"emnist-{split}", tmp_path).train, GREY_IMAGES[:, None], LABELS
    )


def test_kuzushiji49_is_read_from_npz_files(tmp_path):
    for split, row_count in (("train", 6), ("test", 2)):
        np.savez_compressed(tmp_path / f"k49-{split}-imgs.npz", GREY_IMAGES[:row_count])
        np.savez_compressed(tmp_path / f"k49-{split}-labels.npz", np.uint8(LABELS[:row_count]))
    corpus = load_published("kuzushiji49", tmp_path)
    assert_samples_equal(corpus.train, GREY_IMAGES[:, None], LABELS)
    assert_samples_equal(corpus.test, GREY_IMAGES[:2, None], LABELS[:2])


def test_cifar10_is_read_from_python2_pickles(tmp_path):
    (directory := tmp_path / "cifar-10-batches-py").mkdir()
    for index, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        (directory / name).write_bytes(
            encode_python2_batch(COLOUR_IMAGES[[index]], b"labels", [LABELS[index]])
        )
    corpus = load_published("cifar10", tmp_path)
    assert_samples_equal(corpus.train, COLOUR_IMAGES[:5], LABELS[:5])
    assert_samples_equal(corpus.test, COLOUR_IMAGES[5:], LABELS[5:])


def test_cifar100_is_read_with_fine_labels(tmp_path):
    content = encode_python2_batch(COLOUR_IMAGES, b"fine_labels", LABELS)
    assert (pickle.loads(content, encoding="bytes")[b"data"] == COLOUR_IMAGES.reshape(6, -1)).all()
    for name in ("train", "test"):
        (tmp_path / name).write_bytes(content)
    assert_samples_equal(load_published("cifar100", tmp_path).train, COLOUR_IMAGES, LABELS)


def test_pickle_that_references_a_function_is_rejected_without_calling_it(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "train").write_bytes(pickle.dumps(DirectoryCreator()))
    with pytest.raises(InvalidError, match="mkdir, which is not allowed"):
        load_published("cifar100", tmp_path)
    assert not (tmp_path / "made").exists()


def test_tiny_imagenet_uses_validation_images_as_test_set(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    write_jpeg(root / "train/n02/images/n02_0.JPEG", (255, 0, 0))
    write_jpeg(root / "train/n01/images/n01_0.JPEG", 255)
    write_jpeg(root / "val/images/val_0.JPEG", (0, 0, 255))
    (root / "wnids.txt").write_text("n02\nn01\n")
    (root / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t32\t44\t62\n")
    corpus = load_published("tiny-imagenet", tmp_path)
    assert (corpus.train.labels.tolist(), corpus.test.labels.tolist()) == ([0, 1], [1])
    assert corpus.train.features.mean((2, 3)).round(1).tolist() == [[1, 1, 1], [1, 0, 0]]


@pytest.fixture
def clothing_directory(tmp_path):
    for name, size in zip("abc", [(300, 200), (90, 256), (64, 64)], strict=True):
        write_jpeg(tmp_path / f"images/0/{name}.jpg", (0, 255, 0), size)
    for name, content in {
        "clean_label_kv": "images/0/a.jpg 1\nimages/0/b.jpg 0\nimages/0/c.jpg 1\n",
        "noisy_label_kv": "images/0/b.jpg 1\nimages/0/unchecked.jpg 0\n",
        "clean_train_key_list": "images/0/b.jpg\r\nimages/0/a.jpg\r\n\r\n",
        "clean_test_key_list": "images/0/c.jpg\n",
    }.items():
        (tmp_path / f"{name}.txt").write_text(content)
    return tmp_path


def test_clothing1m_uses_seller_labels_as_given_labels(clothing_directory):
    corpus = load_published("clothing1m", clothing_directory, image_size=16)
    assert corpus.train.features.shape == (2, 3, 16, 16)
    assert (corpus.train.labels.tolist(), corpus.given_labels.tolist()) == ([0, 1], [1, 1])


def test_unlabelled_image_raises_error_that_names_it(clothing_directory):
    (clothing_directory / "clean_label_kv.txt").write_text("images/0/a.jpg 1\n")
    with pytest.raises(InvalidError, match=r"clean_label_kv\.txt has no label for .*b\.jpg"):
        load_published("clothing1m", clothing_directory)


def test_missing_image_raises_error_that_names_it(clothing_directory):
    (clothing_directory / "images/0/a.jpg").unlink()
    with pytest.raises(InvalidError, match=r"a\.jpg: cannot be read"):
        load_published("clothing1m", clothing_directory)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "Not a gzipped file"),
        (gzip.compress(b"\0\0\x08\1\0\0\0\6" + bytes(6))[:-12], "ended before"),
        (gzip.compress(b"\0\0\x08\1\0\0\0\6" + bytes(5)), "holds 5 of 6 values"),
        (gzip.compress(b"\0\0\x08\1\0\0\0\5" + bytes(5)), "expected 6 labels"),
    ],
    ids=["html", "truncated gzip", "truncated idx", "too few labels"],
)
def test_corrupt_file_raises_error_that_names_the_cause(fashion_directory, content, message):
    (fashion_directory / "train-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(InvalidError, match=message):
        load_published("fashion-mnist", fashion_directory)


def test_wrong_directory_raises_error_that_names_it(fashion_directory):
    with pytest.raises(InvalidError, match="contains no data_batch_1"):
        load_published("cifar10", fashion_directory)
    with pytest.raises(InvalidError, match="absent is not a directory"):
        load_published("cifar10", fashion_directory / "absent")


@pytest.fixture
def embedded_batch_sizes(monkeypatch):
    """The batch sizes passed to a stub backbone, whose features are each image's mean."""
    batch_sizes = []

    def embed_images(batch):
        batch_sizes.append(len(batch))
        return np.repeat(batch.mean((1, 2, 3))[:, None], BACKBONE_FEATURE_COUNT, axis=1)

    monkeypatch.setattr(backbone, "embed_images", embed_images)
    monkeypatch.setattr(images, "BATCH_SIZE", 4)
    return batch_sizes


def test_features_are_computed_once_for_each_image_and_size(
    fashion_directory, embedded_batch_sizes
):
    def load_features(image_size=32):
        settings = {"backbone": "resnet-50", "image_size": image_size}
        return load_published("fashion-mnist", fashion_directory, **settings).train.features

    assert load_features()[:, 0] == pytest.approx(GREY_IMAGES.mean((1, 2)) / 255, abs=0.01)
    load_features()
    assert embedded_batch_sizes == [4, 2, 2]
    write_idx(
        fashion_directory / "train-images-idx3-ubyte.gz", [*GREY_IMAGES[:5], 0 * GREY_IMAGES[5]]
    )
    assert load_features()[5, 0] == 0
    assert embedded_batch_sizes[3:] == [1]
    load_features(48)
    assert embedded_batch_sizes[4:] == [4, 2, 2]


def test_replaced_image_file_is_embedded_again(clothing_directory, embedded_batch_sizes):
    load_published("clothing1m", clothing_directory, backbone="resnet-50")
    write_jpeg(clothing_directory / "images/0/c.jpg", (0, 0, 0), (32, 32))
    assert (
        load_published("clothing1m", clothing_directory, backbone="resnet-50").test.features[0, 0]
        == 0
    )
    assert embedded_batch_sizes == [2, 1, 1]

"""Reader for a user's data set in one .npz file."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np

from fedmend.arrays import Array, Arrays, Ints
from fedmend.data.arrays.validation import to_strings
from fedmend.data.patients import index_patients, normalize_patient_id
from fedmend.errors import InvalidError, LimitError
from fedmend.files import CORRUPT_ZIP_ERRORS
from fedmend_workbench.datasets.corpus import Corpus, Samples, make_class_names, validate_labels

MAX_UNCOMPRESSED_BYTES = 16 << 30
_TRAIN_KEYS, _TEST_KEYS = ("x_train", "y_train"), ("x_test", "y_test")
ARRAY_KEYS = (*_TRAIN_KEYS, *_TEST_KEYS, "y_given", "site", "group")


def read_npz_corpus(path: Path) -> Corpus:
    """Read the `ARRAY_KEYS` of the .npz file at `path`. Raise InvalidError if one is malformed."""
    arrays = _load_arrays(path)
    has_test_set = any(key in arrays for key in _TEST_KEYS)
    required_keys = _TRAIN_KEYS + _TEST_KEYS if has_test_set else _TRAIN_KEYS
    if missing_keys := [key for key in required_keys if key not in arrays]:
        raise InvalidError(
            f"{path}: has no {missing_keys[0]}; the arrays read are {', '.join(ARRAY_KEYS)}"
        )
    train = _extract_samples(arrays, "train", path)
    test = _extract_samples(arrays, "test", path) if has_test_set else None
    if test and (shape := test.features.shape[1:]) != train.features.shape[1:]:
        raise InvalidError(
            f"{path}: x_test has rows of shape {shape}, but x_train {train.features.shape[1:]}"
        )
    row_count, given_labels, row_sites = len(train.labels), None, None
    if "y_given" in arrays:
        given_labels = validate_labels(arrays["y_given"], row_count, f"{path}: y_given")
    if "site" in arrays:
        row_sites = _validate_row_sites(arrays["site"], row_count, f"{path}: site")
    patients = None
    if "group" in arrays:
        patients = _parse_patients(arrays["group"], row_count, f"{path}: group")
    other_labels = {"y_test": test.labels if test else None, "y_given": given_labels}
    label_arrays = {key: labels for key, labels in other_labels.items() if labels is not None}
    for key, labels in label_arrays.items():
        if labels.shape[1:] != train.labels.shape[1:]:
            raise InvalidError(
                f"{path}: {key} has shape {labels.shape}, but y_train {train.labels.shape}; "
                "their labels must have the same columns"
            )
    classes = make_class_names(train.labels, *label_arrays.values())
    return Corpus(classes, train, test, given_labels, row_sites, patients=patients)


def _load_arrays(path: Path) -> Arrays:
    try:
        with ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        if byte_count > MAX_UNCOMPRESSED_BYTES:
            raise LimitError(
                f"{path}: has {byte_count:,} uncompressed bytes; "
                f"the limit is {MAX_UNCOMPRESSED_BYTES >> 30} GiB"
            )
        with np.load(path) as arrays:
            return {key: arrays[key] for key in ARRAY_KEYS if key in arrays}
    except OSError as error:
        raise InvalidError(f"{path}: {error.strerror or error}") from None
    except (*CORRUPT_ZIP_ERRORS, ValueError, MemoryError) as error:
        raise InvalidError(f"{path}: not a .npz file of plain arrays: {error}") from None


def _extract_samples(arrays: Arrays, split: str, path: Path) -> Samples:
    features = _validate_features(arrays[f"x_{split}"], f"{path}: x_{split}")
    labels = validate_labels(arrays[f"y_{split}"], len(features), f"{path}: y_{split}")
    return Samples(features, labels)


def _validate_features(values: Array, source: str) -> Array:
    if values.dtype.kind not in "biuf" or values.ndim < 2 or not values.size:
        raise InvalidError(
            f"{source} must hold numbers, one sample per row, "
            f"not {values.dtype.name} of shape {values.shape}"
        )
    with np.errstate(over="ignore"):
        features = values.astype(np.float32, copy=False)
    is_finite = np.isfinite(features).reshape(len(features), -1).all(axis=1)
    if len(invalid_rows := np.flatnonzero(~is_finite)):
        raise InvalidError(
            f"{source} holds NaN or infinity in {len(invalid_rows):,} rows, the first being row "
            f"{invalid_rows[0]}; impute them, or use tables and a study file, which allow "
            "missing values"
        )
    return features


def _validate_row_sites(values: Array, row_count: int, source: str) -> Array:
    if values.shape != (row_count,) or values.dtype.kind not in "iuUS":
        raise InvalidError(
            f"{source} must hold an integer or name for each of {row_count:,} rows, "
            f"not {values.dtype.name} of shape {values.shape}"
        )
    return np.strings.decode(values, errors="replace") if values.dtype.kind == "S" else values


def _parse_patients(values: Array, row_count: int, source: str) -> Ints:
    if values.shape not in ((row_count,), (row_count, 1)):
        raise InvalidError(
            f"{source} has shape {values.shape}; expected {row_count:,} patient ids, one per row"
        )
    patients = list(map(normalize_patient_id, to_strings(values.ravel())))
    if "" in patients:
        raise InvalidError(f"{source}[{patients.index('')}] is blank; expected a patient id")
    return index_patients(patients)

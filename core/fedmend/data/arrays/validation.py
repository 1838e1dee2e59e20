"""Validation and conversion shared by the readers of array samples."""

import numpy as np

from fedmend.arrays import Array, Floats, Ints
from fedmend.data.dataset import UNLABELLED
from fedmend.data.load_context import LoadContext, LocationFormatter, quote_text
from fedmend.data.presence import INVALID_PRESENCE_CAUSE, parse_presence
from fedmend.data.row_buffer import canonicalize_features
from fedmend.errors import InvalidError


def format_location(row_index: int | np.integer) -> str:
    """Return the text that identifies the sample at `row_index` in an error message."""
    return f"index {row_index}"


def check_sample_type(
    shape: tuple[int, ...], dtype: np.dtype, expected_shape: tuple[int, ...]
) -> None:
    """Raise InvalidError unless `dtype` is real and `shape` matches `expected_shape`.

    Axes of length 1 are ignored. Any other reshaping would have to assume an axis order.
    """
    if dtype.kind not in "biuf":
        raise InvalidError(f"samples must be real numbers, not {dtype}")
    if [size for size in shape if size != 1] != [size for size in expected_shape if size != 1]:
        raise InvalidError(
            f"a sample has shape {list(shape)}, but the study needs {list(expected_shape)}"
        )


def parse_features(context: LoadContext, block: Array, row_indices: Ints) -> Floats:
    """Return `block`, the source's rows at `row_indices`, as float32. Report infinities."""
    features = canonicalize_features(block)
    is_infinite = np.isinf(features).any(axis=tuple(range(1, features.ndim)))
    context.problems.add_rows(
        "infinite samples",
        row_indices[is_infinite],
        lambda row_index: (
            f"{format_location(row_index)}: a value is infinite or too large; "
            "use NaN for a missing one"
        ),
    )
    return features


def to_strings(values: Array) -> list[str]:
    """Return each of `values` as stripped text. Bytes are decoded as UTF-8."""
    if values.dtype.kind == "S":
        return [value.decode(errors="replace").strip() for value in values.tolist()]
    texts = values.tolist() if values.dtype.kind == "U" else map(str, values.tolist())
    return list(map(str.strip, texts))


def parse_labels(
    context: LoadContext, raw_labels: Array, format_location: LocationFormatter = format_location
) -> Ints:
    """Return the class index of each of `raw_labels`, and report those that match no class.

    A string is a class name. A number is a class index, unless all class names are integers or
    the site maps its own codes. In a multi-label study, `raw_labels` is (rows, labels).
    """
    if context.label_shape:
        return _parse_multilabel(context, raw_labels, format_location)
    classes = context.spec.classes
    unique_values, codes = np.unique(raw_labels, return_inverse=True)
    label_texts = to_strings(unique_values)
    if raw_labels.dtype.kind in "biuf":
        if context.mapping.classes or all(name.removeprefix("-").isdecimal() for name in classes):
            label_texts = to_strings(unique_values + 0)  # Adding 0 converts booleans to integers.
        else:
            class_by_index = dict(enumerate(classes))
            label_texts = [
                class_by_index.get(value, str(value)) for value in unique_values.tolist()
            ]
    return context.resolve_labels(label_texts, codes, format_location)


def _parse_multilabel(
    context: LoadContext, raw_labels: Array, format_location: LocationFormatter
) -> Ints:
    labels = context.make_unknown_labels(len(raw_labels))

    def parse_column(index: int, label: str) -> None:
        unique_values, codes = np.unique(raw_labels[:, index], return_inverse=True)
        texts = to_strings(unique_values)
        values, is_invalid = parse_presence(context, label, texts)
        labels[:, index] = values[codes]
        context.problems.add_rows(
            f"bad values of label {label!r}",
            np.flatnonzero(is_invalid[codes]),
            lambda row_index: (
                f"{format_location(row_index)}, label {label!r}: "
                f"{quote_text(texts[codes[row_index]])} {INVALID_PRESENCE_CAUSE}"
            ),
        )

    for index, label in enumerate(context.spec.classes if len(labels) else ()):
        parse_column(index, label)
    return labels


def find_labelled_rows(context: LoadContext, raw_labels: Array) -> tuple[Ints, Ints]:
    """Return the indices of the `raw_labels` that are not blank, and their labels."""
    if context.label_shape:
        labels = parse_labels(context, raw_labels)
        row_indices = np.flatnonzero((labels != UNLABELLED).any(axis=1))
        labels = labels[row_indices]
    else:
        unique_values = np.unique(raw_labels)
        is_blank = context.mask_blank_labels(to_strings(unique_values))
        row_indices = np.flatnonzero(~is_blank[unique_values.searchsorted(raw_labels)])
        labels = parse_labels(
            context, raw_labels[row_indices], lambda index: format_location(row_indices[index])
        )
    if omitted_count := len(raw_labels) - len(row_indices):
        location = format_location(np.delete(np.arange(len(raw_labels)), row_indices)[0])
        context.note_omitted_rows(omitted_count, "rows with no label", location)
    return row_indices, labels

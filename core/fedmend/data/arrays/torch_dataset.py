"""Read a map-style dataset returned by `FILE.py:FUNCTION`.

This runs user code. The source always comes from the site, never from the coordinator.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from fedmend.arrays import Array
from fedmend.data import views
from fedmend.data.arrays import validation
from fedmend.data.dataset import DIGEST_BYTES, Dataset, RowView, hash_sample
from fedmend.data.load_context import LoadContext
from fedmend.data.row_buffer import RowBuffer, compute_rows_per_block
from fedmend.errors import InvalidError
from fedmend.study.data_spec import DataSpec
from fedmend.user_code import load_function, use_fork_start_method


@use_fork_start_method()  # Indexing the dataset can also start worker processes.
def read_torch_dataset(context: LoadContext) -> Dataset:
    """Call the function `context.source` and read its items: x or (x, label[, id[, group]])."""
    data_spec = context.spec.data
    if data_spec.encoder:
        raise InvalidError("a study with `data.encoder` reads files or a table, not a function")
    shape = data_spec.shape or data_spec.input_shape
    user_dataset: Any = load_function(context.source)()
    if not hasattr(user_dataset, "__len__"):
        raise InvalidError(
            "the function must return a dataset with a length, indexed from 0; "
            f"got {type(user_dataset).__name__}"
        )
    items = _iterate_items(user_dataset)
    buffer = RowBuffer(data_spec.input_shape, context.cache_directory)
    raw_labels: list[Any] = []
    ids: list[str] = []
    patient_texts: list[str] = []
    digests = bytearray()
    row_count = 0
    while batch := list(islice(items, compute_rows_per_block(shape))):
        samples = [
            _parse_sample(item[0], data_spec, row_index)
            for row_index, item in enumerate(batch, row_count)
        ]
        block = validation.parse_features(
            context, np.stack(samples), row_count + np.arange(len(samples))
        )
        row_count += len(block)
        raw_labels += [_to_python(item[1]) if len(item) > 1 else "" for item in batch]
        ids += [_get_text(item, 2) for item in batch]
        patient_texts += [_get_text(item, 3) for item in batch]
        if data_spec.kind == "images":
            digests += b"".join(map(hash_sample, block))
        if data_spec.kind != "images" or not context.validate_only:
            buffer.append_rows(context.apply_backbone(block))
    if any(ids):
        ids = context.parse_ids(ids, validation.format_location)
    else:
        ids = context.make_positional_ids(range(row_count))
    labels = context.make_unknown_labels(row_count)
    if context.labelled:
        labels = validation.parse_labels(context, _stack_labels(raw_labels, context.label_shape))
    patients = None
    if context.group or (context.group is None and any(patient_texts)):
        patients = context.resolve_patients(patient_texts, validation.format_location)
    features = buffer.to_array()

    def render_row(row_index: int) -> RowView:
        if data_spec.kind != "images":
            return views.render_features(data_spec, features[row_index])
        image = _to_tuple(user_dataset[row_index])[0]
        return views.encode_png(_parse_sample(image, data_spec, row_index))

    content_digests = (
        np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES) if digests else None
    )
    return Dataset(ids, features, labels, render_row, content_digests, patients)


def _iterate_items(user_dataset: Any) -> Iterator[tuple[Any, ...]]:
    for row_index in range(len(user_dataset)):
        try:
            yield _to_tuple(user_dataset[row_index])
        except Exception as error:
            raise InvalidError(
                f"{validation.format_location(row_index)}: the site's code raised {error!r}"
            ) from error


def _to_tuple(item: Any) -> tuple[Any, ...]:
    return tuple(item) if isinstance(item, tuple | list) else (item,)


def _to_python(value: Any) -> Any:
    """Return a tensor or array as a number if it has one element, and otherwise as a list."""
    if not hasattr(value, "tolist"):
        return value
    return value.item() if math.prod(value.shape) == 1 else value.tolist()


def _stack_labels(raw_labels: list[Any], label_shape: tuple[int, ...]) -> Array:
    for row_index, label in enumerate(raw_labels):
        if (shape := (len(label),) if isinstance(label, list | tuple) else ()) != label_shape:
            raise InvalidError(
                f"{validation.format_location(row_index)}: the label has shape {list(shape)}, "
                f"but the study needs {list(label_shape)}"
            )
    return np.array(raw_labels)


def _get_text(item: tuple[Any, ...], index: int) -> str:
    return str(_to_python(item[index])).strip() if len(item) > index else ""


def _parse_sample(value: Any, data_spec: DataSpec, row_index: int) -> Array:
    """Return `value` as an array of the declared shape. Images are scaled to 0..1."""
    shape = data_spec.shape or data_spec.input_shape
    try:
        sample = np.asarray(value)
        validation.check_sample_type(sample.shape, sample.dtype, shape)
    except (InvalidError, ValueError, TypeError, RuntimeError) as error:
        raise InvalidError(f"{validation.format_location(row_index)}: {error}") from None
    if data_spec.kind == "images":
        sample = sample / np.float32(255) if sample.dtype == np.uint8 else sample
        if not ((sample >= 0) & (sample <= 1)).all():
            raise InvalidError(
                f"{validation.format_location(row_index)}: pixels must be uint8, or lie in 0..1; "
                f"got {sample.min()}..{sample.max()}"
            )
    return sample.reshape(shape)

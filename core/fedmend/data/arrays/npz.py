"""Read NumPy archives of `x`, `y`, `ids` and `group`. `x` is streamed; nothing is unpickled."""

import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from tokenize import TokenError
from typing import IO, Self

import numpy as np
from numpy.lib import format as npy

from fedmend.arrays import Array
from fedmend.data import limits, views
from fedmend.data.arrays import validation
from fedmend.data.dataset import Dataset
from fedmend.data.load_context import LoadContext, format_list
from fedmend.data.row_buffer import RowBuffer, compute_rows_per_block
from fedmend.errors import InvalidError
from fedmend.files import CORRUPT_ZIP_ERRORS

_CORRUPT_NPZ_ERRORS = (*CORRUPT_ZIP_ERRORS, ValueError, TokenError)


@dataclass(frozen=True)
class _ArrayReader:
    """Reads one .npy member of an archive sequentially."""

    file: IO[bytes]
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @classmethod
    def from_archive(cls, archive: zipfile.ZipFile, name: str) -> Self:
        """Open the array `name` and validate its header. No values are read."""
        if f"{name}.npy" not in archive.namelist():
            names = format_list([entry.removesuffix(".npy") for entry in archive.namelist()])
            raise InvalidError(f"no array named {name!r}; the archive contains: {names}")
        file = archive.open(f"{name}.npy")
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        reader = cls(file, *read_header(file))
        if reader.dtype.hasobject:
            raise InvalidError(
                f"{name!r} contains Python objects, which are unsafe to read; "
                "save it with .astype(str) or .astype(float)"
            )
        if not reader.shape:
            raise InvalidError(f"{name!r} is a scalar; expected one entry per sample")
        limits.check_limit(reader.shape[0], limits.MAX_ROWS, "rows")
        return reader

    def read_rows(self, row_count: int) -> Array:
        """Return the next `row_count` rows. An array in Fortran order must be read whole."""
        shape = (row_count, *self.shape[1:])
        byte_count = math.prod(shape) * self.dtype.itemsize
        limits.check_limit(
            byte_count, limits.MAX_LIST_BYTES, "bytes in an array that cannot be streamed"
        )
        values = np.frombuffer(self.file.read(byte_count), self.dtype)
        return values.reshape(shape, order="F" if self.fortran_order else "C")

    def iterate_blocks(self) -> Iterator[Array]:
        """Yield all rows, in blocks of bounded size unless the array is in Fortran order."""
        row_count = self.shape[0]
        step = max(row_count, 1) if self.fortran_order else compute_rows_per_block(self.shape[1:])
        return (self.read_rows(min(step, row_count - start)) for start in range(0, row_count, step))


def read_npz(context: LoadContext) -> Dataset:
    """Read the .npz file `context.source`."""
    try:
        with zipfile.ZipFile(context.source) as archive:
            return _read_archive(context, archive)
    except _CORRUPT_NPZ_ERRORS as error:
        raise InvalidError(f"not a readable .npz file, as numpy.savez writes: {error}") from None


def _read_archive(context: LoadContext, archive: zipfile.ZipFile) -> Dataset:
    data_spec = context.spec.data
    limits.check_uncompressed_size(archive)
    sample_name, label_name = _select_arrays(context, archive)
    samples = _ArrayReader.from_archive(archive, sample_name)
    row_count, sample_shape = samples.shape[0], samples.shape[1:]
    # MedMNIST stores colour channels last.
    moves_channels = sample_name != "x" and data_spec.shape == (3, *sample_shape[:-1])
    if moves_channels:
        sample_shape = (sample_shape[-1], *sample_shape[:-1])
    validation.check_sample_type(sample_shape, samples.dtype, data_spec.shape)
    row_indices, labels = np.arange(row_count), context.make_unknown_labels(row_count)

    def format_location(index: int) -> str:
        return validation.format_location(int(row_indices[index]))

    def read_texts(name: str) -> list[str]:
        return validation.to_strings(_read_column(archive, name, row_count)[row_indices])

    if context.labelled:
        raw_labels = _read_column(archive, label_name, row_count, context.label_shape)
        row_indices, labels = validation.find_labelled_rows(context, raw_labels)
    if "ids.npy" in archive.namelist():
        ids = context.parse_ids(read_texts("ids"), format_location)
    else:
        ids = context.make_positional_ids(row_indices.tolist())
    patients = None
    if group_name := _find_group_array(context, archive):
        patients = context.resolve_patients(read_texts(group_name), format_location)
    buffer, start = RowBuffer(data_spec.shape, context.cache_directory), 0
    for block in samples.iterate_blocks():
        indices = row_indices[slice(*row_indices.searchsorted([start, start + len(block)]))]
        rows = block if len(indices) == len(block) else block[indices - start]
        rows = (np.moveaxis(rows, -1, 1) if moves_channels else rows).reshape(-1, *data_spec.shape)
        buffer.append_rows(validation.parse_features(context, rows, indices))
        start += len(block)
    features = buffer.to_array()
    return Dataset(
        ids,
        features,
        labels,
        lambda row_index: views.render_features(data_spec, features[row_index]),
        patients=patients,
        source_rows=row_indices,
    )


def _select_arrays(context: LoadContext, archive: zipfile.ZipFile) -> tuple[str, str]:
    """Return the names of the samples and the labels: `x` and `y`, or one split of MedMNIST."""
    split = "test" if context.is_test_set else "train"
    if "x.npy" in archive.namelist() or f"{split}_images.npy" not in archive.namelist():
        return "x", "y"
    context.notes.append(f"a MedMNIST archive: only {split}_images and {split}_labels are read")
    return f"{split}_images", f"{split}_labels"


def _find_group_array(context: LoadContext, archive: zipfile.ZipFile) -> str | None:
    """Return the name of the array of patient ids: the one that `data.group` names, or `group`."""
    names = [name for name in (context.group, "group") if f"{name}.npy" in archive.namelist()]
    return names[0] if names and context.group != "" else context.group


def _read_column(
    archive: zipfile.ZipFile, name: str, row_count: int, row_shape: tuple[int, ...] = ()
) -> Array:
    reader, shape = _ArrayReader.from_archive(archive, name), (row_count, *row_shape)
    if reader.shape not in (shape, (*shape, 1)) or reader.dtype.kind not in "biufSU":
        expected = f"{row_shape[0]} labels" if row_shape else "one number or string"
        raise InvalidError(
            f"{name!r} is {reader.dtype} of shape {list(reader.shape)}; "
            f"expected {expected} for each of the {row_count:,} samples"
        )
    return reader.read_rows(row_count).reshape(shape)

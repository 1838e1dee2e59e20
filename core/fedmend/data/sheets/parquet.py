"""Read Parquet files, and directories of them as Spark, Dask and Arrow write."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedmend.arrays import Ints
from fedmend.data import limits
from fedmend.data.row_buffer import compute_rows_per_block
from fedmend.data.sheets.grid import ColumnSpec, SheetBlock
from fedmend.errors import InvalidError

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(path: Path, column_spec: ColumnSpec) -> Iterator[SheetBlock]:
    """Yield the columns `column_spec` of the Parquet file or directory at `path`, in blocks."""
    row_count = 0
    for part in _list_parts(path) if path.is_dir() else [path]:
        directories = part.relative_to(path).parts[:-1]
        pairs = [name.split("=", 1) for name in directories if "=" in name]
        constants = {unquote(key): unquote(value) for key, value in pairs}
        try:
            with part.open("rb") as stream:
                for row_numbers, columns in _read_stream(stream, column_spec, constants):
                    yield SheetBlock(row_count + row_numbers, columns)
                    row_count += len(row_numbers)
                    limits.check_limit(row_count, limits.MAX_ROWS, "rows")
        except (pa.ArrowException, UnicodeError) as error:
            prefix = f"{part.relative_to(path)}: " if path.is_dir() else ""
            raise InvalidError(f"{prefix}not a readable Parquet file: {error}") from None


def _list_parts(directory: Path) -> list[Path]:
    """Return the data files below `directory`, with part-2 before part-10."""
    if (directory / "_delta_log").exists():
        raise InvalidError("a Delta table, whose files include deleted rows; export it as Parquet")
    parts = [
        path
        for path in directory.rglob("*")
        if path.is_file() and not any(name[0] in "._" for name in path.relative_to(directory).parts)
    ]
    if not parts:
        raise InvalidError("a directory with no Parquet files; expected a table")
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda run: run[0].zfill(20), str(path)))


def _read_stream(
    stream: object, column_spec: ColumnSpec, constants: Mapping[str, str]
) -> Iterator[tuple[Ints, dict[str, pa.Array]]]:
    """Yield the row numbers, from 1 in each batch, and the columns of one file's batches.

    `constants` are the columns that a partitioned table stores in directory names, as KEY=VALUE.
    """
    file = pyarrow.parquet.ParquetFile(stream)
    limits.check_limit(file.metadata.num_rows, limits.MAX_ROWS, "rows")
    schema = file.schema_arrow
    names = [*schema.names, *(key for key in constants if key not in schema.names)]
    indices = column_spec.find_header([names]).column_indices
    fields = {name: schema[index] for name, index in indices.items() if index < len(schema)}
    for field in fields.values():
        if pa.types.is_nested(field.type):
            raise InvalidError(f"column {field.name!r} holds {field.type}, not single values")
        if pa.types.is_duration(field.type):  # The numeric value depends on the writer's time unit.
            raise InvalidError(f"column {field.name!r} holds durations; store plain numbers")
    field_names = [field.name for field in fields.values()]
    # Text stays dictionary-encoded until its size is checked: millions of cells can refer to one
    # long value.
    file = pyarrow.parquet.ParquetFile(stream, metadata=file.metadata, read_dictionary=field_names)
    batch_size = compute_rows_per_block((len(indices),))
    for batch in file.iter_batches(batch_size, columns=field_names):
        batch.validate(full=True)  # The reader does not check that text is UTF-8.
        columns = {name: _decode_column(batch[field.name]) for name, field in fields.items()}
        for name in indices.keys() - fields.keys():
            value = constants[names[indices[name]]].replace(_NULL_PARTITION, "")
            columns[name] = pa.repeat(value, len(batch))
        yield 1 + np.arange(len(batch)), columns


def _decode_column(column: pa.Array) -> pa.Array:
    """Return a primitive or decimal `column` unchanged, and any other as plain strings."""
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    if column.type == pa.uuid():
        return pa.array([value and str(value) for value in column.to_pylist()], pa.string())
    if not pa.types.is_dictionary(column.type):
        return column.cast(pa.string())
    values = column.dictionary.cast(pa.string())
    text_bytes = pc.sum(pc.binary_length(values).take(column.indices)).as_py() or 0
    limits.check_limit(text_bytes, limits.RESIDENT_BYTES, "bytes of text in one block of a column")
    return values.take(column.indices)

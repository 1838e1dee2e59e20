"""Transfer named arrays: a list of headers, then a payload in chunks of bounded size.

The payload is the arrays' little-endian, C-order bytes, concatenated in header order.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from blake3 import blake3

from fedmend.arrays import Array, Arrays
from fedmend.errors import InvalidError, LimitError
from fedmend.v1.site_pb2 import ArrayHeader
from fedmend.wire.limits import CHUNK_BYTES, MAX_ARRAYS, MAX_AXES, MAX_TRANSFER_BYTES

DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
}
# A lookup table, because NumPy computes `dtype.name` in Python on every access.
_NAME_BY_DTYPE = {
    variant: name for name, dtype in DTYPES.items() for variant in (dtype, dtype.newbyteorder())
}


def build_headers(arrays: Mapping[str, Array]) -> list[ArrayHeader]:
    """Return the name, dtype and shape of each of `arrays`, in order."""
    return [
        ArrayHeader(name=name, dtype=_NAME_BY_DTYPE[array.dtype], shape=array.shape)
        for name, array in arrays.items()
    ]


def compute_payload_size(
    headers: Sequence[ArrayHeader], max_bytes: int = MAX_TRANSFER_BYTES
) -> int:
    """Validate `headers` and return the size of their payload in bytes, allocating nothing.

    Raises InvalidError for a malformed header, and LimitError above `max_bytes` or another limit.
    Messages identify an array by index, since its name and dtype are arbitrary text from the peer.
    """
    if len(headers) > MAX_ARRAYS:
        raise LimitError(f"{len(headers):,} arrays are more than the limit of {MAX_ARRAYS:,}")
    if len({header.name for header in headers}) < len(headers):
        raise InvalidError("two arrays have the same name")
    total_bytes = 0
    for index, header in enumerate(headers):
        if header.dtype not in DTYPES:
            raise InvalidError(f"array {index}: dtype is not one of {', '.join(DTYPES)}")
        shape = tuple(header.shape)
        if len(shape) > MAX_AXES:
            raise InvalidError(f"array {index}: shape has {len(shape)} axes, more than {MAX_AXES}")
        if min(shape, default=0) < 0:
            raise InvalidError(f"array {index}: shape {list(shape)} has a negative length")
        # Zero-length axes are ignored, since NumPy also rejects an empty array with huge axes.
        if math.prod(filter(None, shape)) > MAX_TRANSFER_BYTES:
            raise LimitError(
                f"array {index}: shape {list(shape)} is past the limit of "
                f"{MAX_TRANSFER_BYTES:,} values"
            )
        total_bytes += math.prod(shape) * DTYPES[header.dtype].itemsize
    if total_bytes > max_bytes:
        raise LimitError(
            f"arrays of {total_bytes:,} bytes are larger than the limit of {max_bytes:,}"
        )
    return total_bytes


def get_array_bytes(array: Array) -> memoryview:
    """Return the payload bytes of `array`: a view, unless `array` is strided or big-endian."""
    flat_array = np.ascontiguousarray(array, DTYPES[_NAME_BY_DTYPE[array.dtype]]).reshape(-1)
    return flat_array.view(np.uint8).data


def hash_payload(arrays: Mapping[str, Array]) -> bytes:
    """Return the BLAKE3 digest of the payload of `arrays`."""
    hasher = blake3()
    for array in arrays.values():
        hasher.update(get_array_bytes(array))
    return hasher.digest()


class Payload:
    """Bytes that are spread over `buffers`. Slicing copies nothing."""

    def __init__(self, buffers: list[memoryview]) -> None:
        self.buffers = buffers
        self._size = sum(map(len, buffers))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Return the payload of `arrays`."""
        return cls([get_array_bytes(array) for array in arrays.values()])

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> Payload:
        start, stop, _ = span.indices(self._size)
        buffers = []
        for buffer in self.buffers:
            if start < len(buffer) and stop > 0:
                buffers.append(buffer[max(start, 0) : stop])
            start, stop = start - len(buffer), stop - len(buffer)
        return Payload(buffers)


def split_into_chunks(arrays: Mapping[str, Array]) -> Iterator[list[memoryview]]:
    """Yield the payload of `arrays` as at least one chunk, each a list of buffers to join."""
    payload = Payload.from_arrays(arrays)
    for start in range(0, max(len(payload), 1), CHUNK_BYTES):
        yield payload[start : start + CHUNK_BYTES].buffers


class ArrayTransfer:
    """The layout and progress of an incoming payload, for a caller that stores the bytes itself.

    The constructor validates `headers` against `max_bytes`, as `compute_payload_size` does.
    """

    def __init__(self, headers: Sequence[ArrayHeader], max_bytes: int = MAX_TRANSFER_BYTES) -> None:
        self.total_bytes = self.missing_bytes = compute_payload_size(headers, max_bytes)
        self._layout = [
            (header.name, DTYPES[header.dtype], tuple(header.shape)) for header in headers
        ]

    @property
    def received_bytes(self) -> int:
        return self.total_bytes - self.missing_bytes

    def check_chunk_size(self, byte_count: int) -> None:
        """Raise InvalidError if `byte_count` exceeds `missing_bytes`."""
        if byte_count > self.missing_bytes:
            raise InvalidError(
                "more bytes came than the arrays' headers announced: "
                f"got {byte_count:,}, expected at most {self.missing_bytes:,}"
            )

    def record_chunk(self, byte_count: int) -> None:
        """Check `byte_count` with `check_chunk_size`, and subtract it from `missing_bytes`."""
        self.check_chunk_size(byte_count)
        self.missing_bytes -= byte_count

    def view_arrays(self, buffer: memoryview | bytearray) -> Arrays:
        """Return the arrays as views of the payload in `buffer`. Raise InvalidError if partial."""
        self._check_complete()
        arrays: Arrays = {}
        offset = 0
        for name, dtype, shape in self._layout:
            arrays[name] = np.frombuffer(buffer, dtype, math.prod(shape), offset).reshape(shape)
            offset += arrays[name].nbytes
        return arrays

    def _check_complete(self) -> None:
        if self.missing_bytes:
            raise InvalidError(f"the arrays ended {self.missing_bytes:,} bytes early")


class ArrayAssembler(ArrayTransfer):
    """A transfer that copies each chunk directly into new, aligned and writable arrays."""

    def __init__(self, headers: Sequence[ArrayHeader], max_bytes: int = MAX_TRANSFER_BYTES) -> None:
        super().__init__(headers, max_bytes)
        self._arrays = {name: np.empty(shape, dtype) for name, dtype, shape in self._layout}
        self._unfilled_buffers = deque(get_array_bytes(array) for array in self._arrays.values())

    def add_chunk(self, chunk: bytes | memoryview) -> None:
        """Copy `chunk` into the arrays. Raise InvalidError if it exceeds `missing_bytes`."""
        remaining = memoryview(chunk)
        self.record_chunk(len(remaining))
        while len(remaining):
            buffer = self._unfilled_buffers.popleft()
            byte_count = min(len(buffer), len(remaining))
            buffer[:byte_count] = remaining[:byte_count]
            remaining = remaining[byte_count:]
            if byte_count < len(buffer):
                self._unfilled_buffers.appendleft(buffer[byte_count:])

    def get_arrays(self) -> Arrays:
        """Return the arrays in header order. Raise InvalidError if bytes are missing."""
        self._check_complete()
        return self._arrays

"""Frame encoding, checked against the protobuf library, and array transfer."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fedmend.errors import InvalidError, LimitError
from fedmend.v1.site_pb2 import ArrayHeader, Join, Reply, SiteMessage
from fedmend.wire import frames
from fedmend.wire.arrays import (
    DTYPES,
    ArrayAssembler,
    ArrayTransfer,
    Payload,
    build_headers,
    get_array_bytes,
)

SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=6)
ARRAYS = hnp.arrays(st.sampled_from([*DTYPES, ">f4"]), SHAPES)


@given(st.dictionaries(st.text(max_size=3), ARRAYS | ARRAYS.map(np.transpose)), st.integers(1, 300))
def test_arrays_round_trip_at_any_chunk_size_as_standard_protobuf(arrays, chunk_bytes):
    message = SiteMessage(reply=Reply(arrays=build_headers(arrays)))
    with patch("fedmend.wire.arrays.CHUNK_BYTES", chunk_bytes):
        encoded_frames = list(frames.encode_frames(message, arrays))
    assembler = ArrayAssembler(frames.decode_frame(encoded_frames[0], SiteMessage)[0].reply.arrays)
    for frame in encoded_frames:
        data = frames.decode_frame(frame, SiteMessage)[1]
        assert len(data) <= chunk_bytes
        assert data == SiteMessage.FromString(frame).data
        assembler.add_chunk(data)
    assert list(assembler.get_arrays()) == list(arrays)
    for name, array in assembler.get_arrays().items():
        assert (array.shape, array.dtype.name) == (arrays[name].shape, arrays[name].dtype.name)
        np.testing.assert_array_equal(array, arrays[name])


def test_data_after_other_fields_is_decoded():
    frame = SiteMessage(join=Join(study="s")).SerializeToString() + b"\x0a\x02ab"
    message, data = frames.decode_frame(frame, SiteMessage)
    assert (message.join.study, data) == ("s", b"ab")


@pytest.mark.parametrize(
    "frame", [b"\x0a", b"\x0a\x05ab", b"\x0a" + b"\xff" * 12, b"\x0a\x01a\xff"]
)
def test_malformed_frame_raises_invalid_error(frame):
    with pytest.raises(InvalidError, match="not a SiteMessage"):
        frames.decode_frame(frame, SiteMessage)


@pytest.mark.parametrize(
    ("headers", "error"),
    [
        ([{"dtype": "object"}], InvalidError),
        ([{"dtype": "uint8", "shape": [-1, -1]}], InvalidError),
        ([{"dtype": "uint8", "shape": [1] * 9}], InvalidError),
        ([{"dtype": "uint8"}] * 2, InvalidError),
        ([{"dtype": "float64", "shape": [1 << 30]}], LimitError),
        ([{"dtype": "uint8", "shape": [1 << 62, 1 << 62, 0]}], LimitError),
        ([{"name": str(index), "dtype": "uint8"} for index in range(10_001)], LimitError),
    ],
)
def test_invalid_headers_raise_error(headers, error):
    with pytest.raises(error):
        ArrayAssembler([ArrayHeader(**header) for header in headers])


def test_incomplete_or_oversized_payload_raises_invalid_error():
    assembler = ArrayAssembler(build_headers({"a": np.zeros(2)}))
    assembler.add_chunk(bytes(15))
    with pytest.raises(InvalidError, match="early"):
        assembler.get_arrays()
    with pytest.raises(InvalidError, match="more bytes"):
        assembler.add_chunk(bytes(2))


@given(st.dictionaries(st.text(max_size=3), ARRAYS))
def test_transfer_views_complete_payload_without_copying(arrays):
    payload = bytearray(b"".join(map(get_array_bytes, arrays.values())))
    transfer = ArrayTransfer(build_headers(arrays))
    transfer.record_chunk(len(payload))
    views = transfer.view_arrays(payload)
    assert list(views) == list(arrays)
    for name, view in views.items():
        assert view.shape == arrays[name].shape
        assert not view.size or np.shares_memory(view, np.frombuffer(payload, np.uint8))
        np.testing.assert_array_equal(view, arrays[name])


def test_viewing_incomplete_transfer_raises_invalid_error():
    transfer = ArrayTransfer(build_headers({"a": np.zeros(2)}))
    transfer.check_chunk_size(16)
    with pytest.raises(InvalidError, match="16 bytes early"):
        transfer.view_arrays(bytearray(16))


@given(st.lists(st.binary(max_size=5)), st.slices(12))
def test_payload_slices_like_its_joined_bytes(parts, span):
    span = slice(span.start, span.stop)
    chunk, expected = Payload(list(map(memoryview, parts)))[span], b"".join(parts)[span]
    assert (b"".join(chunk.buffers), len(chunk)) == (expected, len(expected))

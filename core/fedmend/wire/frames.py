"""Serialize the messages of the Attend stream.

A frame is a standard protobuf encoding, but `data` (field 1) is written and parsed here: the
protobuf library would copy it three more times when sending and twice more when receiving.
"""

from collections.abc import Iterator, Mapping

from google.protobuf.message import DecodeError

from fedmend.arrays import Array
from fedmend.errors import InvalidError
from fedmend.v1.site_pb2 import CoordinatorMessage, SiteMessage
from fedmend.wire.arrays import Payload, split_into_chunks

ATTEND_METHOD = "/fedmend.v1.SiteService/Attend"
_DATA_TAG = b"\x0a"
"""The protobuf tag of field 1, length-delimited."""


def encode_frame(message: CoordinatorMessage | SiteMessage, chunk: Payload) -> bytes:
    """Return `message` with `chunk` as its `data`."""
    prefix = _DATA_TAG + _encode_varint(len(chunk))
    return b"".join([prefix, *chunk.buffers, message.SerializeToString()])


def encode_frames(
    message: CoordinatorMessage | SiteMessage, arrays: Mapping[str, Array] | None = None
) -> Iterator[bytes]:
    """Yield the frames of `message` and its `arrays`, for a sender without flow control."""
    for buffers in split_into_chunks(arrays or {}):
        yield encode_frame(message, Payload(buffers))
        message = type(message)()


def decode_frame[Message: (CoordinatorMessage, SiteMessage)](
    frame: bytes, message_type: type[Message]
) -> tuple[Message, memoryview]:
    """Return the message in `frame` and a view of its `data`, which the message itself may lack.

    Raises InvalidError if `frame` is not an encoding of `message_type`.
    """
    start, end = _find_data_span(frame)
    try:
        message = message_type.FromString(frame[end:])
    except DecodeError:
        raise InvalidError(f"a frame is not a {message_type.__name__}") from None
    # Other protobuf encoders may write `data` after the other fields.
    return message, memoryview(message.data) if message.data else memoryview(frame)[start:end]


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _find_data_span(frame: bytes) -> tuple[int, int]:
    """Return the offsets of a leading, well-formed `data`, or (0, 0) to let protobuf parse it."""
    if frame.startswith(_DATA_TAG):
        length = 0
        for index, byte in enumerate(frame[1:6]):
            length |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                start = index + 2
                return (start, start + length) if start + length <= len(frame) else (0, 0)
    return 0, 0

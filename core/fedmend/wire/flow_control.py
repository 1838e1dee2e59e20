"""Flow control on the Attend stream, with a window and a frame size that follow the link.

HTTP/2 alone lets megabytes queue ahead of a slow link. A keepalive ping waits behind them and times
out, and a cut loses a whole frame. Here a sender keeps only a few seconds of data unacknowledged,
in frames of a fraction of a second, and the acknowledgements make pings unnecessary.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import grpc

from fedmend.v1.site_pb2 import CoordinatorMessage, SiteMessage
from fedmend.wire.arrays import Payload
from fedmend.wire.frames import encode_frame
from fedmend.wire.limits import CHUNK_BYTES
from fedmend.wire.status import UnavailableError

MIN_WINDOW_BYTES = 128 << 10
"""The window of a new stream: 8 s at 128 kbit/s."""
_WINDOW_SECONDS = 4
"""The window holds this much of the measured rate."""
_RATE_TIME_CONSTANT_SECONDS = 1.0
_MIN_TOTAL_WEIGHT = 0.25
"""Limits the growth of a new window to 16 times the bytes acknowledged."""
_MIN_INTERVAL_SECONDS = 1e-6
_FRAMES_PER_WINDOW = 8
_MIN_FRAMES_PER_MAX_WINDOW = 4

WRITE_ERRORS = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, UnavailableError)
"""What a write raises once the stream has ended."""


class SendWindow:
    """Counts the bytes sent and acknowledged, and estimates the link's rate from them."""

    def __init__(self, get_time: Callable[[], float] = time.monotonic) -> None:
        self.sent_bytes = self.acked_bytes = 0
        self._get_time = get_time
        self._bytes_per_second = self._total_weight = self._last_time = 0.0

    @property
    def size(self) -> int:
        """The most bytes that should be unacknowledged."""
        # The average starts at zero, and this corrects its bias while the stream is new.
        rate = self._bytes_per_second / max(self._total_weight, _MIN_TOTAL_WEIGHT)
        return max(int(_WINDOW_SECONDS * rate), MIN_WINDOW_BYTES)

    @property
    def chunk_bytes(self) -> int:
        """The most bytes in a frame. It has no correction, as a slow link may allow a burst."""
        window_bytes = max(int(_WINDOW_SECONDS * self._bytes_per_second), MIN_WINDOW_BYTES)
        return window_bytes // _FRAMES_PER_WINDOW

    @property
    def unacked_bytes(self) -> int:
        return self.sent_bytes - self.acked_bytes

    def record_sent(self, byte_count: int) -> int:
        """Count `byte_count` bytes as sent, and return the `ack_request` that covers them."""
        if not self.unacked_bytes:
            self._last_time = self._get_time()  # An idle link keeps its rate.
        self.sent_bytes += byte_count
        return self.sent_bytes

    def record_ack(self, ack: int) -> None:
        """Update the exponential moving average of the rate. An impossible `ack` is ignored."""
        if self.acked_bytes < ack <= self.sent_bytes:
            now = self._get_time()
            seconds = max(now - self._last_time, _MIN_INTERVAL_SECONDS)
            weight = -math.expm1(-seconds / _RATE_TIME_CONSTANT_SECONDS)
            rate = (ack - self.acked_bytes) / seconds
            self._bytes_per_second += weight * (rate - self._bytes_per_second)
            self._total_weight += weight * (1 - self._total_weight)
            self.acked_bytes, self._last_time = ack, now


class FrameWriter[Message: (CoordinatorMessage, SiteMessage)]:
    """Writes one end's messages with `write_frame`. Only one may be in progress at a time."""

    def __init__(
        self, write_frame: Callable[[bytes], Awaitable[None]], message_type: type[Message]
    ) -> None:
        self._write_frame = write_frame
        self._message_type: type[Message] = message_type
        self._window = SendWindow()
        self._write_lock, self._ack_event = asyncio.Lock(), asyncio.Event()
        self._pending_ack = 0
        self._ack_task: asyncio.Task[None] | None = None
        self._is_closed = False

    async def write_message(
        self, message: Message, payload: Payload | None = None, max_window_bytes: int = 0
    ) -> None:
        """Write `message` and `payload`, or raise one of `WRITE_ERRORS`.

        At most `max_window_bytes` are unacknowledged. If it is zero, the peer does not acknowledge.
        """
        payload = payload or Payload([])
        while len(payload) > (chunk_bytes := self._choose_chunk_size(max_window_bytes)):
            if max_window_bytes:
                await self._wait_for_acks(min(self._window.size, max_window_bytes) - chunk_bytes)
                message.ack_request = self._window.record_sent(chunk_bytes)
            await self._write_chunk(message, payload[:chunk_bytes])
            message, payload = self._message_type(), payload[chunk_bytes:]
        # The last frame is not acknowledged, so most messages cost one frame in all.
        await self._write_chunk(message, payload)

    async def wait_until_delivered(self) -> None:
        """Return once the peer has read all that was written, or raise one of `WRITE_ERRORS`."""
        await self.write_message(self._message_type(ack_request=self._window.record_sent(1)))
        await self._wait_for_acks(0)

    def handle_acks(self, message: CoordinatorMessage | SiteMessage) -> None:
        """Apply the `ack` and answer the `ack_request` of a `message` from the peer."""
        if message.ack:
            self._window.record_ack(message.ack)
            self._ack_event.set()
        if message.ack_request:
            self._pending_ack = message.ack_request
            # In a task, because a reader that waited for a write could deadlock with its peer.
            if not self._ack_task or self._ack_task.done():
                self._ack_task = asyncio.create_task(self._write_acks())

    def close(self) -> None:
        """Make a write that awaits an acknowledgement fail. Call this when the stream ends."""
        self._is_closed = True
        self._ack_event.set()

    def _choose_chunk_size(self, max_window_bytes: int) -> int:
        if not max_window_bytes:
            return CHUNK_BYTES
        max_bytes = max(max_window_bytes, MIN_WINDOW_BYTES) // _MIN_FRAMES_PER_MAX_WINDOW
        return min(self._window.chunk_bytes, max_bytes, CHUNK_BYTES)

    async def _wait_for_acks(self, max_unacked_bytes: int) -> None:
        while self._window.unacked_bytes > max(max_unacked_bytes, 0):
            if self._is_closed:
                raise UnavailableError("the stream has ended")
            self._ack_event.clear()
            await self._ack_event.wait()

    async def _write_chunk(self, message: Message, chunk: Payload) -> None:
        async with self._write_lock:
            await self._write_frame(encode_frame(message, chunk))

    async def _write_acks(self) -> None:
        with suppress(*WRITE_ERRORS):
            while self._pending_ack and not self._is_closed:
                ack, self._pending_ack = self._pending_ack, 0
                await self._write_chunk(self._message_type(ack=ack), Payload([]))

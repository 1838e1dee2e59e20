"""The send window on a simulated link, and the frame writer against a scripted peer."""

import asyncio
from collections import deque

import pytest

from fedmend.v1.site_pb2 import CoordinatorMessage, Join, SiteMessage
from fedmend.wire.arrays import Payload
from fedmend.wire.flow_control import MIN_WINDOW_BYTES, FrameWriter, SendWindow
from fedmend.wire.limits import CHUNK_BYTES, MAX_WINDOW_BYTES
from fedmend.wire.status import UnavailableError


class SimulatedLink:
    """Sends through a `SendWindow` in simulated time."""

    def __init__(self, bytes_per_second, round_trip_seconds):
        self.bytes_per_second, self.round_trip_seconds = bytes_per_second, round_trip_seconds
        self.now = self.max_queue_seconds = 0.0
        self.window = SendWindow(lambda: self.now)

    def transfer_bytes(self, byte_count):
        """Return the seconds until `byte_count` bytes are acknowledged."""
        start_time, idle_time, acks, window = self.now, self.now, deque(), self.window
        while byte_count or acks:
            size = min(window.size, MAX_WINDOW_BYTES)
            if (
                chunk := min(window.chunk_bytes, CHUNK_BYTES, byte_count)
            ) and window.unacked_bytes + chunk <= size:
                idle_time = max(idle_time, self.now) + chunk / self.bytes_per_second
                self.max_queue_seconds = max(self.max_queue_seconds, idle_time - self.now)
                acks.append((idle_time + self.round_trip_seconds, window.record_sent(chunk)))
                byte_count -= chunk
            else:
                self.now, ack = acks.popleft()
                window.record_ack(ack)
        return self.now - start_time


@pytest.mark.parametrize("bits_per_second", [128e3, 512e3, 20e6, 200e6])
@pytest.mark.parametrize("round_trip_seconds", [0.001, 0.1, 0.6])
def test_window_fills_link_and_queues_less_than_ping_interval(bits_per_second, round_trip_seconds):
    link = SimulatedLink(bits_per_second / 8, round_trip_seconds)
    seconds = link.transfer_bytes(int(60 * link.bytes_per_second))
    assert seconds < 1.05 * 60 + 4 * round_trip_seconds
    assert link.max_queue_seconds < 10


def test_window_survives_idle_time_and_shrinks_with_the_rate():
    link = SimulatedLink(2.5e6, 0.1)
    link.transfer_bytes(10_000_000)
    link.now += 3_600
    assert link.transfer_bytes(2_500_000) == pytest.approx(1.1)
    link.bytes_per_second = 16_000
    link.transfer_bytes(12_000_000)
    assert link.window.size == MIN_WINDOW_BYTES


def test_new_stream_sends_100_megabytes_in_six_round_trips():
    assert SimulatedLink(1e10, 0.1).transfer_bytes(100_000_000) < 0.65


@pytest.mark.parametrize("ack", [-1, 0, 101])
def test_impossible_ack_is_ignored(ack):
    window = SendWindow()
    window.record_sent(100)
    window.record_ack(ack)
    assert window.unacked_bytes == 100


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_writer_waits_for_acks_answers_requests_meanwhile_and_fails_on_close():
    messages = []

    async def write_frame(frame):
        messages.append(SiteMessage.FromString(frame))

    async def count_bytes_when_blocked():
        for _ in range(10):
            await asyncio.sleep(0)
        return sum(len(message.data) for message in messages)

    writer, max_window_bytes = FrameWriter(write_frame, SiteMessage), 2 * MIN_WINDOW_BYTES
    payload = Payload([memoryview(bytes(10 * MIN_WINDOW_BYTES))])
    write = writer.write_message(SiteMessage(join=Join()), payload, max_window_bytes)
    write_task = asyncio.create_task(write)
    assert await count_bytes_when_blocked() == messages[-1].ack_request == MIN_WINDOW_BYTES
    writer.handle_acks(CoordinatorMessage(ack_request=7))
    assert await count_bytes_when_blocked() == MIN_WINDOW_BYTES
    assert messages[-1] == SiteMessage(ack=7)

    writer.handle_acks(CoordinatorMessage(ack=MIN_WINDOW_BYTES))
    unacked_bytes = await count_bytes_when_blocked() - MIN_WINDOW_BYTES
    assert MIN_WINDOW_BYTES < unacked_bytes <= max_window_bytes
    writer.close()
    with pytest.raises(UnavailableError):
        await write_task

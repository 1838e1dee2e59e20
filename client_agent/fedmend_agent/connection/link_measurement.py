"""The round-trip time and the rates of the link to the coordinator, measured with zero bytes."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fedmend.v1.site_pb2 import MeasureLinkRequest
from fedmend.wire.limits import MAX_PROBE_BYTES
from fedmend_agent.connection.coordinator_client import CoordinatorClient

MIN_BITS_PER_SECOND = 128_000
"""The slowest link that is supported."""
_ROUND_TRIP_COUNT = 3
_MIN_PROBE_BYTES = 32 << 10
_PROBE_GROWTH = 4
_MIN_TRANSFER_SECONDS = 0.5
"""Probes grow until one takes this long, or has `MAX_PROBE_BYTES`."""
_TOLERANCE = 0.8
"""The fraction of a link's nominal rate that a measurement of payload bytes may show."""


@dataclass(frozen=True)
class LinkMeasurement:
    """A rate is a lower bound if the link carries `MAX_PROBE_BYTES` in a few round trips."""

    round_trip_seconds: float
    download_bits_per_second: float
    upload_bits_per_second: float

    @property
    def is_too_slow(self) -> bool:
        slower_rate = min(self.download_bits_per_second, self.upload_bits_per_second)
        return slower_rate < _TOLERANCE * MIN_BITS_PER_SECOND

    def __str__(self) -> str:
        rates = self.download_bits_per_second, self.upload_bits_per_second
        seconds = self.round_trip_seconds + sum(8e6 / rate for rate in rates)
        return (
            f"{format_rate(rates[0])} down, {format_rate(rates[1])} up, "
            f"{1000 * self.round_trip_seconds:,.0f} ms round trip; "
            f"a round that sends 1 MB each way needs {seconds:,.1f} s"
        )


def format_rate(bits_per_second: float) -> str:
    """Return `bits_per_second` in kbit/s or Mbit/s."""
    if bits_per_second < 1e6:
        return f"{bits_per_second / 1e3:.0f} kbit/s"
    return f"{bits_per_second / 1e6:,.1f} Mbit/s"


async def measure_link(client: CoordinatorClient) -> LinkMeasurement:
    """Time calls on the authenticated `client`. Raises a FedmendError if one fails."""

    async def time_call(upload_bytes: int = 0, download_bytes: int = 0) -> float:
        request = MeasureLinkRequest(padding=bytes(upload_bytes), response_bytes=download_bytes)
        start_time = time.perf_counter()
        await client.call_rpc(client.stub.MeasureLink, request)
        return time.perf_counter() - start_time

    round_trip_seconds = min([await time_call() for _ in range(_ROUND_TRIP_COUNT)])
    return LinkMeasurement(
        round_trip_seconds,
        await _measure_rate(lambda size: time_call(download_bytes=size), round_trip_seconds),
        await _measure_rate(lambda size: time_call(upload_bytes=size), round_trip_seconds),
    )


async def _measure_rate(
    time_transfer: Callable[[int], Awaitable[float]], round_trip_seconds: float
) -> float:
    byte_count = _MIN_PROBE_BYTES
    while True:
        total_seconds = await time_transfer(byte_count)
        # The floor keeps jitter in the round trip from implying an unbounded rate.
        seconds = max(total_seconds - round_trip_seconds, total_seconds / 10)
        if seconds >= _MIN_TRANSFER_SECONDS or byte_count == MAX_PROBE_BYTES:
            return 8 * byte_count / seconds
        byte_count = min(_PROBE_GROWTH * byte_count, MAX_PROBE_BYTES)

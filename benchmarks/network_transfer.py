"""For network.py: one transfer on a new TLS stream over a long link with no limit on its rate."""

import asyncio
import math
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fedmend.v1.site_pb2 import CoordinatorMessage, SiteMessage
from fedmend.wire.arrays import Payload
from fedmend.wire.channels import CLIENT_OPTIONS, SERVER_OPTIONS, create_client_credentials
from fedmend.wire.flow_control import FrameWriter
from fedmend.wire.frames import decode_frame
from fedmend.wire.limits import MAX_WINDOW_BYTES
from fedmend_server.identity.authority import CertificateAuthority
from tests.support.fault_proxy import FaultProxy


async def measure_rate(megabytes, round_trip_seconds, *, uses_defaults):
    """Return the MB/s of a download, with fedmend's flow control or gRPC's default options."""
    payload = Payload([memoryview(bytes(megabytes * 10**6))])

    async def send_payload(_, context):
        writer = FrameWriter(context.write, CoordinatorMessage)
        window_bytes = 0 if uses_defaults else MAX_WINDOW_BYTES
        write = asyncio.create_task(
            writer.write_message(CoordinatorMessage(), payload, window_bytes)
        )
        while isinstance(frame := await context.read(), bytes):
            writer.handle_acks(decode_frame(frame, SiteMessage)[0])
        await write

    methods = {"Send": grpc.stream_stream_rpc_method_handler(send_payload)}
    handlers = [grpc.method_handlers_generic_handler("transfer", methods)]
    server = grpc.aio.server(handlers=handlers, options=() if uses_defaults else SERVER_OPTIONS)
    with TemporaryDirectory() as directory:
        authority = CertificateAuthority(Path(directory) / "authority.pem")
    credentials = grpc.ssl_server_credentials([authority.issue_certificate(["127.0.0.1"])])
    address = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', credentials)}"
    await server.start()
    with FaultProxy(address, math.inf, round_trip_seconds) as proxy:
        options = [("grpc.http_proxy", f"http://{proxy.address}")]
        options += () if uses_defaults else CLIENT_OPTIONS
        credentials = create_client_credentials(authority.pem)
        async with grpc.aio.secure_channel(f"dns:///{address}", credentials, options) as channel:
            await channel.channel_ready()
            start_time, call = time.monotonic(), channel.stream_stream("/transfer/Send")()
            writer, missing_bytes = FrameWriter(call.write, SiteMessage), len(payload)
            while missing_bytes:
                message, chunk = decode_frame(await call.read(), CoordinatorMessage)
                writer.handle_acks(message)
                missing_bytes -= len(chunk)
            seconds = time.monotonic() - start_time
            writer.close()
            await asyncio.sleep(round_trip_seconds)  # Lets the last acknowledgement be written.
            await call.done_writing()
            await call.code()
        assert proxy.downloaded_bytes > len(payload), "the transfer bypassed the emulated link"
    await server.stop(None)
    return megabytes / seconds


async def compare_rates(megabytes, round_trip_seconds, repeat_count=3):
    """Return each side's best rate. They take turns."""
    rates = {"fedmend_megabytes_per_second": 0, "grpc_megabytes_per_second": 0}
    for name in [*rates] * repeat_count:
        uses_defaults = name.startswith("grpc")
        rate = await measure_rate(megabytes, round_trip_seconds, uses_defaults=uses_defaults)
        rates[name] = max(rates[name], rate)
    return rates

"""The lower bound for rounds.py: gRPC streams with TLS that echo bytes and store nothing."""

import asyncio
import multiprocessing
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import numpy as np

from fedmend.allocator import configure_allocator
from fedmend.wire.channels import CLIENT_OPTIONS, SERVER_OPTIONS, create_client_credentials
from fedmend_server.identity.authority import CertificateAuthority

MEGABYTE_MESSAGE = bytes(1_000_000)


def run_site_process(port, authority_pem, megabytes, round_count):
    """Receive and then send `megabytes` messages, in each of `round_count` rounds."""

    async def echo_messages():
        credentials = create_client_credentials(authority_pem)
        channel = grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, CLIENT_OPTIONS)
        call = channel.stream_stream("/bare/Echo")()
        for _ in range(round_count):
            for _ in range(megabytes):
                await call.read()
            for _ in range(megabytes):
                await call.write(MEGABYTE_MESSAGE)
        await call.code()

    configure_allocator()
    asyncio.run(echo_messages())


async def measure_seconds_per_round(site_count, megabytes, round_count):
    """Return the median time to send `megabytes` to `site_count` processes and receive it back."""
    configure_allocator()
    barrier, round_times = asyncio.Barrier(site_count + 1), []

    async def handle_stream(_, context):
        for _ in range(round_count):
            await barrier.wait()
            for _ in range(megabytes):
                await context.write(MEGABYTE_MESSAGE)
            for _ in range(megabytes):
                await context.read()

    methods = {"Echo": grpc.stream_stream_rpc_method_handler(handle_stream)}
    handlers = [grpc.method_handlers_generic_handler("bare", methods)]
    server = grpc.aio.server(handlers=handlers, options=SERVER_OPTIONS)
    with TemporaryDirectory() as directory:
        authority = CertificateAuthority(Path(directory) / "authority.pem")
    credentials = grpc.ssl_server_credentials([authority.issue_certificate(["127.0.0.1"])])
    port = server.add_secure_port("127.0.0.1:0", credentials)
    await server.start()
    spawn_context = multiprocessing.get_context("spawn")
    arguments = port, authority.pem, megabytes, round_count
    for _ in range(site_count):
        spawn_context.Process(target=run_site_process, args=arguments, daemon=True).start()
    for _ in range(round_count):
        await barrier.wait()
        round_times.append(time.monotonic())
    await server.stop(grace=60)
    return float(np.median(np.diff(round_times[1:])))

"""Send operator RPCs, with failover between the coordinator's addresses."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from fedmend.access import Access
from fedmend.errors import NotFoundError
from fedmend.v1.operator_pb2_grpc import OperatorServiceStub
from fedmend.wire.channels import CLIENT_OPTIONS, create_client_credentials
from fedmend.wire.credentials import build_auth_metadata
from fedmend.wire.invitation import split_address
from fedmend.wire.status import UnavailableError, convert_rpc_error

type RpcCall[T] = Callable[[OperatorServiceStub, dict[str, Any]], T]
"""Makes one call on the stub, passing it the given keyword arguments."""

_MAX_RESPONSE_BYTES = 256 << 20
_RETRY_INTERVAL_SECONDS = 0.2
_GRPC_ERROR_PREFIX = re.compile(r"^.*last error: \w+: (ipv[46]:\S+ )?")


class OperatorConnection:
    """The gRPC channels to one coordinator. The parameters are those of `Operator`."""

    def __init__(
        self, access_path: Path, retry_timeout_seconds: float, certificate_path: Path | None
    ) -> None:
        self._access_path = access_path
        self._retry_timeout_seconds = retry_timeout_seconds
        self._certificate = certificate_path.read_bytes() if certificate_path else None
        self._channels: dict[str, grpc.Channel] = {}

    def close(self) -> None:
        """Close all channels. A later call opens new ones."""
        while self._channels:
            self._channels.popitem()[1].close()

    def call_with_retry[T](self, rpc: RpcCall[T], timeout_seconds: float) -> T:
        """Return the result of `rpc`, each attempt of which has `timeout_seconds`.

        Retries until the retry timeout while the access file is missing (NotFoundError) or no
        address is available (UnavailableError), then raises that error.
        """
        deadline = time.monotonic() + self._retry_timeout_seconds
        while True:
            try:
                # Reload on every attempt: a coordinator rewrites its access file when it starts.
                access = Access.load(self._access_path)
            except NotFoundError:
                if time.monotonic() >= deadline:
                    raise
            else:
                try:
                    return self._try_addresses(access, rpc, timeout_seconds)
                except UnavailableError:
                    if time.monotonic() >= deadline:
                        raise
            time.sleep(_RETRY_INTERVAL_SECONDS)

    def _try_addresses[T](self, access: Access, rpc: RpcCall[T], timeout_seconds: float) -> T:
        """Try `rpc` at each address, starting with those that have an open channel."""
        options = {"metadata": build_auth_metadata(access.credential), "timeout": timeout_seconds}
        causes = []
        for address in sorted(access.addresses, key=lambda address: address not in self._channels):
            if address not in self._channels:
                self._channels[address] = self._open_channel(address, access)
            try:
                return rpc(OperatorServiceStub(self._channels[address]), options)
            except grpc.RpcError as rpc_error:
                if not isinstance(error := convert_rpc_error(rpc_error), UnavailableError):
                    raise error from None
                causes.append(f"  {address}: {_GRPC_ERROR_PREFIX.sub('', str(error))}")
                # Discard the channel: after a failure it would back off for up to two minutes.
                self._channels.pop(address).close()
        raise UnavailableError("\n".join(["the coordinator is not available:", *causes]))

    def _open_channel(self, address: str, access: Access) -> grpc.Channel:
        is_loopback = split_address(address)[0] in ("localhost", "127.0.0.1", "::1")
        options = dict(CLIENT_OPTIONS) | {
            "grpc.max_receive_message_length": _MAX_RESPONSE_BYTES,
            "grpc.enable_http_proxy": int(not is_loopback),
            "grpc.min_reconnect_backoff_ms": 5_000,  # Despite its name, the connect timeout.
        }
        # One PEM file contains both the private key and the certificate.
        credentials = create_client_credentials(
            access.authorities, self._certificate, self._certificate
        )
        return grpc.secure_channel(f"dns:///{address}", credentials, list(options.items()))

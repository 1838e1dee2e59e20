"""The site's gRPC client: address failover, authentication and credential rotation."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import grpc

from fedmend.v1 import site_pb2
from fedmend.v1.site_pb2_grpc import SiteServiceStub
from fedmend.wire.credentials import build_auth_metadata, generate_secret, hash_secret
from fedmend.wire.status import UnauthenticatedError, UnavailableError, convert_rpc_error
from fedmend_agent.connection.diagnosis import diagnose_route
from fedmend_agent.connection.identity import SiteIdentity
from fedmend_agent.connection.route import Route
from fedmend_agent.site_directory import SiteDirectory

if TYPE_CHECKING:
    from grpc.aio import UnaryUnaryMultiCallable as UnaryMethod

    from fedmend.v1.site_pb2_grpc import SiteServiceAsyncStub

CONNECT_TIMEOUT_SECONDS = 10
"""The deadline of the first RPC on a channel, after which the next address is tried."""
RPC_TIMEOUT_SECONDS = 60


@dataclass
class CoordinatorClient:
    """An open channel to one coordinator address, and the credential to send on it."""

    site_directory: SiteDirectory
    address: str
    channel: grpc.aio.Channel
    credential: str = field(default="", repr=False)
    membership: site_pb2.Membership = field(default_factory=site_pb2.Membership, repr=False)
    """As of the latest call of `authenticate`."""

    @property
    def stub(self) -> SiteServiceAsyncStub:
        return SiteServiceStub(self.channel)

    async def call_rpc[Request, Response](
        self, method: UnaryMethod[Request, Response], request: Request
    ) -> Response:
        """Call `method` of `stub`. If the credential is rejected, authenticate and retry once."""
        try:
            return await self._call_once(method, request, RPC_TIMEOUT_SECONDS)
        except UnauthenticatedError:
            await self.authenticate()  # Another process may have rotated the credential.
            return await self._call_once(method, request, RPC_TIMEOUT_SECONDS)

    async def _call_once[Request, Response](
        self, method: UnaryMethod[Request, Response], request: Request, timeout_seconds: float
    ) -> Response:
        with translate_rpc_errors():
            metadata = build_auth_metadata(self.credential)
            return await method(request, metadata=metadata, timeout=timeout_seconds)

    async def authenticate(self) -> site_pb2.Membership:
        """Set `credential` to the newest stored credential that the coordinator accepts.

        The identity file is read before each attempt, since another process may rotate it.
        Raises UnauthenticatedError, with a remedy on its last line, if all are rejected.
        """
        rejections: dict[str, UnauthenticatedError] = {}
        while untried := [
            credential
            for credential in SiteIdentity.load(self.site_directory.identity_file).credentials
            if credential not in rejections
        ]:
            self.credential = untried[0]
            try:
                request = site_pb2.GetMembershipRequest()
                self.membership = await self._call_once(
                    self.stub.GetMembership, request, CONNECT_TIMEOUT_SECONDS
                )
                return self.membership
            except UnauthenticatedError as error:
                rejections[self.credential] = error
        cause = next(iter(rejections.values()))
        raise UnauthenticatedError(
            f"the coordinator refuses this site: {cause}\n"
            "ask the operator for a new invitation, then run `client_agent enroll --replace`"
        )

    async def rotate_credential(self) -> site_pb2.Membership:
        """Generate a new credential, store it, and register its digest with the coordinator."""
        # Store it first: in the other order, a crash in between would lock the site out.
        new_credential = generate_secret()
        SiteIdentity.update_file(
            self.site_directory.identity_file,
            lambda identity: identity.with_new_credential(self.credential, new_credential),
        )
        request = site_pb2.RotateCredentialRequest(credential_digest=hash_secret(new_credential))
        membership = await self.call_rpc(self.stub.RotateCredential, request)
        self.credential = new_credential
        return membership


def get_credential_expiry(membership: site_pb2.Membership) -> datetime | None:
    """Return when the credential of `membership` expires, or None if it does not."""
    has_expiry = membership.HasField("credential_expire_time")
    return membership.credential_expire_time.ToDatetime(UTC) if has_expiry else None


@contextmanager
def translate_rpc_errors() -> Iterator[None]:
    """Re-raise a gRPC failure in the block as the corresponding FedmendError."""
    try:
        yield
    except grpc.RpcError as error:
        raise convert_rpc_error(error) from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # Closing a channel cancels its calls, which gRPC reports as if the task were cancelled.
        raise UnavailableError("the connection was closed") from None


@asynccontextmanager
async def connect_to_coordinator(
    site_directory: SiteDirectory,
    identity: SiteIdentity | None = None,
    handshake: Callable[[CoordinatorClient], Awaitable[Any]] = CoordinatorClient.authenticate,
    last_address: str = "",
) -> AsyncIterator[CoordinatorClient]:
    """Yield a client for the first coordinator address at which `handshake` succeeds.

    Args:
        site_directory: The source of the network settings.
        identity: The addresses and trusted authorities. By default, the site's identity file.
        handshake: The first call on each channel. UnavailableError moves on to the next address.
        last_address: An address to try only after the others.

    Raises:
        UnavailableError: No address works. The message has a diagnosis of each.
    """
    identity = identity or SiteIdentity.load(site_directory.identity_file)
    rpc_errors: dict[Route, str] = {}
    for address in sorted(identity.addresses, key=lambda address: address == last_address):
        route = Route.from_config(site_directory, address, identity.authorities)
        async with route.open_channel() as channel:
            client = CoordinatorClient(site_directory, address, channel)
            try:
                await handshake(client)
            except UnavailableError as error:
                rpc_errors[route] = f"{address}: {error}"
                continue
            yield client
            return
    causes = [
        await asyncio.to_thread(_explain_failure, route, rpc_error)
        for route, rpc_error in rpc_errors.items()
    ]
    raise UnavailableError("\n".join(["cannot reach the coordinator:", *causes]))


def _explain_failure(route: Route, rpc_error: str) -> str:
    """Describe the failing layer of `route`, or return `rpc_error` if every layer works."""
    last_result = diagnose_route(route)[-1]
    return str(last_result) if last_result.remedy else rpc_error

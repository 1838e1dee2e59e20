"""The dashboard's HTTPS server. It runs on the coordinator's event loop, only on the leader."""

import asyncio
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import lru_cache
from pathlib import Path

import uvicorn
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from fedmend.access import DEFAULT_LISTEN
from fedmend.errors import ConflictError
from fedmend_server.config import split_listen_address
from fedmend_server.coordinator import Coordinator
from fedmend_server.dashboard import pages
from fedmend_server.dashboard.app import create_app
from fedmend_server.dashboard.sessions import SessionStore
from fedmend_server.domain.accounts import Account
from fedmend_server.identity.certificates import CertificateManager, TlsMaterial

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 7780
MAX_CONNECTIONS = 200
"""Beyond this many concurrent connections, the server responds with 503."""


def get_default_address(grpc_listen_address: str) -> str:
    """Return the dashboard's default HOST:PORT, on the loopback interface.

    The port is DEFAULT_PORT if `grpc_listen_address` has the default gRPC port, else 0 (any free).
    """
    _, grpc_port = split_listen_address(grpc_listen_address)
    _, default_grpc_port = split_listen_address(DEFAULT_LISTEN)
    return f"{LOOPBACK}:{DEFAULT_PORT if grpc_port == default_grpc_port else 0}"


class Dashboard:
    """Serves the pages of `coordinator`, and gives the operator API its links and reports."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._sessions = SessionStore(coordinator.accounts)
        self._origins: list[str] = []

    def create_sign_in_links(self, account: Account) -> list[str]:
        """Return one URL for each host name. They share one single-use code for `account`.

        Raise ConflictError if the dashboard is off.
        """
        if not self._origins:
            raise ConflictError("the dashboard is off; see `fedmend serve --dashboard`")
        code = self._sessions.issue_sign_in_code(account)
        return [f"{origin}/sign-in?code={code}" for origin in self._origins]

    @property
    def fingerprint(self) -> str:
        """The SHA-256 fingerprint of the current certificate, which a browser also shows."""
        certificate = x509.load_pem_x509_certificate(self._coordinator.certificates.current.chain)
        return certificate.fingerprint(hashes.SHA256()).hex()

    async def render_report(self, study_name: str, site: str = "") -> str:
        """Return the report on `study_name`, or the statement of `site`, as standalone HTML."""
        if site:
            page = await pages.build_statement_page(self._coordinator, study_name, site)
        else:
            page = await pages.build_report_page(self._coordinator, study_name)
        return await asyncio.to_thread(page.render_html)

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        """Serve HTTPS while the context is open, unless the configuration turns it off.

        Raise ConflictError if the configured address cannot be bound.
        """
        coordinator = self._coordinator
        if not (address := coordinator.config.dashboard):
            yield
            return
        ssl_context = _create_ssl_context(coordinator.certificates, coordinator.config.state_dir)
        with _create_listener(address) as listener:
            port = listener.getsockname()[1]
            server = _EmbeddedServer(
                uvicorn.Config(
                    create_app(coordinator, self._sessions, port),
                    ssl_context_factory=lambda *_: ssl_context,
                    http="h11",
                    ws="none",
                    lifespan="off",
                    log_config=None,
                    access_log=False,  # The logged URLs would contain sign-in codes.
                    proxy_headers=False,
                    server_header=False,
                    limit_concurrency=MAX_CONNECTIONS,
                    timeout_graceful_shutdown=1,
                )
            )
            hosts = get_link_hosts(address, coordinator.config.listen, coordinator.addresses)
            self._origins = [f"https://{host}:{port}" for host in hosts]
            server_task = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                server.should_exit = True
                # Abort the connections, because an idle browser would delay the shutdown.
                for connection in list(server.server_state.connections):
                    connection.transport.abort()
                await server_task


def get_link_hosts(
    dashboard_address: str, grpc_listen_address: str, advertised_addresses: Sequence[str]
) -> list[str]:
    """Return the host names for sign-in links. All addresses are HOST:PORT.

    If `dashboard_address` covers all interfaces, or has the non-loopback host of
    `grpc_listen_address`, these are the hosts of `advertised_addresses`, which sites connect to.
    Otherwise it is the host of `dashboard_address`.
    """
    host = _get_host(dashboard_address)
    if host in ("0.0.0.0", "[::]") or host == _get_host(grpc_listen_address) != LOOPBACK:
        return list(dict.fromkeys(map(_get_host, advertised_addresses)))
    return [host]


def _get_host(address: str) -> str:
    """Return the host of `address` as a URL writes it, with the brackets of an IPv6 address."""
    return address.rpartition(":")[0]


class _EmbeddedServer(uvicorn.Server):
    """A server that leaves signal handling to the coordinator."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def _create_listener(address: str) -> socket.socket:
    host, port = split_listen_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConflictError(
            f"the dashboard cannot listen on {address}: {error.strerror}; set --dashboard"
        ) from None
    # Accepted sockets inherit TCP_NODELAY. Without it, a response can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_ssl_context(certificates: CertificateManager, state_dir: Path) -> ssl.SSLContext:
    """Return a context that gives each new connection the current certificate, as gRPC does."""

    @lru_cache(maxsize=1)
    def load_context(material: TlsMaterial) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile(dir=state_dir) as file:  # `ssl` loads keys only by path.
            file.write(material.key + b"\n" + material.chain)
            file.flush()
            context.load_cert_chain(file.name)
        if material.client_authorities:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=material.client_authorities.decode())
        return context

    def set_current_context(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = load_context(certificates.current)

    initial_context = load_context(certificates.current)
    initial_context.sni_callback = set_current_context
    return initial_context

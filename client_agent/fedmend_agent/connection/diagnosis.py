"""Checks a route one network layer at a time, since gRPC's errors do not say which one failed."""

import base64
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection, HTTPException
from urllib.parse import SplitResult, unquote

from cryptography import x509

from fedmend.wire.invitation import split_address
from fedmend_agent.connection.route import Route

SOCKET_TIMEOUT_SECONDS = 5
EXPIRY_WARNING_PERIOD = timedelta(days=30)
"""A server certificate that expires within this period is reported as expiring soon."""
_VALIDITY_PERIOD_CODES = {9, 10}  # OpenSSL's verify codes for "not yet valid" and "expired".
_NAME_MISMATCH_CODES = {62, 64}  # OpenSSL's verify codes for a wrong host name and IP address.


@dataclass(frozen=True)
class LayerResult:
    """The result of checking one layer. The fields are the JSON keys of `client_agent check`."""

    layer: str
    detail: str
    remedy: str = ""
    """What the user should do. Empty if the layer works."""

    def __str__(self) -> str:
        return "; ".join(filter(None, (self.detail, self.remedy)))


class _LayerError(Exception):
    """Stops the diagnosis. Its `args` are the fields of the failing LayerResult."""


def diagnose_route(route: Route) -> list[LayerResult]:
    """Check DNS, TCP or the proxy, TLS and ALPN for `route`, up to the first failure. Blocks."""
    results: list[LayerResult] = []
    try:
        results.extend(_check_layers(route))
    except _LayerError as error:
        results.append(LayerResult(*error.args))
    return results


def _check_layers(route: Route) -> Iterator[LayerResult]:
    first_hop = route.proxy.hostname if route.proxy else split_address(route.address)[0]
    try:
        address_info = socket.getaddrinfo(first_hop, None, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        subject = f"the proxy {first_hop}" if route.proxy else first_hop
        remedy = "check the name, or set `network.proxy` if this network needs one"
        raise _LayerError("dns", f"{subject} does not resolve", remedy) from None
    yield LayerResult("dns", f"{first_hop} is {address_info[0][4][0]}")
    with ExitStack() as stack:
        tcp_socket = stack.enter_context(_open_socket(route))
        if route.proxy:
            proxy_address = _get_proxy_address(route.proxy)
            yield LayerResult("proxy", f"the proxy {proxy_address} reaches {route.address}")
        else:
            yield LayerResult("tcp", f"{route.address} takes connections")
        tls_socket = stack.enter_context(_start_tls(route, tcp_socket))
        expiry = _get_peer_certificate(tls_socket).not_valid_after_utc
        warning = ", which is soon" if expiry - datetime.now(UTC) < EXPIRY_WARNING_PERIOD else ""
        yield LayerResult(
            "tls", f"the certificate is trusted, and valid until {expiry:%Y-%m-%d}{warning}"
        )
        if tls_socket.selected_alpn_protocol() != "h2":
            detail = f"{route.address} does not offer HTTP/2 (ALPN h2)"
            raise _LayerError("alpn", detail, _format_inspection_remedy(route))
        _check_client_certificate(route, tls_socket)
        yield LayerResult("alpn", "HTTP/2 is offered")


def _open_socket(route: Route) -> socket.socket:
    try:
        if route.proxy:
            return _open_tunnel(route.proxy, route.address)
        return socket.create_connection(split_address(route.address), SOCKET_TIMEOUT_SECONDS)
    except (OSError, HTTPException) as error:
        if route.proxy:
            proxy_address = _get_proxy_address(route.proxy)
            detail = f"the proxy {proxy_address} does not reach {route.address}: {error}"
            remedy = 'correct `network.proxy` or the *_proxy variables, or set proxy = "" for none'
            raise _LayerError("proxy", detail, remedy) from None
        remedy = "ask whether the coordinator is running, and the port open in your firewall"
        raise _LayerError("tcp", f"cannot connect to {route.address}: {error}", remedy) from None


def _open_tunnel(proxy: SplitResult, address: str) -> socket.socket:
    headers = {"Host": address}
    if proxy.username:
        login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(login).decode()}"
    connection = HTTPConnection(_get_proxy_address(proxy), timeout=SOCKET_TIMEOUT_SECONDS)
    with closing(connection):
        connection.set_tunnel(address, headers=headers)
        connection.connect()
        tunnel: socket.socket = connection.sock.dup()
        return tunnel


def _create_tls_context(route: Route) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=route.authorities or None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # It rejects certificates that gRPC accepts.
    context.set_alpn_protocols(["h2"])
    if route.certificate:
        try:
            context.load_cert_chain(route.certificate, route.key, password="")
        except OSError as error:
            detail = f"cannot use the client certificate {route.certificate}: {error}"
            remedy = "point `network.certificate` and `network.key` at a matching, unencrypted pair"
            raise _LayerError("tls", detail, remedy) from None
    return context


def _start_tls(route: Route, tcp_socket: socket.socket) -> ssl.SSLSocket:
    host = split_address(route.address)[0]
    inspection_remedy = _format_inspection_remedy(route)
    try:
        return _create_tls_context(route).wrap_socket(tcp_socket, server_hostname=host)
    except ssl.SSLCertVerificationError as error:
        detail = f"the certificate of {route.address} is refused: {error.verify_message}"
        remedy = f"{inspection_remedy}, or ask the operator for a new invitation"
        if error.verify_code in _NAME_MISMATCH_CODES:
            detail = f"the certificate is for {_fetch_certificate_names(route)}, not for {host}"
            remedy = f"ask the operator to add {host} to the coordinator's public addresses"
        elif error.verify_code in _VALIDITY_PERIOD_CODES:
            remedy = "check this machine's clock; if it is right, tell the operator"
        raise _LayerError("tls", detail, remedy) from None
    except OSError as error:
        remedy = f"ask whether the coordinator is running there; if so, {inspection_remedy}"
        raise _LayerError("tls", f"{route.address} does not finish TLS: {error}", remedy) from None


def _fetch_certificate_names(route: Route) -> str:
    """Connect again and return the server certificate's subject alternative names."""
    context = _create_tls_context(route)
    context.check_hostname = False  # Only to read the names. The authority is still verified.
    try:
        with context.wrap_socket(_open_socket(route)) as tls_socket:
            extensions = _get_peer_certificate(tls_socket).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except OSError, x509.ExtensionNotFound:
        return "another name"
    return ", ".join(str(name.value) for name in names)


def _check_client_certificate(route: Route, tls_socket: ssl.SSLSocket) -> None:
    """Read one byte: TLS 1.3 rejects a client certificate by closing after the handshake."""
    try:
        if tls_socket.recv(1):
            return
    except TimeoutError:
        return  # Some servers send nothing until the client does.
    except OSError:
        pass
    cause = "rejected the" if route.certificate else "requires a"
    remedy = "ask the operator which authority to get one from, and set `network.certificate`"
    raise _LayerError("client certificate", f"{route.address} {cause} client certificate", remedy)


def _get_peer_certificate(tls_socket: ssl.SSLSocket) -> x509.Certificate:
    return x509.load_der_x509_certificate(tls_socket.getpeercert(binary_form=True) or b"")


def _get_proxy_address(proxy: SplitResult) -> str:
    """Return HOST:PORT of `proxy`, without its user name and password."""
    return proxy.netloc.rpartition("@")[2]


def _format_inspection_remedy(route: Route) -> str:
    return f"ask IT to exempt {split_address(route.address)[0]} from TLS inspection"

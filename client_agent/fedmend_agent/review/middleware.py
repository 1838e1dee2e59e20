"""Access control for the review page, against other local accounts and other websites."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = "127.0.0.1"
MAX_BODY_BYTES = 4096
"""The largest request body that the API accepts."""
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class SecurityMiddleware:
    """Checks each request's host, origin, token and size, and adds SECURITY_HEADERS.

    `token` must be in the Authorization header. Unlike a cookie, a browser never attaches that
    automatically, which prevents cross-site request forgery.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._expected_authorization = f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        app = self._app
        if rejection := self._check_request(scope["path"], Headers(scope=scope)):
            status_code, error_message = rejection
            app = JSONResponse({"error": error_message}, status_code)
        await app(scope, receive, send_with_headers)

    def _check_request(self, path: str, headers: Headers) -> tuple[int, str] | None:
        """Return the status code and message that reject the request, or None to allow it."""
        host = headers.get("host", "")
        # Prevent DNS rebinding: a website whose name resolves to this machine still sends that
        # name. The port is not checked, because an SSH tunnel may change it.
        if host.partition(":")[0] not in (LOOPBACK, "localhost"):
            return 403, f"this page answers only as {LOOPBACK} or localhost"
        if not path.startswith("/api/"):
            return None
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return 403, "requests from other sites are refused"
        authorization = headers.get("authorization", "").encode()
        if not secrets.compare_digest(authorization, self._expected_authorization):
            return 401, "open the link that `client_agent review` printed when it last started"
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return 413, f"a request needs a Content-Length of at most {MAX_BODY_BYTES:,} bytes"
        return None

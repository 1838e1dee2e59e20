"""The HTTP server of the review page and its API, on the loopback interface."""

import secrets
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from fedmend.errors import ConflictError, FedmendError, NotFoundError
from fedmend_agent.review.api import (
    AnswerRequest,
    CaseRequest,
    JsonObject,
    ReviewApi,
    SliceRequest,
    UndoRequest,
)
from fedmend_agent.review.middleware import LOOPBACK, SecurityMiddleware

_STATUS_CODES: dict[type[Exception], int] = {NotFoundError: 404, ConflictError: 409}


class ReviewServer:
    """Serves `api` and the static files on `port`, or on a free port if that is 0.

    The constructor binds the port, or raises ConflictError, so that `url` can be opened as soon
    as it is printed. The fragment of `url` is the access token.
    """

    def __init__(self, api: ReviewApi, port: int = 0) -> None:
        try:
            self._socket = socket.create_server((LOOPBACK, port))
        except OSError as error:
            raise ConflictError(f"cannot use port {port}: {error.strerror}") from None
        # Accepted sockets inherit TCP_NODELAY. Without it, every response waits 40 ms for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        token = secrets.token_urlsafe()
        self.url = f"http://{LOOPBACK}:{self._socket.getsockname()[1]}/#{token}"
        config = uvicorn.Config(
            SecurityMiddleware(_create_app(api), token),
            lifespan="off",
            ws="none",
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=600,
        )
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        """Serve requests until `stop` is called or the process is interrupted."""
        self._server.run([self._socket])

    def stop(self) -> None:
        """Make `run` return. Any thread may call this."""
        self._server.should_exit = True


def _create_app(api: ReviewApi) -> Starlette:
    routes = [
        Route("/api/grants", lambda _: JSONResponse(api.list_grants())),
        _create_post_route("/api/study", api.get_study, CaseRequest),
        _create_post_route("/api/case", api.get_case, CaseRequest),
        _create_post_route("/api/slice", api.get_slice, SliceRequest),
        _create_post_route("/api/progress", api.get_progress, CaseRequest),
        _create_post_route("/api/resume", api.resume_reading, CaseRequest),
        _create_post_route("/api/release", api.release_case, CaseRequest),
        _create_post_route("/api/next", api.get_next_cases, CaseRequest),
        _create_post_route("/api/answer", api.record_answer, AnswerRequest),
        _create_post_route("/api/undo", api.undo_last_answer, UndoRequest),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    error_types = (FedmendError, OSError, ValidationError)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(error_types, _handle_error))


def _create_post_route[Body: CaseRequest](
    path: str, handler: Callable[[Body], JsonObject], body_type: type[Body]
) -> Route:
    async def handle_request(request: Request) -> JSONResponse:
        body = body_type.model_validate_json(await request.body())
        return JSONResponse(await run_in_threadpool(handler, body))

    return Route(path, handle_request, methods=["POST"])


def _handle_error(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"error": str(error)}, _STATUS_CODES.get(type(error), 400))

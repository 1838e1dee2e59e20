"""The dashboard's routes and their authentication. No route modifies a study."""

import asyncio
from collections.abc import Awaitable, Callable

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from fedmend.errors import FedmendError, NotFoundError
from fedmend.wire.credentials import extract_secret
from fedmend.wire.status import ForbiddenError, UnauthenticatedError, UnavailableError
from fedmend_server import views
from fedmend_server.coordinator import Coordinator
from fedmend_server.dashboard import metrics, pages
from fedmend_server.dashboard.pagination import TableQuery
from fedmend_server.dashboard.rendering import CONTENT_SECURITY_POLICY, Page
from fedmend_server.dashboard.sessions import RevokedError, SessionStore
from fedmend_server.domain.accounts import Account, Role

type Endpoint = Callable[[Request], Awaitable[Response]]
type PageBuilder = Callable[..., Page | Awaitable[Page]]

SECURITY_HEADERS = {
    "Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
PAGINATED_PAGES: dict[str, PageBuilder] = {
    "/sites": pages.build_accounts_page,
    "/audit": pages.build_audit_log_page,
    "/studies/{study_name}/sites": pages.build_sites_page,
    "/studies/{study_name}/evaluation": pages.build_evaluation_page,
    "/studies/{study_name}/grants": pages.build_ledger_page,
    "/studies/{study_name}/stages/{stage}": pages.build_selection_page,
}
"""The builders that also take a `query`."""
PAGES: dict[str, PageBuilder] = PAGINATED_PAGES | {
    "/": pages.build_overview_page,
    "/studies/{study_name}": pages.build_summary_page,
    "/studies/{study_name}/report": pages.build_report_page,
    "/studies/{study_name}/sites/{site}": pages.build_site_page,
    "/studies/{study_name}/sites/{site}/statement": pages.build_statement_page,
}
"""Builders by URL pattern. A builder takes the coordinator, and the path parameters by keyword."""
_STATUS_CODES = {
    UnauthenticatedError: 401,
    RevokedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
}


def create_app(coordinator: Coordinator, sessions: SessionStore, port: int) -> Starlette:
    """Create the ASGI application.

    The cookie's name includes `port`, because a browser sends a host's cookies to all its ports.
    """
    cookie_name = f"__Host-fedmend-{port}"

    def get_session_token(request: Request) -> str:
        return request.cookies.get(cookie_name, "")

    def authorize_request(request: Request) -> Account:
        """Return the operator or viewer that the bearer credential or the cookie identifies."""
        if "authorization" in request.headers:
            account = coordinator.accounts.authenticate(extract_secret(request.headers.items()))
        else:
            account = sessions.authenticate(get_session_token(request))
        if account.role is Role.SITE:
            raise ForbiddenError("the dashboard is not open to sites")
        return account

    def create_page_endpoint(pattern: str) -> Endpoint:
        async def get_page(request: Request) -> Response:
            account = authorize_request(request)
            arguments = dict(request.path_params)
            if pattern in PAGINATED_PAGES:
                arguments["query"] = TableQuery.from_parameters(request.query_params)
            page = PAGES[pattern](coordinator, **arguments)
            page = page if isinstance(page, Page) else await page
            html = await asyncio.to_thread(
                page.render_html,
                account=account,
                path=request.url.path,
                warnings=views.list_warnings(coordinator),
            )
            return HTMLResponse(html, headers=SECURITY_HEADERS)

        return get_page

    async def get_metrics(request: Request) -> Response:
        authorize_request(request)
        body = metrics.render_metrics(coordinator)
        return Response(body, headers=SECURITY_HEADERS, media_type=CONTENT_TYPE_LATEST)

    async def get_health(_: Request) -> Response:
        return Response(status_code=503 if coordinator.storage_error else 200)

    async def sign_in(request: Request) -> Response:
        new_token = sessions.redeem_sign_in_code(request.query_params.get("code", ""))
        if not new_token and not sessions.find_account(get_session_token(request)):
            raise UnauthenticatedError("the link has been used, or has expired")
        study_names = list(coordinator.runners)
        target = f"/studies/{study_names[0]}" if len(study_names) == 1 else "/"
        response = RedirectResponse(target, 303, SECURITY_HEADERS)
        if new_token:
            response.set_cookie(cookie_name, new_token, secure=True, httponly=True, samesite="lax")
        return response

    async def sign_out(request: Request) -> Response:
        sessions.revoke_token(get_session_token(request))
        return RedirectResponse("/", 303, SECURITY_HEADERS)

    return Starlette(
        routes=[
            *(Route(pattern, create_page_endpoint(pattern)) for pattern in PAGES),
            Route("/metrics", get_metrics),
            Route("/healthz", get_health),
            Route("/sign-in", sign_in),
            Route("/sign-out", sign_out, methods=["POST"]),
        ],
        exception_handlers={FedmendError: _handle_error, 404: _handle_error},
    )


async def _handle_error(_: Request, error: Exception) -> Response:
    if not isinstance(error, FedmendError):
        error = NotFoundError("there is no such page")
    is_unavailable = isinstance(error, UnavailableError)
    status_code = 503 if is_unavailable else _STATUS_CODES.get(type(error), 400)
    challenge = {"WWW-Authenticate": "Bearer"} if status_code == 401 else {}
    page = Page(
        "error",
        status_code=status_code,
        message=str(error),
        is_revoked=isinstance(error, RevokedError),
    )
    return HTMLResponse(page.render_html(), status_code, SECURITY_HEADERS | challenge)

"""Registration of RPC handlers, with authentication, authorization and error mapping."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from fedmend.errors import FedmendError
from fedmend.wire.credentials import extract_secret
from fedmend.wire.frames import ATTEND_METHOD
from fedmend.wire.status import ForbiddenError, get_status_code
from fedmend_server.domain.accounts import Account, Role
from fedmend_server.identity.account_registry import AccountRegistry

ServicerContext = grpc.aio.ServicerContext[Any, Any]

NO_AUTHENTICATION = None
SITE_ROLES = (Role.SITE,)
VIEWER_ROLES = (Role.VIEWER, Role.OPERATOR)
OPERATOR_ROLES = (Role.OPERATOR,)

_MAX_DETAILS_BYTES = 2_000
"""Error details are sent in a header, and clients reject large headers."""
_HANDLER_FACTORIES = {
    # (client streaming, server streaming)
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RpcCall:
    """The gRPC context of one call, and the caller's account if the method requires one."""

    context: ServicerContext
    _account: Account | None

    @property
    def account(self) -> Account:
        assert self._account is not None
        return self._account

    @property
    def actor(self) -> str:
        """The caller's account name."""
        return self.account.name


def allow_roles[Method: Callable[..., Awaitable[Any]]](
    roles: tuple[Role, ...] | None,
) -> Callable[[Method], Method]:
    """Declare the `roles` that may call a servicer method. Registration fails without this."""

    def set_roles(method: Method) -> Method:
        vars(method)["roles"] = roles
        return method

    return set_roles


def register_service(
    server: grpc.aio.Server,
    service: ServiceDescriptor,
    servicer: object,
    accounts: AccountRegistry,
) -> None:
    """Route each RPC of `service` to the `servicer` method of that name.

    A method receives the request and an `RpcCall`, once its caller is authenticated in `accounts`.
    """
    handlers = {}
    for method in service.methods:
        create_handler = _HANDLER_FACTORIES[method.client_streaming, method.server_streaming]
        handle_call = _wrap_method(getattr(servicer, method.name), method.name, accounts)
        handlers[method.name] = create_handler(handle_call, *_get_codecs(service, method))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )


def _get_codecs(service: ServiceDescriptor, method: MethodDescriptor) -> tuple[Any, Any]:
    """Return the request deserializer and the response serializer of `method`."""
    if f"/{service.full_name}/{method.name}" == ATTEND_METHOD:
        return None, None  # The stream carries raw frames, so a task is encoded once for all sites.
    request_type, response_type = map(GetMessageClass, (method.input_type, method.output_type))
    return request_type.FromString, response_type.SerializeToString


def _wrap_method(
    method: Any, method_name: str, accounts: AccountRegistry
) -> Callable[..., Awaitable[Any]]:
    """Add the role check to `method`, and map its exceptions to gRPC status codes."""
    roles: tuple[Role, ...] | None = method.roles

    async def handle_call(request: Any, context: ServicerContext) -> Any:
        try:
            account = None
            if roles is not NO_AUTHENTICATION:
                account = accounts.authenticate(extract_secret(context.invocation_metadata()))
                if account.role not in roles:
                    raise ForbiddenError(
                        f"{method_name} is not open to the {account.role} {account.name}"
                    )
            return await method(request, RpcCall(context, account))
        except FedmendError as error:
            details = str(error).encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore")
            code = get_status_code(error)
        except Exception:
            log.exception("call.fail", extra={"fields": {"method": method_name}})
            code, details = grpc.StatusCode.INTERNAL, "internal error; see the coordinator's log"
        return await context.abort(code, details)

    return handle_call

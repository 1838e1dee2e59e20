"""The mapping between fedmend's exceptions and gRPC status codes."""

import grpc

from fedmend.errors import ConflictError, FedmendError, InvalidError, LimitError, NotFoundError


class UnauthenticatedError(FedmendError):
    """The credential or invitation is missing, unknown, used, expired or revoked."""


class ForbiddenError(FedmendError):
    """The caller is authenticated, but its role does not allow the call."""


class UnavailableError(FedmendError):
    """No coordinator can serve the call now. A retry may succeed."""


_CODE_BY_ERROR_TYPE: dict[type[Exception], grpc.StatusCode] = {
    InvalidError: grpc.StatusCode.INVALID_ARGUMENT,
    LimitError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    ForbiddenError: grpc.StatusCode.PERMISSION_DENIED,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_ERROR_TYPE_BY_CODE = {
    code: error_type
    for error_type, code in _CODE_BY_ERROR_TYPE.items()
    if issubclass(error_type, FedmendError)
} | {
    grpc.StatusCode.DEADLINE_EXCEEDED: UnavailableError,
    grpc.StatusCode.CANCELLED: UnavailableError,
}


def get_status_code(error: Exception) -> grpc.StatusCode:
    """Return the code of `error`'s nearest mapped class, or INTERNAL, which indicates a bug."""
    codes = (
        _CODE_BY_ERROR_TYPE[base] for base in type(error).__mro__ if base in _CODE_BY_ERROR_TYPE
    )
    return next(codes, grpc.StatusCode.INTERNAL)


def convert_rpc_error(rpc_error: grpc.RpcError) -> FedmendError:
    """Return the exception for `rpc_error`'s status code, with its details as the message."""
    code = rpc_error.code()
    return _ERROR_TYPE_BY_CODE.get(code, FedmendError)(rpc_error.details() or code.name)

"""Errors that a user can act on. Any other exception indicates a bug."""


class FedmendError(Exception):
    """Base class. Commands print it without a traceback; the service maps it to a status code."""


class InvalidError(FedmendError):
    """The input is invalid, whatever the current state."""


class LimitError(InvalidError):
    """The input exceeds a documented limit."""


class NotFoundError(FedmendError):
    """The requested resource does not exist."""


class ConflictError(FedmendError):
    """The request is well formed, but the current state does not allow it."""

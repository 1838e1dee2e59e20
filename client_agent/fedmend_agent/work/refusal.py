"""Refusals. The coordinator receives the reason code; the message stays in the site's log."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedmend.errors import FedmendError
from fedmend.v1.site_pb2 import Refusal


class RefusalError(FedmendError):
    """The site refuses a study, until a retry finds that the cause is gone."""

    def __init__(self, reason: Refusal.Reason.ValueType, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class TaskRefusalError(RefusalError):
    """The site refuses one task and stays in the study."""


@contextmanager
def refuse_on_error(
    reason: Refusal.Reason.ValueType, error_type: type[RefusalError] = RefusalError
) -> Iterator[None]:
    """Re-raise a FedmendError or OSError from the block as `error_type` with `reason`."""
    try:
        yield
    except (FedmendError, OSError) as error:
        raise error_type(reason, str(error)) from None

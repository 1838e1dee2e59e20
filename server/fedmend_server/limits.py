"""The coordinator's resource limits. Message sizes are limited in `fedmend.wire.limits`."""

from collections import Counter
from datetime import timedelta

from fedmend.errors import LimitError
from fedmend_server import clock

MAX_ACCOUNTS = 20_000
"""Sites and users together, including revoked accounts."""
MAX_ACTIVE_STUDIES = 100
MAX_TEST_BYTES = 2 << 30
"""The size of a study's uploaded test set."""
MAX_BUDGET = 2_000_000_000
"""A study's total budget, in reviews."""
MAX_TEXT_LENGTH = 1_000
"""Characters in a free-text field of a request, such as a reason."""
MAX_AUDIT_PAGE = 1_000
"""Audit log events in one response."""
MAX_CALLS_PER_CONNECTION = 100
MAX_STREAMS_PER_SITE = 4
MAX_FAILED_ENROLLMENTS = 20
"""Failed enrollments from one address per minute."""
MAX_SITE_EVENTS = 300
"""Audit log events that one site can cause per minute, in each study and in its account."""


class RateLimiter:
    """A fixed-window limit on the events per caller per minute."""

    def __init__(self, max_count: int, description: str) -> None:
        """Allow `max_count` events. `description` names them, in the plural, in the error."""
        self._max_count = max_count
        self._description = description
        self._counts: Counter[str] = Counter()
        self._window_start = clock.now()

    def check_limit(self, caller: str) -> None:
        """Raise LimitError if `caller` has reached the limit in the current window."""
        if abs(clock.now() - self._window_start) >= timedelta(minutes=1):
            self._counts, self._window_start = Counter(), clock.now()
        if self._counts[caller] >= self._max_count:
            raise LimitError(f"too many {self._description}; wait a minute")

    def record_event(self, caller: str) -> None:
        """Count one event for `caller`."""
        self._counts[caller] += 1

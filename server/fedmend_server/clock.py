"""The coordinator's clock. All deadlines use it, so clock skew at a site has no effect."""

from datetime import UTC, datetime


def now() -> datetime:
    """Return the current time in UTC."""
    return datetime.now(UTC)

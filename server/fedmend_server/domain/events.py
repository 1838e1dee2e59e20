"""Entries of the audit log."""

from dataclasses import dataclass, field
from datetime import datetime

from fedmend_server import clock

COORDINATOR_ACTOR = "(coordinator)"
"""The actor of changes that the coordinator makes automatically. Not a valid account name."""


@dataclass(frozen=True)
class Event:
    """One audit log entry. The fields are the columns of its table."""

    actor: str
    action: str
    study: str = ""
    site: str = ""
    detail: str = ""
    at: datetime = field(default_factory=clock.now)
    id: int = 0
    """Assigned when the event is stored. Ids are consecutive, so a deleted entry is detectable."""

    def get_nonempty_fields(self) -> dict[str, str]:
        """Return those of `actor`, `study`, `site` and `detail` that are set, by name."""
        names = ("actor", "study", "site", "detail")
        return {name: value for name in names if (value := getattr(self, name))}

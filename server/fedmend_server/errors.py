"""Errors specific to the coordinator. Both tell a client to retry, at any coordinator address."""

from fedmend.wire.status import UnavailableError


class StorageError(UnavailableError):
    """The database or the state directory failed."""


class LeadershipLostError(UnavailableError):
    """Another coordinator has become the leader, so this one can no longer write."""

    def __init__(self) -> None:
        super().__init__("another coordinator has taken over this database")

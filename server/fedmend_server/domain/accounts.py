"""The accounts of sites and users. Only hashes of their secrets are stored."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum

SITE_CREDENTIAL_LIFETIME = timedelta(days=365)
"""How long a site's credential is valid. A running agent rotates it well before it expires."""


class Role(StrEnum):
    """The role of an account, which determines the RPCs that it may call."""

    SITE = "site"
    VIEWER = "viewer"
    OPERATOR = "operator"


@dataclass(frozen=True)
class Account:
    """A site or a user. The fields are the columns of the `accounts` table."""

    name: str
    role: Role
    created_at: datetime
    invitation_hash: str | None = None
    invitation_expires_at: datetime | None = None
    credential_hash: str | None = None
    credential_set_at: datetime | None = None
    revoked_at: datetime | None = None
    is_confirmed: bool = True
    """False from a restore until an operator confirms that the account should have access."""

    @property
    def credential_expires_at(self) -> datetime | None:
        """When an enrolled site's credential expires. A user's credential does not expire."""
        if self.role is Role.SITE and self.credential_set_at:
            return self.credential_set_at + SITE_CREDENTIAL_LIFETIME
        return None

    @property
    def expires_at(self) -> datetime | None:
        """When the credential expires, or the invitation if the site has not enrolled."""
        return self.credential_expires_at if self.credential_hash else self.invitation_expires_at


@dataclass(frozen=True)
class AgentRun:
    """One process of a site's agent. The fields are those of the `AgentRun` message."""

    id: str
    log_position: int


def prepare_restored_account(account: Account, now: datetime) -> Account:
    """Suspend an `account` from a backup, because its secrets may have been invalidated since.

    A credential needs confirmation. An unused invitation expires, as it may have been used.
    """
    if account.credential_hash:
        return replace(account, is_confirmed=False, invitation_hash=None)
    return replace(account, invitation_expires_at=now)

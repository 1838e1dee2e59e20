"""identity.json: the coordinator's addresses and authorities, and the site's credentials."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from filelock import FileLock
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from fedmend.errors import InvalidError, NotFoundError
from fedmend.files import write_atomically
from fedmend.v1.site_pb2 import Membership
from fedmend.wire.credentials import generate_secret, hash_secret
from fedmend.wire.invitation import Invitation, split_address

MAX_STORED_CREDENTIALS = 4


class SiteIdentity(BaseModel):
    """The contents of identity.json. The field names are its keys."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    site: str = ""
    invitation: str
    """The digest of the invitation's token."""
    addresses: tuple[str, ...] = Field(min_length=1)
    authorities: str
    """The certificate authorities to trust, in PEM. Empty for the system's."""
    credentials: tuple[str, ...] = Field(min_length=1, repr=False)
    """Newest first. An older one is needed if a rotation is interrupted, or undone by a restore."""
    rotated: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    """When the newest credential was generated."""

    @classmethod
    def from_invitation(cls, invitation: Invitation) -> Self:
        """Return an identity for `invitation` with a new credential and no site name yet."""
        return cls(
            invitation=hash_secret(invitation.token),
            addresses=invitation.addresses,
            authorities=invitation.authorities,
            credentials=(generate_secret(),),
        )

    def with_membership(self, membership: Membership) -> Self:
        """Return a copy with the site name, addresses and authorities of `membership`."""
        for address in membership.addresses:
            split_address(address)  # Raises if the address is malformed.
        changes = {
            "site": membership.site,
            "addresses": tuple(membership.addresses) or self.addresses,
            "authorities": membership.authorities,
        }
        return self.model_copy(update=changes)

    def with_new_credential(self, current_credential: str, new_credential: str) -> Self:
        """Return a copy whose credentials start with `new_credential`, `current_credential`."""
        unique = dict.fromkeys([new_credential, current_credential, *self.credentials])
        credentials = tuple(unique)[:MAX_STORED_CREDENTIALS]
        return self.model_copy(update={"credentials": credentials, "rotated": datetime.now(UTC)})

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read `path`. Raises NotFoundError if it is missing, and InvalidError if corrupt."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            raise NotFoundError(
                f"{path.parent} is not enrolled; pass --home, or run `client_agent enroll`"
            ) from None
        except ValidationError:  # Its message would include the credentials.
            raise InvalidError(
                f"{path} is damaged, or from a newer fedmend; restore it, or delete it and enrol"
            ) from None

    def save(self, path: Path) -> None:
        """Write the identity to `path` atomically, readable only by its owner."""
        with write_atomically(path) as file:
            file.write(self.model_dump_json(indent=2).encode())

    @classmethod
    def update_file(cls, path: Path, transform: Callable[[Self], Self]) -> None:
        """Apply `transform` to the identity at `path`, locking out other processes' updates."""
        with FileLock(f"{path}.lock"):
            identity = cls.load(path)
            if (updated := transform(identity)) != identity:
                updated.save(path)

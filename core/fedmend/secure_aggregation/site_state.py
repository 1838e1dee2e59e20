"""What a site must have on disk before it sends a reply. The field names are a stored format."""

import secrets
import sys

from pydantic import BaseModel, ConfigDict, Field


def generate_secret() -> bytes:
    """Return 256 bits from the operating system's generator."""
    return secrets.token_bytes(32)


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex", hide_input_in_errors=True)


class SharedRound(_Record):
    """A round whose secrets the site has shared with one roster, but not yet used."""

    secret: bytes = Field(repr=False)
    roster_digest: bytes


class MaskedRound(_Record):
    """A round in which the site has masked an input."""

    secret: bytes = Field(repr=False)
    roster_digest: bytes
    view_digest: bytes
    input_digest: bytes = Field(repr=False)
    repeat_index: int
    threshold: int
    members: tuple[str, ...]
    shares: dict[int, bytes] = Field(repr=False)
    """By index in `members`, this site's share of each peer's self-mask seed and mask key."""
    survivors: tuple[int, ...] | None = None
    """The only list of inputs that the site will sign or release shares for."""


class SiteState(_Record):
    """One site's state in one study.

    A round's secret moves from `advertised_secret` to `shared` to `masked`, and is then
    overwritten. It never moves back, and is random, so a discarded secret cannot recur.
    """

    identity_secret: bytes = Field(default_factory=generate_secret, repr=False)
    pinned_keys: dict[str, bytes] = Field(default_factory=dict)
    """The identity key that was first seen under each site name."""
    members: tuple[str, ...] = ()
    """The site's group in the latest roster."""
    advertised_secret: bytes = Field(default_factory=generate_secret, repr=False)
    shared: SharedRound | None = None
    masked: MaskedRound | None = None
    last_position: tuple[int, int] = (0, 0)
    """The highest stage and round in which the site has masked an input."""
    repeat_count: int = 0
    """The number of inputs that were masked at or below the `last_position` of their time."""

    def discard_rounds(self) -> None:
        """Replace every round secret."""
        self.advertised_secret, self.shared, self.masked = generate_secret(), None, None

    def recover_from_restore(self) -> None:
        """Assume that a later copy of this state has used its secrets and answered every round."""
        self.discard_rounds()
        self.last_position, self.repeat_count = (sys.maxsize, 0), secrets.randbits(62)

"""Invitations: the coordinator's addresses, its trust roots and a token, as one line of text."""

import base64
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Self

from fedmend.errors import InvalidError

PREFIX = "fedmend1-"
_MAX_DECOMPRESSED_BYTES = 1 << 18
_ADDRESS_PATTERN = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]{1,253})):(\d{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of `address`. Raise InvalidError if it is malformed."""
    match = _ADDRESS_PATTERN.fullmatch(address)
    if not match or not 0 < int(match[3]) < 1 << 16:
        raise InvalidError(f"{address!r} is not an address; write HOST:PORT or [IPV6]:PORT")
    return match[1] or match[2], int(match[3])


@dataclass(frozen=True)
class Invitation:
    """What a site needs to connect to a coordinator and enrol."""

    addresses: tuple[str, ...]
    authorities: str
    """PEM certificates to trust. Empty if a public CA issued the coordinator's certificate."""
    token: str = field(repr=False)

    def __post_init__(self) -> None:
        if not self.addresses:
            raise InvalidError("an invitation needs the coordinator's address")
        for address in self.addresses:
            split_address(address)

    def encode(self) -> str:
        """Return `PREFIX` followed by the fields as compressed JSON in unpadded base64url."""
        payload = json.dumps([self.addresses, self.authorities, self.token]).encode()
        return PREFIX + base64.urlsafe_b64encode(zlib.compress(payload)).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> Self:
        """Parse `text`, ignoring the whitespace and enclosing quotes that email can add.

        Raises InvalidError for any other corruption, which zlib's checksum detects.
        """
        text = "".join(text.split()).strip("\ufeff\"'<>")
        if not text.startswith(PREFIX):
            raise InvalidError(f"this is not an invitation: one starts with {PREFIX!r}")
        try:
            decompressor = zlib.decompressobj()
            compressed = base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "==")
            match json.loads(decompressor.decompress(compressed, _MAX_DECOMPRESSED_BYTES)):
                case [[*addresses], str(authorities), str(token)] if decompressor.eof:
                    return cls(tuple(map(str, addresses)), authorities, token)
        except ValueError, RecursionError, zlib.error:
            pass
        raise InvalidError("the invitation is damaged or truncated; copy the whole of it again")

"""Bearer secrets. A client generates its own; the coordinator stores only the digest."""

import hashlib
import secrets
from collections.abc import Iterable

from fedmend.wire.status import UnauthenticatedError

DIGEST_PATTERN = r"[0-9a-f]{64}"
_METADATA_KEY = "authorization"
_BEARER_PREFIX = "Bearer "


def generate_secret() -> str:
    """Return 256 random bits as URL-safe text."""
    return secrets.token_urlsafe(32)


def hash_secret(secret: str) -> str:
    """Return the hex SHA-256 of `secret`. A fast hash suffices, since it has 256 random bits."""
    return hashlib.sha256(secret.encode()).hexdigest()


def build_auth_metadata(secret: str) -> tuple[tuple[str, str]]:
    """Return the gRPC metadata that presents `secret` as a bearer token."""
    return ((_METADATA_KEY, _BEARER_PREFIX + secret),)


def extract_secret(metadata: Iterable[tuple[str, str | bytes]] | None) -> str:
    """Return the bearer token in a call's `metadata`. Raise UnauthenticatedError if absent."""
    for key, value in metadata or ():
        if key == _METADATA_KEY and isinstance(value, str) and value.startswith(_BEARER_PREFIX):
            return value.removeprefix(_BEARER_PREFIX)
    raise UnauthenticatedError(
        f"the call needs the metadata `{_METADATA_KEY}: {_BEARER_PREFIX}CREDENTIAL`"
    )

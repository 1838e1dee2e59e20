"""A site's long-term keys in one study: Ed25519 signatures, and encrypted channels to peers."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from fedmend.secure_aggregation.groups import MAX_GROUP_SIZE
from fedmend.secure_aggregation.masks import agree_on_secret, derive_key, hash_parts

_CACHE_SIZE = 2 * MAX_GROUP_SIZE


class Identity:
    """The keys derived from `secret`. Results that recur in every round are cached."""

    def __init__(self, secret: bytes) -> None:
        signing_key = Ed25519PrivateKey.from_private_bytes(derive_key(secret, "identity"))
        self._channel_key = X25519PrivateKey.from_private_bytes(derive_key(secret, "channel"))
        self.public_key = signing_key.public_key().public_bytes_raw()
        self.public_channel_key = self._channel_key.public_key().public_bytes_raw()
        self.sign_message = lru_cache(_CACHE_SIZE)(signing_key.sign)
        self.is_signature_valid = lru_cache(_CACHE_SIZE)(_is_signature_valid)
        self.get_channel = lru_cache(_CACHE_SIZE)(self._create_channel)

    def _create_channel(self, peer_channel_key: bytes) -> AESSIV:
        """Return the cipher shared with one peer. AES-SIV has no nonce that a crash could reuse."""
        secret = agree_on_secret(self._channel_key, peer_channel_key)
        return AESSIV(derive_key(secret, "shares", length=64))


def _is_signature_valid(public_key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def compute_fingerprint(members: Sequence[str], identity_keys: Mapping[str, bytes]) -> str:
    """Return 128 bits, as text, over the names in `members` and those of their keys that are known.

    Sites of one group have the same fingerprint unless they were shown different peers.
    """
    parts = [part for site in members for part in (site, identity_keys.get(site, b""))]
    return hash_parts("fingerprint", *parts)[:16].hex("-", 2)

"""Key derivation, and the pseudorandom masks that hide one site's words."""

import hashlib
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmend.errors import InvalidError
from fedmend.secure_aggregation.encoding import WORD_DTYPE, Words

_PROTOCOL_NAME = b"fedmend secure aggregation 1"
_SHA256 = SHA256()
_CHUNK_WORD_COUNT = 1 << 16
"""Masks are generated and added in chunks that fit in CPU cache."""
_ZERO_CHUNK = memoryview(bytes(_CHUNK_WORD_COUNT * WORD_DTYPE.itemsize))
_AES_BYTES = 16
"""The size of a block, and of an AES-128 key, which matches the strength of X25519."""


def hash_parts(purpose: str, *parts: bytes | str | int) -> bytes:
    """Return the SHA-256 digest of `purpose` and `parts`, each prefixed by its length."""
    contents = [
        part if isinstance(part, bytes) else str(part).encode() for part in (purpose, *parts)
    ]
    prefixed_parts = [len(content).to_bytes(8) + content for content in contents]
    return hashlib.sha256(_PROTOCOL_NAME + b"".join(prefixed_parts)).digest()


def derive_key(secret: bytes, purpose: str, context: bytes = b"", length: int = 32) -> bytes:
    """Return `length` bytes derived by HKDF, independent for each `purpose` and `context`."""
    info = purpose.encode() + b"\0" + context
    return HKDF(_SHA256, length, _PROTOCOL_NAME, info).derive(secret)


def agree_on_secret(private_key: X25519PrivateKey, public_key: bytes) -> bytes:
    """Return the X25519 shared secret. Raises InvalidError if `public_key` has low order."""
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        raise InvalidError(f"{public_key.hex()} is not a valid X25519 public key") from None


def derive_pair_secret(
    private_key: X25519PrivateKey, index: int, public_key: bytes, peer_index: int
) -> bytes:
    """Return the secret of the mask between the sites `index` and `peer_index` of one group.

    It includes the indices. Otherwise a site could copy another's key, and so give a third site
    two equal masks of opposite sign.
    """
    return agree_on_secret(private_key, public_key) + bytes(sorted((index, peer_index)))


def apply_masks(
    words: Words,
    context: bytes,
    added_secrets: Iterable[bytes],
    subtracted_secrets: Iterable[bytes],
) -> None:
    """Add or subtract one AES-CTR mask for each secret, in place and modulo 2³².

    Masks of the same secret are independent unless their `context` digests are equal.
    """
    generators = []
    for operation, secrets in ((np.add, added_secrets), (np.subtract, subtracted_secrets)):
        for secret in secrets:
            key = derive_key(secret, "mask", context, 2 * _AES_BYTES)
            cipher = Cipher(algorithms.AES(key[:_AES_BYTES]), modes.CTR(key[_AES_BYTES:]))
            generators.append((operation, cipher.encryptor()))
    buffer = bytearray(min(len(_ZERO_CHUNK), words.nbytes) + _AES_BYTES)
    for start in range(0, len(words), _CHUNK_WORD_COUNT):
        chunk = words[start : start + _CHUNK_WORD_COUNT]
        zeros, mask = _ZERO_CHUNK[: chunk.nbytes], np.frombuffer(buffer, WORD_DTYPE, len(chunk))
        for operation, generator in generators:
            generator.update_into(zeros, buffer)
            operation(chunk, mask, out=chunk)

"""Shamir's secret sharing (1979) over the prime field of order 2²⁵⁵ − 19.

`cryptography` has none, and PyCryptodome's takes longer for one secret than a whole round may.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

PRIME = 2**255 - 19
ELEMENT_BYTES = 32


def reduce_to_element(random_bytes: bytes) -> bytes:
    """Return a field element. It is uniform if `random_bytes` has 48 or more uniform bytes."""
    return (int.from_bytes(random_bytes) % PRIME).to_bytes(ELEMENT_BYTES)


def split_secret(
    secret: bytes, coefficients: Sequence[bytes], holder_indices: Iterable[int]
) -> list[bytes]:
    """Return a share of the field element `secret` for each of `holder_indices`, which start at 0.

    `coefficients` are uniformly random, secret field elements. Recovering `secret` takes one more
    share than there are coefficients.
    """
    polynomial = [int.from_bytes(element) for element in (*reversed(coefficients), secret)]
    shares = []
    for holder_index in holder_indices:
        value = 0
        for coefficient in polynomial:
            value = value * (holder_index + 1) + coefficient
        shares.append((value % PRIME).to_bytes(ELEMENT_BYTES))
    return shares


def combine_shares(holder_indices: Sequence[int], shares: Sequence[bytes]) -> bytes:
    """Return the secret behind the `shares` of the distinct `holder_indices`."""
    weights = _compute_lagrange_weights(tuple(holder_indices))
    total = sum(
        weight * int.from_bytes(share) for weight, share in zip(weights, shares, strict=True)
    )
    return (total % PRIME).to_bytes(ELEMENT_BYTES)


@lru_cache(maxsize=64)
def _compute_lagrange_weights(holder_indices: tuple[int, ...]) -> list[int]:
    """Return each holder's weight in the value of the polynomial at zero."""
    weights = []
    for index in holder_indices:
        others = [other for other in holder_indices if other != index]
        numerator = math.prod(other + 1 for other in others)
        denominator = math.prod(other - index for other in others)
        weights.append(numerator * pow(denominator, -1, PRIME) % PRIME)
    return weights

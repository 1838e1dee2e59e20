"""Seeds derived from their purpose, so that a restart or a simulation repeats the same draws."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: int | str) -> int:
    """Hash `seed` and `purpose` into a 63-bit seed that reveals neither `seed` nor its siblings."""
    path = "/".join(map(str, (seed, *purpose))).encode()
    return int.from_bytes(hashlib.blake2b(path, digest_size=8).digest()) >> 1


def create_generator(seed: int, *purpose: int | str) -> np.random.Generator:
    """Return a PCG64 generator seeded with `derive_seed(seed, *purpose)`."""
    return np.random.Generator(np.random.PCG64(derive_seed(seed, *purpose)))

"""The Gaussian mechanism, with noise that only the site can reproduce."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from fedmend.arrays import Array, Floats
from fedmend.study.tasks import Task

SECRET_BYTES = 32
_GRID_STEPS_PER_STD = 64
"""Noisy values are rounded to a grid at least this fine. The low bits of a floating-point sum can
otherwise reveal its terms (Mironov 2012)."""
_CHUNK_VALUE_COUNT = 1 << 15
"""The values that get their noise at a time, so that temporaries fit in CPU cache."""


@dataclass(frozen=True)
class NoiseSource:
    """The secrets from which sites derive their noise. The coordinator never has them."""

    secrets: Mapping[str, bytes] = field(repr=False)
    """SECRET_BYTES random bytes by site name, distinct for each study."""
    scale: float = 1.0
    """Multiplies the planned noise. A site raises it if repeated tasks have used its budget."""

    def derive_seed(self, site: str, public_seed: int) -> int:
        """Return a seed that depends on `public_seed`, and that only `site` can compute."""
        return int.from_bytes(blake3(b"seed %d" % public_seed, key=self.secrets[site]).digest(16))

    def add_noise(self, site: str, purpose: bytes, values: Array, std: float) -> Floats:
        """Return `values` plus Gaussian noise of standard deviation `std` × `scale`.

        The noise comes from AES-256-CTR, under a keyed hash of `purpose`, the standard deviation
        and `values`. An exact repeat therefore returns the same bytes and reveals nothing new,
        and any other call gets independent noise.
        """
        std = float(std * self.scale)
        values = np.asarray(values, np.result_type(values.dtype, np.float32), order="C")
        if not np.isfinite(values).all():
            # Non-finite input counts as zero, because an error would itself depend on the data.
            values = np.nan_to_num(values, posinf=0, neginf=0)
        context = blake3(purpose).digest() + f"{std.hex()}{values.dtype.str}".encode()
        hasher = blake3(context, key=self.secrets[site])
        hasher.update(values.reshape(-1).view(np.uint8).data)
        keystream = Cipher(algorithms.AES(hasher.digest()), modes.CTR(bytes(16))).encryptor()
        step = 2.0 ** math.floor(math.log2(std / _GRID_STEPS_PER_STD))
        noisy_values = values.astype(np.float64)
        for start in range(0, values.size, _CHUNK_VALUE_COUNT):
            chunk = noisy_values.reshape(-1)[start : start + _CHUNK_VALUE_COUNT]
            chunk += _draw_normal(keystream, len(chunk), std)
            chunk /= step
            np.rint(chunk, out=chunk)
            chunk *= step
            chunk += 0.0  # The sign of a zero would reveal one more bit.
        return noisy_values


def hash_task(task: Task) -> bytes:
    """Return a digest of everything in `task`."""
    header = [
        (name, values.dtype.str, values.shape) for name, values in sorted(task.arrays.items())
    ]
    parts: Iterable[Array] = (task.arrays[name] for name, _, _ in header)
    hasher = blake3(repr((str(task.phase), task.stage, task.round, task.seed, header)).encode())
    for values in parts:
        hasher.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return hasher.digest()


def _draw_normal(keystream: CipherContext, count: int, std: float) -> Floats:
    """Return `count` centred normal values, by the Box-Muller transform of `keystream`.

    A radius has 63 random bits, so the tails reach 9.4 standard deviations.
    """
    pair_count = -(-count // 2)
    random_bytes = keystream.update(bytes(12 * pair_count))
    radius_bits = np.frombuffer(random_bytes, "<i8", pair_count) & (2**63 - 1)
    angle_bits = np.frombuffer(random_bytes, "<i4", pair_count, 8 * pair_count)
    radii = std * np.sqrt(-2 * np.log((radius_bits + 0.5) * 2.0**-63))
    angles = angle_bits.astype(np.float32) * (math.pi * 2.0**-31)
    return np.concatenate([radii * np.cos(angles), radii * np.sin(angles)])[:count]

"""Fixed-point encoding of real arrays as 32-bit words, whose sum over a group cannot overflow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmend.arrays import Arrays
from fedmend.secure_aggregation.groups import MAX_GROUP_SIZE

Words = NDArray[np.uint32]
WORD_DTYPE = np.dtype("<u4")
MAX_STEPS = 2**31 // MAX_GROUP_SIZE - 4
"""The largest magnitude that one site encodes, in steps. It is exact in float32."""


@dataclass(frozen=True)
class FieldEncoding:
    """The shape of one array, and the real value of one integer step, which is a power of two."""

    shape: tuple[int, ...]
    step: float

    @property
    def max_magnitude(self) -> float:
        return MAX_STEPS * self.step


def compute_step(max_magnitude: float) -> float:
    """Return the finest power of two that encodes `max_magnitude`."""
    return 2.0 ** math.ceil(math.log2(max_magnitude / MAX_STEPS))


def count_words(layout: Mapping[str, FieldEncoding]) -> int:
    """Return the length of the result of `encode_arrays`."""
    return sum(math.prod(encoding.shape) for encoding in layout.values())


def encode_arrays(layout: Mapping[str, FieldEncoding], arrays: Arrays) -> Words:
    """Concatenate the `arrays` that `layout` names, each rounded to its step.

    Values beyond `max_magnitude` saturate, and NaN counts as zero.
    """
    words, start = np.empty(count_words(layout), "<i4"), 0
    for name, encoding in layout.items():
        values = arrays[name].reshape(-1)
        steps = values.clip(-encoding.max_magnitude, encoding.max_magnitude) * (1 / encoding.step)
        np.rint(steps, out=steps)
        steps[np.isnan(steps)] = 0
        words[start : start + len(steps)] = steps
        start += len(steps)
    return words.view(WORD_DTYPE)


def decode_sum(layout: Mapping[str, FieldEncoding], words: Words) -> Arrays:
    """Return float64 arrays from `words`, the sum modulo 2³² of one group's encoded arrays."""
    arrays, start = {}, 0
    for name, encoding in layout.items():
        stop = start + math.prod(encoding.shape)
        arrays[name] = (words[start:stop].view("<i4") * encoding.step).reshape(encoding.shape)
        start = stop
    return arrays

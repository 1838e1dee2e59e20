"""Block quantization: each block of values is rounded to a few multiples of its largest magnitude.

Zero is always a level and nothing is clipped, so no error exceeds its value, and error feedback
cannot diverge. Decoding uses only exactly rounded operations, so all machines get the same bits.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmend.arrays import Array, Arrays, Floats
from fedmend.errors import InvalidError

BLOCK_SIZE = 240
CODES_SUFFIX, SCALES_SUFFIX = ".codes", ".scales"
_CHUNK_BLOCK_COUNT = 256
"""The blocks that are processed at a time, so that temporaries fit in CPU cache."""
_MIN_SCALE = 1e-30


@dataclass(frozen=True)
class Quantizer:
    """Rounds to `level_count` evenly spaced levels, and packs `values_per_byte` of them in a byte.

    The array `name` becomes "`name`.scales", the (blocks,) largest magnitudes, and "`name`.codes",
    the (blocks, bytes) level indices as digits in base `level_count`, the lowest first.
    """

    level_count: int
    values_per_byte: int

    def create_zeros(self, name: str, value_count: int) -> Arrays:
        """Return an encoding of `value_count` zeros."""
        block_count = -(-value_count // BLOCK_SIZE)
        code_shape = block_count, BLOCK_SIZE // self.values_per_byte
        return {
            name + CODES_SUFFIX: np.zeros(code_shape, np.uint8),
            name + SCALES_SUFFIX: np.zeros(block_count, np.float32),
        }

    def extract_quantized(self, name: str, values: Floats) -> Arrays:
        """Return the encoding of the float32 vector `values`, and subtract it from them in place.

        A block with NaN or infinity gets such a scale.
        """
        encoded = self.create_zeros(name, len(values))
        codes, scales = encoded.values()
        max_level = self.level_count // 2
        digit_weights = self._digit_weights.astype(np.float32)
        with np.errstate(invalid="ignore"):
            for rows, chunk in _iterate_chunks(values):
                blocks = _pad_to_blocks(chunk)
                scales[rows] = np.maximum.reduceat(
                    np.abs(chunk), np.arange(0, len(chunk), BLOCK_SIZE)
                )
                steps = np.maximum(scales[rows, None], _MIN_SCALE) / max_level
                levels = blocks * (1 / steps)
                np.rint(levels, out=levels)
                packed = levels.reshape(-1, self.values_per_byte) @ digit_weights
                codes[rows] = (packed + max_level * digit_weights.sum()).reshape(len(blocks), -1)
                levels *= steps
                chunk -= levels.reshape(-1)[: len(chunk)]
        return encoded

    def decode_blocks(self, codes: Array, scales: Floats) -> Floats:
        """Return the values of (blocks, bytes) `codes` and (blocks,) `scales`, as a vector."""
        blocks: Floats = self._levels_by_code.take(codes, 0).reshape(len(codes), BLOCK_SIZE)
        blocks *= scales[:, None]
        return blocks.reshape(-1)

    @cached_property
    def _digit_weights(self) -> Array:
        return self.level_count ** np.arange(self.values_per_byte)

    @cached_property
    def _levels_by_code(self) -> Floats:
        """(256, values_per_byte) levels from -1 to 1. Every byte is valid."""
        digits = np.arange(256)[:, None] // self._digit_weights % self.level_count
        return np.asarray(digits / (self.level_count // 2) - 1, np.float32)


THREE_LEVELS, FIVE_LEVELS, FIFTEEN_LEVELS = Quantizer(3, 5), Quantizer(5, 3), Quantizer(15, 2)
_QUANTIZER_BY_CODE_WIDTH = {
    BLOCK_SIZE // item.values_per_byte: item for item in (THREE_LEVELS, FIVE_LEVELS, FIFTEEN_LEVELS)
}


def add_decoded(total: Floats, encoded: Arrays, name: str) -> None:
    """Add the array `name` of `encoded` to the float32 vector `total`, in place.

    Raises InvalidError unless it is an encoding of as many values.
    """
    codes, scales = encoded[name + CODES_SUFFIX], encoded.get(name + SCALES_SUFFIX, np.zeros(0))
    quantizer = _QUANTIZER_BY_CODE_WIDTH.get(codes.shape[1]) if codes.ndim == 2 else None
    block_count = -(-len(total) // BLOCK_SIZE)
    if (
        not quantizer
        or codes.dtype != np.uint8
        or not scales.shape == codes.shape[:1] == (block_count,)
    ):
        raise InvalidError(
            f"codes of {codes.dtype}{list(codes.shape)} with scales of shape {list(scales.shape)} "
            f"do not encode {len(total):,} values"
        )
    for rows, chunk in _iterate_chunks(total):
        chunk += quantizer.decode_blocks(codes[rows], scales[rows])[: len(chunk)]


def decode_arrays(arrays: Arrays) -> Arrays:
    """Return `arrays` with the values of each encoded one added, padded to whole blocks."""
    decoded = {}
    for key, codes in arrays.items():
        if (name := key.removesuffix(CODES_SUFFIX)) != key:
            decoded[name] = np.zeros(len(codes) * BLOCK_SIZE, np.float32)
            add_decoded(decoded[name], arrays, name)
    return decoded | arrays


def _iterate_chunks(values: Floats) -> list[tuple[slice, Floats]]:
    """Return the block indices and a view of the values of each chunk of the vector `values`."""
    step = _CHUNK_BLOCK_COUNT
    return [
        (slice(start, start + step), values[start * BLOCK_SIZE : (start + step) * BLOCK_SIZE])
        for start in range(0, -(-len(values) // BLOCK_SIZE), step)
    ]


def _pad_to_blocks(values: Floats) -> Floats:
    padding = -len(values) % BLOCK_SIZE
    return (np.append(values, np.zeros(padding, np.float32)) if padding else values).reshape(
        -1, BLOCK_SIZE
    )

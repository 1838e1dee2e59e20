"""Chart geometry, in SVG user units. `templates/plots.html` draws the charts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

WIDTH, HEIGHT = 380, 280
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 22, 22, HEIGHT - 44
"""The edges of the plot area. The margins around it hold the axis labels."""
_TARGET_INTERVAL_COUNT = 5
"""The tick spacing is at least the range of the values divided by this."""


@dataclass(frozen=True)
class Axis:
    """A linear scale, callable on a value, that maps its outer ticks to `start` and `end`."""

    ticks: tuple[float, ...]
    start: float
    end: float

    @classmethod
    def from_values(
        cls, values: Sequence[float], start: float, end: float, min_spacing: float
    ) -> Self:
        """Return an axis whose ticks cover `values` and are at least `min_spacing` apart.

        The spacing is 1, 2 or 5 times a power of ten.
        """
        low, high = min(values), max(values)
        required_spacing = max((high - low) / _TARGET_INTERVAL_COUNT, min_spacing)
        magnitude = 10.0 ** math.floor(math.log10(required_spacing))
        candidates = (factor * magnitude for factor in (1, 2, 5, 10))
        spacing = next(candidate for candidate in candidates if candidate >= required_spacing)
        first, last = math.floor(round(low / spacing, 6)), math.ceil(round(high / spacing, 6))
        if first == last:
            first, last = (first - 1, last) if first else (0, 1)
        return cls(tuple(index * spacing for index in range(first, last + 1)), start, end)

    def __call__(self, value: float) -> float:
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + fraction * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    """A chart of fractions (`y`) against counts or fractions (`x`)."""

    x: Axis
    y: Axis

    @classmethod
    def from_data(cls, max_count: int, fractions: Sequence[float]) -> Self:
        """Return a chart whose axes cover 0 to `max_count`, and all of `fractions`."""
        return cls(
            Axis.from_values([0, max_count], LEFT, RIGHT, min_spacing=1),
            Axis.from_values(fractions, BOTTOM, TOP, min_spacing=0.01),
        )

    @classmethod
    def from_max_fraction(cls, max_fraction: float) -> Self:
        """Return a chart whose axes both cover 0 to `max_fraction`."""
        return cls(
            Axis.from_values([0, max_fraction], LEFT, RIGHT, min_spacing=0.01),
            Axis.from_values([0, max_fraction], BOTTOM, TOP, min_spacing=0.01),
        )

    def format_points(self, x_values: Iterable[float], y_values: Iterable[float]) -> str:
        """Return the pairs of `x_values` and `y_values` as an SVG `points` attribute."""
        pairs = zip(x_values, y_values, strict=True)
        return " ".join(f"{self.x(x)},{self.y(y)}" for x, y in pairs)

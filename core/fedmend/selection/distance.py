"""The `mean-distance` and `median-distance` selectors: equation 4 of the GPAEC paper."""

from abc import abstractmethod

import numpy as np

from fedmend.arrays import Arrays, Floats
from fedmend.selection.base import Selection, Selector, Situation
from fedmend.selection.whole_sites import highest_first

MAX_ITERATIONS = 200
"""The iteration limit of the geometric median."""
RELATIVE_TOLERANCE = 1e-6
"""The geometric median's convergence threshold and distance floor, in median distances."""


class _DistanceSelector(Selector):
    """Selects whole sites by their sketches' distance from a center, averaged over probes."""

    needs = ("sketches",)

    @abstractmethod
    def compute_center(self, points: Floats) -> Floats:
        """Return the (indices,) center of one probe's (sites, indices) `points`."""

    @abstractmethod
    def compute_weights(self, distances: Floats) -> Floats:
        """Return each point's relative weight in the center, given its distance from it."""

    def select(self, situation: Situation) -> Selection:
        summary = situation.sketch_summary or self.summarize_sketches(situation)
        return highest_first(situation, "gradient_distance", summary["distances"])

    def summarize_sketches(self, situation: Situation) -> Arrays:
        sketches = situation.evidence["sketches"].swapaxes(0, 1)
        probes = (probe.astype(np.float64) for probe in sketches)
        distances = [_compute_distances(points, self.compute_center(points)) for points in probes]
        scores = np.mean(distances, axis=0)
        if (noise_stds := situation.noise_stds.get("sketches")) is not None and noise_stds.any():
            noise_norms = sketches.shape[2] * noise_stds.astype(np.float64) ** 2
            # Averaging before the root keeps noisy sites from gaining by the truncation at 0.
            squares = [self._subtract_noise(values, noise_norms) for values in distances]
            scores = np.sqrt(np.maximum(np.mean(squares, axis=0), 0))
        return {"distances": scores}

    def _subtract_noise(self, distances: Floats, noise_norms: Floats) -> Floats:
        """Return the squares of the (sites,) `distances`, less what the noise adds on average.

        `noise_norms` is the expected squared norm of each site's noise, which moves the center too.
        """
        weights = self.compute_weights(distances)
        weights = weights / weights.sum()
        return np.asarray(distances**2 - (1 - 2 * weights) * noise_norms - weights**2 @ noise_norms)


class MeanDistance(_DistanceSelector):
    """Selects the sites farthest from the mean sketch."""

    def compute_center(self, points: Floats) -> Floats:
        return np.asarray(points.mean(axis=0))

    def compute_weights(self, distances: Floats) -> Floats:
        return np.ones_like(distances)


class MedianDistance(_DistanceSelector):
    """Selects the sites farthest from the geometric median of the sketches."""

    def compute_center(self, points: Floats) -> Floats:
        return compute_geometric_median(points)

    def compute_weights(self, distances: Floats) -> Floats:
        return 1 / np.maximum(distances, RELATIVE_TOLERANCE * np.median(distances) or 1)


def compute_geometric_median(points: Floats) -> Floats:
    """Return the point with the least total distance to the rows of `points` (Weiszfeld)."""
    center: Floats = points.mean(axis=0)
    for _ in range(MAX_ITERATIONS):
        distances = _compute_distances(points, center)
        median_distance = np.median(distances)
        if not median_distance:
            break  # Most points equal `center`, so it is the geometric median.
        weights = 1 / np.maximum(distances / median_distance, RELATIVE_TOLERANCE)
        center, previous_center = weights @ points / weights.sum(), center
        if np.linalg.norm(center - previous_center) < RELATIVE_TOLERANCE * median_distance:
            break
    return center


def _compute_distances(points: Floats, center: Floats) -> Floats:
    offsets = points - center
    return np.asarray(np.sqrt(np.vecdot(offsets, offsets)))

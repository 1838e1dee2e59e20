"""Robust aggregation of the sites' updates, in site order, with each site's influence bounded.

A site's *influence* on a weighted mean is its weight times the norm of its update.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fedmend.arrays import Array, Floats, Ints
from fedmend.robust_statistics import clip_row_counts, compute_lower_median
from fedmend.study.tasks import Replies

MAX_NORM_RATIO = 3.0
"""An update's norm is clipped to this multiple of the median norm."""
MAX_INFLUENCE_RATIO = 6.0
"""A site's influence is clipped to this multiple of the median influence, so that the allowances
for its row count and for its norm do not multiply."""
OUTLIER_NORM_RATIO = 1_000
"""An update whose norm exceeds this multiple of the median norm is dropped."""
MAX_INFLUENCE_FRACTION = 2 / 3
"""Among three or more sites, none has more than this fraction of the others' total influence."""
_CHUNK_VALUE_COUNT = 1 << 16
"""The number of values per site that are summed at a time, so that temporaries fit in CPU cache."""


class Updates:
    """The validated replies of one training round.

    Blocks are read one at a time, so memory use does not grow with the number of sites.

    Args:
        blocks: The replies, in site order. The sequence may load them lazily.
        sites: All of the stage's sites, including those that did not reply.
        row_counts: The training rows that each of `sites` reports.
        prefix: Prepended to every field name that is looked up.
    """

    def __init__(
        self, blocks: Sequence[Replies], sites: Sequence[str], row_counts: Ints, prefix: str = ""
    ) -> None:
        self._blocks, self._sites = blocks, sites
        self._row_counts, self._prefix = row_counts, prefix

    @cached_property
    def site_indices(self) -> Ints:
        """The index, among the stage's sites, of each site that replied."""
        index_by_site = {site: index for index, site in enumerate(self._sites)}
        return np.array([index_by_site[site] for block in self._blocks for site in block.sites])

    @cached_property
    def site_weights(self) -> Floats:
        """The clipped row count of each site that replied, normalized to sum to 1."""
        row_counts = clip_row_counts(self._row_counts)[self.site_indices]
        return np.asarray(row_counts / row_counts.sum())

    def stack_field(self, name: str) -> Array:
        """Return the field `name` as (sites, ...), with no bounds applied. Use for small fields."""
        return np.concatenate([np.array(values) for values in self._iterate_field(name)])

    def average_field(self, name: str) -> Floats:
        """Return the weighted mean of the field `name`, with norms and influence bounded.

        The result is a new array. Bounds are relative to zero, so the field should hold a
        difference, such as the change in the weights.
        """
        norms = np.concatenate([_compute_norms(values) for values in self._iterate_field(name)])
        coefficients, total = _compute_coefficients(self.site_weights, norms), None
        for weights, values in self._iterate_weighted_blocks(name, coefficients):
            total = np.zeros(values.shape[1:], values.dtype) if total is None else total
            _add_weighted_sum(total, weights, values)
        assert total is not None
        return total

    def pool_proportions(self, name: str) -> Floats:
        """Return the weighted mean of the field `name`, which holds (classes, ...) proportions.

        Values are clipped to [0, 1] and each site's influence is bounded per class. Bounds based
        on medians would not work: most sites may lack a class, or make no errors in it.
        """
        masses = np.concatenate([_sum_by_class(values) for values in self._iterate_field(name)])
        class_weights = _limit_influence(self.site_weights[:, None] * np.ones_like(masses), masses)
        block_sums = (
            np.einsum("sc,sc...->c...", weights, values.clip(0, 1))
            for weights, values in self._iterate_weighted_blocks(name, class_weights)
        )
        return np.asarray(sum(block_sums))

    def select_prefix(self, prefix: str) -> Updates:
        """Return a view of the fields whose names start with `prefix`, with the prefix removed."""
        return Updates(self._blocks, self._sites, self._row_counts, prefix)

    def _iterate_field(self, name: str) -> Iterator[Array]:
        return (block.arrays[self._prefix + name] for block in self._blocks)

    def _iterate_weighted_blocks(
        self, name: str, weights: Floats
    ) -> Iterator[tuple[Floats, Array]]:
        """Yield each block's slice of the (sites, ...) `weights`, and its values of `name`."""
        start = 0
        for values in self._iterate_field(name):
            yield weights[start : start + len(values)], values
            start += len(values)


def _add_weighted_sum(total: Floats, weights: Floats, values: Array) -> None:
    """Add Σ weights[s] · values[s] to `total` in place, one cache-sized chunk at a time."""
    flat_total, flat_values = total.reshape(-1), values.reshape(len(values), -1)
    weights = weights.astype(values.dtype)
    for start in range(0, len(flat_total), _CHUNK_VALUE_COUNT):
        columns = slice(start, start + _CHUNK_VALUE_COUNT)
        chunk = flat_values[:, columns]
        flat_total[columns] += weights @ chunk if len(chunk) > 1 else weights[0] * chunk[0]


def _compute_norms(values: Array) -> Floats:
    """Return each site's L2 norm, which may overflow to infinity."""
    flat_values = values.reshape(len(values), -1)
    with np.errstate(over="ignore"):
        return np.asarray(np.sqrt(np.vecdot(flat_values, flat_values)), np.float64)


def _sum_by_class(proportions: Array) -> Floats:
    """Sum (sites, classes, ...) `proportions`, clipped to [0, 1], to (sites, classes)."""
    flat_proportions = proportions.reshape(*proportions.shape[:2], -1)
    return np.asarray(flat_proportions.clip(0, 1).sum(2), np.float64)


def _limit_influence(weights: Floats, magnitudes: Floats) -> Floats:
    """Reduce `weights` to satisfy `MAX_INFLUENCE_FRACTION`. Both arguments are (sites, ...)."""
    if len(weights) <= 2:
        return weights
    influences = weights * magnitudes
    limits = MAX_INFLUENCE_FRACTION * (influences.sum(0) - influences)
    is_clipped = (influences == influences.max(0)) & (influences > limits)
    clip_factors = np.divide(limits, influences, out=np.ones_like(influences), where=is_clipped)
    return np.asarray(weights * clip_factors)


def _compute_coefficients(weights: Floats, norms: Floats) -> Floats:
    """Return each update's coefficient in the bounded mean. `norms` may contain infinity."""
    median_norm = compute_lower_median(norms)
    is_outlier = norms > OUTLIER_NORM_RATIO * median_norm
    clipped_norms = np.where(is_outlier, 0, np.minimum(norms, MAX_NORM_RATIO * median_norm))
    clipped_norms[np.isinf(norms)] = 0
    max_influence = MAX_INFLUENCE_RATIO * compute_lower_median(weights * norms)
    clipped_norms = np.minimum(clipped_norms, max_influence / weights)
    weights = _limit_influence(weights, clipped_norms)
    clip_factors = np.divide(clipped_norms, norms, out=np.ones_like(norms), where=norms > 0)
    return np.asarray(weights / weights.sum() * clip_factors)

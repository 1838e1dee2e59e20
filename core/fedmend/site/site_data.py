"""The rows of one site, or of many sites concatenated for batched computation."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fedmend import seeds
from fedmend.arrays import Array, Arrays, Bools, Floats, Ints
from fedmend.site.output_filter import MIN_ROWS
from fedmend.study.tasks import MAX_COUNT

UNLIMITED = MAX_COUNT
"""The `SiteData.capacity` of a site that sets no limit."""


@dataclass(frozen=True, eq=False)
class SiteData:
    """The data and local state of `sites`. Per-row arrays are concatenated in that order.

    A site index is an index into `sites`. A row index is an index into the per-row arrays.
    """

    sites: tuple[str, ...]
    total_row_counts: Ints
    """(sites,) row counts, including held-out rows."""
    features: Array
    """(rows, ...) unscaled values, NaN where missing. Read in batches, so it may be a memmap."""
    labels: Ints
    """(rows, *label_shape) class indices; see `LabelTask`."""
    reviewed: Bools
    """(rows,) True where a reviewer has confirmed or corrected the label."""
    held_out: Bools
    """(rows,) True for evaluation rows, which are never trained on."""
    capacity: Ints
    """(sites,) maximum number of reviews per stage, or `UNLIMITED`."""
    memory: Arrays = field(default_factory=dict)
    """Local state that persists between tasks. It must survive a restart and never be sent."""
    min_rows: int = MIN_ROWS
    """The minimum number of rows behind any value that is sent. A site's policy may raise it."""

    patients: Ints | None = None
    """(rows,) integers that are equal for the rows of one patient. None: each row is a patient."""
    predictions: Floats | None = None
    """(rows, classes) probabilities, if the sites supply their own."""

    @property
    def model_features(self) -> Array:
        """The (rows, ...) values that the network reads."""
        return self.features if self.predictions is None else self.predictions

    @cached_property
    def row_site_indices(self) -> Ints:
        """(rows,) site index of each row."""
        return np.repeat(np.arange(len(self.sites)), self.total_row_counts)

    @cached_property
    def patient_indices(self) -> Ints:
        """(rows,) consecutive index of each row's patient. No two sites share one."""
        if self.patients is None:
            return np.arange(len(self.labels))
        keys = np.column_stack([self.row_site_indices, self.patients])
        return np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)

    @cached_property
    def patient_weights(self) -> Floats:
        """(rows,) reciprocal of the row count of each row's patient, so a patient weighs 1."""
        return 1 / np.bincount(self.patient_indices)[self.patient_indices]

    @cached_property
    def training_row_counts(self) -> Ints:
        """(sites,) counts of the rows that are not held out."""
        return np.bincount(self.row_site_indices[~self.held_out], minlength=len(self.sites))

    def get_site_indices(self, sites: Iterable[str]) -> Ints:
        """Return the site index of each name in `sites`."""
        return np.array([self._index_by_site[site] for site in sites], np.int64)

    def get_training_row_indices(self, site_indices: Ints) -> Ints:
        """Return the training row indices of `site_indices`, grouped by site in that order."""
        offsets, counts = self._site_offsets[site_indices], self.training_row_counts[site_indices]
        spans = zip(offsets, offsets + counts, strict=True)
        return np.concatenate([self._shuffled_row_indices[start:stop] for start, stop in spans])

    def get_cyclic_row_indices(self, site_indices: Ints, positions: Ints) -> Ints:
        """Return the (sites, n) row indices at `positions` in each site's shuffled training rows.

        `positions` has shape (n,) or (sites, n), and wraps around at the site's row count.
        """
        offsets = self._site_offsets[site_indices, None]
        counts = self.training_row_counts[site_indices, None]
        return self._shuffled_row_indices[offsets + positions % counts]

    def get_row_memory(self, name: str, initial_value: ArrayLike) -> Array:
        """Return the mutable (rows, ...) array `name`, filled with `initial_value` if it is new."""
        return self._get_memory(f"row.{name}", len(self.labels), initial_value)

    def get_site_memory(self, name: str, initial_value: ArrayLike) -> Array:
        """Return the mutable (sites, ...) array `name`, filled with `initial_value` if new."""
        return self._get_memory(f"site.{name}", len(self.sites), initial_value)

    def clear_stage_memory(self) -> None:
        """Delete every array in `memory` except those whose name starts with "history"."""
        for key in [key for key in self.memory if not key.partition(".")[2].startswith("history")]:
            del self.memory[key]

    def _get_memory(self, key: str, length: int, initial_value: ArrayLike) -> Array:
        if key not in self.memory:
            self.memory[key] = np.repeat(np.asarray(initial_value)[None], length, axis=0)
        return self.memory[key]

    @cached_property
    def _index_by_site(self) -> dict[str, int]:
        return {site: index for index, site in enumerate(self.sites)}

    @cached_property
    def _site_offsets(self) -> Ints:
        """(sites,) offset of each site's first entry in `_shuffled_row_indices`."""
        return np.cumsum(self.training_row_counts) - self.training_row_counts

    @cached_property
    def _shuffled_row_indices(self) -> Ints:
        # Input files are often sorted by class. Seeding by site name makes each site's order
        # independent of the other sites.
        rows_by_site = np.split(np.flatnonzero(~self.held_out), self._site_offsets[1:])
        return np.concatenate(
            [
                seeds.create_generator(0, "order", site).permutation(row_indices)
                for site, row_indices in zip(self.sites, rows_by_site, strict=True)
            ]
        )

"""One task at a block of sites: their rows as tensors, and their random generators."""

from __future__ import annotations  # Otherwise defining `Batch` would import torch.

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy import torch
lazy from torch import Tensor

from fedmend import seeds
from fedmend.arrays import Array, Ints
from fedmend.models.inputs import ModelInputs
from fedmend.models.network import Network
from fedmend.privacy.noise import NoiseSource
from fedmend.site.site_data import SiteData
from fedmend.study.tasks import Task


class Batch(NamedTuple):
    """Some rows as tensors. Every field starts with the axes of `row_indices`.

    In training, those axes are (sites, batch size).
    """

    row_indices: Ints
    inputs: Tensor
    labels: Tensor
    reviewed: Tensor


@dataclass(frozen=True)
class TaskContext:
    """A task and the data of the block of sites that execute it together.

    An agent's block has one site, and the simulator's has many. A site's result must not depend
    on the other sites in its block. In shapes, "sites" and "rows" are those of the block.
    """

    task: Task
    network: Network
    site_data: SiteData
    site_indices: Ints
    """The block's sites, as indices into `site_data.sites`."""
    noise: NoiseSource | None = None
    """In a private study, the source of the sites' noise and of all their other randomness."""

    @cached_property
    def inputs(self) -> ModelInputs:
        """The network's inputs for the rows of `site_data`. Indexed by row index."""
        features = self.site_data.model_features
        return self.network.prepare_inputs(features, self.task.arrays, is_constant=True)

    @cached_property
    def row_indices(self) -> Ints:
        """(rows,) indices into `site_data` of the block's training rows, grouped by site."""
        return self.site_data.get_training_row_indices(self.site_indices)

    @property
    def sites(self) -> list[str]:
        """The names of the block's sites."""
        return [self.site_data.sites[index] for index in self.site_indices]

    @property
    def row_counts(self) -> Ints:
        """(sites,) training row counts."""
        return self.site_data.training_row_counts[self.site_indices]

    @cached_property
    def row_site_indices(self) -> Ints:
        """(rows,) site of each entry of `row_indices`, as an index into the block."""
        return np.repeat(np.arange(len(self.site_indices)), self.row_counts)

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        """One random generator per site, seeded by the task's seed and the site's name."""
        seed, noise = self.task.seed, self.noise
        return [
            seeds.create_generator(noise.derive_seed(site, seed) if noise else seed, site)
            for site in self.sites
        ]

    def sum_by_site(self, values: Array) -> Array:
        """Sum (rows, ...) `values`, ordered like `row_indices`, to (sites, ...) in float64."""
        offsets = np.cumsum(self.row_counts) - self.row_counts
        return np.add.reduceat(values, offsets, dtype=np.float64)

    def to_tensor(self, values: ArrayLike) -> Tensor:
        """Convert `values` to a tensor on the network's device."""
        return self.network.to_tensor(values)

    def load_batch(self, row_indices: Ints) -> Batch:
        """Load the rows of `site_data` at `row_indices`, which may have any shape."""
        return Batch(
            row_indices,
            self.to_tensor(self.inputs[row_indices]),
            self.to_tensor(self.site_data.labels[row_indices]),
            self.to_tensor(self.site_data.reviewed[row_indices]),
        )

    def iterate_batches(self, step_count: int, batch_size: int) -> Iterator[Batch]:
        """Yield this round's `step_count` mini-batches, continuing from the previous round's.

        `batch_size` is per site, and is raised to `site_data.min_rows` if it is smaller.
        """
        batch_size = max(batch_size, self.site_data.min_rows)
        for step in range(self.task.round * step_count, (self.task.round + 1) * step_count):
            positions = step * batch_size + np.arange(batch_size)
            row_indices = self.site_data.get_cyclic_row_indices(self.site_indices, positions)
            yield self.load_batch(row_indices)

    def sample_per_site(self, sample: Callable[[np.random.Generator], ArrayLike]) -> Array:
        """Call `sample` with each site's generator, and stack the results to (sites, ...)."""
        return np.stack([sample(rng) for rng in self.generators])

    @contextmanager
    def seed_torch_rng(self) -> Iterator[None]:
        """Seed torch's global generators from the first site's, and restore them on exit.

        Dropout in a custom model can only use the global generators. A dense network does not
        use them, so for it this does nothing.
        """
        if self.network.is_dense:
            yield
            return
        # `manual_seed` seeds every CUDA device, so the state of every one is saved.
        with torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"):
            torch.manual_seed(int(self.generators[0].integers(1 << 62)))
            yield

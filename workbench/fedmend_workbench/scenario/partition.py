"""Partitioning of rows among sites. Each function returns every row's site index."""

import math

import numpy as np

from fedmend.arrays import Ints
from fedmend.errors import InvalidError
from fedmend.site.output_filter import MIN_ROWS
from fedmend_workbench.scenario.spec import SiteSettings

SHARDS_PER_CLASS = 0.2
"""A site's number of shards as a fraction of the number of classes, before rounding up."""


def partition_patients(
    settings: SiteSettings, labels: Ints, patients: Ints, class_count: int, rng: np.random.Generator
) -> Ints:
    """Partition whole `patients` as `partition_rows` does rows, by the label of their first row."""
    _, first_rows, patient_indices = np.unique(patients, return_index=True, return_inverse=True)
    site_indices = partition_rows(settings, labels[first_rows], class_count, rng, unit="patients")
    return site_indices[patient_indices]


def partition_rows(
    settings: SiteSettings,
    labels: Ints,
    class_count: int,
    rng: np.random.Generator,
    unit: str = "rows",
) -> Ints:
    """Assign the rows with `labels` to `settings.count` sites, at least `MIN_ROWS` to each.

    `unit` names the rows in error messages.
    """
    assert settings.count is not None
    if settings.count * MIN_ROWS > len(labels):
        raise InvalidError(
            f"sites.count: {settings.count:,} sites cannot share {len(labels):,} {unit}; "
            f"each site needs at least {MIN_ROWS}"
        )
    if settings.partition == "shards":
        return _partition_by_shards(labels, class_count, settings.count, rng)
    if settings.partition == "dirichlet":
        return _partition_by_dirichlet(labels, settings.count, settings.alpha, rng)
    return rng.permutation(len(labels)) % settings.count


def _partition_by_shards(
    labels: Ints, class_count: int, site_count: int, rng: np.random.Generator
) -> Ints:
    """Split the rows, sorted by class, into equal shards, and assign those to sites at random.

    A shard has at least one row, so small sites may get fewer than `SHARDS_PER_CLASS` implies.
    """
    row_count = len(labels)
    shards_per_site = min(math.ceil(SHARDS_PER_CLASS * class_count), row_count // site_count)
    shard_count = site_count * shards_per_site
    ranks = np.empty(row_count, np.int64)
    ranks[np.lexsort((rng.random(row_count), labels))] = np.arange(row_count)
    return (rng.permutation(shard_count) % site_count)[ranks * shard_count // row_count]


def _partition_by_dirichlet(
    labels: Ints, site_count: int, alpha: float, rng: np.random.Generator
) -> Ints:
    """Distribute each class over the sites in proportions drawn from Dirichlet(`alpha`)."""
    row_site_indices = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        has_label = labels == label
        proportions = rng.dirichlet(np.full(site_count, alpha))
        row_site_indices[has_label] = rng.choice(site_count, has_label.sum(), p=proportions)
    return _enforce_min_rows(row_site_indices, site_count, rng)


def _enforce_min_rows(row_site_indices: Ints, site_count: int, rng: np.random.Generator) -> Ints:
    """Move random rows, in place, from sites above `MIN_ROWS` to sites below it."""
    row_counts = np.bincount(row_site_indices, minlength=site_count)
    order = np.lexsort((rng.random(len(row_site_indices)), row_site_indices))
    starts = np.repeat(row_counts.cumsum() - row_counts, row_counts)
    surplus_rows = order[np.arange(len(row_site_indices)) - starts >= MIN_ROWS]
    recipients = np.repeat(np.arange(site_count), np.maximum(MIN_ROWS - row_counts, 0))
    row_site_indices[rng.choice(surplus_rows, len(recipients), replace=False)] = recipients
    return row_site_indices

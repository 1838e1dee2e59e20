"""Gaussian noise that the sites of a sum add jointly.

Any sum that can be unmasked has `threshold` inputs. One of their sites may collude with the
coordinator and reveal its noise, so each adds 1 / (`threshold` − 1) of the planned variance. A
site that has not verified its peers adds all of it, because the coordinator may have invented them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedmend.arrays import Array, Floats
from fedmend.privacy.noise import NoiseSource
from fedmend.secure_aggregation.encoding import MAX_STEPS
from fedmend.secure_aggregation.groups import MAX_GROUP_SIZE, compute_threshold, split_into_groups
from fedmend.secure_aggregation.participant import Release

_MIN_STEPS_PER_STD = 64


def compute_share_std(std: float, threshold: int) -> float:
    """Return the standard deviation of one site's part of noise of standard deviation `std`."""
    return std / math.sqrt(threshold - 1)


def compute_noise_step(std: float) -> float:
    """Return the encoding step of a field with planned noise `std`. It suits any threshold.

    The coordinator must have no say in it: a coarse step would round the noise away.
    """
    min_std = compute_share_std(std, compute_threshold(MAX_GROUP_SIZE, MAX_GROUP_SIZE))
    return 2.0 ** math.floor(math.log2(min_std / _MIN_STEPS_PER_STD))


def compute_sum_noise_ratio(site_count: int, full_noise_count: int = 0) -> float:
    """Return the noise in the sum over `site_count` sites, as a multiple of the planned noise.

    `full_noise_count` of them do not share it.
    """
    sizes = (group.stop - group.start for group in split_into_groups(site_count))
    shared_variance = sum(size / (compute_threshold(size, size) - 1) for size in sizes)
    return math.sqrt(full_noise_count + shared_variance * (1 - full_noise_count / site_count))


@dataclass(frozen=True)
class SharedNoiseSource(NoiseSource):
    """Adds only each site's part of the noise, so its results must be sent only under masks."""

    releases: Mapping[str, Release] = field(default_factory=dict)
    """By site name."""

    @classmethod
    def for_complete_rosters(cls, noise: NoiseSource, members: Sequence[str]) -> Self:
        """Return the noise of a round in which all of the sorted `members` share it."""
        releases: dict[str, Release] = {}
        for group in split_into_groups(len(members)):
            size = len(members[group])
            release = Release(compute_threshold(size, size), shares_noise=True)
            releases |= dict.fromkeys(members[group], release)
        return cls(noise.secrets, noise.scale, releases)

    def add_noise(self, site: str, purpose: bytes, values: Array, std: float) -> Floats:
        """Return `values` with the part that `site` adds of noise of `std` × `scale`."""
        release, source = self.releases[site], NoiseSource(self.secrets)
        purpose += b"/shared/%d" % release.repeat_index
        # Saturating after the noise was added would remove the noise that other sites rely on.
        limit = MAX_STEPS * compute_noise_step(std) / 2
        if not np.abs(values).max(initial=0) <= limit:
            values = np.nan_to_num(values, posinf=0, neginf=0).clip(-limit, limit)
        if self.scale > 1:
            # Other sites add only their planned part. The site's own part comes last, because a
            # sum rounded to the coarser grid of the excess would expose their low bits.
            excess_std = std * math.sqrt(self.scale**2 - 1)
            values = source.add_noise(site, purpose + b"/excess", values, excess_std)
        own_std = compute_share_std(std, release.threshold) if release.shares_noise else std
        return source.add_noise(site, purpose, values, own_std)

"""The fixed groups whose sums are unmasked separately, and the thresholds within one group.

A group's *members* are fixed for a stage. Its *roster* is the members that take part in one round.
"""

from itertools import pairwise

from fedmend.study.spec import MIN_SECURE_SITES

MAX_GROUP_SIZE = 32
"""A site computes one mask for each other site of its group."""


def split_into_groups(member_count: int) -> list[slice]:
    """Split `member_count` sites into the fewest groups of nearly equal size, the largest first."""
    group_count = -(-member_count // MAX_GROUP_SIZE)
    size, larger_count = divmod(member_count, group_count)
    starts = (index * size + min(index, larger_count) for index in range(group_count + 1))
    return [slice(start, stop) for start, stop in pairwise(starts)]


def compute_min_roster_size(group_size: int) -> int:
    """Return the size of the smallest roster: over two thirds of the group, and at least 3."""
    return max(MIN_SECURE_SITES, 2 * group_size // 3 + 1)


def compute_threshold(roster_size: int, group_size: int) -> int:
    """Return the number of shares that recover a secret, and of inputs in the smallest sum.

    Any two subsets of the roster of this size have at least two sites in common, so they have one
    that does not collude with the coordinator.
    """
    return max(roster_size - max(1, roster_size // 5), compute_min_roster_size(group_size))


def compute_min_reply_count(member_count: int) -> int:
    """Return the fewest of `member_count` sites that include a roster, whichever they are."""
    sizes = (group.stop - group.start for group in split_into_groups(member_count))
    return 1 + sum(compute_min_roster_size(size) - 1 for size in sizes)

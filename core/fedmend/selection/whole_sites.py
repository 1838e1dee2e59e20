"""The GPAEC paper's allocation: one site after another, each reviewed in full in random order."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from fedmend.arrays import Floats
from fedmend.selection.base import Selection, Situation
from fedmend.study.ledger import Grant


def grant_in_order(
    situation: Situation, candidates: Iterable[tuple[int, str]]
) -> tuple[Grant, ...]:
    """Grant each of `candidates` its full `room` until the reviews or `max_sites` are exhausted.

    `candidates` yields (site index, reason) pairs, and is not advanced past the last grant.
    """
    remaining_reviews = situation.reviews
    if not remaining_reviews:
        return ()
    grants = []
    eligible = ((index, reason) for index, reason in candidates if situation.room[index] > 0)
    for index, reason in islice(eligible, situation.max_sites):
        size = min(int(situation.room[index]), remaining_reviews)
        grants.append(Grant(situation.stage, situation.sites[index], size, size, reason))
        remaining_reviews -= size
        if not remaining_reviews:
            break
    return tuple(grants)


def highest_first(situation: Situation, name: str, values: Floats) -> Selection:
    """Select whole sites by descending `values`, a (sites,) array. Ties go by site name.

    The result respects every limit in `situation`. `name`, in snake case, labels `values` in
    `Selection.scores` and in each grant's reason.
    """
    order = np.argsort(-values, kind="stable")
    order = order[situation.room[order] > 0]
    candidates = (
        (
            index,
            f"Its {name.replace('_', ' ')}, {values[index]:.4g}, ranks {rank} of the "
            f"{len(order)} sites that have labels left to review.",
        )
        for rank, index in enumerate(order.tolist(), start=1)
    )
    grants = grant_in_order(situation, candidates)
    return Selection(grants, situation.tabulate_scores({name: values}))

"""The `uniform` selector."""

import numpy as np

from fedmend.arrays import Ints
from fedmend.seeds import create_generator
from fedmend.selection.base import Selection, Selector, Situation
from fedmend.study.ledger import Grant


class Uniform(Selector):
    """Grants every site the same number of reviews, and ignores `Situation.max_sites`."""

    def select(self, situation: Situation) -> Selection:
        # The random keys decide which sites get the remainder of the division.
        rng = create_generator(situation.seed, situation.stage, "lots")
        random_keys = rng.random(len(situation.sites))
        sizes = split_evenly(situation.reviews, situation.room, np.argsort(-random_keys))
        reason = f"The stage's {situation.reviews} reviews are split evenly among the sites."
        grants = tuple(
            Grant(situation.stage, site, size, size, reason)
            for site, size in zip(situation.sites, sizes.tolist(), strict=True)
            if size
        )
        scores = situation.tabulate_scores({"share": sizes, "random_draw": random_keys})
        return Selection(grants, scores)


def split_evenly(total: int, limits: Ints, order: Ints) -> Ints:
    """Split `total` as evenly as `limits` allows. Indices early in `order` get the remainder."""
    sizes = np.zeros_like(limits)
    while True:
        remaining = total - sizes.sum()
        order = order[sizes[order] < limits[order]]
        if not remaining or not len(order):
            return sizes
        recipients = order[:remaining]
        increment = remaining // len(recipients)
        sizes[recipients] = np.minimum(sizes[recipients] + increment, limits[recipients])

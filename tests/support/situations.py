"""Helpers for selector tests."""

import numpy as np

from fedmend.selection import SELECTORS
from fedmend.selection.base import Situation


def make_situation(room, reviews, evidence=None, **overrides):
    """Return a stage 1 situation with one site, named s0000, s0001, ..., per entry of `room`."""
    room = np.asarray(room, dtype=np.int64)
    fields = {
        "stage": 1,
        "seed": 0,
        "sites": tuple(f"s{index:04}" for index in range(len(room))),
        "rows": np.maximum(room, 5),
        "room": room,
        "evidence": {name: np.asarray(array) for name, array in (evidence or {}).items()},
        "reviews": reviews,
    }
    return Situation(**fields | overrides)


def make_selector(name, **options):
    """Instantiate the built-in selector `name` with `options`."""
    return SELECTORS[name](SELECTORS[name].Options(**options))


def get_grant_sizes(selection):
    """Return {site index: reviews}, in the order of `selection.grants`."""
    return {int(grant.site[1:]): grant.reviews for grant in selection.grants}

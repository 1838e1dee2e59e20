"""The allocation of `budget.holdout_reviews`, which the selector never sees."""

from collections import Counter
from dataclasses import replace

import numpy as np

from fedmend.arrays import Ints
from fedmend.engine.assessment import compute_site_weights
from fedmend.selection.base import Selection
from fedmend.site.output_filter import MIN_ROWS
from fedmend.study.ledger import Grant, Ledger
from fedmend.study.tasks import MAX_COUNT, Replies

REASON = "These reviews check the labels of random held-out rows, on which the model is evaluated."


def allocate_holdout_reviews(
    review_count: int,
    assessments: Replies,
    capacities: Ints,
    ledger: Ledger,
    rng: np.random.Generator,
) -> Counter[str]:
    """Split up to `review_count` reviews among sites, in proportion to their held-out rows.

    Reviews are drawn in blocks of `MIN_ROWS`, because a site reports nothing on fewer rows.
    `capacities` follows `assessments.sites`.
    """
    if not review_count:
        return Counter()
    if "held_out_table" in assessments.arrays:
        tables = assessments.arrays["held_out_table"].clip(-MAX_COUNT, MAX_COUNT)
        row_counts = tables.sum((-2, -1)).clip(0).round().astype(np.int64)
    else:
        row_counts = assessments.arrays["held_out_rows"].sum(-1)
    row_counts = row_counts.reshape(len(row_counts), -1).max(1)  # Some labels may be unknown.
    weights = np.zeros(len(row_counts))
    if (has_rows := row_counts > 0).any():
        weights[has_rows] = row_counts[has_rows] * compute_site_weights(row_counts[has_rows])
    used: Counter[str] = Counter()
    for grant in ledger.grants:
        used[grant.site] += min(grant.holdout_reviews, grant.reviewed + grant.reserved)
    room = np.clip(row_counts - [used[site] for site in assessments.sites], 0, capacities)
    counts = np.zeros(len(room), np.int64)
    while (remaining := review_count - int(counts.sum())) and (counts < room).any():
        # Systematic sampling gives each site its share to within one block.
        bounds = (weights * (counts < room)).cumsum()
        block_count = max(remaining // MIN_ROWS, 1)
        points = (np.arange(block_count) + rng.random()) / block_count * bounds[-1]
        blocks = np.bincount(np.searchsorted(bounds, points, side="right"), minlength=len(room))
        counts = np.minimum(counts + blocks * min(remaining, MIN_ROWS), room).astype(np.int64)
    return +Counter(dict(zip(assessments.sites, counts.tolist(), strict=True)))


def add_holdout_reviews(selection: Selection, stage: int, counts: Counter[str]) -> Selection:
    """Add each site's `counts` to its grant in `selection`, which is created if it is missing."""
    if not counts:
        return selection
    other_sites = sorted(counts.keys() - {grant.site for grant in selection.grants})
    grants = (*selection.grants, *(Grant(stage, site, 0, 0, REASON) for site in other_sites))
    return replace(
        selection,
        grants=tuple(
            replace(
                grant,
                reviews=grant.reviews + counts[grant.site],
                holdout_reviews=counts[grant.site],
            )
            for grant in grants
        ),
    )

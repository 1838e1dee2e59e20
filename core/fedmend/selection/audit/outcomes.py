"""What a past grant's tally says about the scores of the rows that it covered.

A tally has only totals. The scores behind them follow from the design: the ranked rows are the top
of the site's score histogram, and the random slice is a weighted sample of the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedmend.arrays import Array, Floats
from fedmend.study.ledger import Grant, LabelTally, Tally

_COUNTED_FRACTION_PRIORS = {False: (1.0, 0.1), True: (0.6, 0.3)}
"""The mean and standard deviation of the fraction of reviews that a private tally counts, by
whether patients have several rows."""
_MIN_CELL_WEIGHT = 1e-6
"""Spreads reviews over the whole histogram where the design expects none, as rounding can cause."""


@dataclass(frozen=True)
class Observation:
    """`changed` labels among `reviewed` rows, whose (strata, bins) `composition` sums to 1."""

    composition: Floats
    reviewed: float
    changed: float
    noise_variance: float = 0
    """Of the privacy noise in `changed`, which can therefore lie outside 0 to `reviewed`."""
    row_scale: float = 1
    """The rows that were reviewed for each one that was counted."""


def truncate_histogram(counts: Array, row_limit: Array | float) -> Array:
    """Return the part of each bin of (..., bins) `counts` within the first `row_limit` rows."""
    return np.asarray(np.diff(np.minimum(counts.cumsum(axis=-1), row_limit), prepend=0))


def predict_reviewed_rows(
    histogram: Floats, sampling_weights: Floats, grant: Grant, reviewed_count: int
) -> tuple[Floats, Floats]:
    """Return the expected ranked and random rows among the first `reviewed_count` of `grant`.

    `histogram`, `sampling_weights` and both results have shape (strata, bins).
    """
    quotas = np.array(grant.label_quotas or histogram.sum(1)) + _MIN_CELL_WEIGHT
    fractions = (quotas / quotas.sum())[:, None]
    unranked = histogram - truncate_histogram(
        histogram, fractions * (grant.reviews - grant.random_slice)
    )
    random_count = min(reviewed_count, grant.random_slice)
    # Without replacement, a row is drawn with probability 1 - exp(-weight × time).
    times = np.geomspace(1e-7, 1e3, 200)[:, None, None]
    drawn_counts = (unranked * -np.expm1(-sampling_weights * times)).sum((1, 2))
    time = np.interp(random_count, drawn_counts, times.ravel(), left=0)
    ranked = truncate_histogram(histogram, fractions * (reviewed_count - random_count))
    return ranked, unranked * -np.expm1(-sampling_weights * time)


def split_tally(grant: Grant, ranked: Floats, random: Floats) -> Iterator[Observation]:
    """Yield an observation for each disjoint part of the tally of `grant`.

    `ranked` and `random` are the result of `predict_reviewed_rows`.
    """
    assert grant.tally
    tally, strata = grant.tally, np.arange(len(ranked))[:, None]
    parts: list[tuple[Array, int, Tally | LabelTally]] = [
        (strata == part.label, part.reviewed, part) for part in tally.by_label
    ]
    if other_count := grant.reviewed - sum(part.reviewed for part in tally.by_label):
        other_changed = tally.changed - sum(part.changed for part in tally.by_label)
        is_other = ~np.isin(strata, [part.label for part in tally.by_label])
        parts.append((is_other, other_count, Tally(other_changed) if parts else tally))
    for mask, reviewed_count, part in parts:
        slices = [(ranked + random, reviewed_count, part.changed)]
        if part.random_reviewed:
            slices = [
                (random, part.random_reviewed, part.random_changed),
                (ranked, reviewed_count - part.random_reviewed, part.changed - part.random_changed),
            ]
        for rows, count, changed_count in slices:
            if count and mask.any():
                weights = (rows + _MIN_CELL_WEIGHT) * mask
                yield Observation(weights / weights.sum(), count, changed_count)


def split_noisy_tally(
    tally: Tally, ranked: Floats, random: Floats, noise_std: float, has_repeats: bool
) -> Iterator[Observation]:
    """Yield an observation for each stratum and slice of `tally.noisy_counts`.

    The noisy number of counted rows is combined with the design's, which also corrects the number
    of changes. `has_repeats` says whether patients have several rows, of which only one counts.
    """
    counts = np.reshape(tally.noisy_counts, (-1, 2, 2))
    masks = np.arange(len(ranked))[:, None] % len(counts) == np.arange(len(counts))[:, None, None]
    fraction, fraction_std = _COUNTED_FRACTION_PRIORS[has_repeats]
    for mask, stratum_counts in zip(masks, counts, strict=True):
        for rows, (unchanged, changed) in zip(
            (ranked * mask, random * mask), stratum_counts, strict=True
        ):
            if (row_count := rows.sum()) < 0.5:
                continue
            prior_variance = 1 + (fraction_std * row_count) ** 2
            gain = prior_variance / (prior_variance + 2 * noise_std**2)
            reviewed = fraction * row_count + gain * (unchanged + changed - fraction * row_count)
            reviewed = np.clip(reviewed, 0.5, 1 + 1.5 * row_count)
            changed += (reviewed - unchanged - changed) / 2
            yield Observation(
                rows / row_count,
                reviewed,
                np.clip(changed, -4 * noise_std, reviewed + 4 * noise_std),
                noise_variance=float(1 + gain) * noise_std**2 / 2,
                row_scale=row_count / reviewed if has_repeats else 1,
            )

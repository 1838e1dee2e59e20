"""The disclosure rules that every outgoing value passes, at real and simulated sites alike."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmend.arrays import Arrays, Ints
from fedmend.errors import InvalidError
from fedmend.privacy.noise import NoiseSource
from fedmend.privacy.plan import PrivacyPlan
from fedmend.seeds import derive_seed
from fedmend.study.ledger import LabelTally, Tally
from fedmend.study.tasks import Fields

MIN_ROWS = 5
"""The default minimum number of rows behind any value that a site sends."""


def check_row_count(row_counts: Ints, min_rows: int = MIN_ROWS) -> None:
    """Raise InvalidError if any of the sites' `row_counts` is below `min_rows`.

    The statistics of so small a site would describe individuals.
    """
    if (smallest := row_counts.min()) < min_rows:
        raise InvalidError(f"a site needs {min_rows} rows to train on; this one has {smallest}")


def filter_reply(fields: Fields, computed: Arrays, min_rows: int = MIN_ROWS) -> Arrays:
    """Return only the arrays of `computed` that `fields` declares, in their declared dtypes.

    Entries whose `Field.support` count is below `min_rows` are set to zero.
    """
    reply = {}
    for name, field in fields.items():
        values = np.asarray(computed[name], field.dtype, order="C")
        if field.support:
            values = values.copy()
            values[computed[field.support] < min_rows] = 0
        reply[name] = values
    return reply


def release_with_noise(
    fields: Fields,
    sums: Arrays,
    sites: Sequence[str],
    plan: PrivacyPlan,
    noise: NoiseSource,
    task_digest: bytes,
) -> Arrays:
    """Return only the (sites, ...) `sums` that `fields` declares, each with its mechanism's noise.

    Raises InvalidError for a field that declares no mechanism.
    """
    reply = {}
    for name, field in fields.items():
        if field.mechanism is None:
            raise InvalidError(
                f"the field {name!r} declares no privacy mechanism, so it is not sent"
            )
        reply[name] = np.empty((len(sites), *field.shape), field.dtype)
        std = plan.get_noise_std(field.mechanism)
        for index, (site, values) in enumerate(zip(sites, sums[name], strict=True)):
            purpose = task_digest + name.encode()
            reply[name][index] = noise.add_noise(site, purpose, values, std) if std else values
    return reply


def round_counts(counts: Ints, sites: Sequence[str], min_rows: int = MIN_ROWS) -> Ints:
    """Round a (sites, ...) table of `counts` to multiples of `min_rows`, without bias.

    Each site's cumulative counts are rounded, so no cell, and no difference from the site's total,
    gives a count of a few rows. The rounding threshold is fixed for each name in `sites`, because
    a changing one could be averaged away.
    """
    offsets = np.array([derive_seed(0, "rounding", site) % min_rows for site in sites])
    cumulative = counts.reshape(len(sites), -1).cumsum(1) + offsets[:, None]
    return np.asarray(np.diff(cumulative // min_rows * min_rows, prepend=0)).reshape(counts.shape)


def filter_tally(reviewed_count: int, tally: Tally, min_rows: int = MIN_ROWS) -> Tally | None:
    """Return the part of `tally`, a grant's result over `reviewed_count` rows, that may be sent.

    The result is None below `min_rows` reviews. No part of it gives a count over fewer than
    `min_rows` rows, directly or by subtraction.
    """
    if reviewed_count < min_rows:
        return None
    parts = [part for part in tally.by_label if part.reviewed >= min_rows]
    if parts and 0 < reviewed_count - sum(part.reviewed for part in parts) < min_rows:
        parts.remove(min(parts, key=lambda part: part.reviewed))
    if not parts:
        return _filter_random_slice(replace(tally, by_label=()), reviewed_count, min_rows)
    # With the whole random slice's counts, a withheld label's would follow by subtraction.
    by_label = tuple(_filter_random_slice(part, part.reviewed, min_rows) for part in parts)
    return Tally(tally.changed, by_label=by_label, label_changes=tally.label_changes)


def _filter_random_slice[T: (Tally, LabelTally)](tally: T, reviewed_count: int, min_rows: int) -> T:
    ranked_count = reviewed_count - tally.random_reviewed
    if tally.random_reviewed < min_rows or 0 < ranked_count < min_rows:
        return replace(tally, random_reviewed=0, random_changed=0)
    return tally

"""The rows that a grant covers, and the tally of what their reviews changed.

Both are computed at the site. The rows are never sent.
"""

import numpy as np

from fedmend.arrays import Array, Arrays, Bools, Ints
from fedmend.errors import ConflictError
from fedmend.seeds import create_generator
from fedmend.site.site_data import SiteData
from fedmend.study.ledger import Grant, LabelTally, Tally


def store_ranking(
    site_data: SiteData,
    row_indices: Ints,
    priority: Array,
    predicted_class: Array,
    random_key: Array,
) -> None:
    """Store the ranking of `row_indices` in `site_data.memory`, for a grant that may follow.

    Ranked reviews go by descending `priority`, and the random slice by ascending `random_key`.
    """
    site_data.get_row_memory("priority", -np.inf)[row_indices] = priority
    store_predicted_classes(site_data, row_indices, predicted_class)
    site_data.get_row_memory("lot", np.inf)[row_indices] = random_key


def store_predicted_classes(site_data: SiteData, row_indices: Ints, predicted: Array) -> None:
    """Store the model's (rows, *label_shape) `predicted` labels, which reviewers may be shown."""
    site_data.get_row_memory("guess", np.full(predicted.shape[1:], -1))[row_indices] = predicted


def get_predicted_classes(memory: Arrays) -> Ints:
    """Return the (rows, *label_shape) predicted labels in `memory`: -1 for rows without one."""
    return memory["row.guess"]


def select_rows(
    memory: Arrays, labels: Ints, eligible: Bools, grant: Grant, patients: Ints | None = None
) -> Ints:
    """Return the row indices for `grant` in review order: its random slice, then its ranked rows.

    The random slice is drawn from the rows that the ranking leaves, since those are the ones that
    it must measure. `eligible` masks the site's rows that are neither held out nor reviewed. The
    result is shorter than `grant.training_reviews` if too few are eligible. Raises ConflictError if
    `memory` has no ranking.

    A private study passes the (rows,) `patients`. The list then has at most one row of each, so
    that one patient can displace only one other case.
    """
    if "row.lot" not in memory:
        raise ConflictError(f"{grant} has no worklist, as the site has not assessed its rows")
    rows = np.flatnonzero(eligible)
    rows = rows[np.argsort(-memory["row.priority"][rows], kind="stable")]
    random_order = rows[np.argsort(memory["row.lot"][rows])]
    if patients is not None:
        rows, random_order = (_keep_first_rows(order, patients) for order in (rows, random_order))
    if grant.label_quotas:
        rows = rows[_interleave_labels(labels[rows], np.array(grant.label_quotas))]
    random_count = min(grant.random_slice, len(rows))
    ranked_count = min(grant.training_reviews, len(rows)) - random_count
    ranked_rows, keys = (
        rows[:ranked_count],
        np.arange(len(labels)) if patients is None else patients,
    )
    random_rows = random_order[~np.isin(keys[random_order], keys[ranked_rows])][:random_count]
    return np.concatenate([random_rows, ranked_rows])


def _keep_first_rows(rows: Ints, patients: Ints) -> Ints:
    return rows[np.sort(np.unique(patients[rows], return_index=True)[1])]


def select_holdout_rows(
    eligible: Bools, grant: Grant, seed: int, patients: Ints | None = None
) -> Ints:
    """Return up to `grant.holdout_reviews` row indices, drawn at random from `eligible`.

    `eligible` masks the held-out rows that are not yet reviewed. The draw ignores the model, whose
    evaluation it would otherwise bias. It is uniform over rows or, if the (rows,) `patients` are
    given, over patients, with one row of each.
    """
    rng = create_generator(seed, "holdout reviews", grant.stage, grant.site)
    rows = rng.permutation(np.flatnonzero(eligible))
    if patients is not None:
        rows = rng.permutation(rows[np.unique(patients[rows], return_index=True)[1]])
    return rows[: grant.holdout_reviews]


def _interleave_labels(labels: Ints, quotas: Ints) -> Ints:
    """Return a permutation of `labels` whose every prefix has them in proportion to `quotas`.

    Rows with equal labels keep their order, and labels with a zero quota come last.
    """
    positions = np.full(len(labels), np.inf)
    for label in np.flatnonzero(quotas):
        has_label = labels == label
        positions[has_label] = np.arange(1, has_label.sum() + 1) / quotas[label]
    return np.argsort(positions, kind="stable")


def count_changes(grant: Grant, labels: Ints, changes: Bools, is_random: Bools) -> Tally:
    """Return the tally of `grant`, before the output filter.

    The arrays run over its reviewed rows. `labels` are the review classes before the review, and
    `changes` is the result of `LabelTask.find_changes`. The tally is split by review class only if
    the grant is.
    """
    is_multilabel = changes.ndim > 1
    is_changed = changes.any(1) if is_multilabel else changes

    def count_rows(mask: Bools) -> tuple[int, int, int]:
        in_slice = mask & is_random
        return int(is_changed[mask].sum()), int(in_slice.sum()), int(is_changed[in_slice].sum())

    by_label = tuple(
        LabelTally(label, int(mask.sum()), *count_rows(mask))
        for label in range(len(grant.label_quotas))
        if (mask := labels == label).any()
    )
    label_changes = tuple(changes.sum(0).tolist()) if is_multilabel else ()
    return Tally(*count_rows(np.ones_like(is_changed)), by_label, label_changes=label_changes)

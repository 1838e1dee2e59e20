"""The split of the estimated wrong rows among a study's classes, or among its labels."""

import numpy as np

from fedmend.arrays import Array, Bools, Floats, Ints
from fedmend.selection.audit.history import AuditHistory

CLASS_SHARE_STD = 0.55
"""The uncertainty of the logarithm of a class's share of the errors, if it has no stratum."""
LABEL_SHARE_STD = 0.8
"""The same for a label of a multi-label study, where errors depend strongly on the label."""
CLASS_SHARE_SMOOTHING = 0.25
"""The weight of the prevalence in those shares, relative to the disputed rows."""
EXTRA_LABELS_PRIOR = (2.0, 10.0)
"""The gamma prior's shape and rate, for a wrong row's wrong labels beyond the first."""
RANKED_ROW_WEIGHT = 0.2
"""The weight of a changed row in that estimate. The ranking prefers rows with several errors."""


def draw_errors_per_row(
    history: AuditHistory, is_trusted: Bools, count: int, rng: np.random.Generator
) -> Floats:
    """Return `count` draws of the mean number of wrong labels in a wrong row."""
    if not history.label_count:
        return np.ones(count)
    row_count, label_changes = _sum_label_changes(history, is_trusted)
    extra_count = max(label_changes.sum() - row_count, 0)
    shape, rate = EXTRA_LABELS_PRIOR + RANKED_ROW_WEIGHT * np.array([extra_count, row_count])
    return 1 + rng.gamma(shape, 1 / rate, count)


def sum_by_class(
    history: AuditHistory, is_trusted: Bools, site_indices: Ints, error_counts: Array
) -> Array:
    """Sum the (sites, strata, draws) `error_counts` of `site_indices` to (classes, draws).

    Classes without a stratum of their own share the errors in proportion to their disputed rows,
    and labels also to their changes so far.
    """
    if _has_class_strata(history):
        return np.asarray(error_counts.sum(0))
    prevalence = history.prevalence
    if history.label_count:
        roots = np.sqrt(history.situation.label_prevalence.prod(1))
        weights = _sum_label_changes(history, is_trusted)[1] + len(roots) * roots / roots.mean()
        prevalence = weights / weights.sum()
    disputed_counts = history.situation.evidence["disputed_by_label"][site_indices].clip(0)
    noise_counts = len(prevalence) * history.get_noise_stds("disputed_by_label")[site_indices]
    smoothing = 1 if history.label_count else CLASS_SHARE_SMOOTHING
    totals = 1 + noise_counts + smoothing * disputed_counts.sum(1)
    weights = disputed_counts + prevalence * totals[:, None]
    return np.asarray((weights.T / weights.sum(1)) @ error_counts.sum(1))


def perturb_shares(history: AuditHistory, draws: Floats, rng: np.random.Generator) -> Floats:
    """Return the (classes, draws) `draws` with the uncertainty of the shares of `sum_by_class`."""
    if _has_class_strata(history):
        return draws
    std = LABEL_SHARE_STD if history.label_count else CLASS_SHARE_STD
    return draws * rng.lognormal(0, std, draws.shape)


def find_changed_labels(history: AuditHistory, is_trusted: Bools) -> Bools:
    """Mask the labels of a multi-label study that a review is known to have changed."""
    return _sum_label_changes(history, is_trusted)[1] > 0


def _has_class_strata(history: AuditHistory) -> bool:
    return history.stratum_count > 1 and not history.label_count


def _sum_label_changes(history: AuditHistory, is_trusted: Bools) -> tuple[int, Floats]:
    """Return the changed rows and the (labels,) changes, in the tallies that have both."""
    row_count, label_changes = 0, np.zeros(history.label_count)
    for site_index, grant in history.past_grants:
        tally = grant.tally
        if tally and is_trusted[site_index] and len(tally.label_changes) == history.label_count:
            row_count += tally.changed
            label_changes += tally.label_changes
    return row_count, label_changes

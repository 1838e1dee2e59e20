"""The conversion of a table with Gaussian noise to `EvaluationCounts`."""

import numpy as np

from fedmend.arrays import Floats
from fedmend.evaluation.counts import EvaluationCounts, ScoreBins


def project_counts(values: Floats) -> Floats:
    """Return the non-negative vector nearest to `values` with the same sum, or zeros if it is ≤ 0.

    Clipping each entry at zero would instead fill every empty bin with positive noise.
    """
    if (total := values.sum()) <= 0:
        return np.zeros_like(values)
    shifts = (np.sort(values)[::-1].cumsum() - total) / np.arange(1, len(values) + 1)
    return np.asarray(np.maximum(values - shifts.max(), 0))


def denoise_table(
    bins: ScoreBins, class_count: int, table: Floats, noise_variance: float
) -> EvaluationCounts:
    """Read a `table` of `private_holdout.count_patients`, with `noise_variance` in each cell."""
    table = np.stack([project_counts(values) for values in table])
    row_counts, correct_counts = np.zeros((2, class_count + 1))
    score_counts = np.zeros(bins.table_shape)
    if rule := bins.rule:
        score_counts[0, :, :-1] = table
        labels, half = [1 - rule.positive_class, rule.positive_class], bins.bin_count // 2
        row_counts[labels] = table.sum(1)
        correct_counts[labels] = table[0, :half].sum(), table[1, half:].sum()
    elif len(table) > 2:
        row_counts[:-1], correct_counts[:-1] = table.sum(0), table.diagonal()
    else:
        columns = slice(class_count) if table.shape[1] == class_count else slice(class_count, None)
        row_counts[columns], correct_counts[columns] = table.sum(0), table[1]
    return EvaluationCounts(
        bins,
        row_counts,
        correct_counts,
        score_counts,
        noise_variance=noise_variance,
        confusion_counts=table if len(table) > 2 else None,
    )

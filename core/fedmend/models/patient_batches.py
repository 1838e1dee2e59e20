"""Rows grouped by patient into rectangular batches, and the factors that clip their gradients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fedmend.arrays import Floats, Ints

ROUNDING_MARGIN = 1e-5
"""The relative float32 error assumed in a squared norm. It is added, so that clipping errs low."""

type LogitGradients = Callable[[Floats, Ints], Floats]
"""Maps (rows, classes) logits and their (rows,) indices to the loss's gradient at those logits.
Each row's result must depend on that row alone."""


class PatientBatch(NamedTuple):
    """Patients whose rows are padded to a common count. Both arrays are (patients, rows)."""

    row_indices: Ints
    """Padding repeats the patient's last row."""
    row_weights: Floats
    """The reciprocal of the patient's row count, and 0 for padding."""

    def split(self, size: int, axis: int) -> Iterator[PatientBatch]:
        """Yield consecutive parts with at most `size` patients (`axis` 0) or rows (`axis` 1)."""
        boundaries = range(size, self.row_indices.shape[axis], size)
        indices = np.split(self.row_indices, boundaries, axis)
        yield from map(
            PatientBatch, indices, np.split(self.row_weights, boundaries, axis), strict=True
        )


def group_rows_by_patient(row_indices: Ints, patient_indices: Ints) -> Iterator[PatientBatch]:
    """Yield `row_indices` as one batch for each power of two that bounds a patient's row count.

    `patient_indices` holds the non-negative patient of each entry of `row_indices`.
    """
    order = np.argsort(patient_indices)
    offsets = np.flatnonzero(np.diff(patient_indices[order], prepend=-1))
    row_counts = np.diff(offsets, append=len(order))
    if len(offsets) < len(order):
        # A patient's rows keep the order of their indices, whatever the other patients are.
        order = np.lexsort((row_indices, patient_indices))
    exponents = np.frexp(row_counts - 1)[1]
    for exponent in np.flatnonzero(np.bincount(exponents)):
        counts = row_counts[exponents == exponent, None]
        columns = np.arange(counts.max())
        indices = order[offsets[exponents == exponent, None] + np.minimum(columns, counts - 1)]
        yield PatientBatch(row_indices[indices], ((columns < counts) / counts).astype(np.float32))


def compute_clip_factors(squared_norms: Floats) -> Floats:
    """Return the factors that bound each norm by 1, and 0 for a norm that is not finite."""
    return np.where(np.isfinite(squared_norms), np.maximum(squared_norms, 1) ** -0.5, 0)

"""The counts of each label in a private multi-label study, which give its prevalence."""

import math

import numpy as np

from fedmend.arrays import Floats
from fedmend.site.task_context import TaskContext
from fedmend.study.label_task import UNKNOWN

MAX_ROW_NORM = 2.0
"""Under privacy, a row's term is clipped to this L2 norm, which four findings reach."""


def sum_patients(context: TaskContext) -> Floats:
    """Return a (sites, labels, 2) sum over patients whose sensitivity is `MAX_ROW_NORM`.

    It counts unknown entries, scaled down, and present ones. Most entries are absent, so counting
    those would need far more noise.
    """
    rows = context.row_indices
    labels = context.site_data.labels[rows]
    terms = np.stack([(labels == UNKNOWN) / math.sqrt(labels.shape[1]), labels == 1], 2)
    norms = np.maximum(np.linalg.norm(terms, axis=(1, 2)), MAX_ROW_NORM)
    factors = context.site_data.patient_weights[rows] * MAX_ROW_NORM / norms
    return context.sum_by_site(terms * factors[:, None, None])


def estimate_counts(sums: Floats, patient_counts: Floats) -> Floats:
    """Convert the noisy result of `sum_patients` to the patients without and with each label."""
    unknown, present = math.sqrt(sums.shape[1]) * sums[..., 0], sums[..., 1]
    return np.stack([patient_counts[:, None] - unknown - present, present], 2)

"""Detect several rows per patient in a source that has no `data.group`. Time is linear in rows."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fedmend.arrays import Floats, Ints
from fedmend.data.load_context import quote_text
from fedmend.data.patients import index_patients, normalize_patient_id

_PATIENT_COLUMN_NAME = re.compile(
    r"(patient|pat|pt|subject|subj|usubj|participant|person)(id|no|nr|num|number|code|key)?"
    r"|mrn|pid|recordid|nhs(no|number)"
)
_MAX_VALUES = 1 << 22
"""Rows are compared up to this many feature values in total."""
_MAX_FEATURES = 256
_MIN_PATIENTS = 10
_MIN_CORRELATION = 0.6
"""The intraclass correlation of features above which a column is taken to name patients."""
_QUERY_COUNT = 200
_NEIGHBOUR_COUNT = 20
_MIN_DISTINCT_VALUES = 10
"""Features with fewer distinct values are often equal by chance, so distances omit them."""
_DISTANCE_RATIO = 3
_MIN_TWIN_FRACTION = 0.25


def describe_repeats(features: Floats, unused_columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a note if rows look like repeats of one patient, and otherwise an empty list.

    Args:
        features: (rows, ...) values, NaN where missing. May have no rows.
        unused_columns: The text of the leading rows in each column that the study does not read.
    """
    values = _standardize_leading_rows(features)
    consequence = "evaluation is too optimistic unless a patient's rows are held out together"
    if name := _find_patient_column(values, unused_columns):
        return [
            f"rows with the same {quote_text(name)} look like repeats of one patient; "
            f"{consequence}: set `data.group` to {quote_text(name)} in the study"
        ]
    if (fraction := _estimate_twin_fraction(values)) >= _MIN_TWIN_FRACTION:
        return [
            f"about {fraction:.0%} of rows nearly equal another, and look like repeats of one "
            f"patient; {consequence}: add patient ids, and name them in the study's `data.group`"
        ]
    return []


def _standardize_leading_rows(features: Floats) -> Floats:
    """Return (rows, features) ranks with mean 0 and variance 1. Constant features are omitted."""
    if not features.size:
        return np.empty((0, 0))
    step = -(-int(np.prod(features.shape[1:])) // _MAX_FEATURES)
    leading_rows = features[: _MAX_VALUES // int(np.prod(features.shape[1:]))]
    if len(leading_rows) < 2:
        return np.empty((0, 0))
    columns = []
    for column in leading_rows.reshape(len(leading_rows), -1)[:, ::step].T:
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks = (counts.cumsum() - counts / 2)[codes]
        if len(counts) > 1:
            columns.append((ranks - ranks.mean()) / ranks.std())
    return np.reshape(columns, (len(columns), len(leading_rows))).T


def _find_patient_column(values: Floats, unused_columns: Mapping[str, Sequence[str]]) -> str | None:
    """Return the column with repeated cells whose name, or whose similar rows, suggest patients."""
    score_by_name = {}
    for name, cells in unused_columns.items():
        patients = [normalize_patient_id(cell) for cell in cells]
        indices = index_patients([patient or f"\0{row}" for row, patient in enumerate(patients)])
        if indices.max(initial=-1) + 1 == len(indices):
            continue
        if _PATIENT_COLUMN_NAME.fullmatch(re.sub(r"[^a-z]", "", name.lower())):
            score_by_name[name] = 2.0
        elif len(set(patients)) >= _MIN_PATIENTS and values.shape[1] > 2:
            score_by_name[name] = _compute_intraclass_correlation(values, indices)
    best_name = max(score_by_name, key=score_by_name.__getitem__, default=None)
    return best_name if best_name and score_by_name[best_name] >= _MIN_CORRELATION else None


def _compute_intraclass_correlation(values: Floats, group_indices: Ints) -> float:
    """Return the mean correlation of `values` between rows of one group; 0 for too few pairs."""
    group_indices = group_indices[: len(values)]
    order = np.argsort(group_indices, kind="stable")
    is_pair = np.diff(group_indices[order]) == 0
    if is_pair.sum() < _MIN_PATIENTS:
        return 0.0
    return 1 - float(np.mean((values[order[1:][is_pair]] - values[order[:-1][is_pair]]) ** 2)) / 2


def _estimate_twin_fraction(values: Floats) -> float:
    """Estimate the fraction of rows whose nearest neighbour is too close to be a coincidence.

    In d dimensions, the number of rows within a distance r grows as r**d. A twin is several times
    closer than the k-th neighbour, where that law, fitted to neighbours k to 2k, expects no row.
    """
    count = _NEIGHBOUR_COUNT
    values = values[:, [len(np.unique(column)) >= _MIN_DISTINCT_VALUES for column in values.T]]
    if len(values) <= 2 * count or not values.size:
        return 0.0
    norms = (values**2).sum(axis=1)
    distances = np.empty((min(_QUERY_COUNT, len(values)), 2 * count))
    for query, row in enumerate(np.linspace(0, len(values) - 1, len(distances), dtype=int)):
        squares = np.partition(norms + norms[row] - 2 * values @ values[row], 2 * count)
        distances[query] = np.sqrt(np.sort(squares[: 2 * count + 1])[1:].clip(1e-9))
    nearest, inner, outer = distances[:, 0], distances[:, count - 1], distances[:, -1]
    dimension = np.log(2) / max(np.median(np.log(outer / inner)), 1e-3)
    expected_counts = count * np.maximum(nearest / inner, 0.1) ** min(dimension, values.shape[1])
    return float(np.mean((_DISTANCE_RATIO * nearest < inner) & (expected_counts < 0.05)))

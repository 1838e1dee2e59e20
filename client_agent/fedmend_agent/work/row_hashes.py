"""Values hashed from a row alone, which do not change when other rows are edited or reordered."""

import numpy as np

from fedmend.arrays import Array, Bools
from fedmend.data import Dataset
from fedmend.seeds import derive_seed
from fedmend.study.spec import StudySpec
from fedmend_agent.privacy.patients import get_patient_keys


def get_holdout_mask(spec: StudySpec, dataset: Dataset) -> Bools:
    """Return a (rows,) mask of the held-out rows, by a hash that all studies share.

    The hash is of the row's patient, or of its id if `dataset` has no patients. A private study
    hashes the content of a row that has neither.
    """
    if not (fraction := spec.data.holdout_fraction):
        return np.zeros(len(dataset.ids), bool)
    keys = get_patient_keys(dataset) if spec.privacy.adds_noise else dataset.patients or dataset.ids
    hashes = [derive_seed(0, "held out", ascii(key)) for key in keys]
    return np.array(hashes, np.int64) < fraction * 2**63


def compute_row_keys(dataset: Dataset) -> Array:
    """Return a (rows,) int64 hash of each row's id and features."""
    descriptions = (
        f"{dataset.compute_row_digest(row_index)}{sample!a}"
        for row_index, sample in enumerate(dataset.ids)
    )
    return np.array([derive_seed(0, description) for description in descriptions], np.int64)

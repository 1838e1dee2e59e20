"""Identifies patients in a private study, by keys that do not depend on other patients' rows."""

from collections import Counter

from fedmend.data import Dataset


def get_patient_keys(dataset: Dataset) -> list[str]:
    """Return each row's patient id, or else its sample id, or else a key from its content.

    Rows with equal content are numbered, so that they do not all fall in one pool. They are
    interchangeable, so removing any of them removes one key and changes no other.
    """
    if dataset.patients is not None or not dataset.has_positional_ids:
        return dataset.patients or dataset.ids
    keys, counts = [], Counter[str]()
    for row_index, label in enumerate(dataset.labels):
        content = f"{dataset.compute_row_digest(row_index)}/{label}"
        counts[content] += 1
        keys.append(f"{content}/{counts[content]}")
    return keys

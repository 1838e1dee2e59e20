"""Patient ids, which group the rows that must stay on one side of a hold-out."""

import re
from collections.abc import Sequence

import numpy as np

from fedmend.arrays import Ints
from fedmend.data.ids import restore_integer
from fedmend.data.names import DEFAULT_MISSING_MARKERS
from fedmend.names import normalize_name

_INTEGER = re.compile(r"0*(\d+)(?:[.,]0+)?")
_BLANK_IDS = frozenset((*DEFAULT_MISSING_MARKERS, "none", "?", "-"))


def normalize_patient_id(text: str) -> str:
    """Return one spelling for "7", "007" and "7.0", in any letter case. A blank id gives "".

    Merging two patients only makes a hold-out coarser, whereas splitting one leaks their rows.
    """
    text = normalize_name(restore_integer(text.strip()) or text)
    if match := _INTEGER.fullmatch(text):
        return match[1]
    return "" if text in _BLANK_IDS else text


def index_patients(patients: Sequence[str]) -> Ints:
    """Return (rows,) indices from 0 that are equal where `patients` are, in order of appearance."""
    index_by_patient: dict[str, int] = {}
    indices = [index_by_patient.setdefault(patient, len(index_by_patient)) for patient in patients]
    return np.array(indices, np.int64)

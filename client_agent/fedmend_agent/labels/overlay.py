"""Reads the overlay: the append-only log of corrections that is applied to the source labels."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Row, func, select

from fedmend.arrays import Bools, Ints
from fedmend.data import Dataset
from fedmend.names import normalize_name
from fedmend.study.label_task import UNKNOWN
from fedmend.study.spec import StudySpec
from fedmend_agent.labels.sample_matching import SampleMatcher
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Correction, LocalGrant

SAMPLE_MISSING = "the sample is not in the data"
FEATURES_CHANGED = "the sample's features have changed"
SOURCE_LABEL_CHANGED = "the source now gives another label"

type _CorrectionRow = Row[*tuple[Any, ...]]
type _SampleKey = int | tuple[str, str]
"""A row index or, for a sample that is not in the data, its id and digest."""


@dataclass(frozen=True)
class CorrectedLabels:
    """A dataset's labels with the overlay applied."""

    labels: Ints
    """(rows, *label_shape) class indices."""
    reviewed: Bools
    """(rows,) mask of the rows whose label a review has corrected or confirmed."""
    unapplied_count: int
    """The number of corrections that do not match the data."""


class ActiveCorrection(NamedTuple):
    """The latest correction of a sample that has not been withdrawn."""

    sample: str
    label: str
    """As `LabelTask.format_label` writes it."""
    reader: str
    at: datetime
    row_index: int | None
    """None if the sample is missing from the data or its features have changed."""
    mismatch: str | None
    """Why the correction does not apply to the data, or None if it does."""
    version: int
    study_uid: str
    """The study whose grant made the correction."""


def get_question_key(spec: StudySpec) -> str:
    """Hash the label column and classes of `spec`. Studies with equal keys share corrections."""
    # The classes of a multi-label study are its label columns.
    label_column = None if spec.label_task.label_shape else normalize_name(spec.data.label)
    names = [label_column, *sorted(map(normalize_name, spec.classes))]
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def get_latest_version(store: Store) -> int:
    """Return the version of the newest correction, or 0 if there is none."""
    with store.read() as session:
        return session.scalar(select(func.max(Correction.version))) or 0


def get_labels(store: Store, spec: StudySpec, dataset: Dataset, version: int) -> CorrectedLabels:
    """Return the labels of `dataset` with the corrections up to `version` applied."""
    labels = np.array(dataset.labels, dtype=np.int64)
    reviewed = np.zeros(len(labels), dtype=bool)
    parse_label = cache(spec.label_task.parse_label)
    unapplied_count = 0
    for correction in iter_active_corrections(store, spec, dataset, version):
        if correction.mismatch:
            unapplied_count += 1
        else:
            label, row_index = parse_label(correction.label), correction.row_index
            labels[row_index] = np.where(label == UNKNOWN, labels[row_index], label)
            reviewed[row_index] = True
    return CorrectedLabels(labels, reviewed, unapplied_count)


def iter_active_corrections(
    store: Store, spec: StudySpec, dataset: Dataset, version: int
) -> Iterator[ActiveCorrection]:
    """Yield each sample's correction as of `version`, matched against `dataset`."""
    query = (
        select(*Correction.__table__.columns, LocalGrant.study_id)
        .join_from(Correction, LocalGrant)
        .where(Correction.question == get_question_key(spec), Correction.version <= version)
    )
    with store.read() as session:
        rows: Sequence[_CorrectionRow] = session.execute(query.order_by(Correction.version)).all()

    # A withdrawal cancels only its own grant's correction, so another grant's may apply again.
    latest_by_grant: dict[tuple[str, str, str], _CorrectionRow] = {}
    known_labels: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        latest_by_grant.pop((row.sample, row.digest, row.grant), None)
        if row.new is not None:
            latest_by_grant[row.sample, row.digest, row.grant] = row
            known_labels[row.sample, row.digest] |= {row.old, row.new}

    # Studies with different features store one sample under different digests.
    matcher = SampleMatcher(store, spec, dataset)
    latest: dict[_SampleKey, _CorrectionRow] = {}
    known_labels_by_row: defaultdict[int | None, set[str]] = defaultdict(set)
    row_indices: dict[_SampleKey, int | None] = {}
    for row in latest_by_grant.values():
        row_index = matcher.find_row_index(row.sample, row.digest, row.study_id)
        key: _SampleKey = (row.sample, row.digest) if row_index is None else row_index
        latest[key], row_indices[key] = row, row_index
        known_labels_by_row[row_index] |= known_labels[row.sample, row.digest]

    parse_label = cache(lambda text: spec.label_task.parse_label(text).tolist())
    for key, row in latest.items():
        mismatch = None
        if (row_index := row_indices[key]) is None:
            mismatch = FEATURES_CHANGED if row.sample in dataset.row_index_by_id else SAMPLE_MISSING
        elif dataset.labels[row_index].tolist() not in map(
            parse_label, known_labels_by_row[row_index]
        ):
            mismatch = SOURCE_LABEL_CHANGED
        yield ActiveCorrection(
            row.sample, row.new, row.reader, row.at, row_index, mismatch, row.version, row.study_id
        )

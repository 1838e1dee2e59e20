"""Finds the row of a reviewed sample, also in a study that reads other features of it.

A sample is stored as its id and a digest of the features of the study that reviewed it.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np
from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from fedmend.data import Dataset
from fedmend.errors import FedmendError
from fedmend.study.spec import StudySpec
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.store.sources import CaseFeatures
from fedmend_agent.store.tables import LocalStudy


def record_case_features(
    session: Session, spec: StudySpec, dataset: Dataset, row_indices: Iterable[int]
) -> None:
    """Store the table features of `row_indices`, which a later file may hold only in part."""
    if width := max((part.stop for part in spec.data.feature_slices.values()), default=0):
        for row_index in row_indices:
            session.execute(
                insert(CaseFeatures).prefix_with("OR IGNORE"),
                {
                    "digest": dataset.compute_row_digest(row_index),
                    "features": dataset.features[row_index, :width].tobytes(),
                },
            )


class SampleMatcher:
    """Matches the samples that any study has reviewed to the rows of `dataset`, of `spec`."""

    def __init__(self, store: Store, spec: StudySpec, dataset: Dataset) -> None:
        self._store, self._spec, self._dataset = store, spec, dataset
        self._site_directory = SiteDirectory(store.path.parent)
        self._earlier_datasets: dict[str, Dataset | None] = {}

    def find_row_index(self, sample: str, digest: str, study_uid: str) -> int | None:
        """Return the row of the id `sample`, or None if it is missing or has changed.

        `digest` is that of the sample as the study `study_uid` read it.
        """
        if (row_index := self._dataset.find_row_index(sample, digest)) is not None:
            return row_index
        earlier_spec = self._studies[study_uid].spec
        if (earlier_spec.name, earlier_spec.data) == (self._spec.name, self._spec.data):
            return None
        row_index = self._dataset.row_index_by_id.get(sample)
        if row_index is not None and self._has_equal_features(row_index, digest, earlier_spec):
            return row_index
        earlier = self._load_earlier_dataset(study_uid)
        if earlier is None or (row_index := earlier.find_row_index(sample, digest)) is None:
            return None
        return self._dataset.row_index_by_id.get(earlier.ids[row_index])

    def has_same_source(self, study_uid: str) -> bool:
        """Return whether the site reads `study_uid` from the same path as this study."""
        paths = set()
        for study_name in (self._spec.name, self._studies[study_uid].spec.name):
            try:
                paths.add(self._site_directory.get_data_path(study_name).resolve())
            except FedmendError:
                return False
        return len(paths) == 1

    @cached_property
    def _studies(self) -> dict[str, LocalStudy]:
        with self._store.read() as session:
            return {study.id: study for study in session.scalars(select(LocalStudy))}

    def _has_equal_features(self, row_index: int, digest: str, earlier_spec: StudySpec) -> bool:
        """Return whether both studies have features in common, and the row agrees in all."""
        data, earlier_data = self._spec.data, earlier_spec.data
        with self._store.read() as session:
            stored = session.get(CaseFeatures, digest)
        slices, earlier_slices = data.feature_slices, earlier_data.feature_slices
        shared_names = [
            name
            for name in slices.keys() & earlier_slices.keys()
            if data.categories.get(name) == earlier_data.categories.get(name)
        ]
        if not (stored and shared_names):
            return False
        row, earlier_row = self._dataset.features[row_index], np.frombuffer(stored.features, "f4")
        return all(
            np.array_equal(row[slices[name]], earlier_row[earlier_slices[name]], equal_nan=True)
            for name in shared_names
        )

    def _load_earlier_dataset(self, study_uid: str) -> Dataset | None:
        """Return this study's source as `study_uid` reads it, or None if it does not or cannot."""
        if study_uid not in self._earlier_datasets:
            self._earlier_datasets[study_uid] = None
            if self.has_same_source(study_uid):
                with suppress(FedmendError):
                    dataset = self._site_directory.load_dataset(self._studies[study_uid].spec)
                    self._earlier_datasets[study_uid] = dataset
        return self._earlier_datasets[study_uid]

"""Detects a change of a study's source data that would lose many rows or corrections."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Self

from sqlalchemy import select

from fedmend.data import Dataset
from fedmend.study.spec import StudySpec
from fedmend_agent.labels import overlay
from fedmend_agent.labels.sample_matching import SampleMatcher
from fedmend_agent.store import Store
from fedmend_agent.store.sources import AcceptedMismatch, SourceSize

MAX_LOST_FRACTION = 0.1
"""Of rows or of corrections. Smaller losses add up, until the site accepts them."""


@dataclass(frozen=True)
class SourceChange:
    """A study's data, compared with what the site has served and corrected before."""

    study_name: str
    row_count: int
    expected_row_count: int
    """The most rows since the site last accepted a change."""
    matched_versions: frozenset[int]
    """The corrections that apply."""
    mismatch_by_version: dict[int, str]
    """Why each other correction of this source does not, unless the site has accepted that."""

    @classmethod
    def from_dataset(cls, store: Store, spec: StudySpec, dataset: Dataset) -> Self:
        """Compare `dataset`, the site's data for `spec`, with `store`. Nothing is written."""
        with store.read() as session:
            size = session.get(SourceSize, spec.name)
            accepted_versions = set(session.scalars(select(AcceptedMismatch.version)))
        version = overlay.get_latest_version(store)
        corrections = list(overlay.iter_active_corrections(store, spec, dataset, version))
        # Studies of unrelated data can have equal classes, and so see each other's corrections.
        has_same_source = cache(SampleMatcher(store, spec, dataset).has_same_source)
        return cls(
            spec.name,
            len(dataset),
            max(size.row_count if size else 0, len(dataset)),
            frozenset(item.version for item in corrections if not item.mismatch),
            {
                item.version: item.mismatch
                for item in corrections
                if item.mismatch
                and item.version not in accepted_versions
                and has_same_source(item.study_uid)
            },
        )

    @property
    def has_shrunk(self) -> bool:
        lost_count = self.expected_row_count - self.row_count
        return lost_count > MAX_LOST_FRACTION * self.expected_row_count

    @property
    def needs_acceptance(self) -> bool:
        """Whether the site must hold its work."""
        lost_count = len(self.mismatch_by_version)
        return self.has_shrunk or lost_count > MAX_LOST_FRACTION * self._correction_count

    @property
    def _correction_count(self) -> int:
        return len(self.matched_versions) + len(self.mismatch_by_version)

    def describe_losses(self) -> str:
        """Return the numbers of rows and corrections lost, or "" if there are none."""
        losses = []
        if self.row_count < self.expected_row_count:
            losses.append(
                f"the data has shrunk from {self.expected_row_count:,} rows to {self.row_count:,}"
            )
        if self.mismatch_by_version:
            causes = Counter(self.mismatch_by_version.values()).most_common()
            losses.append(
                f"{len(self.mismatch_by_version):,} of {self._correction_count:,} corrections no "
                f"longer match ({'; '.join(f'{count:,}: {cause}' for cause, count in causes)})"
            )
        return ", and ".join(losses)

    def record_data(self, store: Store, *, is_accepted: bool = False) -> None:
        """Record the data for later comparisons. With `is_accepted`, its losses stop counting."""
        row_count = self.row_count if is_accepted else self.expected_row_count
        with store.write() as session:
            session.merge(SourceSize(name=self.study_name, row_count=row_count))
            for accepted in session.scalars(select(AcceptedMismatch)).all():
                if accepted.version in self.matched_versions:
                    session.delete(accepted)
            for version in self.mismatch_by_version if is_accepted else ():
                session.merge(AcceptedMismatch(version=version))

"""Rebuilds a grant whose worklist the site has lost, from the files that were exported of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedmend.data import Dataset
from fedmend.data.ids import get_id_stem
from fedmend.data.load_context import quote_text
from fedmend.errors import InvalidError
from fedmend.study.ledger import Grant, GrantState
from fedmend.study.spec import StudySpec
from fedmend_agent.grants import imports, worklists
from fedmend_agent.grants.entries import ImportRow
from fedmend_agent.grants.label_studio import is_label_studio_file
from fedmend_agent.grants.local_grants import NewCase, add_cases, add_local_grant, find_local_grant
from fedmend_agent.grants.transitions import transition_grant
from fedmend_agent.labels import overlay
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.store.tables import CaseStatus


@dataclass(frozen=True)
class LostGrant:
    """A `grant` as the coordinator has it, and the rows of each worklist file that names it."""

    study_uid: str
    spec: StudySpec
    grant: Grant
    rows_by_path: dict[Path, list[ImportRow]] = field(default_factory=dict)

    def count_stored_reviews(self, store: Store) -> int | None:
        """Return the grant's settled cases in `store`, or None if `store` lacks the grant."""
        with store.read() as session:
            if local := find_local_grant(session, self.study_uid, self.grant.stage):
                return worklists.count_cases_by_status(session, local)[CaseStatus.SETTLED]
        return None

    def describe_recovery(self, store: Store) -> str:
        """Return what `rebuild_grant` will do, for the site to confirm."""
        grant = self.grant
        if self.rows_by_path:
            action = f"its answers are imported from {', '.join(map(str, self.rows_by_path))}"
        else:
            action = "no worklist file was given"
            if lost_count := grant.reviewed - (self.count_stored_reviews(store) or 0):
                action += f", so {lost_count:,} answers are lost"
            if grant.state.is_open and self.count_stored_reviews(store) is None:
                action += "; the grant is closed, and its other reviews return to the study"
        return (
            f"{self.spec.name}, stage {grant.stage}: {grant.state}, {grant.reviewed:,} of "
            f"{grant.reviews:,} reviews charged; {action}."
        )

    def rebuild_grant(
        self, site_directory: SiteDirectory, store: Store, reader: str | None
    ) -> None:
        """Store the grant, import its files as `reader`, and close it unless cases are unread."""
        self._add_grant(store)
        if self.rows_by_path:
            dataset = site_directory.load_dataset(self.spec)
            for path, rows in self.rows_by_path.items():
                self._add_cases(store, dataset, path, rows)
        self._charge_lost_reviews(store)
        for path, rows in self.rows_by_path.items():
            if any(row.answer for row in rows):
                imports.import_answers(store, path, reader)

    def _add_grant(self, store: Store) -> None:
        grant = self.grant
        with store.write() as session:
            if not find_local_grant(session, self.study_uid, grant.stage):
                local = add_local_grant(session, self.study_uid, self.spec, grant, grant.reviews)
                # A tally needs to know which cases were drawn at random, which no file says.
                local.state, local.charged, local.tallied = grant.state, grant.reviewed, True

    def _add_cases(
        self, store: Store, dataset: Dataset, path: Path, rows: Sequence[ImportRow]
    ) -> None:
        labels = overlay.get_labels(store, self.spec, dataset, overlay.get_latest_version(store))
        format_label = self.spec.label_task.format_label
        with store.write() as session:
            local = find_local_grant(session, self.study_uid, self.grant.stage)
            assert local
            if not (numbers := {case.number for case in worklists.list_cases(session, local)}):
                local.code = next(row.grant_code for row in rows if row.grant_code)
            if len(numbers) < local.size:
                cases = [
                    NewCase(number, row_index, format_label(labels.labels[row_index]))
                    for number, row_index in _match_rows(dataset, path, rows, local.size).items()
                    if number not in numbers
                ]
                add_cases(session, local, dataset, cases)

    def _charge_lost_reviews(self, store: Store) -> None:
        """Charge a rebuilt grant for the reviews in no file, and close it if it has no case."""
        with store.write() as session:
            local = find_local_grant(session, self.study_uid, self.grant.stage)
            assert local
            if not (local.tallied and local.state.is_open):
                return
            case_count = sum(worklists.count_cases_by_status(session, local).values())
            # A sheet omits the cases that were done before its export, which are already charged.
            # Label Studio also omits those that nobody has read.
            omitted_count = local.size - case_count
            has_only_sheets = not any(map(is_label_studio_file, self.rows_by_path))
            is_charged = has_only_sheets and omitted_count <= self.grant.reviewed
            local.lost_count = omitted_count if is_charged else 0
            if not case_count:
                transition_grant(local, GrantState.COMPLETED, reviewed_count=local.charged)


def _match_rows(
    dataset: Dataset, path: Path, rows: Sequence[ImportRow], review_count: int
) -> dict[int, int]:
    """Return the row of `dataset` for each case number in `rows`, or raise InvalidError."""
    indices_by_stem = defaultdict(list)  # A spreadsheet may have rewritten 007 as 7.
    for row_index, sample in enumerate(dataset.ids):
        indices_by_stem[get_id_stem(sample)].append(row_index)
    row_index_by_case = {}
    for row in rows:
        if not (row.case or row.sample):
            continue
        number = get_id_stem(row.case)
        if not (number.isdecimal() and 1 <= int(number) <= review_count):
            raise InvalidError(
                f"{path}: {row.location}: `case` must be from 1 to {review_count}, "
                f"got {quote_text(row.case)}"
            )
        indices = indices_by_stem[get_id_stem(row.sample)]
        if len(indices) > 1:
            indices = [index for index in indices if dataset.ids[index] == row.sample]
        if not indices:
            raise InvalidError(
                f"{path}: {row.location}: the data has no sample with the id "
                f"{quote_text(row.sample)}; correct the id, or delete the row"
            )
        row_index_by_case[int(number)] = indices[0]
    return row_index_by_case

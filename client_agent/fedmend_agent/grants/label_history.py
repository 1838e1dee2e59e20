"""The queries and the export behind `client_agent labels`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedmend.data import Dataset
from fedmend.errors import InvalidError, NotFoundError
from fedmend.names import format_unknown_name
from fedmend.study.label_task import LabelTask
from fedmend.study.spec import StudySpec
from fedmend_agent.grants.answer_formats import create_answer_format
from fedmend_agent.grants.answers import describe_answer
from fedmend_agent.grants.entries import rename_duplicates
from fedmend_agent.grants.worklists import list_grants
from fedmend_agent.labels import overlay
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Answer, Case, Correction

_REVIEW_COLUMNS = ("status", "reader", "time")


def get_tasks_by_grant(session: Session) -> dict[str, LabelTask]:
    """Return the task of each grant's study, by the grant's name."""
    return {grant.name: grant.study.spec.label_task for grant in list_grants(session)}


def list_corrections(session: Session, sample: str | None) -> Sequence[Sequence[object]]:
    """Return table rows for the corrections of `sample`, or of all samples, oldest first."""
    tasks, query = get_tasks_by_grant(session), select(Correction).order_by(Correction.version)
    return [
        [
            *(entry.version, entry.at, entry.sample),
            *(text and tasks[entry.grant].describe_label(text) for text in (entry.old, entry.new)),
            *(entry.reader, entry.grant),
        ]
        for entry in session.scalars(query.filter_by(sample=sample) if sample else query)
    ]


def list_answers(session: Session, sample: str | None) -> Sequence[Sequence[object]]:
    """Return table rows for the answers about `sample`, or all samples, including undone ones."""
    tasks = get_tasks_by_grant(session)
    query = select(Answer, Case.sample).join(Case).order_by(Answer.id)
    return [
        [
            *(answer.batch, answer.at, answer.grant, answer.number, answer_sample),
            describe_answer(tasks[answer.grant], answer.label),
            *(answer.reader, answer.decides, answer.undone_by),
        ]
        for answer, answer_sample in session.execute(
            query.where(Case.sample == sample) if sample else query
        )
    ]


def get_study_spec(
    site_directory: SiteDirectory, store: Store, study_name: str | None
) -> StudySpec:
    """Return the latest study named `study_name` that offered a grant, or else the approved one.

    None means the only study with grants or, before the first grant, the only approved study.
    """
    with store.read() as session:
        specs = {grant.study.spec.name: grant.study.spec for grant in list_grants(session)}
    approved_names = site_directory.approved_studies.list_names()
    if not (default_names := list(specs) or approved_names):
        raise NotFoundError("this site has approved no study, and has been offered no grant yet")
    if study_name is None and len(default_names) > 1:
        raise InvalidError(f"name one of the studies {', '.join(default_names)} with --study")
    study_name = study_name or default_names[0]
    if spec := specs.get(study_name) or site_directory.approved_studies.load_spec(study_name):
        return spec
    raise NotFoundError(format_unknown_name("study", study_name, {*specs, *approved_names}))


class LabelTable:
    """Each sample of `dataset` with its current label, its source label and its last review."""

    def __init__(self, store: Store, spec: StudySpec, dataset: Dataset) -> None:
        self._dataset = dataset
        self._answer_format = create_answer_format(spec.label_task)
        label_columns = rename_duplicates(
            self._answer_format.label_columns, ["id", *_REVIEW_COLUMNS]
        )
        self.columns = ["id", *label_columns, *_REVIEW_COLUMNS]
        version = overlay.get_latest_version(store)
        self._labels = overlay.get_labels(store, spec, dataset, version).labels
        self._correction_by_row = {
            correction.row_index: correction
            for correction in overlay.iter_active_corrections(store, spec, dataset, version)
            if correction.row_index is not None and not correction.mismatch
        }

    def count_reviewed_samples(self) -> Counter[str]:
        """Return the numbers of "corrected" and "confirmed" samples."""
        return Counter(map(self._get_review_status, self._correction_by_row))

    def iter_rows(self, *, changed_only: bool) -> Iterator[list[object]]:
        """Yield the cells of `columns` for each sample or, with `changed_only`, corrected one."""
        for row_index, sample in enumerate(self._dataset.ids):
            status, reader, time = "unreviewed", "", ""
            if correction := self._correction_by_row.get(row_index):
                status = self._get_review_status(row_index)
                reader, time = correction.reader, correction.at.isoformat(timespec="seconds")
            if status == "corrected" or not changed_only:
                labels = self._labels[row_index], self._dataset.labels[row_index]
                yield [
                    sample,
                    *self._answer_format.format_label_cells(*labels),
                    status,
                    reader,
                    time,
                ]

    def _get_review_status(self, row_index: int) -> str:
        is_equal = (self._labels[row_index] == self._dataset.labels[row_index]).all()
        return "confirmed" if is_equal else "corrected"


def list_unapplied_corrections(
    store: Store, spec: StudySpec, dataset: Dataset
) -> list[overlay.ActiveCorrection]:
    """Return the corrections that do not match `dataset`, which the commands call "held"."""
    version = overlay.get_latest_version(store)
    corrections = overlay.iter_active_corrections(store, spec, dataset, version)
    return [correction for correction in corrections if correction.mismatch]

"""`SiteClient`: a site's worklists, answers and corrected labels, as data frames."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy import pandas as pd

from fedmend.data.names import NameIndex
from fedmend.errors import InvalidError
from fedmend.study.spec import StudySpec
from fedmend_agent.grants import exports, imports, label_history, worklists
from fedmend_agent.grants.answer_formats import NO_LABEL_SPELLINGS
from fedmend_agent.grants.answers import RecordResult
from fedmend_agent.grants.case_views import CaseRenderer
from fedmend_agent.grants.entries import COLUMNS, ExportRow, ImportRow
from fedmend_agent.site_directory import DEFAULT_HOME, SiteDirectory

_SOURCE_NAME = "`answers`"


class SiteClient:
    """Reads and answers the grants of the site whose directory is `home`.

    It uses no network, and may run beside `client_agent run`, which reports the progress. Use it
    as a context manager, or call `close`. It needs pandas.
    """

    def __init__(self, home: str | PathLike[str] = DEFAULT_HOME) -> None:
        self._site_directory = SiteDirectory(Path(home))
        self._store = self._site_directory.open_store()

    def list_grants(self) -> pd.DataFrame:
        """Return a row for each grant, oldest first, with the keys of `grants --json`."""
        with self._store.read() as session:
            grants = worklists.list_grants(session)
            rows = [worklists.describe_grant(session, grant) for grant in grants]
        return pd.DataFrame(rows, columns=None if rows else ["name", "study", "state", "open"])

    def read_worklist(
        self, grant: str | None = None, *, disputed: bool = False, show_labels: bool = False
    ) -> pd.DataFrame:
        """Return the cases that need a reader, with the columns of an exported sheet.

        `answer`, `reader` and any check boxes are None. `image` holds a PNG's bytes, or a list of
        them for a volume. Cases whose data has changed are omitted.

        Args:
            grant: The grant's name. None means the only open grant.
            disputed: Return the cases that need a decision instead, with the readers' answers.
            show_labels: Add the current and the predicted label to the column `so far`.
        """
        with self._store.read() as session:
            local_grant = worklists.get_grant(session, grant)
        renderer = CaseRenderer(self._site_directory, self._store, local_grant)
        rows, images = [], []
        for number, sample, hints in exports.list_pending_cases(
            self._store, local_grant, disputed=disputed, show_labels=show_labels
        ):
            if number in renderer.row_index_by_case:
                view = renderer.render_case(number)
                slices = list(view.images)
                images.append(slices[0] if len(slices) == 1 else slices)
                placeholders = ["image"] if slices else []
                rows.append(ExportRow(number, sample, view.record, placeholders, view.link, hints))
        columns, cells = exports.build_table(local_grant.code, renderer.answer_format, rows)
        frame = pd.DataFrame(cells, columns=columns)
        frame[["reader", *renderer.answer_format.choices_by_column]] = None
        return frame.assign(image=pd.Series(images)) if any(images) else frame

    def submit_answers(
        self,
        answers: pd.DataFrame | pd.Series[Any] | Mapping[Any, Any],
        *,
        reader: str | None = None,
        grant: str | None = None,
        decides: bool = False,
        dry_run: bool = False,
    ) -> RecordResult:
        """Save all of `answers` or none, as `client_agent grants import` does.

        Args:
            answers: A filled worklist, or the answer for each sample id: a class, "cannot tell"
                or, in a multi-label study, a list of the labels that apply. None is skipped.
            reader: Who answered, unless a row says. None means the login name.
            grant: The grant's name. None means the worklist's grant, or the only open one.
            decides: Record the answers as decisions, which overrule the readers.
            dry_run: Return the result without saving anything.

        Raises:
            InvalidError: There are no answers, or invalid ones, which the message lists.
        """
        specs = imports.list_study_specs(self._store)
        if isinstance(answers, pd.DataFrame):
            rows = _convert_frame(answers, specs)
        else:
            rows = [
                ImportRow(f"id {sample!r}", "", _format_cell(sample), _list_choices(answer))
                for sample, answer in answers.items()
            ]
        return imports.record_rows(
            self._store, _SOURCE_NAME, rows, reader, grant, decides=decides, dry_run=dry_run
        )

    def get_labels(self, study: str | None = None, *, changed_only: bool = False) -> pd.DataFrame:
        """Return each sample's label with corrections applied, as `labels export` writes them.

        Rows are in the source's order. The columns are `id`, `label`, `source_label`, `status`,
        `reader` and `time`. A multi-label study has `NAME` and `source_NAME` for each label.

        Args:
            study: A study that is approved or has offered a grant. None means the only one.
            changed_only: Return only the corrected samples.
        """
        spec = label_history.get_study_spec(self._site_directory, self._store, study)
        dataset = self._site_directory.load_dataset(spec)
        table = label_history.LabelTable(self._store, spec, dataset)
        return pd.DataFrame(table.iter_rows(changed_only=changed_only), columns=table.columns)

    def close(self) -> None:
        """Close the site's database."""
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _convert_frame(frame: pd.DataFrame, specs: list[StudySpec]) -> list[ImportRow]:
    """Read `frame` as a sheet. Its index may hold `id` or `case`."""
    known_columns = imports.list_sheet_columns(specs)
    column_index = NameIndex(known_columns)
    table = frame.reset_index(drop=frame.index.name in (None, *frame.columns))
    cells_by_column: dict[str, list[str]] = {}
    for name, cells in table.items():
        if (index := column_index.find_index(str(name))) is not None:
            if (column := known_columns[index]) in cells_by_column:
                raise InvalidError(f"{_SOURCE_NAME} has two columns named {column!r}")
            format_cell = _format_cell if column in COLUMNS else _format_box
            cells_by_column[column] = list(map(format_cell, cells))
    if "answer" not in cells_by_column:
        raise InvalidError(f"{_SOURCE_NAME} has no column 'answer'; got {list(frame.columns)}")
    records = [
        (f"row {label!r}", {name: cells[index] for name, cells in cells_by_column.items()})
        for index, label in enumerate(frame.index)
    ]
    return imports.convert_records(records, specs)


def _format_cell(value: Any) -> str:
    return "" if pd.isna(value) is True else str(value).strip()


def _format_box(value: Any) -> str:
    """Unlike a sheet's FALSE, which is a box's initial state, False says that a label is absent."""
    return _format_cell(int(value) if isinstance(value, bool | np.bool) else value)


def _list_choices(answer: Any) -> tuple[str, ...]:
    if isinstance(answer, Iterable) and not isinstance(answer, str):
        return tuple(map(_format_cell, answer)) or (NO_LABEL_SPELLINGS[-1],)
    return tuple(filter(None, [_format_cell(answer)]))

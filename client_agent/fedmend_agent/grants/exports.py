"""Exports a worklist to a spreadsheet or to Label Studio's task format."""

import posixpath
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fedmend.errors import ConflictError, InvalidError
from fedmend_agent.grants import label_studio
from fedmend_agent.grants.answer_formats import EMPTY_BOX, AnswerFormat
from fedmend_agent.grants.answers import get_answers_by_case, get_hints
from fedmend_agent.grants.case_views import CaseRenderer, CaseView
from fedmend_agent.grants.entries import COLUMNS, ExportRow, rename_duplicates
from fedmend_agent.grants.worklists import list_cases
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Case, CaseStatus, LocalGrant
lazy from fedmend.data.sheets import write_sheet

SUFFIXES = (".csv", ".tsv", ".xlsx", ".json")


class PendingCase(NamedTuple):
    """A case that needs a reader, with the hints to show beside it."""

    number: int
    sample: str
    hints: str


@dataclass(frozen=True)
class ExportResult:
    """The numbers of cases that an export wrote and omitted."""

    case_count: int
    altered_count: int
    """The cases omitted because their sample has changed or is no longer in the data."""


def list_pending_cases(
    store: Store, grant: LocalGrant, *, disputed: bool, show_labels: bool
) -> list[PendingCase]:
    """Return the cases of `grant` that need a reader or, with `disputed`, a decision.

    The hints have the readers' answers to a disputed case and, with `show_labels`, the current and
    predicted labels.
    """
    statuses = [CaseStatus.DISPUTED] if disputed else [CaseStatus.UNREAD, CaseStatus.WAITING]
    with store.read() as session:
        if not (cases := list_cases(session, grant, Case.status.in_(statuses))):
            return []
        answers_by_case = get_answers_by_case(session, grant, [case.number for case in cases])
    task, pending_cases = grant.study.spec.label_task, []
    for case in cases:
        hints = get_hints(task, case, answers_by_case[case.number] if disputed else [], show_labels)
        pending_cases.append(
            PendingCase(case.number, case.sample, "; ".join(map(": ".join, hints)))
        )
    return pending_cases


def export_worklist(
    store: Store,
    grant: LocalGrant,
    renderer: CaseRenderer,
    path: Path,
    *,
    disputed: bool = False,
    show_labels: bool = False,
) -> ExportResult:
    """Write the result of `list_pending_cases` to `path`, in the format of its suffix.

    Raises ConflictError if there is no case to write.
    """
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    if not (cases := list_pending_cases(store, grant, disputed=disputed, show_labels=show_labels)):
        raise ConflictError(f"{grant.name} has no case left to {'decide' if disputed else 'read'}")

    def iter_rows() -> Iterator[ExportRow]:
        for number, sample, hints in cases:
            if number in renderer.row_index_by_case:
                view = renderer.render_case(number)
                image_paths = _save_images(path, number, view)
                yield ExportRow(number, sample, view.record, image_paths, view.link, hints)

    if not (rows := list(iter_rows())):
        raise ConflictError(f"the data has changed, and no longer holds any case of {grant.name}")
    answer_format = renderer.answer_format
    if label_studio.is_label_studio_file(path):
        label_studio.write_tasks(path, grant.code, answer_format, rows, grant.study.spec.data.text)
    else:
        # CSV gets no symbol, which a spreadsheet that saves in another encoding would corrupt.
        empty_box = EMPTY_BOX if path.suffix.lower() == ".xlsx" else ""
        columns, cells = build_table(grant.code, answer_format, rows, empty_box)
        write_sheet(path, columns, cells, answer_format.choices_by_column)
    return ExportResult(len(rows), len(cases) - len(rows))


def build_table(
    grant_code: str, answer_format: AnswerFormat, rows: Sequence[ExportRow], empty_box: str = ""
) -> tuple[list[str], list[list[object]]]:
    """Return the header and the cells of a sheet of `rows`. Check boxes hold `empty_box`."""
    optional_cells = {
        "image": [posixpath.commonpath(row.images or [""]) for row in rows],
        "link": [row.link for row in rows],
        "so far": [row.hints for row in rows],
    }
    optional_cells = {name: cells for name, cells in optional_cells.items() if any(cells)}
    box_columns = answer_format.box_columns
    reserved_names = [*COLUMNS, *box_columns, *optional_cells]
    record_columns = rename_duplicates(rows[0].record if rows else [], reserved_names)
    columns = [*COLUMNS[:3], *box_columns, *record_columns, *optional_cells, *COLUMNS[3:]]
    return columns, [
        [
            *(row.number, row.sample, ""),
            *[empty_box] * len(box_columns),
            *row.record.values(),
            *(cells[index] for cells in optional_cells.values()),
            *("", grant_code),
        ]
        for index, row in enumerate(rows)
    ]


def get_companion_paths(path: Path) -> list[Path]:
    """Return the other paths that an export to `path` may write."""
    paths = [_get_image_directory(path)]
    if label_studio.is_label_studio_file(path):
        paths.append(label_studio.get_interface_path(path))
    return paths


def _get_image_directory(export_path: Path) -> Path:
    return export_path.with_name(f"{export_path.stem}-images")


def _save_images(export_path: Path, case_number: int, view: CaseView) -> list[str]:
    """Write the image of `view`, or a directory of its slices, and return the relative paths.

    The name includes a checksum, so a later export cannot reuse it for another image.
    """
    if not (images := list(view.images)):
        return []
    image_directory = _get_image_directory(export_path)
    image_directory.mkdir(mode=0o700, exist_ok=True)
    stem = f"{image_directory.name}/{case_number:04}-{zlib.crc32(b''.join(images)):08x}"
    paths = [f"{stem}.png"]
    if len(images) > 1:
        (export_path.parent / stem).mkdir(exist_ok=True)
        paths = [f"{stem}/{index + 1:04}.png" for index in range(len(images))]
    for path, png in zip(paths, images, strict=True):
        (export_path.parent / path).write_bytes(png)
    return paths

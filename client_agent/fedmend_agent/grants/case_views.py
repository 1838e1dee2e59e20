"""Builds what a reader sees of each case, for the review page, exports and SiteClient alike."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select

from fedmend.data.images.listing import compute_file_stamp
from fedmend.data.mapping import SiteMapping
from fedmend.data.names import NameIndex
from fedmend.data.view_config import ViewConfig
from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.study.spec import StudySpec
from fedmend.user_code import get_script_path
from fedmend_agent.grants.answer_formats import create_answer_format
from fedmend_agent.grants.entries import rename_duplicates
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Case, LocalGrant
lazy from fedmend.data import source_cells

_FLOAT32_DIGITS = 6
"""Any decimal number with this many digits survives conversion to float32."""


class CaseView(NamedTuple):
    """One case as a reader sees it. It never includes the label."""

    record: dict[str, str]
    """Text by column name: a table's features, then the site's further columns."""
    images: Sequence[bytes]
    """The PNG of an image, or of each slice of a volume, which is rendered on access."""
    link: str
    """The case's URL in the site's own system, or ""."""


def check_view_config(site_directory: SiteDirectory, spec: StudySpec) -> None:
    """Raise InvalidError if `[review.STUDY]` names a missing column, or the label of `spec`."""
    config = site_directory.load_config().review.get(spec.name)
    if not config or not (columns := config.required_columns):
        return
    key, mapping = f"`review.{spec.name}`", site_directory.get_mapping(spec.name) or SiteMapping()
    label_names = spec.classes if spec.label_task.label_shape else [spec.data.label]
    label_columns = NameIndex(list(map(mapping.get_column, label_names)))
    for column in columns:
        if label_columns.find_index(column) is not None:
            raise InvalidError(
                f"{key} names {column!r}, the label under review, which would bias a reader; "
                "remove it, or pass --show-labels in its place"
            )
    path = site_directory.get_data_path(spec.name)
    is_directory_of_files = path.is_dir() and spec.data.kind != "table"
    if config.table:
        path, columns = site_directory.resolve_path(config.table), [config.id_column, *columns]
    elif is_directory_of_files or spec.data.kind == "arrays" or get_script_path(path):
        raise InvalidError(
            f"{key} names {columns[0]!r}, but {path} has no columns; set its `table` to a sheet "
            "with a row for each id"
        )
    try:
        source_cells.check_columns(path, columns)
    except InvalidError as error:
        raise InvalidError(f"{key}: {error}") from None


class CaseRenderer:
    """Loads the site's data once, and renders the cases of `grant` whose rows are unchanged.

    Raises InvalidError if the data, or a column that `[review.STUDY]` names, cannot be read.
    """

    def __init__(self, site_directory: SiteDirectory, store: Store, grant: LocalGrant) -> None:
        self._grant_name, self._spec = grant.name, grant.study.spec
        self.answer_format = create_answer_format(self._spec.label_task)
        check_view_config(site_directory, self._spec)
        site_config = site_directory.load_config()
        self._config = site_config.review.get(self._spec.name, ViewConfig())
        self._mapping = site_config.mapping.get(self._spec.name, SiteMapping())
        data_path = site_directory.get_data_path(self._spec.name)
        stamp = compute_file_stamp(str(data_path))
        self._dataset = site_directory.load_dataset(self._spec)
        query = select(Case.number, Case.sample, Case.digest).filter_by(grant=grant.name)
        with store.read() as session:
            cases = session.execute(query).all()
        self.row_index_by_case = {
            number: row_index
            for number, sample, digest in cases
            if (row_index := self._dataset.find_row_index(sample, digest)) is not None
        }
        self.altered_numbers = {case.number for case in cases} - self.row_index_by_case.keys()
        self._cells_by_row = self._read_source_cells(data_path)
        if self._cells_by_row and stamp != compute_file_stamp(str(data_path)):
            raise ConflictError(f"{data_path} changed while it was read; try again")
        self._joined_cells_by_sample: dict[str, dict[str, str]] = {}
        if self._config.table and self._config.required_columns:
            self._joined_cells_by_sample = source_cells.read_cells_by_id(
                site_directory.resolve_path(self._config.table),
                self._config.required_columns,
                self._config.id_column,
                {self._dataset.ids[row_index] for row_index in self.row_index_by_case.values()},
            )

    def render_case(self, number: int) -> CaseView:
        """Return case `number`. Raises NotFoundError if its row is gone or has changed."""
        if (row_index := self.row_index_by_case.get(number)) is None:
            raise NotFoundError(f"{self._grant_name} has no case {number} in the current data")
        sample, view = self._dataset.ids[row_index], self._dataset.render_row(row_index)
        own_cells = self._cells_by_row.get(row_index, {})
        cells = self._joined_cells_by_sample.get(sample, {}) if self._config.table else own_cells
        record = self._restore_digits(view, own_cells) if isinstance(view, dict) else {}
        names = rename_duplicates(self._config.columns, list(record))
        for name, column in zip(names, self._config.columns, strict=True):
            record[name] = cells.get(column, "")
        link = self._config.format_link(sample, cells)
        if isinstance(view, bytes):
            return CaseView(record, [view], link)
        return CaseView(record, [] if isinstance(view, dict) else view, link)

    @cached_property
    def _column_by_numeric_feature(self) -> dict[str, str]:
        """The site's column for each numeric feature whose unit is not converted."""
        return {
            name: self._mapping.get_column(name)
            for name in self._spec.data.features
            if name not in self._spec.data.categories and name not in self._mapping.units
        }

    def _read_source_cells(self, data_path: Path) -> dict[int, dict[str, str]]:
        """Return the source's own text of the columns to show, by the cases' row indices."""
        row_numbers = self._dataset.source_rows
        columns = [] if self._config.table else self._config.required_columns
        columns += self._column_by_numeric_feature.values()
        if row_numbers is None or not columns:
            return {}
        row_by_number = {int(row_numbers[row]): row for row in self.row_index_by_case.values()}
        cells_by_number = source_cells.read_cells_by_row(data_path, columns, row_by_number)
        return {row_by_number[number]: cells for number, cells in cells_by_number.items()}

    def _restore_digits(self, record: dict[str, str], cells: Mapping[str, str]) -> dict[str, str]:
        """Return `record` with the source's text for each number that float32 may have rounded."""
        return record | {
            name: cells[column]
            for name, column in self._column_by_numeric_feature.items()
            if cells
            and record[name]
            and _count_digits(cells[column], record[name]) > _FLOAT32_DIGITS
        }


def _count_digits(*texts: str) -> int:
    """Return the most digits, after leading zeros, that one of `texts` has."""
    return max(len("".join(filter(str.isdigit, text)).lstrip("0")) for text in texts)

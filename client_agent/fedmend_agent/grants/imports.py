"""Imports a completed worklist. One invalid row rejects the file, so an import is atomic."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedmend.data.load_context import format_list, quote_text
from fedmend.errors import InvalidError
from fedmend.names import normalize_name
from fedmend.study.spec import StudySpec
from fedmend_agent.grants import label_studio
from fedmend_agent.grants.answer_formats import AnswerFormat, create_answer_format
from fedmend_agent.grants.answers import (
    RecordResult,
    ReviewAnswer,
    record_answers,
    resolve_reader_name,
    validate_reader_name,
)
from fedmend_agent.grants.entries import COLUMNS, INTEGER_PATTERN, ImportRow, normalize_cell
from fedmend_agent.grants.worklists import get_grant, list_grants
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Case, LocalGrant, LocalStudy
lazy from fedmend.data.sheets import read_sheet

MAX_LISTED_PROBLEMS = 20
"""The number of invalid rows that an error message lists."""
_SPREADSHEET_PRECISION = 15
"""The significant digits that a spreadsheet keeps of a number. It replaces the rest with zeros."""
_SCIENTIFIC_PATTERN = re.compile(r"\d[.,]?\d{0,20}[eE]\+\d{2,3}")


def import_answers(
    store: Store,
    path: Path,
    reader: str | None,
    *,
    grant_name: str | None = None,
    decides: bool = False,
    dry_run: bool = False,
) -> RecordResult:
    """Call `record_rows` on the spreadsheet, or the JSON export from Label Studio, at `path`."""
    rows = read_rows(path, list_study_specs(store))
    return record_rows(store, str(path), rows, reader, grant_name, decides=decides, dry_run=dry_run)


def list_study_specs(store: Store) -> list[StudySpec]:
    """Return the studies that have offered the site a grant."""
    with store.read() as session:
        return [study.spec for study in session.scalars(select(LocalStudy))]


def list_sheet_columns(specs: Sequence[StudySpec]) -> list[str]:
    """Return the columns that an import reads from a worklist of one of `specs`."""
    formats = [create_answer_format(spec.label_task) for spec in specs]
    box_columns = (name for answer_format in formats for name in answer_format.box_columns)
    return list(dict.fromkeys([*COLUMNS, *box_columns]))


def read_rows(path: Path, specs: Sequence[StudySpec]) -> list[ImportRow]:
    """Return the rows, answered or not, of the worklist file at `path`, from one of `specs`."""
    if label_studio.is_label_studio_file(path):
        return label_studio.read_annotations(path)
    classes = [name for spec in specs for name in spec.classes]
    records = read_sheet(path, ["answer"], list_sheet_columns(specs), classes)
    return convert_records([(f"row {number}", cells) for number, cells in records], specs)


def convert_records(
    records: Sequence[tuple[str, Mapping[str, str]]], specs: Sequence[StudySpec]
) -> list[ImportRow]:
    """Convert a table's (location, cells by column) `records` to rows, reading any check boxes."""
    box_format = _find_box_format(set(records[0][1]) if records else set(), specs)
    rows = []
    for location, cells in records:
        case, sample, answer, reader, grant_code = (cells.get(name, "") for name in COLUMNS)
        choices, problem = [answer] if answer else [], ""
        try:
            choices += box_format.read_boxes(cells) if box_format else []
        except InvalidError as error:
            problem = str(error)
        rows.append(
            ImportRow(location, case, sample, tuple(choices), reader, grant_code, problem=problem)
        )
    return rows


def record_rows(
    store: Store,
    source: str,
    rows: Sequence[ImportRow],
    reader: str | None,
    grant_name: str | None,
    *,
    decides: bool,
    dry_run: bool,
) -> RecordResult:
    """Record the answers in `rows`, skipping rows that have none.

    Args:
        store: The site's database.
        source: Where `rows` come from, for error messages.
        rows: A filled worklist.
        reader: The reader of rows that name none. None means the login name.
        grant_name: The grant to answer. None means the rows' grant, or else the only open one.
        decides: Record the answers as decisions, which overrule the readers.
        dry_run: Return the result without saving anything.

    Raises:
        InvalidError: There are no answers, or invalid rows, which the message lists.
    """
    rows = [row for row in rows if row.answer or row.problem]
    if not rows:
        raise InvalidError(f"{source} holds no answers; was it saved after they were filled in?")
    with store.read() as session:
        grant = _identify_grant(session, source, rows, grant_name)
        sample_query = select(Case.number, Case.sample).where(Case.grant == grant.name)
        matcher = _CaseMatcher(grant, dict(session.execute(sample_query).all()))
    if reader is None and grant.readers > 1 and not all(row.reader for row in rows):
        # Under one login name, a second reader's file would revise the first reader's answers.
        raise InvalidError(
            f"{grant.name} needs {grant.readers} readers, so say who filled {source}: "
            "pass --reader, or fill its `reader` column"
        )
    default_reader = resolve_reader_name(reader)
    answer_format = create_answer_format(grant.study.spec.label_task)
    answers: dict[tuple[int, str | None], ReviewAnswer] = {}
    problems = []
    for row in rows:
        try:
            row_reader = validate_reader_name(row.reader or default_reader)
            number = matcher.match_case(row)
            if row.problem:
                raise InvalidError(row.problem)
            label = answer_format.parse_choices(row.answer)
            answer = ReviewAnswer(number, row_reader, label, decides or row.decides)
            if (first := answers.setdefault(answer.key, answer)).label != label:
                raise InvalidError(
                    f"case {number} has another answer from {first.reader} further up"
                )
        except InvalidError as error:
            problems.append(f"{source}: {row.location}: {error}")
    if problems:
        lines = problems[:MAX_LISTED_PROBLEMS]
        if omitted_count := len(problems) - len(lines):
            lines.append(f"and {omitted_count:,} more")
        raise InvalidError("\n".join([*lines, "nothing was imported"]))
    return record_answers(store, grant.name, list(answers.values()), dry_run)


def _find_box_format(columns: set[str], specs: Sequence[StudySpec]) -> AnswerFormat | None:
    """Return the format whose check boxes are among `columns`, or None if they have no boxes."""
    formats = [create_answer_format(spec.label_task) for spec in specs]
    if not (formats := [entry for entry in formats if columns.intersection(entry.box_columns)]):
        return None
    closest = min(formats, key=lambda entry: len(columns.symmetric_difference(entry.box_columns)))
    if missing_columns := [repr(name) for name in closest.box_columns if name not in columns]:
        raise InvalidError(
            f"a review answers every label, but the worklist lacks {format_list(missing_columns)}"
        )
    return closest


def _identify_grant(
    session: Session, source: str, rows: Sequence[ImportRow], grant_name: str | None
) -> LocalGrant:
    """Return the grant `grant_name`, or else the one that `rows` name, or else the open one."""
    code = next((row.grant_code for row in rows if row.grant_code), None)
    if grant_name or not code:
        if not grant_name and not all(row.sample for row in rows):
            raise InvalidError(
                f"{source} does not say which grant it answers; name it with --grant"
            )
        return get_grant(session, grant_name)
    grants_by_code = {normalize_name(grant.code): grant for grant in list_grants(session)}
    if normalize_name(code) not in grants_by_code:
        raise InvalidError(
            f"{source} answers {quote_text(code)}, which is not a grant of this site; "
            "if this site lost its directory, run `client_agent recover FILE`"
        )
    return grants_by_code[normalize_name(code)]


class _CaseMatcher:
    """Matches imported rows to cases, allowing for a spreadsheet's reformatting."""

    def __init__(self, grant: LocalGrant, sample_by_case: dict[int, str]) -> None:
        self._grant = grant
        self._sample_by_case = sample_by_case
        self._case_by_sample = {sample: number for number, sample in sample_by_case.items()}
        self._cases_by_normalized_sample = defaultdict(list)
        for number, sample in sample_by_case.items():
            self._cases_by_normalized_sample[normalize_cell(sample)].append(number)

    def match_case(self, row: ImportRow) -> int:
        """Return the number of the case that `row` answers, or raise InvalidError."""
        code = self._grant.code
        if row.grant_code and normalize_name(row.grant_code) != normalize_name(code):
            raise InvalidError(f"belongs to grant {quote_text(row.grant_code)}, not {code!r}")
        if not row.case:
            return self._match_case_by_sample(row)
        match = INTEGER_PATTERN.fullmatch(row.case)
        if not match or (number := int(match[1])) not in self._sample_by_case:
            raise InvalidError(f"{self._grant.name} has no case {quote_text(row.case)}")
        sample = self._sample_by_case[number]
        if row.sample and not _matches_sample_id(row.sample, sample):
            raise InvalidError(
                f"case {number} is {quote_text(sample)}, not {quote_text(row.sample)}; "
                "if a spreadsheet rewrote the ids, delete that column"
            )
        return number

    def _match_case_by_sample(self, row: ImportRow) -> int:
        sample = row.sample
        if not sample:
            raise InvalidError("has an answer, but neither a case number nor an id")
        candidates = self._cases_by_normalized_sample[normalize_cell(sample)]
        exact_match = self._case_by_sample.get(sample)
        # "7" may be "007" without its leading zeros, or a sample "7" that is not on the worklist.
        if exact_match and (len(candidates) == 1 or not sample.isdigit() or sample[0] == "0"):
            return exact_match
        if len(candidates) == 1 and row.grant_code:
            return candidates[0]
        if candidates:
            candidate_ids = [quote_text(self._sample_by_case[number]) for number in candidates]
            raise InvalidError(
                f"{quote_text(sample)} may stand for {format_list(candidate_ids)}; "
                "keep the `case` column, or write ids in full, as text"
            )
        raise InvalidError(f"{quote_text(sample)} is not on the worklist of {self._grant.name}")


def _matches_sample_id(cell: str, sample: str) -> bool:
    """Return whether `cell` is the id `sample`, possibly rounded by a spreadsheet."""
    if cell == sample or normalize_cell(cell) == normalize_cell(sample):
        return True
    if not INTEGER_PATTERN.fullmatch(sample):
        return False
    digits = normalize_cell(sample)
    if _SCIENTIFIC_PATTERN.fullmatch(cell):
        rounded = Decimal(cell.replace(",", "."))
        return abs(rounded - int(digits)) <= Decimal(10) ** int(rounded.as_tuple().exponent)
    return normalize_cell(cell) == digits[:_SPREADSHEET_PRECISION].ljust(len(digits), "0")

"""Records and undoes answers, for the review page, file imports and simulated readers alike.

An answer, the resulting correction and the grant's charged count change in one transaction.
"""

import getpass
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, insert, select
from sqlalchemy.orm import Session

from fedmend.errors import ConflictError, InvalidError, NotFoundError
from fedmend.names import normalize_name
from fedmend.study.ledger import GrantState
from fedmend_agent.grants.transitions import transition_grant
from fedmend_agent.grants.worklists import (
    change_grant_state,
    count_cases_by_status,
    get_grant,
    list_cases,
    list_grants,
)
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Answer, Case, CaseStatus, Correction, LocalGrant
lazy from fedmend.study.label_task import UNKNOWN, LabelTask

CANNOT_TELL = "cannot tell"
MAX_READER_LENGTH = 100
_JOINERS = "\u200c\u200d\u180e"
"""Invisible characters that are part of spelling in Persian, Indic scripts and Mongolian."""
_PASTED_MARKS = "\u00ad\u061c\u200b\u200e\u200f\u2060\ufeff"
"""Invisible hints on direction and line breaks, which copied text often has."""


class ReviewAnswer(NamedTuple):
    """One reader's answer to one case. The field names are columns of the `answers` table."""

    number: int
    """The case's number in the worklist, from 1."""
    reader: str
    label: str | None
    """The result of `LabelTask.format_label`, or None for "cannot tell"."""
    decides: bool = False
    """Whether this is a decision, which overrules all ordinary answers to the case."""

    @property
    def key(self) -> tuple[int, str | None]:
        """What the answer replaces: a case has one answer per reader, and one decision in all."""
        return self.number, None if self.decides else normalize_name(self.reader)


@dataclass(frozen=True)
class RecordResult:
    """What `record_answers` did. The field names are JSON keys of `grants import --json`."""

    grant: LocalGrant
    batch: int | None
    """The batch number of the saved answers, or None if none was new or revised."""
    new: int
    revised: int
    """The number of answers that replace the same reader's earlier answer."""
    repeated: int
    relabelled: int
    """The number of cases whose label changed."""
    disputed: int
    late: bool
    """Whether the grant had closed, so that the answers were saved but not charged."""


def resolve_case(
    answers: Sequence[ReviewAnswer], required_readers: int
) -> tuple[CaseStatus, str | None]:
    """Return a case's status and settled label, given its `answers`, oldest first.

    The last decision wins. Otherwise each reader's latest answer counts, and a label needs
    `required_readers` who chose it and none who chose another class.
    """
    if decisions := [answer for answer in answers if answer.decides]:
        return CaseStatus.SETTLED, decisions[-1].label
    label_by_reader = {normalize_name(answer.reader): answer.label for answer in answers}
    labels = [label for label in label_by_reader.values() if label is not None]
    if len(label_by_reader) < required_readers:
        return CaseStatus.WAITING if label_by_reader else CaseStatus.UNREAD, None
    if not labels:
        return CaseStatus.SETTLED, None
    if len(set(labels)) == 1 and len(labels) >= required_readers:
        return CaseStatus.SETTLED, labels[0]
    return CaseStatus.DISPUTED, None


def record_answers(
    store: Store, grant_name: str, answers: Sequence[ReviewAnswer], dry_run: bool = False
) -> RecordResult:
    """Save `answers` atomically, ignoring any that repeats its reader's current answer.

    With `dry_run`, return the same result but roll the transaction back. Raises InvalidError
    for an unknown case number or class, or an invalid reader name, and ConflictError for a
    decision that contradicts another person's.
    """
    with store.write() as session:
        result = insert_answers(session, get_grant(session, grant_name), answers)
        if dry_run:
            session.expunge(result.grant)
            session.rollback()
        return result


def undo_answers(
    store: Store, reader: str | None, condition: ColumnElement[bool], last_only: bool = False
) -> list[Case]:
    """Mark answers as undone, which restores any that they replaced, and return their cases.

    Args:
        store: The site's database.
        reader: The name to record for the undo. None means the login name.
        condition: A filter on the columns of Answer and Case.
        last_only: Undo only the most recent matching answer.

    Raises:
        NotFoundError: No active answer matches `condition`.
    """
    with store.write() as session:
        query = select(Answer).join(Case).where(condition, Answer.undone_at.is_(None))
        query = query.order_by(Answer.id.desc()).limit(1 if last_only else None)
        if not (stored_answers := session.scalars(query).all()):
            raise NotFoundError(
                "there is no such answer to undo; see `client_agent labels answers`"
            )
        return withdraw_answers(session, stored_answers, resolve_reader_name(reader))


def withdraw_answers(session: Session, stored_answers: Sequence[Answer], reader: str) -> list[Case]:
    """Mark `stored_answers` as undone by `reader`, and return their updated cases."""
    now = datetime.now(UTC)
    readers_by_grant: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for answer in stored_answers:
        answer.undone_by, answer.undone_at = reader, now
        readers_by_grant[answer.grant][answer.number] = reader
    return [
        case
        for grant_name, reader_by_case in sorted(readers_by_grant.items())
        for case in _update_cases(session, get_grant(session, grant_name), reader_by_case)
    ]


def set_required_readers(
    store: Store, grant_name: str | None, required_readers: int, reader: str | None
) -> LocalGrant:
    """Require `required_readers` to agree on each case, including cases already answered.

    Any resulting correction is attributed to `reader`, by default the login name.
    """
    with store.write() as session:
        grant = get_grant(session, grant_name)
        grant.readers = required_readers
        if answered_cases := list_cases(session, grant, Case.status != CaseStatus.UNREAD):
            case_numbers = (case.number for case in answered_cases)
            _update_cases(session, grant, dict.fromkeys(case_numbers, resolve_reader_name(reader)))
        return grant


def answer_unread_cases(
    store: Store, reader: str, get_label: Callable[[str, str], str | None]
) -> int:
    """Answer each unread case of each open grant as `reader`, and return the number of cases.

    The answer is `get_label(sample_id, current_label)`. A grant with no cases is completed.
    """
    with store.read() as session:
        cases_by_grant = {
            grant.name: list_cases(session, grant, Case.status == CaseStatus.UNREAD)
            for grant in list_grants(session)
            if grant.state.is_open
        }
    for grant_name, cases in cases_by_grant.items():
        answers = [
            ReviewAnswer(case.number, reader, get_label(case.sample, case.old)) for case in cases
        ]
        if not record_answers(store, grant_name, answers).grant.size:
            change_grant_state(store, grant_name, GrantState.COMPLETED)
    return sum(map(len, cases_by_grant.values()))


def get_hints(
    task: LabelTask, case: Case, answers: Sequence[ReviewAnswer], show_labels: bool
) -> list[tuple[str, str]]:
    """Return (source, label) pairs to show with `case`: each reader's latest of `answers`.

    Hints bias a reader, so the current and predicted labels are added only with `show_labels`.
    """
    latest_by_reader = {normalize_name(answer.reader): answer for answer in answers}
    hints = [
        (answer.reader, describe_answer(task, answer.label)) for answer in latest_by_reader.values()
    ]
    if show_labels:
        guess = task.describe_label(case.guess) if case.guess else "none"
        hints += [("current label", task.describe_label(case.old)), ("model's guess", guess)]
    return hints


def describe_answer(task: LabelTask, label: str | None) -> str:
    """Return the stored `label` of an answer in words."""
    return CANNOT_TELL if label is None else task.describe_label(label)


def count_changes(grant: LocalGrant, label_pairs: Iterable[Sequence[str | None]]) -> int:
    """Return how many of the stored (old, new) `label_pairs` of `grant` change a label."""
    task = grant.study.spec.label_task
    return sum(
        count
        for (old, new), count in Counter(map(tuple, label_pairs)).items()
        if old and new and task.find_changes(task.parse_label(old), task.parse_label(new)).any()
    )


def validate_reader_name(text: str) -> str:
    """Return `text` in NFC with whitespace collapsed, or raise InvalidError if it is no name."""
    unmarked_text = "".join(character for character in text if character not in _PASTED_MARKS)
    name = " ".join(unicodedata.normalize("NFC", unmarked_text).split())
    if not name.strip(_JOINERS + " ") or len(name) > MAX_READER_LENGTH:
        raise InvalidError(f"a reader needs a name of 1 to {MAX_READER_LENGTH} characters")
    for character in name:
        if not character.isprintable() and character not in _JOINERS:
            raise InvalidError(
                f"a reader needs a name without the character U+{ord(character):04X}"
            )
    return name


def resolve_reader_name(reader: str | None) -> str:
    """Return the validated `reader`, or the login name if it is None."""
    return validate_reader_name(getpass.getuser() if reader is None else reader)


def get_answers_by_case(
    session: Session, grant: LocalGrant, case_numbers: Collection[int]
) -> defaultdict[int, list[ReviewAnswer]]:
    """Return the answers of `grant` that are not undone, by case number, oldest first.

    The result covers the whole range from the least to the greatest of `case_numbers`.
    """
    rows = session.execute(
        select(Answer.number, Answer.reader, Answer.label, Answer.decides)
        .where(Answer.grant == grant.name, Answer.undone_at.is_(None))
        .where(Answer.number.between(min(case_numbers), max(case_numbers)))
        .order_by(Answer.number, Answer.id)
    )
    answers_by_case = defaultdict(list)
    for row in rows:
        answers_by_case[row[0]].append(ReviewAnswer(*row))
    return answers_by_case


def insert_answers(
    session: Session, grant: LocalGrant, answers: Sequence[ReviewAnswer]
) -> RecordResult:
    """Do as `record_answers` in the caller's write transaction."""
    is_late = not grant.state.is_open
    new_answers, revised_count = (
        _filter_new_answers(session, grant, _validate_answers(grant, answers))
        if answers
        else ([], 0)
    )
    if not new_answers:
        return RecordResult(grant, None, 0, 0, len(answers), 0, 0, is_late)
    batch = (session.scalar(select(func.max(Answer.batch))) or 0) + 1
    previous_version = session.scalar(select(func.max(Correction.version))) or 0
    common_columns = {"grant": grant.name, "batch": batch, "at": datetime.now(UTC)}
    rows = [answer._asdict() | common_columns for answer in new_answers]
    session.execute(insert(Answer).execution_options(render_nulls=True), rows)
    cases = _update_cases(session, grant, {answer.number: answer.reader for answer in new_answers})
    relabelled_query = select(Correction.old, Correction.new).where(
        Correction.version > previous_version
    )
    return RecordResult(
        grant,
        batch,
        new=len(new_answers) - revised_count,
        revised=revised_count,
        repeated=len(answers) - len(new_answers),
        relabelled=count_changes(grant, session.execute(relabelled_query)),
        disputed=sum(case.status is CaseStatus.DISPUTED for case in cases),
        late=is_late,
    )


def _is_stored_label(task: LabelTask, text: str) -> bool:
    """Return whether `text` is exactly what `task.format_label` returns for some label."""
    try:
        label = task.parse_label(text)
        is_in_range = ((label >= UNKNOWN) & (label < task.class_count)).all()
        return bool(is_in_range) and task.format_label(label) == text
    except ValueError, TypeError, AttributeError:
        return False


def _validate_answers(grant: LocalGrant, answers: Iterable[ReviewAnswer]) -> list[ReviewAnswer]:
    task, validated = grant.study.spec.label_task, []
    for number, reader, label, decides in answers:
        if not 1 <= number <= grant.size:
            raise InvalidError(f"{grant.name} has cases 1 to {grant.size}, not {number}")
        if label is not None and not _is_stored_label(task, label):
            raise InvalidError(f"{label!r} is not a class of {grant.study.spec.name}")
        validated.append(ReviewAnswer(number, validate_reader_name(reader), label, decides))
    return validated


def _filter_new_answers(
    session: Session, grant: LocalGrant, answers: Sequence[ReviewAnswer]
) -> tuple[list[ReviewAnswer], int]:
    """Return the `answers` that differ from the stored ones, and how many are revisions."""
    stored_by_case = get_answers_by_case(session, grant, [answer.number for answer in answers])
    stored = {
        answer.key: answer for case_answers in stored_by_case.values() for answer in case_answers
    }
    new_answers = {
        key: answer
        for key, answer in {answer.key: answer for answer in answers}.items()
        if key not in stored or stored[key].label != answer.label
    }
    revised_keys = [key for key in new_answers if key in stored]
    for key in revised_keys:
        number, reader, label, _ = stored[key]
        if normalize_name(reader) != normalize_name(new_answers[key].reader):
            description = describe_answer(grant.study.spec.label_task, label)
            raise ConflictError(
                f"{reader} has already decided case {number} as {description!r}, so nothing was "
                "saved; remove that row, or run `client_agent labels undo ID` first"
            )
    return list(new_answers.values()), len(revised_keys)


def _update_cases(
    session: Session, grant: LocalGrant, reader_by_case: dict[int, str]
) -> list[Case]:
    """Recompute cases from their answers, append corrections, and charge an open `grant`.

    `reader_by_case` maps the number of each case to update to the reader who caused the update.
    """
    now = datetime.now(UTC)
    answers_by_case = get_answers_by_case(session, grant, reader_by_case)
    in_range = Case.number.between(min(reader_by_case), max(reader_by_case))
    cases = [case for case in list_cases(session, grant, in_range) if case.number in reader_by_case]
    common_columns = {"question": grant.study.question, "grant": grant.name, "at": now}
    corrections = []
    for case in cases:
        status, label = resolve_case(answers_by_case[case.number], grant.readers)
        if label != case.verdict:
            corrections.append(
                common_columns
                | {
                    "sample": case.sample,
                    "digest": case.digest,
                    "old": case.verdict or case.old,
                    "new": label,
                    "reader": reader_by_case[case.number],
                }
            )
        case.status, case.verdict = status, label
        case.settled_at = (case.settled_at or now) if status is CaseStatus.SETTLED else None
    if corrections:
        session.execute(insert(Correction).execution_options(render_nulls=True), corrections)
    if grant.state.is_open:
        counts = count_cases_by_status(session, grant)
        grant.charged = counts.pop(CaseStatus.SETTLED) + grant.lost_count
        target = GrantState.ACCEPTED if any(counts.values()) else GrantState.COMPLETED
        transition_grant(grant, target, reviewed_count=grant.charged)
    return cases

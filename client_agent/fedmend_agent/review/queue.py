"""Assigns a grant's cases to the readers on the review page.

The case on a reader's screen is leased in the database, so that no other reader is given it, and so
that the reader returns to it after a reload or a restart.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import Session

from fedmend.errors import ConflictError, NotFoundError
from fedmend.names import normalize_name
from fedmend_agent.grants import answers
from fedmend_agent.store.tables import Answer, Case, CaseLease, CaseStatus, LocalGrant

LEASE_DURATION = timedelta(minutes=5)


@dataclass(frozen=True)
class CaseQueue:
    """The cases of `grant` that `reader` can read or, with `deciding`, decide.

    It lives for the transaction of `session`, and omits the cases `altered_numbers`.
    """

    session: Session
    grant: LocalGrant
    reader: str
    deciding: bool
    altered_numbers: Collection[int]

    def count_pending_cases(self) -> int:
        """Return the number of cases that await the reader, available or not."""
        return self.session.execute(select(func.count()).where(self._is_pending)).scalar_one()

    def count_by_availability(self) -> dict[str, int]:
        """Return how many pending cases are `available`, `leased` to others and `altered`."""
        pending = set(self.session.scalars(select(Case.number).where(self._is_pending)))
        unaltered = pending.difference(self.altered_numbers)
        available = unaltered.difference(self._find_numbers_leased_to_others())
        return {
            "available": len(available),
            "leased": len(unaltered - available),
            "altered": len(pending - unaltered),
        }

    def lease_next_case(self, start_number: int, count: int) -> list[int]:
        """Return the first `count` available cases from `start_number` on, and lease the first.

        The search wraps around to case 1.
        """
        excluded = {*self.altered_numbers, *self._find_numbers_leased_to_others()}
        numbers: list[int] = []
        for in_range in (Case.number >= start_number, Case.number < start_number):
            query = select(Case.number).where(self._is_pending, in_range).order_by(Case.number)
            candidates = self.session.scalars(query.limit(count + len(excluded)))
            numbers += [number for number in candidates if number not in excluded]
        if numbers:
            expires_at = datetime.now(UTC) + LEASE_DURATION
            key = {"grant": self.grant.name, "reader": self._reader_key}
            self.session.merge(
                CaseLease(**key, deciding=self.deciding, number=numbers[0], expires_at=expires_at)
            )
        elif lease := self.get_lease():
            self.session.delete(lease)
        return numbers[:count]

    def get_lease(self) -> CaseLease | None:
        """Return the reader's last lease, which may have expired."""
        return self.session.get(CaseLease, (self.grant.name, self._reader_key))

    def record_answer(self, number: int, label: str | None) -> None:
        """Save the answer `label` to case `number`. Repeating the last request changes nothing.

        Raises ConflictError if the case has been answered since it was displayed.
        """
        answer = answers.ReviewAnswer(number, self.reader, label, self.deciding)
        case = self.session.get(Case, (self.grant.name, number))
        is_pending = exists().where(self._is_pending, Case.number == number)
        if case and not self.session.scalar(select(is_pending)):
            stored = answers.get_answers_by_case(self.session, self.grant, [number])[number]
            if not stored:
                raise ConflictError(f"Case {number} no longer needs a decision.")
            own = [entry for entry in stored if normalize_name(entry.reader) == self._reader_key]
            if own and own[-1]._replace(reader=self.reader) == answer:
                return
            verb = "decided" if stored[-1].decides else "answered"
            raise ConflictError(f"Case {number} was already {verb} by {stored[-1].reader}.")
        answers.insert_answers(self.session, self.grant, [answer])

    def get_last_answer(self) -> Answer:
        """Return the reader's latest reading or decision, or raise NotFoundError."""
        query = select(Answer).where(self._is_own_answer).order_by(Answer.id.desc()).limit(1)
        if not (answer := self.session.scalar(query)):
            raise NotFoundError("there is no answer of yours left to undo")
        return answer

    @property
    def _reader_key(self) -> str:
        return normalize_name(self.reader)

    @property
    def _is_own_answer(self) -> ColumnElement[bool]:
        is_active = (Answer.grant == self.grant.name) & Answer.undone_at.is_(None)
        return is_active & (func.normalize_name(Answer.reader) == self._reader_key)

    @property
    def _is_pending(self) -> ColumnElement[bool]:
        in_grant = Case.grant == self.grant.name
        if self.deciding:
            return in_grant & (Case.status == CaseStatus.DISPUTED)
        has_own_answer = exists().where(self._is_own_answer, Answer.number == Case.number)
        is_waiting = (Case.status == CaseStatus.WAITING) & ~has_own_answer
        return in_grant & ((Case.status == CaseStatus.UNREAD) | is_waiting)

    def _find_numbers_leased_to_others(self) -> list[int]:
        """Return the cases that as many other readers have on screen as they still need."""
        query = select(CaseLease.number).where(
            CaseLease.grant == self.grant.name,
            CaseLease.reader != self._reader_key,
            CaseLease.deciding == self.deciding,
            CaseLease.expires_at > datetime.now(UTC),
        )
        lease_counts = Counter(self.session.scalars(query))
        return [
            number
            for number, lease_count in lease_counts.items()
            if lease_count >= self._count_missing_answers(number)
        ]

    def _count_missing_answers(self, number: int) -> int:
        if self.deciding:
            return 1
        stored = answers.get_answers_by_case(self.session, self.grant, [number])[number]
        return self.grant.readers - len({answer.key for answer in stored})

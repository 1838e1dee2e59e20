"""Grants and the budget they draw on.

No balance is stored: it is summed from the grants, so free + reserved + spent equals the budget
by construction. A site has at most one grant per stage, so (stage, site) identifies a grant.
The field names of `Grant` and `Tally` are a stored format.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Self

from fedmend.errors import ConflictError, InvalidError
from fedmend.study.tasks import MAX_COUNT


class GrantState(StrEnum):
    """The life cycle of a grant, at the coordinator and at the site."""

    PROPOSED = "proposed"
    """Awaits an operator's approval. Its reviews are reserved, but the site has not been told."""
    OFFERED = "offered"
    ACCEPTED = "accepted"
    DECLINED = "declined"
    COMPLETED = "completed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"

    @property
    def is_open(self) -> bool:
        """Whether the grant still reserves reviews."""
        return self in (GrantState.PROPOSED, GrantState.OFFERED, GrantState.ACCEPTED)

    def can_transition_to(self, target: GrantState) -> bool:
        """Return whether a grant in this state may change to a different state, `target`."""
        if self is GrantState.PROPOSED:
            return target is GrantState.OFFERED
        return self.is_open and target not in (self, GrantState.PROPOSED, GrantState.OFFERED)


def check_transition(
    subject: str, current: GrantState, target: GrantState, *, reviewed_count: int
) -> None:
    """Raise ConflictError, naming `subject`, unless `target` is or may follow `current`.

    A grant whose `reviewed_count` is positive cannot be declined, as its reviews must be charged.
    """
    if target is current:
        return
    if not current.can_transition_to(target):
        raise ConflictError(f"{subject} is {current}, so it cannot become {target}")
    if target is GrantState.DECLINED and reviewed_count:
        raise ConflictError(f"{subject} has been started; complete it instead of declining it")


@dataclass(frozen=True)
class LabelTally:
    """The part of a `Tally` that covers the `reviewed` rows whose class index was `label`."""

    label: int
    reviewed: int
    changed: int
    random_reviewed: int = 0
    random_changed: int = 0


@dataclass(frozen=True)
class Tally:
    """The number of labels that a grant's reviews changed, as the site reports it.

    It is sent once, because the difference between two tallies would expose individual rows. The
    `random_` counts cover the random slice only; both are zero if the output filter withheld them.
    """

    changed: int
    random_reviewed: int = 0
    random_changed: int = 0
    by_label: tuple[LabelTally, ...] = ()
    """The labels that the output filter did not withhold, in ascending order."""
    noisy_counts: tuple[float, ...] = ()
    """With privacy noise: the flattened table of `private_tally.count_first_reviews`."""
    label_changes: tuple[int, ...] = ()
    """In a multi-label study without noise, the changes to each label. The other fields count
    rows, each of which has changed if any of its labels has."""


def _is_consistent(tally: Tally | LabelTally, reviewed_count: int, random_slice: int) -> bool:
    return (
        0 <= tally.random_changed <= tally.random_reviewed <= random_slice
        and 0 <= tally.changed - tally.random_changed <= reviewed_count - tally.random_reviewed
    )


@dataclass(frozen=True)
class Grant:
    """An allocation of `reviews` reviews to one site in one stage."""

    stage: int
    site: str
    reviews: int
    random_slice: int
    """How many of the reviews are drawn at random. The rest go by the site's own ranking."""
    reason: str
    state: GrantState = GrantState.OFFERED
    reviewed: int = 0
    """The reviews completed so far, which is what the budget is charged."""
    tally: Tally | None = None
    deadline: datetime | None = None
    label_quotas: tuple[int, ...] = ()
    """By class index, how many of the ranked reviews go to rows with that label. If empty, the site
    ranks all labels together."""
    holdout_reviews: int = 0
    """How many of the reviews go to random held-out rows. They come first in the worklist, before
    the random slice, and the tally does not count them."""

    @property
    def key(self) -> tuple[int, str]:
        return self.stage, self.site

    @property
    def training_reviews(self) -> int:
        """The reviews that go to training rows: the random slice and the ranked ones."""
        return self.reviews - self.holdout_reviews

    @property
    def reserved(self) -> int:
        """The reviews that the grant holds and has not yet used."""
        return self.reviews - self.reviewed if self.state.is_open else 0

    def transition_to(self, state: GrantState) -> Self:
        """Return the grant in `state`, subject to `check_transition`. Idempotent."""
        check_transition(str(self), self.state, state, reviewed_count=self.reviewed)
        return self if state is self.state else replace(self, state=state)

    def with_progress(self, reviewed: int) -> Self:
        """Return the grant charged for a total of `reviewed` reviews. A lower total is ignored."""
        if not 0 <= reviewed <= self.reviews:
            raise InvalidError(f"{self} covers {self.reviews} reviews, not {reviewed}")
        if reviewed <= self.reviewed:
            return self
        return replace(self.transition_to(GrantState.ACCEPTED), reviewed=reviewed)

    def with_tally(self, tally: Tally) -> Self:
        """Return the closed grant with `tally` attached. A second tally is ignored."""
        if self.state.is_open:
            raise ConflictError(f"{self} is still open, so it has no tally yet")
        labels = [part.label for part in tally.by_label]
        other_changed = tally.changed - sum(part.changed for part in tally.by_label)
        reviewed = min(self.reviewed, self.training_reviews)
        if not (
            _is_consistent(tally, reviewed, self.random_slice)
            and all(
                _is_consistent(part, part.reviewed, self.random_slice) for part in tally.by_label
            )
            and len(tally.noisy_counts) in (0, 4 * max(len(self.label_quotas), 1))
            and all(abs(count) < MAX_COUNT for count in tally.noisy_counts)
            and all(0 <= count <= tally.changed for count in tally.label_changes)
            and labels == [label for label in range(len(self.label_quotas)) if label in labels]
            and 0 <= other_changed <= reviewed - sum(part.reviewed for part in tally.by_label)
        ):
            raise InvalidError(f"{tally} does not fit the {reviewed} reviews of {self}")
        return self if self.tally else replace(self, tally=tally)

    def __str__(self) -> str:
        return f"the stage {self.stage} grant to {self.site}"


def remove_holdout_reviews(grants: Iterable[Grant]) -> tuple[Grant, ...]:
    """Return `grants` as a selector sees them: with only their reviews of training rows."""
    return tuple(
        replace(
            grant,
            reviews=grant.training_reviews,
            reviewed=max(grant.reviewed - grant.holdout_reviews, _count_tallied_rows(grant.tally)),
            holdout_reviews=0,
        )
        if grant.holdout_reviews
        else grant
        for grant in grants
        if grant.training_reviews or not grant.holdout_reviews
    )


def _count_tallied_rows(tally: Tally | None) -> int:
    """Return the fewest rows that `tally` can cover. Reviewers may have skipped held-out rows."""
    if tally is None:
        return 0
    return max(
        tally.random_reviewed + tally.changed - tally.random_changed,
        tally.changed + sum(part.reviewed - part.changed for part in tally.by_label),
    )


@dataclass(frozen=True)
class Ledger:
    """A study's total `budget` of reviews and all its grants."""

    budget: int
    grants: tuple[Grant, ...] = ()

    @cached_property
    def spent(self) -> int:
        return sum(grant.reviewed for grant in self.grants)

    @cached_property
    def reserved(self) -> int:
        return sum(grant.reserved for grant in self.grants)

    @property
    def free(self) -> int:
        return self.budget - self.spent - self.reserved

    @cached_property
    def offers_by_site(self) -> dict[str, list[Grant]]:
        """The grants that each site can see, which excludes proposals."""
        by_site: dict[str, list[Grant]] = {}
        for grant in self.grants:
            if grant.state is not GrantState.PROPOSED:
                by_site.setdefault(grant.site, []).append(grant)
        return by_site

    def count_allocated_reviews(self) -> Counter[str]:
        """Return the number of reviews spent or reserved, by site."""
        totals: Counter[str] = Counter()
        for grant in self.grants:
            totals[grant.site] += grant.reviewed + grant.reserved
        return totals

    def find_grant(self, stage: int, site: str) -> Grant | None:
        """Return the grant to `site` in `stage`, or None."""
        return next((grant for grant in self.grants if grant.key == (stage, site)), None)

    def get_changed_grants(self, other: Self) -> list[Grant]:
        """Return the grants that are missing from `other` or differ there."""
        other_grants = {grant.key: grant for grant in other.grants}
        return [
            grant
            for grant in self.grants
            if (previous := other_grants.get(grant.key)) is not grant and previous != grant
        ]

    def replace_grants(self, changed: Iterable[Grant]) -> Self:
        """Return the ledger with each grant of `changed` replacing the one with the same key."""
        by_key = {grant.key: grant for grant in changed}
        return replace(self, grants=tuple(by_key.get(grant.key, grant) for grant in self.grants))

    def add_grants(self, offers: Iterable[Grant]) -> Self:
        """Return the ledger with `offers` added; raise ConflictError on overdraft or duplicate."""
        ledger = replace(self, grants=(*self.grants, *offers))
        if ledger.free < 0:
            raise ConflictError(f"the grants need {-ledger.free} more reviews than are free")
        if len({grant.key for grant in ledger.grants}) < len(ledger.grants):
            raise ConflictError("a site can have only one grant in a stage")
        return ledger

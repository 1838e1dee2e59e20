"""The tables for label review. Labels are stored as class names, so that studies can share them."""

import tomllib
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar

from sqlalchemy import JSON, Enum, ForeignKey, ForeignKeyConstraint, Index, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from fedmend.sql import UtcDateTime
from fedmend.study.ledger import GrantState
lazy from fedmend.study.spec import StudySpec


class CaseStatus(StrEnum):
    """The status of a case, which `answers.resolve_case` derives from its answers."""

    UNREAD = "unread"
    WAITING = "waiting"
    """It has answers from fewer readers than the grant requires."""
    DISPUTED = "disputed"
    SETTLED = "settled"


class AgentTable(DeclarativeBase):
    """The base class of all tables in agent.db."""

    type_annotation_map: ClassVar[dict[Any, Any]] = {
        datetime: UtcDateTime,
        GrantState: Enum(GrantState, length=16),
        CaseStatus: Enum(CaseStatus, name="status", length=16),
    }


class LocalStudy(AgentTable):
    """A study that has offered the site a grant. `id` is the study's uid."""

    __tablename__ = "studies"

    id: Mapped[str] = mapped_column(primary_key=True)
    toml: Mapped[str]
    question: Mapped[str]
    """Equal for studies that share corrections; see `overlay.get_question_key`."""

    @property
    def name(self) -> str:
        """The study's name, read without `spec`, whose imports would slow `client_agent grants`."""
        return str(tomllib.loads(self.toml)["name"])

    @cached_property
    def spec(self) -> StudySpec:
        return StudySpec.from_definition(self.toml, f"study {self.id}")


class LocalGrant(AgentTable):
    """The site's record of a grant. `grants.transitions` makes every change of `state`."""

    __tablename__ = "grants"
    __table_args__ = (UniqueConstraint("study_id", "stage"),)

    name: Mapped[str] = mapped_column(primary_key=True)
    code: Mapped[str] = mapped_column(unique=True)
    """Identifies the grant in exported files. Unlike `name`, it differs between sites."""
    study_id: Mapped[str] = mapped_column(ForeignKey("studies.id"))
    stage: Mapped[int]
    reviews: Mapped[int]
    random_slice: Mapped[int]
    reason: Mapped[str]
    offered_at: Mapped[datetime]
    deadline: Mapped[datetime | None]
    size: Mapped[int]
    """The number of cases, which is less than `reviews` if too few rows were eligible."""
    holdout_size: Mapped[int] = mapped_column(server_default="0")
    """The number of cases that are held-out rows. They come first, and are not tallied."""
    lost_count: Mapped[int] = mapped_column(server_default="0")
    """In a recovered grant, the reviews that were done and charged but have no stored case."""
    readers: Mapped[int] = mapped_column(default=1)
    """The number of readers who must agree on a case."""
    state: Mapped[GrantState] = mapped_column(default=GrantState.OFFERED)
    charged: Mapped[int] = mapped_column(default=0)
    """The reviews counted against the budget. Answers to a closed grant do not change it."""
    tallied: Mapped[bool] = mapped_column(default=False)
    """Whether the tally has been computed. `tally` is still None if it was withheld."""
    tally: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))

    study: Mapped[LocalStudy] = relationship(lazy="joined")


class Case(AgentTable):
    """One sample on a grant's worklist. The order is held-out rows, random slice, ranked rows."""

    __tablename__ = "cases"
    __table_args__ = (Index("cases_by_status", "grant", "status"),)

    grant: Mapped[str] = mapped_column(ForeignKey("grants.name"), primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    sample: Mapped[str]
    """The sample's id."""
    digest: Mapped[str]
    """The digest of the sample's features."""
    old: Mapped[str]
    """The label when the worklist was created."""
    guess: Mapped[str | None]
    """The class that the model predicted."""
    status: Mapped[CaseStatus] = mapped_column(default=CaseStatus.UNREAD)
    verdict: Mapped[str | None]
    """The label that the readers agreed on. None in a settled case means "cannot tell"."""
    settled_at: Mapped[datetime | None]
    is_tallied: Mapped[bool] = mapped_column(server_default="1")
    """In a private study, False for every case of a patient but the first."""


class Answer(AgentTable):
    """A stored `ReviewAnswer`. An undo marks the row and does not delete it."""

    __tablename__ = "answers"
    __table_args__ = (
        ForeignKeyConstraint(["grant", "number"], ["cases.grant", "cases.number"]),
        Index("answers_by_case", "grant", "number"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    batch: Mapped[int] = mapped_column(index=True)
    """Shared by the answers of one import, so that they can be undone together."""
    grant: Mapped[str]
    number: Mapped[int]
    reader: Mapped[str]
    label: Mapped[str | None]
    decides: Mapped[bool]
    at: Mapped[datetime]
    undone_by: Mapped[str | None]
    undone_at: Mapped[datetime | None]


class CaseLease(AgentTable):
    """The case that a reader last had on the review page. Others avoid it until `expires_at`."""

    __tablename__ = "case_leases"

    grant: Mapped[str] = mapped_column(primary_key=True)
    reader: Mapped[str] = mapped_column(primary_key=True)
    """The normalized name."""
    deciding: Mapped[bool]
    number: Mapped[int]
    expires_at: Mapped[datetime]


class Correction(AgentTable):
    """An entry of the overlay. The table is append-only, so any version can be read again."""

    __tablename__ = "corrections"

    version: Mapped[int] = mapped_column(primary_key=True)
    question: Mapped[str]
    grant: Mapped[str] = mapped_column(ForeignKey("grants.name"))
    sample: Mapped[str]
    digest: Mapped[str]
    old: Mapped[str]
    new: Mapped[str | None]
    """None withdraws this grant's earlier correction of the sample."""
    reader: Mapped[str]
    at: Mapped[datetime]


class Preference(AgentTable):
    """An integer setting that a command stores, such as "capacity"."""

    __tablename__ = "preferences"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[int]

"""The tables of the privacy ledger. Amounts are in μ², as in `fedmend.privacy.ledger`."""

from datetime import datetime

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from fedmend_agent.store.tables import AgentTable


class PrivacyAccount(AgentTable):
    """The budget of one approval. Studies with different uids may share it."""

    __tablename__ = "privacy_accounts"

    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    definition: Mapped[str]
    """The study file that joined it last, as TOML."""
    secret: Mapped[bytes]
    """The key from which all of its noise derives. It is never sent."""
    opened_at: Mapped[datetime]
    is_superseded: Mapped[bool] = mapped_column(default=False)
    """Whether the site has allowed the next study of this name a new budget."""
    is_closed: Mapped[bool] = mapped_column(default=False)
    """Whether it only records recovered spending, so that no study may draw on it."""
    training: Mapped[float] = mapped_column(default=0.0)
    holdout: Mapped[float] = mapped_column(default=0.0)
    tally: Mapped[float] = mapped_column(default=0.0)
    split_digest: Mapped[bytes] = mapped_column(default=b"")
    """A hash of the rows and of which are held out, as of the last charge."""
    pin_count: Mapped[int] = mapped_column(default=0)
    """The number of times that a stage has fixed its labels."""
    extra_limit: Mapped[float] = mapped_column(default=0.0)
    """What the site has approved beyond the study file's budget, to rerun the last stage."""
    withholds_tallies: Mapped[bool] = mapped_column(default=False)
    """Whether the record of which patients were tallied is lost, so that no tally may follow."""


class AccountLink(AgentTable):
    """The account that the study with the uid `study` draws on."""

    __tablename__ = "privacy_links"

    study: Mapped[str] = mapped_column(primary_key=True)
    account: Mapped[int] = mapped_column(ForeignKey("privacy_accounts.id"))


class ReplyCharge(AgentTable):
    """A reply that has been paid for, and so may be sent again at no cost."""

    __tablename__ = "privacy_charges"
    __table_args__ = ({"sqlite_with_rowid": False},)

    account: Mapped[int] = mapped_column(ForeignKey("privacy_accounts.id"), primary_key=True)
    request_digest: Mapped[bytes] = mapped_column(primary_key=True)
    reply_digest: Mapped[bytes] = mapped_column(primary_key=True)
    noise_scale: Mapped[float]


class ListedPatient(AgentTable):
    """A patient who has had a case on a worklist, and so counts in no later tally."""

    __tablename__ = "privacy_patients"
    __table_args__ = ({"sqlite_with_rowid": False},)

    account: Mapped[int] = mapped_column(ForeignKey("privacy_accounts.id"), primary_key=True)
    patient: Mapped[str] = mapped_column(primary_key=True)

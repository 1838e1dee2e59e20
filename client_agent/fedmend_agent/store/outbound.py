"""The tables that task execution and grant reports use. `study` is a study's uid, unless noted."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from fedmend_agent.store.tables import AgentTable


class Participation(AgentTable):
    """A study that the site has agreed to serve."""

    __tablename__ = "participations"

    study: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    definition: Mapped[str]
    """The study file, as TOML."""
    joined_at: Mapped[datetime]
    has_ended: Mapped[bool] = mapped_column(server_default="0")
    """As of the coordinator's latest notice."""
    rerun_count: Mapped[int] = mapped_column(server_default="0")
    """The reruns of the last stage that the site has joined."""


class LabelVersionPin(AgentTable):
    """The overlay version that every task of a stage uses."""

    __tablename__ = "pins"

    study: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[int] = mapped_column(primary_key=True)
    seed: Mapped[int]
    """The seed of the stage's first task. A different seed means that the stage has restarted."""
    version: Mapped[int]
    number: Mapped[int] = mapped_column(server_default="0")
    """In a private study, its ordinal among the pins of the privacy account."""


class MemorySnapshot(AgentTable):
    """`SiteData.memory` after the task `serial`."""

    __tablename__ = "snapshots"

    study: Mapped[str] = mapped_column(primary_key=True)
    serial: Mapped[int] = mapped_column(primary_key=True)
    arrays: Mapped[bytes]


class WeightExposure(AgentTable):
    """A fingerprint of weights at which the site replied, and a digest of the data it used."""

    __tablename__ = "exposures"
    __table_args__ = ({"sqlite_with_rowid": False},)

    weights: Mapped[bytes] = mapped_column(primary_key=True)
    rows: Mapped[bytes]


class AnsweredProbe(AgentTable):
    """A probe that counts towards a stage's `policy.max_probes`."""

    __tablename__ = "probes"

    study: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[int] = mapped_column(primary_key=True)
    digest: Mapped[bytes] = mapped_column(primary_key=True)


class StoredOffer(AgentTable):
    """A serialized SiteGrant with its receipt, to resubmit if a restore removes the grant."""

    __tablename__ = "offers"

    study: Mapped[str] = mapped_column(primary_key=True)
    stage: Mapped[int] = mapped_column(primary_key=True)
    message: Mapped[bytes]


class AggregationState(AgentTable):
    """The site's state in a study's secure aggregation, committed with each outbound record."""

    __tablename__ = "aggregation_states"

    study: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str]
    origin: Mapped[bytes]
    state: Mapped[str]


class SentMessage(AgentTable):
    """One message to the coordinator. The row is committed before the message is sent."""

    __tablename__ = "sent"

    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime]
    study: Mapped[str]
    """The study's name."""
    kind: Mapped[str]
    detail: Mapped[str]
    size: Mapped[int]
    digest: Mapped[bytes]

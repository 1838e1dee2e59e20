"""The tables from which a site tells an ordinary edit of its source data from a harmful one."""

from sqlalchemy.orm import Mapped, mapped_column

from fedmend_agent.store.tables import AgentTable


class SourceSize(AgentTable):
    """The most rows that the study `name` has had since the site last accepted a change."""

    __tablename__ = "source_sizes"

    name: Mapped[str] = mapped_column(primary_key=True)
    row_count: Mapped[int]


class AcceptedMismatch(AgentTable):
    """A correction that the site has agreed to go on without, for as long as it does not match."""

    __tablename__ = "accepted_mismatches"

    version: Mapped[int] = mapped_column(primary_key=True)


class CaseFeatures(AgentTable):
    """The float32 features of a table's row that was on a worklist, by the row's digest."""

    __tablename__ = "case_features"

    digest: Mapped[str] = mapped_column(primary_key=True)
    features: Mapped[bytes]

"""The table of the agent's runs, by which a copy or a backup of the directory is recognized."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from fedmend_agent.store.tables import AgentTable


class StoredRun(AgentTable):
    """A process that has served studies from this directory, or whose work it has recovered."""

    __tablename__ = "runs"

    number: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[str]
    recorded_at: Mapped[datetime]
    copy_id: Mapped[bytes]
    """The result of `runs.read_copy_id` at `recorded_at`."""
    end_position: Mapped[int | None]
    """The last entry of the outbound log that the run wrote. None for the latest run."""
    is_restore: Mapped[bool]
    """Whether the directory was copied, restored or recovered since the previous row."""

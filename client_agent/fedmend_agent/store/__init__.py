"""The site's own SQLite database: grants, answers, corrections, and what the agent has sent."""

from fedmend_agent.store.database import Store

__all__ = ["Store"]

"""Hooks for a program that embeds an agent, such as the demo, a benchmark or a test."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from fedmend.engine import task_execution
from fedmend.learning.base import Learner
from fedmend.study.ledger import Grant
from fedmend.study.tasks import Replies


@dataclass(frozen=True)
class Extensions:
    """Additions to and overrides of the agent's behaviour. The functions run on worker threads."""

    learners: Mapping[str, type[Learner]] = field(default_factory=dict)
    """Extra learners by name. Installed plug-ins are found without being listed here."""
    execute_task: Callable[..., Iterator[Replies]] = task_execution.execute_task
    """Computes the reply to a task. Only a private study passes the fifth argument, `noise`."""
    transform_grant_report: Callable[[Grant], Grant] = lambda grant: grant
    """Maps the site's state of a grant to what is reported to the coordinator."""

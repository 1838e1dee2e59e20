"""The stored state of a study, as one immutable value.

The rules in `lifecycle`, `membership` and `grants` are pure functions from a `Study` to a
`StudyChange`. A rule that has nothing to do returns the same object, so repeating it is harmless.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from functools import cached_property

from fedmend.engine.state import State
from fedmend.errors import ConflictError, NotFoundError
from fedmend.selection.base import Selection
from fedmend.study.estimates import ErrorEstimate
from fedmend.study.ledger import Ledger
from fedmend.study.metrics import Metrics
from fedmend.study.spec import StudySpec
from fedmend.study.tasks import Phase
from fedmend_server.domain.events import Event


class StudyStatus(StrEnum):
    """The lifecycle state of a study. It is derived from the study's fields, not stored."""

    JOINING = "joining"
    RUNNING = "running"
    PAUSED = "paused"
    COMPLETED = "completed"
    CANCELLED = "cancelled"


class MembershipState(StrEnum):
    """The state of one site in one study. The database and the protos call it `standing`."""

    INVITED = "invited"
    JOINED = "joined"
    DECLINED = "declined"
    """The site refused the study, but may still join."""
    WITHDRAWN = "withdrawn"
    """The site left permanently."""
    REMOVED = "removed"
    """An operator removed or revoked the site, and may add it again."""

    @property
    def has_left(self) -> bool:
        return self in (MembershipState.WITHDRAWN, MembershipState.REMOVED)


@dataclass(frozen=True)
class Hold:
    """A site's request that the study wait for it, for `reason`, made at `since`."""

    reason: str
    since: datetime


@dataclass(frozen=True)
class StageResult:
    """The assessment of one stage's model. The fields are columns of the `results` table."""

    stage: int
    at: datetime
    spent: int
    """The number of reviews in earlier stages, whose labels this stage's model was trained on."""
    metrics: Metrics | None
    selection: Selection | None
    """The selector's output, before any override. None after the final training."""
    situation_file: str | None
    """The array file that holds the selector's input, for replay."""
    errors: ErrorEstimate | None = None
    """The wrong labels that the model was trained on, if the selector estimates them."""
    row_counts: dict[str, int] | None = None
    """The training rows of each site, by which `errors` becomes a rate. None without `errors`."""


@dataclass(frozen=True, eq=False)
class Study:
    """A study's definition, engine state, ledger, members and results."""

    id: str
    spec: StudySpec
    seed: int = field(repr=False)
    receipt_key: str = field(repr=False)
    """The HMAC key of grant receipts."""
    created_at: datetime
    ledger: Ledger
    request_id: str = ""
    """The idempotency key of the request that created the study."""
    needs_approval: bool = False
    test_file: str | None = None
    started_at: datetime | None = None
    paused_at: datetime | None = None
    cancelled_at: datetime | None = None
    state: State = field(default_factory=State)
    """The engine state, without its array groups."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The file name of each of the engine's array groups."""
    members: Mapping[str, MembershipState] = field(default_factory=dict)
    results: tuple[StageResult, ...] = ()
    privacy_spent: Mapping[str, float] = field(default_factory=dict)
    """By site, the fraction of the study's μ² that it has reported as spent."""
    holds: Mapping[str, Hold] = field(default_factory=dict)
    """By site. Only joined sites have one."""
    unreconciled_sites: frozenset[str] = frozenset()
    """The sites that have not reported their grants since a restore."""
    overdraft: int = 0
    """The reviews in `ledger.budget` that no operator set, but that recovered grants require."""
    rerun_count: int = 0
    """How many times the last stage has been restarted with a new privacy budget."""
    archived_name: str = ""
    """The name of a cancelled study after a new study has taken `spec.name`."""

    @property
    def name(self) -> str:
        return self.archived_name or self.spec.name

    @property
    def status(self) -> StudyStatus:
        if self.cancelled_at:
            return StudyStatus.CANCELLED
        if self.state.phase is Phase.DONE:
            return StudyStatus.COMPLETED
        if self.paused_at:
            return StudyStatus.PAUSED
        return StudyStatus.RUNNING if self.started_at else StudyStatus.JOINING

    @property
    def is_finished(self) -> bool:
        return self.status in (StudyStatus.COMPLETED, StudyStatus.CANCELLED)

    @property
    def blocking_sites(self) -> frozenset[str]:
        """The sites without which no step may end, whatever the quorum and deadlines."""
        return self.unreconciled_sites.union(self.holds)

    @cached_property
    def joined_sites(self) -> frozenset[str]:
        return frozenset(
            site for site, state in self.members.items() if state is MembershipState.JOINED
        )

    @property
    def stage_sites(self) -> frozenset[str]:
        """The joined sites that can participate in the current step."""
        if self.state.phase is Phase.DESCRIBE:
            return self.joined_sites
        return self.joined_sites.intersection(self.state.sites)

    def get_membership_state(self, site: str) -> MembershipState | None:
        """Return the state of `site`, or None if the study is closed to it.

        If `spec.sites` is empty, every site is invited.
        """
        return self.members.get(site, None if self.spec.sites else MembershipState.INVITED)

    def has_ended_for(self, site: str) -> bool:
        """Return whether the study is finished, or `site` has left it."""
        return self.is_finished or self.members.get(site, MembershipState.INVITED).has_left

    def get_result(self, stage: int = 0) -> StageResult:
        """Return the result of `stage`, or the latest if 0. Raises NotFoundError."""
        for result in reversed(self.results):
            if stage in (0, result.stage):
                return result
        qualifier = f"for stage {stage}" if stage else "yet"
        raise NotFoundError(f"{self.name} has no result {qualifier}")

    def get_selection(self, stage: int = 0) -> tuple[StageResult, Selection]:
        """Return the result and selection of `stage`, or the latest if 0. Raises NotFoundError."""
        for result in reversed(self.results):
            if result.selection and stage in (0, result.stage):
                return result, result.selection
        qualifier = f"in stage {stage}" if stage else "yet"
        raise NotFoundError(f"{self.name} has made no choice {qualifier}")

    def get_file_names(self) -> set[str]:
        """Return the names of all array files that the study references."""
        situation_files = (result.situation_file for result in self.results)
        return {name for name in (self.test_file, *self.files.values(), *situation_files) if name}

    def require_active(self) -> None:
        """Raise ConflictError if the study is completed or cancelled."""
        if self.is_finished:
            raise ConflictError(f"{self.name} is {self.status}")

    def create_event(self, actor: str, action: str, detail: str = "", site: str = "") -> Event:
        """Return an audit log event for this study."""
        return Event(actor, action, self.name, site, detail)


StudyChange = tuple[Study, Sequence[Event]]
"""The result of a rule: the next study, and the audit log events to commit with it."""

"""The replies to one step. They are not persisted: after a crash, the task is sent again."""

import math
from collections.abc import Iterable, Mapping, Set
from datetime import datetime, timedelta
from pathlib import Path
from weakref import WeakSet

import numpy as np

from fedmend.study.spec import StudySpec
from fedmend.study.tasks import StepPlan
from fedmend.v1 import site_pb2
from fedmend_server import clock
from fedmend_server.domain.study import MembershipState
from fedmend_server.studies.task_encoding import TaskEncoder, WeightsHistory
from fedmend_server.studies.uploads import FileSpool, LazyReplies, MemorySpool, Spool, Upload

_MAX_IN_MEMORY_REPLY_BYTES = 8 << 20
"""A larger reply is spooled to disk."""
_MAX_TOTAL_IN_MEMORY_BYTES = 96 << 20
"""If a step's replies are larger than this in total, all are spooled to disk."""
_LOST_REPLY_RETRY_DELAY = timedelta(seconds=5)
"""The longest delay before a reply that could not be spooled is requested again."""


class ReplyCollector:
    """Tracks the requests, replies, refusals and deadline of the step `serial`."""

    def __init__(
        self,
        spec: StudySpec,
        serial: int,
        plan: StepPlan,
        spool_directory: Path,
        history: WeightsHistory,
    ) -> None:
        self.serial = serial
        self.plan = plan
        self.task_encoder = TaskEncoder(spec.name, serial, plan, history)
        self.deadline: datetime = clock.now() + spec.deadlines.reply
        self.requested_sites: frozenset[str] = frozenset()
        self.members: Mapping[str, MembershipState] = {}
        """The study's members at the time that `requested_sites` was set."""
        self.pending_sites: set[str] = set()
        """The requested sites that have neither replied nor refused."""
        self.refusals: dict[str, str] = {}
        """By site, why it refused the task or why its reply was rejected."""
        self.lost_sites: set[str] = set()
        """The sites whose reply could not be spooled and has not been requested again yet."""
        self.error_message = ""
        """Why the last lost reply could not be spooled."""
        self._spec = spec
        self._spool_directory = spool_directory
        self._request_tokens: dict[str, object] = {}
        self._uploads: dict[str, Upload] = {}
        """The complete, validated replies by site."""
        self._spools: dict[str, Spool] = {}
        """By site, the bytes of its latest reply. They outlast its stream."""
        self._file_spools: WeakSet[FileSpool] = WeakSet()
        """Weak references, so that a discarded upload frees its file before the step ends."""
        self._reply_bytes = sum(
            math.prod(field.shape) * np.dtype(field.dtype).itemsize
            for field in plan.fields.values()
        )

    @property
    def quorum(self) -> int:
        """The number of replies that the step requires."""
        required_count = self._spec.quorum.get_required_count(len(self.requested_sites))
        return max(required_count, self.plan.min_reply_count)

    @property
    def has_quorum(self) -> bool:
        return len(self._uploads) >= max(self.quorum, 1)

    def set_requested_sites(
        self, sites: Iterable[str], members: Mapping[str, MembershipState]
    ) -> None:
        """Request replies from `sites`, selected from `members`. Their existing replies remain."""
        requested_sites = frozenset(sites)
        self.requested_sites, self.members = requested_sites, members
        self._uploads = {
            site: upload for site, upload in self._uploads.items() if site in requested_sites
        }
        self._request_tokens = {
            site: self._request_tokens.get(site) or object() for site in requested_sites
        }
        self.pending_sites = set(requested_sites - self._uploads.keys() - self.refusals.keys())

    def get_request_token(self, site: str) -> object | None:
        """Return the identity of the current request to `site`, or None if no reply is expected.

        A stream sends the task once per token, so a new token makes it send the task again.
        """
        return self._request_tokens[site] if self.expects_reply(site) else None

    def expects_reply(self, site: str) -> bool:
        """Return whether `site` was requested and has no accepted reply."""
        return site in self.requested_sites and site not in self._uploads

    def is_complete(self, optional_sites: Set[str]) -> bool:
        """Return whether there is a quorum and only `optional_sites` are still pending."""
        return self.has_quorum and self.pending_sites <= optional_sites

    def renew_requests(self) -> set[str]:
        """Reset the deadline, request the refused and lost replies again, and return the sites."""
        self.deadline = clock.now() + self._spec.deadlines.reply
        retry_sites, self.lost_sites = self.lost_sites | self.refusals.keys(), set()
        self._request_tokens |= {site: object() for site in retry_sites}
        return retry_sites

    def record_lost_reply(self, site: str, error_message: str) -> None:
        """Record that the reply of `site` could not be spooled.

        This is a coordinator fault, so the request is soon renewed and no site is marked late.
        """
        self.discard_spool(site)
        self.lost_sites.add(site)
        self.error_message = error_message
        self.deadline = min(self.deadline, clock.now() + _LOST_REPLY_RETRY_DELAY)

    def create_upload(self, site: str, reply: site_pb2.Reply) -> Upload:
        """Return a new or resumed upload for `site`. Raises InvalidError if `reply` is invalid."""
        if not reply.offset or site not in self._spools:
            self._spools[site] = self._create_spool()
        return Upload(site, reply, self._reply_bytes, self._spools[site])

    def count_spooled_bytes(self, site: str) -> int:
        """Return how much of the latest reply of `site` has arrived, on any stream."""
        return self._spools[site].size if site in self._spools else 0

    def discard_spool(self, site: str) -> None:
        """Prevent the latest reply of `site` from being resumed."""
        self._spools.pop(site, None)

    def accept_upload(self, upload: Upload) -> None:
        """Keep a complete, validated `upload`, if its site's reply is still expected."""
        if self.expects_reply(upload.site):
            self._uploads[upload.site] = upload
            self.pending_sites.discard(upload.site)
            self.refusals.pop(upload.site, None)
            if not self.lost_sites:
                self.error_message = ""

    def record_refusal(self, site: str, reason: str) -> None:
        """Stop waiting for `site`, and record `reason`. It may still reply."""
        if self.expects_reply(site):
            self.discard_spool(site)
            self.refusals[site] = reason
            self.pending_sites.discard(site)

    def get_replies(self) -> LazyReplies:
        """Return the accepted replies in site order. They are readable until `close`."""
        return LazyReplies([self._uploads[site] for site in sorted(self._uploads)])

    def close(self) -> None:
        """Delete all spool files of the step, including those of incomplete uploads."""
        for spool in list(self._file_spools):
            spool.close()

    def _create_spool(self) -> Spool:
        if (
            self._reply_bytes <= _MAX_IN_MEMORY_REPLY_BYTES
            and self._reply_bytes * len(self.requested_sites) <= _MAX_TOTAL_IN_MEMORY_BYTES
        ):
            return MemorySpool()
        spool = FileSpool(self._spool_directory)
        self._file_spools.add(spool)
        return spool

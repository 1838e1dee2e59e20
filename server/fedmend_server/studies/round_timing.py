"""Where the time of a study's rounds goes, as the coordinator sees it. It is in memory only."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fedmend.study.tasks import Phase, Task

TIMING_INTERVAL_SECONDS = 2.0
"""A timed round has three more messages for each site, so fast rounds are only sampled."""
_RECENT_ROUND_COUNT = 15


@dataclass
class RoundTiming:
    """The fields of the `RoundTiming` message, summed over the steps of one round."""

    download_seconds: float = 0
    compute_seconds: float = 0
    upload_seconds: float = 0
    coordinator_seconds: float = 0
    slowest_site: str = ""


class RoundTimer:
    """Call `begin_step`, the `record_` methods as each site's events occur, and `end_step`."""

    def __init__(self, get_time: Callable[[], float] = time.monotonic) -> None:
        self.latest_timing: RoundTiming | None = None
        self._get_time = get_time
        self._timing: RoundTiming | None = None
        """That of the current round, if it is timed."""
        self._position: tuple[int, int] | None = None
        self._round_durations: deque[float] = deque(maxlen=_RECENT_ROUND_COUNT)
        self._round_start = self._step_start = self._step_end = self._next_timing_time = 0.0
        self._delivery_times: dict[str, float] = {}
        self._header_times: dict[str, float] = {}
        self._last_reply: tuple[str, float] | None = None

    @property
    def is_timing(self) -> bool:
        return self._timing is not None

    def estimate_seconds(self, round_count: int) -> float | None:
        """Return the time of `round_count` rounds at the recent pace, or None before the first."""
        durations = self._round_durations
        return round_count * statistics.median(durations) if durations else None

    def begin_step(self, task: Task) -> None:
        """Record that `task` is sent now."""
        now = self._step_start = self._get_time()
        self._delivery_times, self._header_times, self._last_reply = {}, {}, None
        position = (task.stage, task.round) if task.phase is Phase.TRAIN else None
        if self._timing and self._step_end:
            self._timing.coordinator_seconds += now - self._step_end
        self._step_end = 0
        if position == self._position:
            return
        if self._position == (task.stage, task.round - 1):
            self._round_durations.append(now - self._round_start)
            self.latest_timing = self._timing or self.latest_timing
        self._position, self._round_start, self._timing = position, now, None
        # The first round is not typical: sites load their code, and get the whole weights.
        if position and task.round and now >= self._next_timing_time:
            self._timing, self._next_timing_time = RoundTiming(), now + TIMING_INTERVAL_SECONDS

    def record_delivery(self, site: str) -> None:
        """Record that `site` has acknowledged the whole task."""
        self._delivery_times[site] = self._get_time()

    def record_header(self, site: str) -> None:
        """Record that the reply of `site` has begun to arrive."""
        self._header_times[site] = self._get_time()

    def record_reply(self, site: str) -> None:
        """Record that the reply of `site` is complete."""
        self._last_reply = site, self._get_time()

    def end_step(self) -> None:
        """Record that no more replies are awaited."""
        self._step_end = self._get_time()
        if (timing := self._timing) and self._last_reply:
            (site, reply_time), self._last_reply = self._last_reply, None
            header_time = self._header_times.get(site, reply_time)
            delivery_time = min(self._delivery_times.get(site, header_time), header_time)
            timing.download_seconds += delivery_time - self._step_start
            timing.compute_seconds += header_time - delivery_time
            timing.upload_seconds += reply_time - header_time
            timing.slowest_site = site

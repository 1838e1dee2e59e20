"""Progress of a long computation, as lines that suit a terminal, a pipe and a log alike."""

import logging
import sys
import time

log = logging.getLogger(__name__)

FIRST_REPORT_SECONDS = 3.0
REPORT_INTERVAL_SECONDS = 10.0


class ProgressReporter:
    """Reports on `total` items, which the plural `noun` names. A short computation is silent.

    Lines go to the log if it is enabled for INFO, and otherwise to standard error.
    """

    def __init__(self, noun: str, total: int) -> None:
        self._noun, self._total = noun, total
        self._done_count = self._reported_count = 0
        self._reported_time = time.monotonic()

    def advance(self, count: int) -> None:
        """Record that `count` more items are done, and report if a line is due."""
        self._done_count += count
        elapsed_seconds = time.monotonic() - self._reported_time
        remaining_count = self._total - self._done_count
        interval = REPORT_INTERVAL_SECONDS if self._reported_count else FIRST_REPORT_SECONDS
        if not count or (
            elapsed_seconds < interval and (remaining_count or not self._reported_count)
        ):
            return
        line = f"read {self._done_count:,} of {self._total:,} {self._noun}"
        if remaining_count and self._reported_count:  # The first interval includes cached items.
            seconds = elapsed_seconds * remaining_count / (self._done_count - self._reported_count)
            duration = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:,.0f} min"
            line += f", about {duration} left"
        self._reported_count, self._reported_time = self._done_count, time.monotonic()
        if log.isEnabledFor(logging.INFO):
            log.info("%s", line)
        else:
            print(line, file=sys.stderr, flush=True)

"""Polling for conditions that another thread, task or process makes true."""

import asyncio
import time

POLL_INTERVAL_SECONDS = 0.01


def wait_until(condition, timeout_seconds=30, interval_seconds=POLL_INTERVAL_SECONDS):
    """Call `condition` every `interval_seconds` and return its first truthy value.

    Raises AssertionError after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        _check_deadline(deadline, condition, timeout_seconds)
        time.sleep(interval_seconds)
    return value


async def wait_until_async(condition, timeout_seconds=30, interval_seconds=POLL_INTERVAL_SECONDS):
    """Do as `wait_until` without blocking the event loop. `condition` is not a coroutine."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        _check_deadline(deadline, condition, timeout_seconds)
        await asyncio.sleep(interval_seconds)
    return value


def _check_deadline(deadline, condition, timeout_seconds):
    if time.monotonic() >= deadline:
        raise AssertionError(f"{condition!r} was still falsy after {timeout_seconds} s")

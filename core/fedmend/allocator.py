"""Process-wide tuning of glibc's allocator. Only commands and worker entry points apply it."""

import ctypes
import sys

_MMAP_THRESHOLD_BYTES, _TRIM_THRESHOLD_BYTES = 4 << 20, 64 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.


def configure_allocator() -> None:
    """Make glibc reuse freed buffers of up to 4 MiB instead of returning them to the kernel.

    Faulting their pages in again costs more than encrypting a message, and a quarter of a
    simulated round.
    """
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        mallopt(_M_ARENA_MAX, 1)  # Otherwise each gRPC thread retains its own arena.

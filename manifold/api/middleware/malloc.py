"""Tune glibc's malloc, so that a long-running server gives freed memory back to the system."""

import ctypes
import functools
import os
import platform
import threading
import time

_M_ARENA_MAX = -8
_TRIM_SECONDS = 2


@functools.cache
def release_freed_memory() -> None:
    """Limit malloc to two arenas, and trim them every few seconds from here on.

    Call this before other threads start. It respects MALLOC_ARENA_MAX, and does nothing without
    glibc.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if "MALLOC_ARENA_MAX" not in os.environ:
        # Threads are spread over eight heaps a core, and each keeps the most that it ever held.
        libc.mallopt(_M_ARENA_MAX, 2)
    threading.Thread(target=_trim_forever, args=(libc,), name="trim", daemon=True).start()


def _trim_forever(libc: ctypes.CDLL) -> None:
    # By itself, malloc gives back only the top of a heap, and none of the holes below it.
    while True:
        time.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)

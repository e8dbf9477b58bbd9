"""Keeping a long-running server from hoarding the memory that it has freed. For glibc."""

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
    """Call this before threads start. The user's own MALLOC_ARENA_MAX stands."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if "MALLOC_ARENA_MAX" not in os.environ:
        # Threads are spread over eight heaps a core, and each keeps the most that it ever held.
        libc.mallopt(_M_ARENA_MAX, 2)
    threading.Thread(target=_keep_trimming, args=(libc,), name="trim", daemon=True).start()


def _keep_trimming(libc: ctypes.CDLL) -> None:
    """Unasked, malloc gives back only the top of a heap, and none of the holes below it."""
    while True:
        time.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)

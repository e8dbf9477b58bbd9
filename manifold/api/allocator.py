"""Keeping a long-running server's freed memory usable."""

import ctypes
import os
import platform

_M_ARENA_MAX = -8


def share_arenas() -> None:
    """glibc spreads threads over eight heaps a core, and each keeps the most that it ever held.

    Call this before threads start. The user's own MALLOC_ARENA_MAX stands.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)

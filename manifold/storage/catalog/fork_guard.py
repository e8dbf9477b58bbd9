"""Keep SQLite connections from crossing a fork.

SQLite notes in memory which locks the process holds on a file. A forked child inherits those notes
but not the locks, so even its new connections would take none. The parent would then believe that
it is alone, and on closing would delete the write-ahead log with the child's commits in it.

So a fork first waits for the connections that are in use, and closes the idle ones. If one is
still in use after that, the child is refused that file.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from manifold.errors import Unavailable

_DRAIN_SECONDS = 10.0


class ConnectionPool(Protocol):
    def close(self) -> None:
        """Close the idle connections."""


class ForkGuard:
    """Tracks this process's connections. There is one, `GUARD`."""

    def __init__(self) -> None:
        self._pools: weakref.WeakSet[ConnectionPool] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._in_use: dict[int, list[Path]] = {}  # By thread.
        self._waiting_forks = 0
        self._inherited: set[Path] = set()

    def watch(self, pool: ConnectionPool) -> None:
        """Close this pool before every fork."""
        with self._changed:
            self._pools.add(pool)

    @contextmanager
    def using(self, path: Path) -> Iterator[None]:
        """Hold off forks while the block uses a connection to this file."""
        if self._inherited and path in self._inherited:
            raise Unavailable(
                f"This process was forked while its parent was busy with {path}, so SQLite cannot "
                "lock it here, and writes would be lost. Fork between calls to the store, or "
                'start workers with multiprocessing.get_context("spawn").'
            )
        thread = threading.get_ident()
        with self._changed:
            # A thread that holds a connection already must go on, or it would never let go.
            while self._waiting_forks and thread not in self._in_use:
                self._changed.wait()
            paths = self._in_use.setdefault(thread, [])
            paths.append(path)
        try:
            yield
        finally:
            with self._changed:
                paths.remove(path)
                if not paths:
                    self._in_use.pop(thread, None)
                    if self._waiting_forks:
                        self._changed.notify_all()

    def before_fork(self) -> None:
        self._changed.acquire()  # Held until the fork is over.
        self._waiting_forks += 1
        own = {threading.get_ident()}
        self._changed.wait_for(lambda: self._in_use.keys() <= own, _DRAIN_SECONDS)
        for pool in list(self._pools):
            pool.close()

    def after_fork_in_parent(self) -> None:
        self._waiting_forks -= 1
        self._changed.notify_all()
        self._changed.release()

    def after_fork_in_child(self) -> None:
        self._inherited.update(*self._in_use.values())
        self._changed, self._in_use, self._waiting_forks = threading.Condition(), {}, 0


GUARD = ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=GUARD.before_fork,
        after_in_parent=GUARD.after_fork_in_parent,
        after_in_child=GUARD.after_fork_in_child,
    )

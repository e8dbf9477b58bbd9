"""The thread that builds search caches, a bounded step at a time, while queries go on.

Work is counted in values, which are rows times width. A writer owes the builder the work that its
rows make. It waits if too much is owed, so the caches never fall far behind, and a process that
ends pays what is left. Other work is dropped then, and a later process takes it up.
"""

import functools
import logging
import os
import threading
from dataclasses import dataclass
from typing import Protocol

from manifold.errors import ManifoldError
from manifold.storage.column_cache import DamagedCache

STEP = 2**26
"""The work of one step, which takes about a second."""
_LEAST_WORK_FOR_A_ROW = 1024
_MOST_STEPS_OWED = 2

_log = logging.getLogger("manifold")


def work(rows: int, width: int) -> int:
    """Return the work of caching so many rows."""
    return rows * max(width, _LEAST_WORK_FOR_A_ROW)


def rows_in(amount: int, width: int) -> int:
    """Return how many rows make this much work, and at least one."""
    return max(1, amount // work(1, width))


class Step(Protocol):
    def __call__(self, *, is_ending: bool) -> int:
        """Do about `STEP` of work, and return how much, or 0 if there was none to do.

        If the process `is_ending`, do only what stays on disk.
        """


@dataclass
class _Job:
    step: Step
    owed: int = 0
    is_asked_again: bool = False


class Builder:
    """Builds one store's caches, with a job for each space. Thread-safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[int, _Job] = {}
        self._failed: set[int] = set()
        self._thread: threading.Thread | None = None
        self._is_closing = False

    def request(self, space: int, step: Step, owed: int = 0) -> None:
        """Have `step` run until it finds no work, and at least once even if the process ends."""
        with self._changed:
            if space in self._failed:
                return
            # A new job owes twice as much, for the rows that earlier writes left uncached.
            job = self._jobs.setdefault(space, _Job(step, owed))
            job.step, job.owed, job.is_asked_again = step, max(1, job.owed + owed), True
            if self._thread is None:
                _turns()  # Before the thread starts, so that no fork comes between.
                thread = threading.Thread(target=self._run, name="manifold-caches")
                try:
                    thread.start()
                    self._thread = thread
                except RuntimeError:  # The interpreter is shutting down.
                    self._jobs.clear()

    def keep_pace(self) -> None:
        """Wait until little is owed."""
        with self._changed:
            self._changed.wait_for(lambda: self._owed() <= _MOST_STEPS_OWED * STEP)

    def wait(self) -> None:
        """Wait until every job is done."""
        with self._changed:
            self._changed.wait_for(lambda: self._thread is None)

    def close(self) -> None:
        """Pay what is owed, drop the rest, and wait for the thread. A later request starts anew."""
        self._is_closing = True
        self.wait()
        self._is_closing = False
        self._failed.clear()

    def _owed(self) -> int:
        return sum(job.owed for job in self._jobs.values())

    def _run(self) -> None:
        allowance = (_MOST_STEPS_OWED + 1) * STEP  # More is owed only if a wait was interrupted.
        while True:
            with self._changed:
                self._changed.notify_all()
                is_ending = self._is_closing or not threading.main_thread().is_alive()
                if not self._jobs or (is_ending and (allowance <= 0 or not self._owed())):
                    self._jobs, self._thread = {}, None
                    return
                space, job = max(self._jobs.items(), key=lambda item: item[1].owed)
                job.is_asked_again = False
            done = self._take_step(space, job.step, is_ending=is_ending)
            allowance -= done if is_ending else 0
            with self._changed:
                job.owed = max(0, job.owed - done)
                if space in self._failed or not (done or job.is_asked_again):
                    del self._jobs[space]

    def _take_step(self, space: int, step: Step, *, is_ending: bool) -> int:
        try:
            with _turns():
                try:
                    return step(is_ending=is_ending)
                except DamagedCache:
                    return step(is_ending=is_ending)  # It starts that cache again.
        except Exception as error:  # Queries are exact without it, and report a damaged store.
            is_expected = isinstance(error, OSError | ManifoldError)
            _log.warning("A search cache was not built: %s", error, exc_info=not is_expected)
            self._failed.add(space)
            return 0


class _Turns:
    """Lets one of this process's builders work at a time, and no fork happen meanwhile.

    A child could never take the locks that a step holds, numba's among them.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # With one lock, a builder would take it again before any waiting thread woke.
        self._gate, self._turn = threading.Lock(), threading.Lock()

    def __enter__(self) -> None:
        with self._gate:
            self._turn.acquire()

    def __exit__(self, *_: object) -> None:
        self._turn.release()


@functools.cache
def _turns() -> _Turns:
    turns = _Turns()
    # Hooks run in reverse order, so this late one waits for a step before others take their locks.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=turns.__enter__, after_in_parent=turns.__exit__, after_in_child=turns.reset
        )
    return turns

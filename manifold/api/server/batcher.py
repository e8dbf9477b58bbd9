"""Gather the requests that would have to wait anyway, so that they can share their work."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
A = TypeVar("A")
B = TypeVar("B")

_BATCHES_AT_ONCE = 2  # One can run Python while the other is in compiled code.
_MAX_BATCH = 32
_MAX_WAIT_SECONDS = 0.1  # So that a slow batch, such as one that builds a cache, holds up no other.


class Batcher(Generic[K, A, B]):
    """Runs `work` in a thread on lists of items that have the same key, from one event loop.

    An item starts at once unless batches with its key are already running. It never joins one that
    has started, so it sees every write that came before it.
    """

    def __init__(self, work: Callable[[K, list[A]], list[B]], threads: Executor) -> None:
        self._work = work
        self._threads = threads
        self._open: dict[K, tuple[list[A], asyncio.Task[list[B]]]] = {}
        self._running: defaultdict[K, set[asyncio.Future[list[B]]]] = defaultdict(set)

    async def submit(self, key: K, item: A) -> B:
        """Return what `work` gives for this item."""
        if key not in self._open or len(self._open[key][0]) == _MAX_BATCH:
            items: list[A] = []
            self._open[key] = items, asyncio.create_task(self._run(key, items))
        items, batch = self._open[key]
        place = len(items)
        items.append(item)
        return (await asyncio.shield(batch))[place]  # The others still want it if this one leaves.

    async def _run(self, key: K, items: list[A]) -> list[B]:
        if len(running := self._running[key]) >= _BATCHES_AT_ONCE:
            await asyncio.wait(
                running, timeout=_MAX_WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
        if key in self._open and self._open[key][0] is items:
            del self._open[key]
        job = asyncio.get_running_loop().run_in_executor(self._threads, self._work, key, items)
        self._running[key].add(job)
        try:
            return await job
        finally:
            self._running[key].remove(job)
            if not self._running[key]:
                del self._running[key]

"""Gather the requests that would have to wait anyway, so that they can share their work."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
A = TypeVar("A")
B = TypeVar("B")

_BATCHES_AT_ONCE = 2  # One can run Python while the other is in compiled code.
_MAX_BATCH = 32
_MAX_WAIT_SECONDS = 0.1  # So that a slow batch, such as one that builds a cache, holds up no other.


@dataclass
class _Queue(Generic[A, B]):
    """The items of one key."""

    waiting: list[tuple[A, asyncio.Future[B]]] = field(default_factory=list)
    running: list[int] = field(default_factory=list)
    """The size of each batch that has started."""
    callers: int = 0
    """How many items were waiting or running when a batch last finished."""
    deadline: asyncio.TimerHandle | None = None

    @property
    def is_due(self) -> bool:
        """Whether a batch should start.

        One that would run beside another first waits for its share of the callers. Otherwise the
        first to come back would go alone, at nearly twice the cost, while the rest piled up.
        """
        share = min(self.callers / _BATCHES_AT_ONCE, _MAX_BATCH) if self.running else 0
        return len(self.running) < _BATCHES_AT_ONCE and len(self.waiting) >= max(share, 1)


class Batcher(Generic[K, A, B]):
    """Runs `work` in a thread on lists of items that have the same key, from one event loop.

    An item starts at once unless a batch with its key is already running. It never joins one that
    has started, so it sees every write that came before it.
    """

    def __init__(self, work: Callable[[K, list[A]], list[B]], threads: Executor) -> None:
        self._work = work
        self._threads = threads
        self._queues: defaultdict[K, _Queue[A, B]] = defaultdict(_Queue)

    async def submit(self, key: K, item: A) -> B:
        """Return what `work` gives for this item."""
        loop = asyncio.get_running_loop()
        self._queues[key].waiting.append((item, answer := loop.create_future()))
        loop.call_soon(self._advance, key)  # After the others that arrived with it have joined.
        result: B = await answer
        return result

    def _advance(self, key: K, is_late: bool = False) -> None:
        """Start the batches that are due, or all of them if they have waited too long."""
        loop, queue = asyncio.get_running_loop(), self._queues[key]
        while queue.is_due or (is_late and queue.waiting):
            items, answers = zip(*queue.waiting[:_MAX_BATCH], strict=True)
            del queue.waiting[:_MAX_BATCH]
            queue.running.append(len(items))
            job = loop.run_in_executor(self._threads, self._work, key, list(items))
            job.add_done_callback(partial(self._finish, key, answers))
        if queue.waiting:
            queue.deadline = queue.deadline or loop.call_later(
                _MAX_WAIT_SECONDS, self._advance, key, True
            )
        elif queue.deadline:
            queue.deadline.cancel()
            queue.deadline = None
        if not queue.running:
            del self._queues[key]

    def _finish(
        self, key: K, answers: tuple[asyncio.Future[B], ...], job: asyncio.Future[list[B]]
    ) -> None:
        queue = self._queues[key]
        queue.callers = len(queue.waiting) + sum(queue.running)
        queue.running.remove(len(answers))
        self._advance(key)
        for place, answer in enumerate(answers):
            if answer.cancelled():  # Its caller has left.
                continue
            if error := job.exception():
                answer.set_exception(error)
            else:
                answer.set_result(job.result()[place])

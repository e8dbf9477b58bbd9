"""Building a cache is part reading or arithmetic and part writing; this overlaps the two."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from manifold.storage import threads

A = TypeVar("A")
B = TypeVar("B")


def ahead(prepare: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, with the next item being prepared in a thread while the caller uses this one."""
    remaining = iter(items)
    first = list(islice(remaining, 2))
    if len(first) < 2:
        yield from map(prepare, first)
        return
    with ThreadPoolExecutor(1, thread_name_prefix="manifold-build") as worker:
        pending = threads.start(worker, prepare, first[0])
        for item in chain(first[1:], remaining):
            ready, pending = pending, threads.start(worker, prepare, item)
            yield ready.result()
        yield pending.result()

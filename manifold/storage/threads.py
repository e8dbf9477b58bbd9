"""Handing work to a thread, where that is only for speed."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def submit_or_run(pool: Executor, work: Callable[[A], B], argument: A) -> Future[B]:
    """Pools take no work once the main thread has ended, so an `atexit` hook does its own."""
    try:
        return pool.submit(work, argument)
    except RuntimeError:
        done: Future[B] = Future()
    done.set_result(work(argument))
    return done

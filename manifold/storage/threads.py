"""Hand work to a thread pool, even while the interpreter is shutting down."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def submit_or_run(pool: Executor, work: Callable[[A], B], argument: A) -> Future[B]:
    """Submit `work(argument)` to the pool, or run it now if the pool refuses.

    Pools accept no work once the main thread has ended, which is when `atexit` hooks run. Use this
    only where the thread is for speed.
    """
    try:
        return pool.submit(work, argument)
    except RuntimeError:
        done: Future[B] = Future()
    done.set_result(work(argument))
    return done

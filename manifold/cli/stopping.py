"""Ctrl-C and SIGTERM both end a command that runs until stopped, in order and with status 0."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextlib.contextmanager
def on_signal(stop: Callable[[], None] = _interrupt) -> Iterator[None]:
    """A signal calls `stop`, or else leaves the block. The `with` blocks around it end normally."""
    listens = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if listens else ()
    before = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""The terminal: printing, tables, progress bars and Ctrl-C.

All that is printed passes through `escape`, so that no stored text can control the terminal.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from manifold.progress import bar
from manifold.validation import escape

_EXPLAIN_AFTER_SECONDS = 2.0

progress = bar


def show(lines: Iterable[str]) -> None:
    """Print lines on standard output."""
    for line in lines:
        print(escape(line))
    sys.stdout.flush()


def warn(message: str) -> None:
    """Print a line on standard error."""
    print(escape(message), file=sys.stderr)


def can_ask() -> bool:
    """Return whether a person is there to see a question and answer it."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> Iterator[str]:
    """Yield rows as aligned lines. `right` numbers the columns that align to the right.

    No cell is cut or wrapped, so that ids can be copied and piped. None is shown as a dash.
    """
    from rich.cells import cell_len

    cells = [["-" if value is None else escape(str(value)) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padding = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        yield "  ".join(
            pad + cell if column in right else cell + pad
            for column, (cell, pad) in enumerate(zip(row, padding, strict=True))
        ).rstrip()


def glossary(meanings: Mapping[str, str]) -> Iterator[str]:
    """Yield the lines that explain a report's tables."""
    yield from ("", "How to read this", *(f"  {line}" for line in table(meanings.items())))


@contextmanager
def explaining_delay(reason: str | None) -> Iterator[None]:
    """Print `reason` if the block runs long and standard error is a terminal."""
    timer = threading.Timer(_EXPLAIN_AFTER_SECONDS, warn, [reason])
    if reason and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _interrupt() -> None:
    raise KeyboardInterrupt


@contextmanager
def stop_on_signal(stop: Callable[[], None] = _interrupt) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, call `stop`, which by default leaves the block.

    The `with` blocks around this one end normally, so the command cleans up and exits with 0.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, lambda *_: stop()) for number in signals}
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

"""Printing. Everything passes through `plain`, so that no stored text can steer a terminal."""

import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

# Control characters, line separators, and the marks that reorder right-to-left text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_PATIENCE_SECONDS = 2.0


def plain(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def show(lines: Iterable[str]) -> None:
    for line in lines:
        print(plain(line))
    sys.stdout.flush()


def warn(message: str) -> None:
    print(plain(message), file=sys.stderr)


def table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> Iterator[str]:
    """Aligned columns that are never cut or wrapped, so that ids can be copied and piped."""
    from rich.cells import cell_len

    cells = [["-" if value is None else plain(str(value)) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padding = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        yield "  ".join(
            pad + cell if column in right else cell + pad
            for column, (cell, pad) in enumerate(zip(row, padding, strict=True))
        ).rstrip()


@contextmanager
def explaining_delay(reason: str | None) -> Iterator[None]:
    """If the work turns out to be long, tell a terminal why."""
    timer = threading.Timer(_PATIENCE_SECONDS, warn, [reason])
    if reason and sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback that draws a bar, if there is a terminal to draw it on."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)

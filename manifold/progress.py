"""A progress bar on standard error, for a terminal or a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

_WIDTH = 30


@contextmanager
def bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback `(done, total)` that draws a bar, or None if nobody would see one."""
    if "ipykernel" in sys.modules:  # rich draws in a notebook only if ipywidgets is installed.
        yield partial(_draw_line, label)
    elif sys.stderr and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as shown:
            task = shown.add_task(label, total=None)
            yield lambda done, total: shown.update(task, completed=done, total=total)
    else:
        yield None


def _draw_line(label: str, done: int, total: int) -> None:
    filled = "█" * (_WIDTH * done // max(total, 1))
    line = f"\r{label} {filled:░<{_WIDTH}} {done:,}/{total:,}"
    print(line, end="\n" if done >= total else "", file=sys.stderr, flush=True)

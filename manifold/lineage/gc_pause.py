"""Hold off Python's cycle collector while a walk builds its answer."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause collection for a block that makes many objects and no cycles.

    A long walk's objects would outlive several young collections, and so set off one of the whole
    process, which a short walk does not. The first of several threads to pause also resumes, so
    overlapping walks cannot keep collection off. Use it in a catalog read, which a fork waits for.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()

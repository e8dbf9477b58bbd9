"""The files in which datasets keep their rows, among a space's caches.

Whoever uses one holds a shared lock on it, so that a killed process's file can be told and deleted.
"""

import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from manifold.storage import layout

_SUFFIX = ".rows"


def create(folder: Path) -> BinaryIO:
    """Make an empty file that is deleted once the returned object is."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with layout.file_lock(folder / "copies.lock"):
        for old in folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError), old.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                old.unlink()
        descriptor, name = tempfile.mkstemp(_SUFFIX, dir=folder)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    made = os.fdopen(descriptor, "r+b")
    weakref.finalize(made, _delete, Path(name), os.getpid())
    return made


def wipe(folder: Path) -> None:
    """Empty and delete the folder's copies, even those that a process has open."""
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):
            os.truncate(path, 0)
            path.unlink()


def _delete(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker shares its parent's file.
        path.unlink(missing_ok=True)

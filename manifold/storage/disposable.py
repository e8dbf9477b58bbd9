"""Folders for stores that are only copies, and may be thrown away."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from manifold.schemas import identity
from manifold.storage import layout


@contextmanager
def folder(home: Path, name: str) -> Iterator[Path]:
    """One that no other process is using: the same as last time, if that is free."""
    for number in itertools.count():
        path = home / f"{identity.content_hash(name.encode())[:16]}-{number}"
        lock = filelock.FileLock(path.with_suffix(".lock"))
        with layout.disk_errors(home):
            home.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                continue
        try:
            yield path
        finally:
            lock.release()
        return


def discard(path: Path) -> None:
    with layout.disk_errors(path):
        shutil.rmtree(path)

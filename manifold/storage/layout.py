"""The store's folder: what is in it, how it is created, and which formats open."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from manifold import files
from manifold.errors import Unavailable
from manifold.schemas import hashing

CATALOG = "catalog.sqlite"
TABLES = "tables"
TENSORS = "tensors"
CACHE = "cache"
SPOOL = "spool"
DAMAGED = "damaged"
WRITE_LOCK = "write.lock"

_LOCK_TIMEOUT = 600


def is_store(path: Path) -> bool:
    return (path / CATALOG).exists() and (path / WRITE_LOCK).exists()


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Exclusive among threads and processes, and let go by the kernel if its holder dies."""
    import filelock

    try:
        with filelock.FileLock(path).acquire(timeout=_LOCK_TIMEOUT, poll_interval=0.002):
            yield
    except filelock.Timeout:
        raise Unavailable(
            f"Another process has held {path} for {_LOCK_TIMEOUT // 60} minutes. Wait for it or "
            "stop it, then try again."
        ) from None


@contextmanager
def disk_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"The store at {root} cannot be written ({error}). Check free space and permissions, "
            "then try again; nothing acknowledged is lost."
        ) from error


def make_folder(path: Path) -> None:
    """Create a folder whose own name survives a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        files.sync(path.parent)


# MERGED: Folders for stores that are only copies, and may be thrown away.


@contextmanager
def replica_folder(home: Path, name: str) -> Iterator[Path]:
    """One that no other process is using: the same as last time, if that is free."""
    for number in itertools.count():
        path = home / f"{hashing.content_hash(name.encode())[:16]}-{number}"
        lock = filelock.FileLock(path.with_suffix(".lock"))
        with disk_errors(home):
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


def delete_replica(path: Path) -> None:
    with disk_errors(path):
        shutil.rmtree(path)

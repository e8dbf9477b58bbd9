"""The store's folder: what is in it, how it is created, and which formats open."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from manifold.schemas.errors import Damaged, Incompatible, InvalidInput, NotFound, Unavailable
from manifold.storage.catalog import database
from manifold.storage.catalog.database import Database

FORMAT = 1
CATALOG = "catalog.sqlite"
TABLES = "tables"
TENSORS = "tensors"
CACHE = "cache"
SPOOL = "spool"
DAMAGED = "damaged"
WRITE_LOCK = "write.lock"

_LOCK_PATIENCE = 600


def is_store(path: Path) -> bool:
    return (path / CATALOG).exists() and (path / WRITE_LOCK).exists()


def open_catalog(root: Path, *, create: bool) -> Database:
    if not (root / CATALOG).exists():
        _create(root, allowed=create)
    db = Database(root / CATALOG)
    version = db.value("PRAGMA user_version")
    if version == FORMAT:
        return db
    db.close()
    if version > FORMAT:
        raise Incompatible(
            f"The store at {root} has format {version}, and this Manifold reads up to {FORMAT}. "
            "Upgrade Manifold; the store has not been touched."
        )
    raise _lost_catalog(root, "is empty, or is not Manifold's")


def _create(root: Path, *, allowed: bool) -> None:
    if root.exists() and not root.is_dir():
        raise InvalidInput(f"{root} is a file, and a store is a folder. Give another path.")
    has_data = any((root / TABLES).glob("*.lance"))
    if (root / CATALOG).exists():
        return  # Another process has just made it.
    if has_data:
        raise _lost_catalog(root, "is missing")
    if not allowed:
        raise NotFound(
            f"There is no store at {root}. `manifold ingest`, `capture` and `pull` make one; or "
            "point --store or MANIFOLD_STORE at yours."
        )
    with disk_errors(root):
        make_folder(root)
        with locked(root / WRITE_LOCK):
            if not (root / CATALOG).exists():
                # Built aside, so that a kill cannot leave half a catalog under the real name.
                for leftover in root.glob(f"{CATALOG}*"):
                    leftover.unlink()
                database.create(root / f"{CATALOG}.new", FORMAT)
                publish(root / f"{CATALOG}.new", root / CATALOG)


def _lost_catalog(root: Path, problem: str) -> Damaged:
    return Damaged(
        f"The store at {root} is damaged: its {CATALOG} {problem}. Its tables have been left "
        "alone. Pull your backup into a new folder, or ingest into one. Do not put an older "
        "catalog here, since it would not know the newer States."
    )


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclusive among threads and processes, and let go by the kernel if its holder dies."""
    import filelock

    try:
        with filelock.FileLock(path).acquire(timeout=_LOCK_PATIENCE, poll_interval=0.002):
            yield
    except filelock.Timeout:
        raise Unavailable(
            f"Another process has held {path} for {_LOCK_PATIENCE // 60} minutes. Wait for it or "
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


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Create a folder whose own name survives a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def publish(draft: Path, final: Path) -> None:
    """Give a finished file its name, durably."""
    sync(draft)
    draft.replace(final)
    sync(final.parent)

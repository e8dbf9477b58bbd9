"""The store's folder: the names of its parts, its file locks, and where replicas are kept."""

import itertools
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from manifold import files
from manifold.errors import Unavailable
from manifold.schemas import hashing

CATALOG = "catalog.sqlite"
TABLES = "tables"
TENSORS = "tensors"
CHECKPOINTS = "checkpoints"
CACHE = "cache"
SPOOL = "spool"
REMOTES = "remotes"
DAMAGED = "damaged"
MIGRATION = "migration"
WRITE_LOCK = "write.lock"
TRANSFER_LOCK = "transfer.lock"
BACKUP_FOLDERS = ("packs", "snapshots")

_LOCK_TIMEOUT = 600


def is_store(path: Path) -> bool:
    """Return whether the folder holds a store, going by its files' names alone."""
    return (path / CATALOG).exists() and (path / WRITE_LOCK).exists()


def is_backup(path: Path) -> bool:
    """Return whether the folder holds a backup, going by its subfolders' names alone."""
    return all((path / name).is_dir() for name in BACKUP_FOLDERS)


def remote_file(root: Path, url: str, suffix: str) -> Path:
    """Return the path of a file in which the store keeps notes about the backup at `url`."""
    return root / REMOTES / f"{hashing.content_hash(url.encode())[:16]}.{suffix}"


def make_folder(path: Path) -> None:
    """Create a folder and its parents, so that their names survive a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        files.sync(path.parent)


@contextmanager
def disk_errors(root: Path) -> Iterator[None]:
    """Turn an OSError from writing to the store at `root` into Unavailable."""
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"The store at {root} cannot be written ({error}). Check free space and permissions, "
            "then try again; nothing acknowledged is lost."
        ) from error


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Hold a lock against all other threads and processes. The kernel frees a dead holder's."""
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
def replica_folder(home: Path, name: str) -> Iterator[Path]:
    """Reserve a folder under `home` for a replica of the backup `name`.

    It is the same folder as last time, unless another process is using that one.
    """
    import filelock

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


@contextmanager
def temporary_folder(home: Path) -> Iterator[Path]:
    """Reserve a new path under `home`, and delete its folder afterwards."""
    with disk_errors(home):
        home.mkdir(parents=True, exist_ok=True)
    delete_abandoned_folders(home)
    with _owning(path := home / uuid.uuid4().hex):
        yield path


def delete_abandoned_folders(home: Path) -> None:
    """Delete the temporary folders of processes that were killed."""
    import filelock

    with disk_errors(home):
        for folder in filter(Path.is_dir, list(home.iterdir())):
            with suppress(filelock.Timeout), _owning(folder):
                pass


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, and then delete both. Raises filelock.Timeout if another holds it."""
    import filelock

    with filelock.FileLock(lock := folder.with_suffix(".lock"), timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)


def delete_replica(path: Path) -> None:
    """Delete a replica's folder. It holds only a copy of a backup."""
    with disk_errors(path):
        shutil.rmtree(path)

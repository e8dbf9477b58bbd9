"""On-disk queues inside the store, for work that must outlive the process that accepted it."""

import heapq
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from manifold import files
from manifold.schemas import hashing
from manifold.storage import layout

_ENTRY, _DRAFT, _REFUSED, _MARK = ".json", ".new", ".refused", ".stored"
_WAITING = ".waiting"
_serial = itertools.count()


def new_entry() -> str:
    """Make a name for an entry. Names sort in the order in which they were made."""
    return f"{time.time_ns():020d}-{os.getpid()}-{next(_serial)}"


def age(entry: str) -> float:
    """Return the seconds since an entry's name was made."""
    return time.time() - int(entry.partition("-")[0]) / 1e9


class Queue:
    """A folder with one file for each entry. Any number of processes may add to it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __iter__(self) -> Iterator[str]:
        """Yield the entries' names in no order, and without holding them all in memory."""
        return self._names(_ENTRY)

    def __contains__(self, entry: str) -> bool:
        return os.path.exists(self._path(entry))  # noqa: PTH110 - Path's may raise

    def oldest(self, count: int) -> list[str]:
        """Return the names of the first `count` entries, in order."""
        return heapq.nsmallest(count, self)

    def put(self, data: bytes, entry: str | None = None) -> str:
        """Add or replace an entry, and return its name. It then survives a power cut."""
        entry = entry or new_entry()
        try:
            self._write(entry, data)
        except FileNotFoundError:  # There is no folder yet, or `delete_drafts` took the draft.
            layout.make_folder(self.folder)
            self._write(entry, data)
        return entry

    def read(self, entry: str) -> bytes:
        return self._path(entry).read_bytes()

    def remove(self, entry: str) -> None:
        self._path(entry).unlink(missing_ok=True)

    def set_aside(self, entry: str) -> Path:
        """Take an entry that cannot be processed out of the queue, and return where it is kept."""
        return self._path(entry).replace(self._path(entry, _REFUSED))

    def sync(self) -> None:
        """Make the removals so far survive a power cut."""
        files.sync(self.folder)

    def delete_drafts(self) -> None:
        """Delete what killed writers left half done. A live writer merely writes again."""
        for entry in self._names(_DRAFT):
            self._path(entry, _DRAFT).unlink(missing_ok=True)

    def _names(self, suffix: str) -> Iterator[str]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as listing:
            for file in listing:
                if file.name.endswith(suffix):
                    yield file.name.removesuffix(suffix)

    def _path(self, entry: str, suffix: str = _ENTRY) -> Path:
        return self.folder / f"{entry}{suffix}"

    def _write(self, entry: str, data: bytes) -> None:
        with files.atomic_write(self._path(entry), draft=self._path(entry, _DRAFT)) as file:
            file.write(data)


class Spool(Queue):
    """The named queue of a gateway's exchanges that are not wholly in the store yet.

    An entry is marked once its words are stored and indexed, and goes when its rows are stored too.

    Attributes:
        waiting: A second queue, of notes on the exchanges that are in the catalog and still lack
            a deposit. A note has its exchange's name, and none of its words.
    """

    def __init__(self, root: Path, name: str | Path | None) -> None:
        super().__init__(root / layout.SPOOL / hashing.content_hash(os.fsencode(name or ""))[:16])
        self.waiting = Queue(self.folder.with_suffix(_WAITING))
        self._root = root

    def mark(self, entry: str) -> None:
        """Say that an entry's words can be recalled. A mark that is lost only repeats that work."""
        self._path(entry, _MARK).touch()

    def marked(self) -> set[str]:
        return set(self._names(_MARK))

    def is_marked(self, entry: str) -> bool:
        return os.path.exists(self._path(entry, _MARK))  # noqa: PTH110 - Path's may raise

    def remove(self, entry: str) -> None:
        super().remove(entry)
        self._path(entry, _MARK).unlink(missing_ok=True)

    def set_aside(self, entry: str) -> Path:
        self._path(entry, _MARK).unlink(missing_ok=True)
        return super().set_aside(entry)

    def is_empty(self) -> bool:
        """Return whether both queues are empty."""
        return not any(itertools.chain(self, self.waiting))

    def worker_lock(self) -> AbstractContextManager[None]:
        """Lock both queues for one worker, so that entries are processed in order."""
        layout.make_folder(self.folder)
        return _worker_lock(self.folder)

    def recover(self) -> None:
        """Clear up after killed writers and workers. Call it with the catalog open.

        A worker that is killed inside a commit can leave it readable but not synced. Storing its
        entry again then writes nothing, so without the sync here its removal would not be safe.
        """
        self.delete_drafts()
        self.waiting.delete_drafts()
        for entry in self.marked():
            self._path(entry, _MARK).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            files.sync(self._root / f"{layout.CATALOG}-wal")


def rewrite_entries(root: Path, rewrite: Callable[[bytes, bool], bytes]) -> None:
    """Pass every file that may hold words, in every spool of a store, through `rewrite`.

    It takes an entry's content and whether that was set aside, and returns what is to be kept.
    Entries come oldest first, and drafts are deleted. Do not hold the store's write lock, which a
    worker takes after its own.
    """
    for folder in sorted((root / layout.SPOOL).glob("*")):
        if folder.suffix == _WAITING or not folder.is_dir():
            continue
        with layout.disk_errors(root), _worker_lock(folder):
            Queue(folder).delete_drafts()
            for path in sorted(p for p in folder.iterdir() if p.suffix in (_ENTRY, _REFUSED)):
                data = path.read_bytes()
                if (kept := rewrite(data, path.suffix == _REFUSED)) != data:
                    with files.atomic_write(path, draft=path.with_suffix(_DRAFT)) as file:
                        file.write(kept)
            files.sync(folder)


def _worker_lock(folder: Path) -> AbstractContextManager[None]:
    return layout.file_lock(folder / "worker.lock")

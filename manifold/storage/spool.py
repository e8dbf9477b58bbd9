"""An on-disk queue inside the store, for work that must outlive the process that accepted it."""

import itertools
import os
import time
from contextlib import AbstractContextManager
from pathlib import Path

from manifold import files
from manifold.schemas import hashing
from manifold.storage import layout

_serial = itertools.count()


class Spool:
    """A named queue with one file for each entry.

    `put` takes no lock and does not sync, so an entry survives a kill but not a power cut.
    """

    def __init__(self, root: Path, name: str) -> None:
        self.folder = root / layout.SPOOL / hashing.content_hash(os.fsencode(name))[:16]

    def put(self, data: bytes) -> str:
        """Add an entry, and return its name."""
        name = f"{time.time_ns():020d}-{os.getpid()}-{next(_serial)}"
        try:
            self._write(name, data)
        except FileNotFoundError:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._write(name, data)
        return name

    def entries(self) -> list[str]:
        """Return the names of the waiting entries, oldest first."""
        return sorted(path.stem for path in self.folder.glob("*.json"))

    def age(self, entry: str) -> float:
        """Return the seconds since an entry was put."""
        return time.time() - int(entry.partition("-")[0]) / 1e9

    def read(self, entry: str) -> bytes:
        return (self.folder / f"{entry}.json").read_bytes()

    def remove(self, entry: str) -> None:
        (self.folder / f"{entry}.json").unlink(missing_ok=True)

    def set_aside(self, entry: str) -> Path:
        """Take an entry that cannot be processed out of the queue, and return where it is kept."""
        return (self.folder / f"{entry}.json").replace(self.folder / f"{entry}.refused")

    def worker_lock(self) -> AbstractContextManager[None]:
        """Lock the queue for one worker, so that entries are processed in order."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return layout.file_lock(self.folder / "worker.lock")

    def _write(self, entry: str, data: bytes) -> None:
        path, draft = self.folder / f"{entry}.json", self.folder / f"{entry}.new"
        with files.atomic_write(path, durable=False, draft=draft) as file:
            file.write(data)

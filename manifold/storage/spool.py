"""A queue of small files inside the store, for work that must outlive the process that took it."""

import itertools
import os
import time
from contextlib import AbstractContextManager
from pathlib import Path

from manifold.schemas import hashing
from manifold.storage import layout

_serial = itertools.count()


class Spool:
    """Putting takes no lock and no fsync, so it survives a kill but not a power cut."""

    def __init__(self, root: Path, name: str) -> None:
        self.folder = root / layout.SPOOL / hashing.content_hash(os.fsencode(name))[:16]

    def put(self, data: bytes) -> str:
        name = f"{time.time_ns():020d}-{os.getpid()}-{next(_serial)}"
        draft = self.folder / f"{name}.new"
        try:
            draft.write_bytes(data)
        except FileNotFoundError:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(data)
        draft.replace(self.folder / f"{name}.json")
        return name

    def entries(self) -> list[str]:
        """Oldest first."""
        return sorted(path.stem for path in self.folder.glob("*.json"))

    def age(self, entry: str) -> float:
        return time.time() - int(entry.partition("-")[0]) / 1e9

    def read(self, entry: str) -> bytes:
        return (self.folder / f"{entry}.json").read_bytes()

    def remove(self, entry: str) -> None:
        (self.folder / f"{entry}.json").unlink(missing_ok=True)

    def set_aside(self, entry: str) -> Path:
        """Keep an entry that cannot be worked off, out of the queue's way."""
        return (self.folder / f"{entry}.json").replace(self.folder / f"{entry}.refused")

    def worker_lock(self) -> AbstractContextManager[None]:
        """One worker at a time, so that entries are taken in order."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return layout.file_lock(self.folder / "worker.lock")

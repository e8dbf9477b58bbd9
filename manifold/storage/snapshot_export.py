"""The store's side of a push: one moment of it, held still while writers go on."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from manifold.errors import Damaged
from manifold.storage import layout, snapshot_import
from manifold.storage.catalog.database import Database
from manifold.storage.catalog.revisions import Extent
from manifold.storage.storage import Storage

_LOCK = "transfer.lock"


@contextmanager
def transfer_lock(storage: Storage) -> Iterator[Path]:
    """One push or pull at a time, with an empty folder to work in. Writers do not wait for it."""
    storage.require_current_catalog()
    folder = storage.root / layout.CACHE / "transfer"
    with layout.disk_errors(storage.root), layout.file_lock(storage.root / _LOCK):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class Frozen(NamedTuple):
    revision: str
    extent: Extent
    catalog_file: Path
    kept_files: list[Path]

    @property
    def catalog_size(self) -> int:
        return self.catalog_file.stat().st_size

    def catalog(self, size: int) -> Iterator[bytes]:
        with self.catalog_file.open("rb") as file:
            yield from iter(lambda: file.read(size), b"")

    def kept(self) -> Iterator[bytes]:
        return (path.read_bytes() for path in self.kept_files)


def freeze(storage: Storage, folder: Path, keep: Callable[[], Iterable[bytes]]) -> Frozen:
    """Copy the catalog as it is now.

    `keep` runs under the write lock. It yields whatever else of this moment is wanted, which a
    removal could take away once the lock is let go.
    """
    db, copy, kept = storage.db, folder / layout.CATALOG, list[Path]()
    storage.require_catalog_file()
    with ExitStack() as reading:
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            with db.transaction(write=True):
                revision = storage.revisions.seal()
            reading.enter_context(storage.read())
            storage.revisions.current()  # A transaction takes its snapshot at its first read.
            for data in keep():
                kept.append(folder / f"kept-{len(kept)}")
                kept[-1].write_bytes(data)
        extent = storage.revisions.extent()
        db.copy_to(copy)
    with closing(Database(copy)) as copied:
        if not snapshot_import.is_sound(copied):
            raise Damaged(
                f"The catalog {db.path} fails SQLite's check, so it was not backed up. Run "
                "`manifold verify`."
            )
    return Frozen(revision, extent, copy, kept)


def count_spooled(storage: Storage, kind: str = "json") -> int:
    """How many exchanges wait outside the catalog, where no push finds them."""
    return sum(1 for _ in (storage.root / layout.SPOOL).glob(f"*/*.{kind}"))

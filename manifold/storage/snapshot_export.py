"""The store's side of a push: a copy of one moment of the store, taken while writers go on."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from manifold.errors import Damaged
from manifold.storage import layout
from manifold.storage.catalog.database import Database
from manifold.storage.catalog.revisions import Extent
from manifold.storage.storage import Storage


@contextmanager
def transfer_lock(storage: Storage) -> Iterator[Path]:
    """Allow one push or pull at a time, and yield an empty folder for it. Writers do not wait."""
    storage.require_current_catalog()
    folder = storage.root / layout.CACHE / "transfer"
    with layout.disk_errors(storage.root), layout.file_lock(storage.root / layout.TRANSFER_LOCK):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class SnapshotExport(NamedTuple):
    """One moment of a store, as files that wait to be uploaded."""

    revision: str
    store_format: int
    extent: Extent
    erasures: str
    catalog_file: Path
    pack_files: list[Path]

    @property
    def catalog_size(self) -> int:
        return self.catalog_file.stat().st_size

    def read_packs(self) -> Iterator[bytes]:
        return (path.read_bytes() for path in self.pack_files)


def read_segments(path: Path, size: int) -> Iterator[bytes]:
    """Yield a catalog's file in pieces of this size."""
    with path.open("rb") as file:
        yield from iter(lambda: file.read(size), b"")


def export(
    storage: Storage,
    folder: Path,
    unsent_packs: Callable[[], Iterable[bytes]],
    last_erasures: str | None,
) -> SnapshotExport:
    """Give the store's present content a revision, and copy its catalog into `folder`.

    `unsent_packs` runs under the write lock, and what it yields is copied too, because a removal
    could take those tensors away as soon as the lock is released. `last_erasures` is the digest of
    erasures in the snapshot before this one.
    """
    db, copy, pack_files = storage.db, folder / layout.CATALOG, list[Path]()
    storage.require_catalog_file()
    with ExitStack() as reading:
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            if (erasures := storage.erasures.digest()) not in ("", last_erasures):
                db.vacuum()  # The erasure may not have got so far, and free pages are copied too.
            with db.transaction(write=True):
                revision = storage.revisions.ensure_revision()
            reading.enter_context(storage.read())
            storage.revisions.current()  # A transaction takes its snapshot at its first read.
            for data in unsent_packs():
                pack_files.append(folder / f"pack-{len(pack_files)}")
                pack_files[-1].write_bytes(data)
        store_format, extent = db.format(), storage.revisions.extent()
        db.copy_to(copy)
    with closing(Database(copy)) as copied:
        try:
            copied.require_sound()
        except Damaged as error:
            fault = str(error).replace(str(copy), str(db.path))
            raise Damaged(f"Damage is not backed up. {fault}", error.candidates) from error
    return SnapshotExport(revision, store_format, extent, erasures, copy, pack_files)


def count_spooled(storage: Storage, suffix: str = "json") -> int:
    """Count the exchanges in the spool, which no push takes: "json" waiting, or "refused"."""
    return sum(1 for _ in (storage.root / layout.SPOOL).glob(f"*/*.{suffix}"))

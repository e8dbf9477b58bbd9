"""Delete removed States' bytes from the disk, and search the store's files to confirm it."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from manifold.errors import Unavailable
from manifold.storage import layout, snapshot_export
from manifold.storage.byte_search import Needles
from manifold.storage.column_cache import ColumnCache
from manifold.storage.storage import Storage


def scrub(storage: Storage, spaces: Collection[int]) -> None:
    """Purge these spaces' removed States, and all deleted text, from the store's files.

    Call it outside any read or write. It is safe to repeat.
    """
    with storage.write():
        for model in storage.models.all():
            if not set(spaces).isdisjoint(storage.models.space_keys(model)):
                table = storage.swept_table(model)
                table.purge()
                storage.models.set_table_version(model.key, table.version())
        storage.tensor_files.keep_only(storage.states.file_hashes())
        for leftover in ("*.dropped", "*.mended"):
            for folder in (storage.root / layout.TABLES).glob(leftover):
                shutil.rmtree(folder)
    # Taking this lock also deletes a killed push's copy of the catalog.
    with snapshot_export.transfer_lock(storage):
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            is_done = storage.db.vacuum()
        # The caches go last. Emptying the log has waited for every read that began before the
        # erasure, and any of those could have filled a cache with what it still saw.
        caches = [cache for space in spaces for cache in storage.cache_folder(space).glob("*/")]
        caches.append(storage.root / layout.CACHE / "turns")
        ColumnCache.discard([cache for cache in caches if cache.is_dir()])
    if not is_done:
        raise Unavailable(
            "It is removed, but a long read kept the catalog's log from being emptied. Erase it "
            "again."
        )


def files_containing(storage: Storage, needles: Needles) -> Iterator[Path]:
    """Yield the store's files that hold any of these byte strings.

    The catalog is left to a search of its rows, which are all that it holds after `scrub`. Closing
    one of its files here would release SQLite's locks.
    """
    own = [Path(f"{storage.db.path}{suffix}") for suffix in ("", "-wal", "-shm")]
    skipped = [path for path in own if path.exists()]
    for path in sorted(storage.root.rglob("*")) if needles else ():
        try:
            with suppress(FileNotFoundError):
                if (
                    path.is_file()
                    and not any(map(path.samefile, skipped))
                    and needles.in_file(path)
                ):
                    yield path
        except OSError as error:
            raise Unavailable(
                f"It is erased, but {path} could not be searched for what remains of it "
                f"({error.strerror}). Check the file's permissions."
            ) from error

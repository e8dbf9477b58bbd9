"""Delete removed States' bytes from the disk, and search the store's files to confirm it."""

import json
import shutil
import subprocess
import sys
from collections.abc import Collection

from manifold.errors import Unavailable
from manifold.storage import byte_search, layout, row_copies, snapshot_export
from manifold.storage.column_cache import ColumnCache
from manifold.storage.storage import Arrival, Storage


def scrub(storage: Storage, spaces: Collection[int], *, has_tables: bool = True) -> None:
    """Purge these spaces' removed States, and all deleted text, from the store's files.

    Call it outside any read or write. It is safe to repeat.
    """
    with storage.write():
        for model in storage.models.all() if has_tables else ():
            if not set(spaces).isdisjoint(storage.models.space_keys(model)):
                table = storage.swept_table(model)
                table.purge()
                storage.models.set_table_version(model.key, table.version())
        storage.tensor_files.keep_only(storage.states.file_hashes())
        storage.checkpoint_files.keep_only(set(storage.checkpoints.files()))
        for leftover in ("*.dropped", "*.mended"):
            for folder in (storage.root / layout.TABLES).glob(leftover):
                shutil.rmtree(folder)
    # Taking this lock also deletes a killed push's copy of the catalog.
    with snapshot_export.transfer_lock(storage):
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            is_done = storage.db.vacuum()
        # The caches go last. Emptying the log has waited for every read that began before the
        # erasure, and any of those could have filled a cache with what it still saw.
        # Rows go before the sketches are listed, since a sketch is built only while its rows exist.
        ColumnCache.discard(storage.cache_folder(space) / "rows" for space in spaces)
        caches = [cache for space in spaces for cache in storage.cache_folder(space).glob("*/")]
        caches.append(storage.root / layout.CACHE / "turns")
        ColumnCache.discard([cache for cache in caches if cache.is_dir()])
        for space in spaces:
            row_copies.wipe(storage.cache_folder(space))
    storage.announce({space: Arrival() for space in spaces})  # to start on new caches
    if not is_done:
        raise Unavailable(
            "It is removed, but a long read kept the catalog's log from being emptied. Erase it "
            "again."
        )


def files_containing(storage: Storage, needles: Collection[bytes]) -> list[str]:
    """Return the paths of the store's files that contain any of these byte strings.

    Another process does the search, because closing the catalog's file in this one would release
    SQLite's locks.
    """
    if not needles:
        return []
    command = [sys.executable, "-P", byte_search.__file__, str(storage.root)]
    request = json.dumps([needle.hex() for needle in needles])
    search = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    if search.returncode:
        raise Unavailable(
            f"It is erased, but the store could not be searched for what remains of it "
            f"({search.stderr.strip().splitlines()[-1:]}). Check the files' permissions."
        )
    return list(json.loads(search.stdout))

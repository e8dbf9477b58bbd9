"""Clearing the disk of what the catalog no longer lists, and searching it to be sure."""

import json
import shutil
import subprocess
import sys
from collections.abc import Collection

from manifold.errors import Unavailable
from manifold.storage import byte_search, layout, snapshot_export
from manifold.storage.column_cache import ColumnCache
from manifold.storage.storage import Storage


def scrub(storage: Storage, space: int) -> None:
    """After a State of this space was removed. Safe to repeat."""
    with storage.write():
        for model in storage.models.all():
            if space in storage.models.space_keys(model):
                table = storage.swept_table(model)
                table.purge()
                storage.models.set_table_version(model.key, table.version())
        storage.tensor_files.keep_only(storage.states.file_hashes())
        for leftover in ("*.dropped", "*.mended"):
            for folder in (storage.root / layout.TABLES).glob(leftover):
                shutil.rmtree(folder)
    # Only now, so that a search cannot fill them again from the old table.
    caches = [*storage.cache_folder(space).glob("*/"), storage.root / layout.CACHE / "turns"]
    with snapshot_export.transfer_lock(
        storage
    ):  # Which clears a killed push's copy of the catalog.
        ColumnCache.discard([cache for cache in caches if cache.is_dir()])
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            is_done = storage.db.vacuum()
    if not is_done:
        raise Unavailable(
            "The State is removed, but a long read kept the catalog's log from being emptied. "
            "Erase it again."
        )


def files_holding(storage: Storage, needles: Collection[bytes]) -> list[str]:
    """Searched by another process, since closing the catalog here would drop SQLite's locks."""
    if not needles:
        return []
    command = [sys.executable, "-I", byte_search.__file__, str(storage.root)]
    asked = json.dumps([needle.hex() for needle in needles])
    search = subprocess.run(command, input=asked, capture_output=True, text=True, check=False)
    if search.returncode:
        raise Unavailable(
            f"The State is erased, but the store could not be searched for what remains of it "
            f"({search.stderr.strip().splitlines()[-1:]}). Check the files' permissions."
        )
    return list(json.loads(search.stdout))

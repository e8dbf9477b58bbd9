"""Delete removed States' bytes from the disk, and search the store's files to confirm it."""

import json
import shutil
import subprocess
import sys
from collections.abc import Collection

from manifold.errors import Unavailable
from manifold.storage import layout, snapshot_export
from manifold.storage.column_cache import ColumnCache
from manifold.storage.storage import Storage

# Reads hex strings as JSON, and prints the files under a folder that contain any of them.
_SEARCH_SCRIPT = """
import json, mmap, pathlib, sys

def matches(path):
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            return any(data.find(needle) >= 0 for needle in needles)
    except (FileNotFoundError, IsADirectoryError, ValueError):  # Gone, a folder, or empty.
        return False

needles = [bytes.fromhex(text) for text in json.load(sys.stdin)]
paths = sorted(pathlib.Path(sys.argv[1]).rglob("*"))
json.dump([str(path) for path in paths if matches(path)], sys.stdout)
"""


def scrub(storage: Storage, spaces: Collection[int]) -> None:
    """Purge these spaces' removed States from their tables, the tensor files, caches and catalog.

    It is safe to repeat.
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
    # The caches go after the table, so that a search cannot refill them from its old rows.
    caches = [cache for space in spaces for cache in storage.cache_folder(space).glob("*/")]
    caches.append(storage.root / layout.CACHE / "turns")
    # Taking this lock also deletes a killed push's copy of the catalog.
    with snapshot_export.transfer_lock(storage):
        ColumnCache.discard([cache for cache in caches if cache.is_dir()])
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            is_done = storage.db.vacuum()
    if not is_done:
        raise Unavailable(
            "The State is removed, but a long read kept the catalog's log from being emptied. "
            "Erase it again."
        )


def files_containing(storage: Storage, needles: Collection[bytes]) -> list[str]:
    """Return the paths of the store's files that contain any of these byte strings.

    Another process does the search, because closing the catalog's file in this one would release
    SQLite's locks.
    """
    if not needles:
        return []
    command = [sys.executable, "-I", "-c", _SEARCH_SCRIPT, str(storage.root)]
    request = json.dumps([needle.hex() for needle in needles])
    search = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    if search.returncode:
        raise Unavailable(
            f"The State is erased, but the store could not be searched for what remains of it "
            f"({search.stderr.strip().splitlines()[-1:]}). Check the files' permissions."
        )
    return list(json.loads(search.stdout))

"""Detect a catalog that is older than its tables.

Both an older catalog and a killed write leave rows that the catalog does not know, and only a
killed write's may be swept. So after each commit, a file in the table's folder records the
catalog's last seq. A kill or a power cut leaves this watermark too low, which is harmless. Only a
catalog that has gone back in time finds one too high.

The mark counts only States, so a catalog that lacks only names, edges or turns is not found out.
"""

import os
from contextlib import suppress
from pathlib import Path

from manifold.storage import layout

_FILE_NAME = "acknowledged"

OLDER_CATALOG_HINT = (
    "Pull your backup into a new folder, or put back the catalog that belongs to these tables. To "
    f"give up the newer rows and go on with this one, delete {layout.TABLES}/*/{_FILE_NAME}."
)


def mark(table: Path, last_seq: int) -> None:
    """Record the catalog's last seq in a table's folder.

    The file is overwritten in place at a fixed length, so it needs no free space and no reader
    finds it empty.
    """
    descriptor = os.open(table / _FILE_NAME, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, b"%020d\n" % last_seq)
    finally:
        os.close(descriptor)


def highest(root: Path) -> int:
    """Return the highest watermark of the store's tables, or 0 if there is none."""
    found = 0
    for path in (root / layout.TABLES).glob(f"*.lance/{_FILE_NAME}"):
        with suppress(OSError, ValueError):
            found = max(found, int(path.read_bytes()))
    return found

"""Telling a catalog that is older than its tables from a write that was killed.

Either leaves rows that the catalog does not know, and only a killed write's may be swept. So after
each commit a table is marked with the catalog's last seq. A kill or a power cut leaves the mark too
low, which is harmless. Only a catalog that has gone back in time finds one too high.
"""

import os
from contextlib import suppress
from pathlib import Path

from manifold.storage import layout

_MARK = "acknowledged"

OLDER_CATALOG = (
    "Pull your backup into a new folder, or put back the catalog that belongs to these tables. To "
    f"give up the newer rows and go on with this one, delete {layout.TABLES}/*/{_MARK}."
)


def mark(table: Path, last_seq: int) -> None:
    """In place and at one length, so that it needs no room and no reader finds it empty."""
    descriptor = os.open(table / _MARK, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, b"%020d\n" % last_seq)
    finally:
        os.close(descriptor)


def highest(root: Path) -> int:
    found = 0
    for path in (root / layout.TABLES).glob(f"*.lance/{_MARK}"):
        with suppress(OSError, ValueError):
            found = max(found, int(path.read_bytes()))
    return found

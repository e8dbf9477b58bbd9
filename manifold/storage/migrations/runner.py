"""TODO."""

from pathlib import Path

from manifold import files
from manifold.errors import Damaged, Incompatible, InvalidInput, NotFound
from manifold.storage.catalog import database
from manifold.storage.catalog.database import Database
from manifold.storage.layout import (
    CATALOG,
    TABLES,
    WRITE_LOCK,
    disk_errors,
    file_lock,
    make_folder,
)

FORMAT = 1


def open_catalog(root: Path, *, create: bool) -> Database:
    if not (root / CATALOG).exists():
        _create(root, allowed=create)
    db = Database(root / CATALOG)
    version = db.value("PRAGMA user_version")
    if version == FORMAT:
        return db
    db.close()
    if version > FORMAT:
        raise Incompatible(
            f"The store at {root} has format {version}, and this Manifold reads up to {FORMAT}. "
            "Upgrade Manifold; the store has not been touched."
        )
    raise _lost_catalog(root, "is empty, or is not Manifold's")


def _create(root: Path, *, allowed: bool) -> None:
    if root.exists() and not root.is_dir():
        raise InvalidInput(f"{root} is a file, and a store is a folder. Give another path.")
    has_data = any((root / TABLES).glob("*.lance"))
    if (root / CATALOG).exists():
        return  # Another process has just made it.
    if has_data:
        raise _lost_catalog(root, "is missing")
    if not allowed:
        raise NotFound(
            f"There is no store at {root}. `manifold ingest`, `capture` and `pull` make one; or "
            "point --store or MANIFOLD_STORE at yours."
        )
    with disk_errors(root):
        make_folder(root)
        with file_lock(root / WRITE_LOCK):
            if not (root / CATALOG).exists():
                # Built aside, so that a kill cannot leave half a catalog under the real name.
                for leftover in root.glob(f"{CATALOG}*"):
                    leftover.unlink()
                database.create(root / f"{CATALOG}.new", FORMAT)
                files.publish(root / f"{CATALOG}.new", root / CATALOG)


def _lost_catalog(root: Path, problem: str) -> Damaged:
    return Damaged(
        f"The store at {root} is damaged: its {CATALOG} {problem}. Its tables have been left "
        "alone. Pull your backup into a new folder, or ingest into one. Do not put an older "
        "catalog here, since it would not know the newer States."
    )

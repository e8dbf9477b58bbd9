"""Open a store's catalog: create it if it is missing, and migrate it if its format is older.

A migration holds the write lock, so a second process that opens the store waits for it. It also
takes SQLite's exclusive lock, which it cannot get while an older Manifold has the store open.
The folder `migration/` exists from before its first step until its last is tidied up.
"""

import logging
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from manifold import files
from manifold.errors import Damaged, InvalidInput, ManifoldError, NotFound, Unavailable
from manifold.storage import layout
from manifold.storage.catalog.database import PAGE_BYTES, Database
from manifold.storage.migrations import steps, table_rewrite

_log = logging.getLogger("manifold")
_IN_USE_TIMEOUT = 5.0
"""Seconds to wait for other processes to close the store. One that is opening it takes less."""
_FREE_SHARE_WORTH_A_VACUUM = 0.25


def open_catalog(root: Path, *, create: bool) -> Database:
    """Return the catalog of the store at `root`, in the current format.

    Raises:
        NotFound: There is no store, and `create` is false.
        Incompatible: The store is newer than this Manifold.
        Unavailable: It is read-only, or a migration found it in use or ran out of room.
        Damaged: The catalog is lost, or a migration met damage. Lesser damage waits for a query.
    """
    if not (root / layout.CATALOG).exists():
        _create(root, allowed=create)
    current = steps.current_format()
    db = Database(root / layout.CATALOG, max_format=current)
    unfinished = root / layout.MIGRATION
    try:
        # The first look keeps us from queueing on SQLite's lock, which gives up sooner than the
        # write lock. The second catches a migration that has committed in between.
        if unfinished.exists() or _is_older(root, db, current) or unfinished.exists():
            _migrate(root, db, current)
    except BaseException:
        db.close()
        raise
    return db


def would_change(root: Path) -> bool:
    """Return whether opening the store would migrate it, or fail because it is read-only."""
    if (root / layout.MIGRATION).exists() or not _is_writable(root):
        return True
    current = steps.current_format()
    with closing(Database(root / layout.CATALOG, max_format=current)) as db:
        return _is_older(root, db, current)


def copy_to_migrate(root: Path, copy: Path) -> None:
    """Replace the folder `copy` with a writable store that reads as the one at `root`.

    Its tensor files are a link to the original's, since no migration changes them.
    """
    with layout.disk_errors(copy):
        shutil.rmtree(copy, ignore_errors=True)
        copy.mkdir()
        (copy / layout.TENSORS).symlink_to(root / layout.TENSORS)
        paths: list[Path] = []
        if _is_writable(root):  # An older Manifold may be writing to it.
            with closing(Database(root / layout.CATALOG)) as db:
                db.copy_to(copy / layout.CATALOG)
        else:
            paths += root.glob(f"{layout.CATALOG}*")
        paths += [p for part in (layout.TABLES, layout.MIGRATION) for p in (root / part).rglob("*")]
        for path in filter(Path.is_file, paths):
            (target := copy / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def _create(root: Path, *, allowed: bool) -> None:
    if root.exists() and not root.is_dir():
        raise InvalidInput(f"{root} is a file, and a store is a folder. Give another path.")
    catalog = root / layout.CATALOG
    has_data = any((root / layout.TABLES).glob("*.lance"))
    if catalog.exists():
        return  # Another process has just made it.
    if has_data:
        raise _lost_catalog(root, "is missing")
    if layout.is_backup(root):
        raise InvalidInput(
            f"{root} is a backup, and not a store. Make a store from it with `manifold pull {root} "
            f"--store FOLDER`, or read it through `manifold serve --store {root}`."
        )
    if not allowed:
        raise NotFound(
            f"There is no store at {root}. `manifold ingest`, `capture` and `pull` make one; or "
            "point --store or MANIFOLD_STORE at yours."
        )
    with layout.disk_errors(root):
        layout.make_folder(root)
        with layout.file_lock(root / layout.WRITE_LOCK):
            if not catalog.exists():
                # Built aside, so that a kill cannot leave half a catalog under the real name.
                for leftover in root.glob(f"{layout.CATALOG}*"):
                    leftover.unlink()
                draft = root / f"{layout.CATALOG}.new"
                steps.create_catalog(draft, steps.current_format())
                files.publish(draft, catalog)


def _is_older(root: Path, db: Database, current: int) -> bool:
    try:
        db.format()
    except Damaged:
        # A file of whole pages may be worth a repair, for which the store has to open.
        if (size := db.path.stat().st_size) and size % PAGE_BYTES == 0:
            return False
        raise
    except Unavailable:
        pass
    return _read_format(root, db) < current


def _read_format(root: Path, db: Database) -> int:
    try:
        found = db.format()
    except Unavailable:
        _require_writable(root, "SQLite keeps its locks there even to read")
        raise
    if found < 1:
        raise _lost_catalog(root, "is empty, or is not Manifold's")
    return found


def _migrate(root: Path, db: Database, target: int) -> None:
    _require_writable(root, f"it must be migrated to format {target} before this Manifold reads it")
    db.close()  # Or this process would keep the one that has the write lock from migrating.
    with layout.disk_errors(root), layout.file_lock(root / layout.WRITE_LOCK):
        found = _read_format(root, db)
        _finish(root, found)  # What a killed migration has left.
        if found == target:
            return
        layout.make_folder(root / layout.MIGRATION)
        try:
            with closing(db):
                _run_steps(root, db, found, target)
        except BaseException:
            # Only a new connection can tell whether a commit that failed has reached the disk.
            with suppress(OSError, ManifoldError):
                _finish(root, db.format())
            raise
        _reclaim_space(db)
        _finish(root, target)


def _run_steps(root: Path, db: Database, found: int, target: int) -> None:
    if not db.lock_exclusively(_IN_USE_TIMEOUT):
        raise Unavailable(
            f"The store at {root} must be migrated from format {found} to {target}, but another "
            "process has it open. Stop any server, gateway or notebook that runs an older "
            "Manifold on it, then try again; the store has not been touched."
        )
    _log.warning(
        "Migrating the store at %s from format %d to %d. An older Manifold will not open it.",
        *(root, found, target),
    )
    for number in range(found + 1, target + 1):
        stopped = f"The store at {root} is still in format {number - 1}: its migration failed."
        tables = table_rewrite.StoreTables(root, db, number)
        try:
            _delete_caches(root)
            steps.apply_next_step(steps.Migration(db, tables.read_tensors, tables.stage))
        except (OSError, Unavailable) as error:
            cause = str(error.__cause__ or error).split(", /")[0]  # Lance adds its source's path.
            raise Unavailable(
                f"{stopped} The disk refused a write ({cause}). Make room for a second copy of "
                f"{layout.CATALOG} and {layout.TABLES}/, then open it again."
            ) from error
        except (Damaged, sqlite3.DatabaseError) as error:
            raise Damaged(
                f"{stopped} Repair it with a Manifold of that format, or pull your backup into a "
                f"new folder. The cause: {error}",
                getattr(error, "candidates", []),
            ) from error
        table_rewrite.swap_in(root, number)


def _finish(root: Path, committed_format: int) -> None:
    """Swap in the tables of a step that has committed, and delete whatever else was staged."""
    if (folder := root / layout.MIGRATION).exists():
        table_rewrite.swap_in(root, committed_format)
        shutil.rmtree(folder)
        files.sync(root)


def _delete_caches(root: Path) -> None:
    """Delete the search caches, so that no step has to know what they hold."""
    for folder in (root / layout.CACHE).glob("*/"):
        if folder.is_dir():
            shutil.rmtree(folder)
            files.sync(folder.parent)


def _reclaim_space(db: Database) -> None:
    """Shrink the catalog if the steps have left much of it empty, and the disk has the room."""
    with suppress(Unavailable):
        free, pages = db.value("PRAGMA freelist_count"), db.value("PRAGMA page_count")
        if free > _FREE_SHARE_WORTH_A_VACUUM * pages:
            db.vacuum()


def _is_writable(root: Path) -> bool:
    return os.access(root, os.W_OK) and os.access(root / layout.CATALOG, os.W_OK)


def _require_writable(root: Path, reason: str) -> None:
    if not _is_writable(root):
        raise Unavailable(
            f"The store at {root} is read-only, and {reason}. Make it writable, or copy it to a "
            "writable folder and open the copy; the store has not been touched."
        )


def _lost_catalog(root: Path, problem: str) -> Damaged:
    return Damaged(
        f"The store at {root} is damaged: its {layout.CATALOG} {problem}. Its tables have been "
        "left alone. Pull your backup into a new folder, or ingest into one. Do not put an older "
        "catalog here, since it would not know the newer States."
    )

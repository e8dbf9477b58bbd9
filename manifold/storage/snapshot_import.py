"""The store's side of a pull, which is a long write: tensors first, then one catalog commit.

Until that commit the new rows are ones that the catalog does not know, so no read finds them. A
pull that is repeated after a kill keeps those that are right.
"""

import re
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from manifold import limits
from manifold.errors import Conflict, Damaged, ManifoldError, Unavailable
from manifold.schemas import hashing, tensors
from manifold.schemas.backup import DamagedBackup
from manifold.storage import layout
from manifold.storage.catalog.database import Database, each
from manifold.storage.catalog.models import ModelRow, Models
from manifold.storage.catalog.revisions import WATCHER, Remote, Revisions
from manifold.storage.catalog.tensor_locations import TensorLocation, TensorLocations
from manifold.storage.column_cache import ColumnCache
from manifold.storage.storage import Storage


class SnapshotImport:
    def __init__(self, storage: Storage, folder: Path, origin: str) -> None:
        """`origin` names the snapshot, for messages."""
        self._storage = storage
        self._origin = origin
        self.db = Database(folder / layout.CATALOG)
        self.revisions = Revisions(self.db)
        self.tensor_locations = TensorLocations(self.db)
        self.models = Models(self.db)
        with storage.read():
            self.base = storage.revisions.current()
            self.onto_blank = storage.revisions.is_blank()
            self.after = storage.revisions.extent().last_seq
            storage.db.copy_to(self.db.path)

    def close(self) -> None:
        self.db.close()

    def patch_catalog(self, size: int, step: int, patched: Callable[[int, bytes], bytes]) -> None:
        """Turn a copy of the store's catalog into the snapshot's, `step` bytes at a time."""
        with self.db.path.open("r+b") as file:
            for number, offset in enumerate(range(0, size, step)):
                file.seek(offset)
                old = file.read(min(step, size - offset))
                if (new := patched(number, old)) != old:
                    file.seek(offset)
                    file.write(new)
            file.truncate(size)
        try:
            flaw = find_flaw(self.db, self._storage.db)
        except Damaged:
            flaw = "cannot be read"
        if flaw:
            raise self.damaged(f"its catalog {flaw}")

    def missing(self, model: ModelRow) -> Iterator[TensorLocation]:
        """The tensors to fetch, in order. Stray rows of earlier writes are cleared away first."""
        table = self._storage.table(model)
        with self._writing():
            rows = table.ids_after(self.after)
            ids = {each.seq: each.id for each in self._present(model, [seq for seq, _ in rows])}
            counts = Counter(seq for seq, _ in rows)
            right = {seq for seq, found in rows if counts[seq] == 1 and ids.get(seq) == found}
            table.delete(sorted(counts.keys() - right))
        for batch in self.tensor_locations.batches(model.key, self.after):
            yield from (holding for holding in batch if holding.seq not in right)

    def put(self, model: ModelRow, held: Sequence[tuple[TensorLocation, bytes]]) -> None:
        for holding, data in held:
            if len(data) != holding.size or not holding.matches(data):
                raise self.damaged(f"the tensor of {holding.id[:8]} does not match its hash")
        try:
            entries = self.tensor_locations.entries(held)
            found = [(e.draft.id, hashing.checksum(e.vector.tobytes())) for e in entries]
        except (ValueError, TypeError, AttributeError):
            found = []
        if found != [(holding.id, holding.vector_checksum) for holding, _ in held]:
            raise self.damaged("its catalog does not describe its tensors")
        with self._writing():
            for holding, data in held:
                if holding.is_file:
                    self._storage.tensor_files.write(holding.hash, data)
            table = self._storage.table(model)
            table.append(entries)
            table.optimize_if_due()

    def commit(self, remote: Remote) -> None:
        storage = self._storage
        with self._writing():
            for model in self.models.all():
                self._require_whole(model)
            before = {model: storage.models.space_keys(model) for model in storage.models.all()}
            hashes = storage.states.file_hashes()
            erased = erased_turns(storage.db) != erased_turns(self.db)
            kept = {model.table_name for model in self.models.all()}
            for model in before:
                if model.table_name not in kept:
                    storage.mark_table_for_drop(model)
            install(self.db, storage.db, remote)
            with suppress(OSError, ManifoldError):  # The pull is safe, and the rest is upkeep.
                if erased:  # The only way in which a turn's text changes.
                    ColumnCache.discard([storage.root / layout.CACHE / "turns"])
                self._clear_away(before, hashes)

    def damaged(self, problem: str) -> DamagedBackup:
        return DamagedBackup(
            f"{self._origin} is damaged: {problem}. Nothing was pulled. If the store that it came "
            "from is whole, push that to a new prefix."
        )

    def _present(self, model: ModelRow, seqs: list[int]) -> Iterator[TensorLocation]:
        for holding in self.tensor_locations.by_seqs(seqs):
            has_file = not holding.is_file or self._storage.tensor_files.path(holding.hash).exists()
            if holding.model == model.key and has_file:
                yield holding

    def _require_whole(self, model: ModelRow) -> None:
        wanted = sum(map(len, self.tensor_locations.batches(model.key, self.after)))
        if self._storage.table(model).count_after(self.after) != wanted:
            raise Unavailable(
                f"Upkeep of {self._storage.root} swept away what the pull had fetched. Pull again."
            )

    def _clear_away(self, before: dict[ModelRow, list[int]], hashes: set[str]) -> None:
        """What the snapshot has removed."""
        storage = self._storage
        now = storage.models.all()
        for model, spaces in before.items():
            if model.table_name not in {each.table_name for each in now}:
                storage.table(model).drop()
            if model.key not in {each.key for each in now}:
                for space in spaces:
                    shutil.rmtree(storage.cache_folder(space), ignore_errors=True)
        storage.drop_marked_tables()
        storage.delete_unused_files(hashes)
        for model in now:
            if storage.swept_table(model).version():
                storage.maintain_table(model, model.table_version)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        storage = self._storage
        storage.require_catalog_file()
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            revisions = storage.revisions
            if revisions.current() != self.base or (self.onto_blank and not revisions.is_blank()):
                raise Conflict(
                    f"The store at {storage.root} was written to during the pull, and keeps that "
                    "work. Pull into a new folder with --store."
                )
            yield


# MERGED: A catalog that came out of a bucket: checking it, and putting it in the place of the store's.


_IS_WATCHER = f"type = 'trigger' AND name GLOB '{WATCHER}*'"


def is_sound(db: Database) -> bool:
    return bool(db.value("PRAGMA quick_check(1)") == "ok")


def find_flaw(foreign: Database, own: Database) -> str | None:
    """Why it cannot be trusted. Its values become paths and sizes, and its schema is code."""
    for pragma in ("PRAGMA user_version", "PRAGMA page_size"):
        if foreign.value(pragma) != own.value(pragma):
            return "is not Manifold's"
    if _schema(foreign) != _schema(own):
        return "has tables or triggers that are not Manifold's"
    if not is_sound(foreign):
        return "fails SQLite's check"
    if foreign.value(
        "SELECT 1 FROM models WHERE typeof(table_name) != 'text' OR typeof(width) != 'integer' "
        "OR width NOT BETWEEN 1 AND ?",
        limits.WIDTH,
    ) or not all(
        re.fullmatch(r"[a-z0-9-]{1,100}", name)
        for name in foreign.column("SELECT table_name FROM models")
    ):
        return "lists an impossible model"
    if foreign.value(
        "SELECT 1 FROM states WHERE typeof(hash) != 'text' OR length(CAST(hash AS BLOB)) != 32 "
        "OR length(hash) != 32 OR hash GLOB '*[^0-9a-f]*' OR typeof(rows) != 'integer' "
        "OR rows NOT BETWEEN 1 AND ? OR dtype NOT IN (SELECT value FROM json_each(?)) "
        "OR seq NOT IN (SELECT seq FROM details) "
        "OR space NOT IN (SELECT p.key FROM spaces p JOIN models m ON m.key = p.model) "
        "OR seq NOT BETWEEN 1 AND ?",
        limits.FILE_BYTES,
        each(tensors.DTYPES),
        Revisions(foreign).extent().last_seq,
    ):
        return "lists an impossible State"
    return None


def erased_turns(db: Database) -> list[int]:
    return db.column("SELECT turn FROM erased_turns ORDER BY turn")


def install(foreign: Database, own: Database, remote: Remote) -> None:
    """Replace all of `own` in one commit, which its readers see like any other."""
    revisions = Revisions(foreign)
    remotes = [*reversed(Revisions(own).remotes()), remote]
    deletions = own.value("SELECT deletions FROM text_index")
    with foreign.transaction(write=True):
        for name in foreign.column(f"SELECT name FROM sqlite_master WHERE {_IS_WATCHER}"):
            foreign.run('DROP TRIGGER "{}"'.format(name.replace('"', '""')))
        revisions.watch()
        foreign.run("DELETE FROM remotes")
        for known in remotes:
            revisions.note(known)
        # Each store numbers its own table versions and its own indexing. These two call for a
        # sweep of the tables, and for a fresh look at the text index.
        foreign.run("UPDATE models SET table_version = -1")
        foreign.run("UPDATE text_index SET deletions = ? + 1", deletions)
    try:
        with closing(foreign._connect()) as source, closing(own._connect()) as target:
            source.backup(target)
    except sqlite3.DatabaseError as error:
        raise own._explain(error) from error


def _schema(db: Database) -> set[tuple[str, str]]:
    """Without comments and spacing, which are no part of the format."""
    rows = db.all(f"SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND NOT ({_IS_WATCHER})")
    return {(name, re.sub(r"--.*|\s", "", sql)) for name, sql in rows}

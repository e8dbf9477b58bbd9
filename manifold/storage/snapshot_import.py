"""The store's side of a pull: check a snapshot's catalog, migrate it, add its tensors, install it.

A pull is one long write, with the tensors first and then a single commit of the catalog. Until
that commit the catalog does not know the new rows, so no read finds them. A pull that is repeated
after a kill keeps those that are right.
"""

import re
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from manifold import limits
from manifold.errors import Conflict, Damaged, ManifoldError, Unavailable
from manifold.schemas import hashing, tensors
from manifold.schemas.backup import DamagedBackup
from manifold.storage import layout
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.models import ModelRow, Models
from manifold.storage.catalog.revisions import IS_REVISION_TRIGGER, Remote, Revisions
from manifold.storage.catalog.tensor_locations import TensorLocation, TensorLocations
from manifold.storage.column_cache import ColumnCache
from manifold.storage.migrations import steps
from manifold.storage.storage import Storage

FetchedTensors = list[tuple[TensorLocation, bytes]]
"""Tensors as they came out of the bucket, not yet checked."""

TensorFetcher = Callable[[Sequence[TensorLocation]], FetchedTensors]
"""Downloads some tensors of one model, given in the order of their seqs."""


class SnapshotImport:
    """A pull in progress. Its public methods are the stages, in order.

    Args:
        storage: The store to pull into.
        folder: An empty folder, in which the snapshot's catalog is built.
        origin: The snapshot's name, for messages.

    Attributes:
        base_revision: The store's revision when the pull began.
        base_seq: The store's last seq then. Only tensors past it are fetched.
        is_first_pull: Whether the store was blank.
        revisions: Those of the snapshot's catalog.
        models: Likewise.
    """

    def __init__(self, storage: Storage, folder: Path, origin: str) -> None:
        self._storage = storage
        self._folder = folder
        self._origin = origin
        self._db = Database(folder / layout.CATALOG)
        self._locations = TensorLocations(self._db)
        self.revisions = Revisions(self._db)
        self.models = Models(self._db)
        with storage.read():
            self.base_revision = storage.revisions.current()
            self.base_seq = storage.revisions.extent().last_seq
            self.is_first_pull = storage.revisions.is_blank()
            storage.db.copy_to(self._db.path)

    def patch_catalog(
        self, size: int, segment_size: int, patch: Callable[[int, bytes], bytes]
    ) -> None:
        """Turn the copy of the store's catalog into the snapshot's, a segment at a time.

        `patch` takes a segment's number and the bytes that are there, and returns the right ones.
        """
        with self._db.path.open("r+b") as file:
            for number, offset in enumerate(range(0, size, segment_size)):
                file.seek(offset)
                old = file.read(min(segment_size, size - offset))
                if (new := patch(number, old)) != old:
                    file.seek(offset)
                    file.write(new)
            file.truncate(size)

    def check_catalog(self, store_format: int) -> None:
        """Raise DamagedBackup unless the catalog is a sound one of this format."""
        if store_format == self._storage.db.format():
            self._require_like(self._storage.db)
            return
        if store_format < 1:
            raise self.damaged("its catalog is not Manifold's")
        steps.create_catalog(empty := self._folder / "empty.sqlite", store_format)
        with closing(Database(empty)) as reference:
            self._require_like(reference)

    def migrate_catalog(self, fetch: TensorFetcher) -> None:
        """Bring a checked catalog to the store's format, by the steps that a store would take."""
        lacking = self._storage.db.format() - self._db.format()
        if not lacking:
            return
        migration = steps.Migration(self._db, partial(self._read_tensors, fetch))
        try:
            for _ in range(lacking):
                steps.apply_next_step(migration)
        except (sqlite3.DatabaseError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise self.damaged(f"its catalog cannot be migrated ({error})") from error
        self._require_like(self._storage.db)

    def missing_tensors(self, model: ModelRow) -> Iterator[TensorLocation]:
        """Yield the tensors to fetch, in order, after deleting stray rows of earlier writes."""
        table = self._storage.table(model)
        with self._writing():
            rows = table.ids_after(self.base_seq)
            present = self._present(model, [seq for seq, _ in rows])
            ids = {location.seq: location.id for location in present}
            counts = Counter(seq for seq, _ in rows)
            right = {seq for seq, found in rows if counts[seq] == 1 and ids.get(seq) == found}
            table.delete(sorted(counts.keys() - right))
        for batch in self._locations.batches(model.key, self.base_seq):
            yield from (location for location in batch if location.seq not in right)

    def add_tensors(self, model: ModelRow, fetched: FetchedTensors) -> None:
        """Check tensors against their hashes and their States' ids, and write them to the store."""
        self._check_hashes(fetched)
        try:
            entries = self._locations.entries(fetched)
            found = [(e.draft.id, hashing.checksum(e.vector.tobytes())) for e in entries]
        except (ValueError, TypeError, AttributeError):
            found = []
        if found != [(location.id, location.vector_checksum) for location, _ in fetched]:
            raise self.damaged("its catalog does not describe its tensors")
        with self._writing():
            for location, data in fetched:
                if location.is_file:
                    self._storage.tensor_files.write(location.hash, data)
            table = self._storage.table(model)
            table.append(entries)
            table.optimize_if_due()

    def commit(self, remote: Remote) -> None:
        """Make the snapshot's catalog the store's, and then delete what the snapshot lacks."""
        storage = self._storage
        with self._writing():
            for model in self.models.all():
                self._require_all_rows(model)
            spaces = {model: storage.models.space_keys(model) for model in storage.models.all()}
            hashes = storage.states.file_hashes()
            has_erasures = _erased_turns(storage.db) != _erased_turns(self._db)
            kept = {model.table_name for model in self.models.all()}
            for model in spaces:
                if model.table_name not in kept:
                    storage.mark_table_for_drop(model)
            self._reset_local_state(remote)
            storage.db.replace_with(self._db)
            with suppress(OSError, ManifoldError):  # The pull is safe, and the rest is upkeep.
                if has_erasures:  # The only way in which a turn's text changes.
                    ColumnCache.discard([storage.root / layout.CACHE / "turns"])
                self._delete_removed_data(spaces, hashes)

    def close(self) -> None:
        self._db.close()

    def damaged(self, problem: str) -> DamagedBackup:
        """Build the error for a snapshot that has this problem."""
        return DamagedBackup(
            f"{self._origin} is damaged: {problem}. Nothing was pulled. If the store that it came "
            "from is whole, push that to a new prefix."
        )

    def _require_like(self, reference: Database) -> None:
        try:
            flaw = _find_flaw(self._db, reference)
        except Damaged:
            flaw = "cannot be read"
        if flaw:
            raise self.damaged(f"its catalog {flaw}")

    def _read_tensors(self, fetch: TensorFetcher, wanted: Sequence[TensorLocation]) -> list[bytes]:
        """Get tensors for a migration step: from the store if it has them, else from the bucket."""
        storage, found = self._storage, dict[str, bytes]()
        for batch in storage.tensor_locations.batches_of([location.id for location in wanted]):
            ids = [location.id for location in batch]
            found |= zip(ids, storage.tensor_bytes(batch), strict=True)
        if lacking := [location for location in wanted if location.id not in found]:
            found |= {location.id: data for location, data in fetch(lacking)}
        self._check_hashes([(location, found[location.id]) for location in wanted])
        return [found[location.id] for location in wanted]

    def _check_hashes(self, fetched: FetchedTensors) -> None:
        for location, data in fetched:
            if len(data) != location.size or not location.matches(data):
                raise self.damaged(f"the tensor of {location.id[:8]} does not match its hash")

    def _present(self, model: ModelRow, seqs: list[int]) -> Iterator[TensorLocation]:
        """Yield the model's States at these seqs, but for those whose tensor file is missing."""
        files = self._storage.tensor_files
        for location in self._locations.by_seqs(seqs):
            has_file = not location.is_file or files.path(location.hash).exists()
            if location.model == model.key and has_file:
                yield location

    def _require_all_rows(self, model: ModelRow) -> None:
        wanted = sum(map(len, self._locations.batches(model.key, self.base_seq)))
        if self._storage.table(model).count_after(self.base_seq) != wanted:
            raise Unavailable(
                f"Upkeep of {self._storage.root} swept away what the pull had fetched. Pull again."
            )

    def _reset_local_state(self, remote: Remote) -> None:
        """Replace whatever in the snapshot's catalog describes the store that pushed it."""
        remotes = [*reversed(self._storage.revisions.remotes()), remote]
        deletions = self._storage.db.value("SELECT deletions FROM text_index")
        with self._db.transaction(write=True):
            self.revisions.drop_triggers()  # `_find_flaw` has not checked their code.
            self.revisions.create_triggers()
            self._db.run("DELETE FROM remotes")
            for known in remotes:
                self.revisions.save_remote(known)
            # Each store numbers its own table versions and its own indexing. These two call for
            # a sweep of the tables, and for a fresh look at the text index.
            self._db.run("UPDATE models SET table_version = -1")
            self._db.run("UPDATE text_index SET deletions = ? + 1", deletions)

    def _delete_removed_data(self, spaces: dict[ModelRow, list[int]], hashes: set[str]) -> None:
        """Given the spaces and tensor files from before the commit, delete those that are gone."""
        storage = self._storage
        now = storage.models.all()
        for model, keys in spaces.items():
            if model.table_name not in {kept.table_name for kept in now}:
                storage.table(model).drop()
            if model.key not in {kept.key for kept in now}:
                for space in keys:
                    shutil.rmtree(storage.cache_folder(space), ignore_errors=True)
        storage.drop_marked_tables()
        storage.delete_unused_files(hashes)
        for model in now:
            if storage.swept_table(model).version():
                storage.maintain_table(model, model.table_version)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the write lock, provided that nobody has written since the pull began."""
        storage, revisions = self._storage, self._storage.revisions
        storage.require_catalog_file()
        with layout.file_lock(storage.root / layout.WRITE_LOCK):
            if revisions.current() != self.base_revision or (
                self.is_first_pull and not revisions.is_blank()
            ):
                raise Conflict(
                    f"The store at {storage.root} was written to during the pull, and keeps that "
                    "work. Pull into a new folder with --store."
                )
            yield


def _find_flaw(pulled: Database, reference: Database) -> str | None:
    """Say why a pulled catalog cannot be trusted, given a sound one of the same format.

    Its schema is code, and its values become paths and sizes. This runs before a migration as well
    as after it, so its queries must suit every format.
    """
    for pragma in ("PRAGMA user_version", "PRAGMA page_size"):
        if pulled.value(pragma) != reference.value(pragma):
            return "is not Manifold's"
    if _schema(pulled) != _schema(reference):
        return "has tables or triggers that are not Manifold's"
    if not pulled.passes_quick_check():
        return "fails SQLite's check"
    if pulled.value(
        "SELECT 1 FROM models WHERE typeof(table_name) != 'text' OR typeof(width) != 'integer' "
        "OR width NOT BETWEEN 1 AND ?",
        limits.WIDTH,
    ) or not all(
        re.fullmatch(r"[a-z0-9-]{1,100}", name)
        for name in pulled.column("SELECT table_name FROM models")
    ):
        return "lists an impossible model"
    if pulled.value(
        "SELECT 1 FROM states WHERE typeof(hash) != 'text' OR length(CAST(hash AS BLOB)) != 32 "
        "OR length(hash) != 32 OR hash GLOB '*[^0-9a-f]*' OR typeof(rows) != 'integer' "
        f"OR rows NOT BETWEEN 1 AND ? OR dtype NOT IN {EACH} "
        "OR seq NOT IN (SELECT seq FROM details) "
        "OR space NOT IN (SELECT p.key FROM spaces p JOIN models m ON m.key = p.model) "
        "OR seq NOT BETWEEN 1 AND ?",
        limits.FILE_BYTES,
        each(tensors.DTYPES),
        Revisions(pulled).extent().last_seq,
    ):
        return "lists an impossible State"
    return None


def _schema(db: Database) -> set[tuple[str, str]]:
    """Return each object's name and SQL, less comments and spacing, which no format fixes."""
    rows = db.all(
        f"SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND NOT ({IS_REVISION_TRIGGER})"
    )
    return {(name, re.sub(r"--.*|\s", "", sql)) for name, sql in rows}


def _erased_turns(db: Database) -> list[int]:
    return db.column("SELECT turn FROM erased_turns ORDER BY turn")

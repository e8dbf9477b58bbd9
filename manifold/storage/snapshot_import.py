"""The store's side of a pull: add a snapshot's tensors, and then install its catalog.

A pull is one long write, with the tensors first and then a single commit of the catalog. Until
that commit the catalog does not know the new rows, so no read finds them. A pull that is repeated
after a kill keeps those that are right.
"""

import secrets
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from manifold.errors import Conflict, Damaged, ManifoldError, Unavailable
from manifold.schemas import hashing, names
from manifold.storage import layout, pending_scrubs
from manifold.storage.catalog.checkpoints import CheckpointRow, Checkpoints
from manifold.storage.catalog.models import ModelRow, Models
from manifold.storage.catalog.revisions import Remote
from manifold.storage.catalog.tensor_locations import TensorLocation, TensorLocations
from manifold.storage.checkpoint_files import CheckpointFiles
from manifold.storage.column_cache import ColumnCache
from manifold.storage.snapshot_catalog import FetchedTensors, SnapshotCatalog
from manifold.storage.storage import Storage


class SnapshotImport:
    """A pull in progress. Its public methods are the stages, in order.

    Args:
        storage: The store to pull into.
        catalog: The snapshot's, still empty. It gets a copy of the store's own, to be patched.

    Attributes:
        base_revision: The store's revision when the pull began.
        base_seq: The store's last seq then.
        is_first_pull: Whether the store was blank.
        after_seq: The store lacks no tensor up to this seq. It is lower than `base_seq` only if a
            partial pull has left States out.
        models: Those of the snapshot's catalog.
    """

    def __init__(self, storage: Storage, catalog: SnapshotCatalog) -> None:
        self._storage = storage
        self._catalog = catalog
        self._db = catalog.db
        self._locations = TensorLocations(self._db)
        self._checkpoints = Checkpoints(self._db)
        self.models = Models(self._db)
        with storage.read():
            self.base_revision = storage.revisions.current()
            self.base_seq = storage.revisions.extent().last_seq
            self.is_first_pull = storage.revisions.is_blank()
            partial = storage.revisions.partial_pull()
            storage.db.copy_to(self._db.path)
        # A first pull that was killed may have left tensors that have been erased since.
        self._had_data = not self.is_first_pull or any(
            (storage.root / folder).exists()
            for folder in (layout.TABLES, layout.TENSORS, layout.CHECKPOINTS)
        )
        # Once it has been edited, a partial copy is a store like any other.
        self._partial = partial if partial and partial.revision == self.base_revision else None
        self.after_seq = 0 if self._partial else self.base_seq

    def loses_no_work(self) -> bool:
        """Return whether the snapshot descends from the store, or from what that is a part of."""
        descends_from = self._catalog.revisions.descends_from
        if self._partial and descends_from(self._partial.source_revision):
            return True
        return self.is_first_pull or descends_from(self.base_revision)

    def count_missing(self) -> int:
        """Count the States that the snapshot has and the store lacks."""
        return self._catalog.revisions.added_since(self.base_seq, 0)[0] + len(self._left_out())

    def missing_tensors(self, model: ModelRow) -> Iterator[TensorLocation]:
        """Yield the tensors to fetch, in order, after deleting stray rows of earlier writes."""
        with self._writing():
            rows = self._new_rows(model)
            present = self._present(model, [seq for seq, _ in rows])
            ids = {location.seq: location.id for location in present}
            counts = Counter(seq for seq, _ in rows)
            right = {seq for seq, found in rows if counts[seq] == 1 and ids.get(seq) == found}
            self._storage.table(model).delete(sorted(counts.keys() - right))
        yield from (each for each in self._new_locations(model) if each.seq not in right)

    def add_tensors(self, model: ModelRow, fetched: FetchedTensors) -> None:
        """Check tensors against their States' ids, and write them to the store."""
        try:
            entries = self._locations.entries(fetched)
            found = [(e.draft.id, hashing.checksum(e.vector.tobytes())) for e in entries]
        except (ValueError, TypeError, AttributeError):
            found = []
        if found != [(location.id, location.vector_checksum) for location, _ in fetched]:
            raise self._catalog.damaged("its catalog does not describe its tensors")
        with self._writing():
            for location, data in fetched:
                if location.is_file:
                    self._storage.tensor_files.write(location.hash, data)
            table = self._storage.table(model)
            table.append(entries)
            table.optimize_if_due()

    def add_checkpoints(
        self, download: Callable[[str, CheckpointFiles], bool]
    ) -> list[CheckpointRow]:
        """Fetch the checkpoints' files that the store lacks. Returns those left without one."""
        own, known = self._storage.checkpoint_files, self._storage.checkpoints.files()
        fetched, lost = CheckpointFiles(self._db.path.with_name("fetched")), set()
        for digest in self._checkpoints.files():
            if not (isinstance(digest, str) and names.FULL_ID.fullmatch(digest)):
                raise self._catalog.damaged("its catalog lists an impossible checkpoint")
            if own.path(digest).exists() and (digest in known or own.view(digest)):
                continue
            if download(digest, fetched):
                with self._writing():
                    own.take(digest, fetched)
            else:
                lost.add(digest)
        rows = self._checkpoints.all(with_removed=True)
        return self._checkpoints.with_descendants(row.key for row in rows if row.hash in lost)

    def leave_out(
        self,
        lost: list[str],
        unusable: list[CheckpointRow],
        url: str,
        on_removed: Callable[[Storage, Sequence[str]], None],
    ) -> None:
        """Remove States and checkpoints from the snapshot, which becomes a history of its own."""
        revision = self._catalog.revisions.current()
        assert revision is not None
        with closing(Storage(self._db.path.parent, create=False)) as pulled, pulled.write():
            pulled.revisions.drop_triggers()  # Their code has not been checked.
            pulled.states.tombstone(lost)
            pulled.checkpoints.remove(row.key for row in unusable)
            on_removed(pulled, lost)
            pulled.revisions.begin_partial_history(url, revision, lost)
            # Searches go by these counters, which must not recur when the States come back.
            pulled.db.run("UPDATE spaces SET renames = renames + ?", secrets.randbits(48))

    def commit(self, remote: Remote) -> None:
        """Make the snapshot's catalog the store's, and then delete what the snapshot lacks."""
        storage = self._storage
        with self._writing():
            for model in self.models.all():
                self._require_all_rows(model)
            files, old_files = self._checkpoints.files(), storage.checkpoints.files()
            if not all(storage.checkpoint_files.path(digest).exists() for digest in files):
                raise self._swept()
            spaces = {model: storage.models.space_keys(model) for model in storage.models.all()}
            hashes = storage.states.file_hashes()
            if self._had_data:
                pending_scrubs.mark_pulled(storage, self._db)
            kept = {model.table_name for model in self.models.all()}
            for model in spaces:
                if model.table_name not in kept:
                    storage.mark_table_for_drop(model)
            self._reset_local_state(remote)
            storage.db.replace_with(self._db)
            with suppress(OSError, ManifoldError):  # The pull is safe, and the rest is upkeep.
                if self._partial:  # The caches expect no State to arrive before their last.
                    ColumnCache.discard(storage.root.glob(f"{layout.CACHE}/space-*/*/"))
                storage.checkpoint_files.sweep(files, old_files)
                self._delete_removed_data(spaces, hashes)

    def commit_catalog(self, remote: Remote) -> None:
        """Like `commit`, for a store that holds no tensors and so skips the other stages."""
        with self._writing():
            self._reset_local_state(remote)
            self._storage.db.replace_with(self._db)

    def _left_out(self) -> list[TensorLocation]:
        """Return the snapshot's States that an earlier partial pull had to leave out."""
        batches = self._locations.batches_of(self._partial.lost if self._partial else [])
        return sorted(each for batch in batches for each in batch if each.seq <= self.base_seq)

    def _new_locations(self, model: ModelRow) -> Iterator[TensorLocation]:
        yield from (location for location in self._left_out() if location.model == model.key)
        for batch in self._locations.batches(model.key, self.base_seq):
            yield from batch

    def _new_rows(self, model: ModelRow) -> list[tuple[int, str]]:
        """Return the table's (seq, id) at the seqs that this pull is to fill."""
        gaps = {location.seq for location in self._left_out()}
        rows = self._storage.table(model).ids_after(self.after_seq)
        return [(seq, found) for seq, found in rows if seq > self.base_seq or seq in gaps]

    def _present(self, model: ModelRow, seqs: list[int]) -> Iterator[TensorLocation]:
        """Yield the model's States at these seqs, but for those that must be fetched again."""
        for location in self._locations.by_seqs(seqs):
            if location.model != model.key:
                continue
            if not location.is_file or self._has_file_and_vector(model, location):
                yield location

    def _has_file_and_vector(self, model: ModelRow, location: TensorLocation) -> bool:
        try:  # A pull that was killed in an older format has left that format's vector.
            self._storage.vectors(model, [location])
        except Damaged:
            return False
        return self._storage.tensor_files.path(location.hash).exists()

    def _require_all_rows(self, model: ModelRow) -> None:
        if len(self._new_rows(model)) != sum(1 for _ in self._new_locations(model)):
            raise self._swept()

    def _swept(self) -> Unavailable:
        return Unavailable(
            f"Upkeep of {self._storage.root} swept away what the pull had fetched. Pull again."
        )

    def _reset_local_state(self, remote: Remote) -> None:
        """Replace whatever in the snapshot's catalog describes the store that pushed it."""
        revisions = self._catalog.revisions
        remotes = [*reversed(self._storage.revisions.remotes()), remote]
        deletions = self._storage.db.value("SELECT deletions FROM text_index")
        with self._db.transaction(write=True):
            revisions.drop_triggers()  # Their code has not been checked.
            revisions.create_triggers()
            self._db.run("DELETE FROM remotes")
            for known in remotes:
                revisions.save_remote(known)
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

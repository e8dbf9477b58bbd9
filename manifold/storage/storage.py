"""`Storage`: the SQLite catalog, the Lance tables and the tensor files, kept consistent.

A write takes the lock, puts its tensors on disk, and then commits the catalog. A kill before that
commit leaves orphan rows in a table. No read finds them, and the next write to that table sweeps
them. `watermarks` keeps acknowledged rows from being mistaken for orphans.
"""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from manifold.errors import Damaged, ManifoldError, NotFound
from manifold.schemas import hashing, tensors
from manifold.schemas.metadata import Labels
from manifold.schemas.states import Loader, Payload, Space, State, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage import layout, threads, transfer_status, watermarks
from manifold.storage.catalog.aliases import Aliases
from manifold.storage.catalog.artifacts import Artifacts
from manifold.storage.catalog.checkpoints import Checkpoints
from manifold.storage.catalog.conversations import Conversations
from manifold.storage.catalog.edges import Edges
from manifold.storage.catalog.erasures import Erasures
from manifold.storage.catalog.experiments import Experiments
from manifold.storage.catalog.labels import StateLabels
from manifold.storage.catalog.models import ModelRow, Models, SpaceRow
from manifold.storage.catalog.recalls import Recalls
from manifold.storage.catalog.receipts import Receipts
from manifold.storage.catalog.revisions import Revisions
from manifold.storage.catalog.search_pool import PoolFilter, PoolMember, SearchPool
from manifold.storage.catalog.states import Entry, States, VectorRef
from manifold.storage.catalog.tensor_locations import TensorLocation, TensorLocations
from manifold.storage.catalog.text_index import TextIndex
from manifold.storage.catalog.turns import Exchanges, Turns
from manifold.storage.checkpoint_files import CheckpointFiles
from manifold.storage.label_cache import LabelCache
from manifold.storage.migrations import runner
from manifold.storage.remote_drafts import Destination, FragmentWriter, RemoteDraft
from manifold.storage.tensor_files import TensorFiles

if TYPE_CHECKING:
    from manifold.storage.lance_table import LanceTable

T = TypeVar("T")

_log = logging.getLogger("manifold")
_NEEDS_SWEEP = -1  # A `table_version` that no table has.
_DROP_MARK = ".doomed"
_READ_ATTEMPTS = 3
_ARRIVAL_BYTES = 256 * 2**20


@dataclass
class Arrival:
    """The States that a space has gained."""

    count: int = 0
    vectors: dict[int, Array] = field(default_factory=dict)
    """By seq, those of their vectors that are still in memory."""


class _WriteState(threading.local):
    """The current thread's write."""

    after_commit: list[Callable[[], None]] | None = None
    """The callbacks to run after the commit, or None outside a write."""
    remote_drafts: dict[int, list[tuple[int, RemoteDraft]]] | None = None
    """Inside `write_remote`, each model's (seq, draft) pairs whose tensors are still to write."""
    arrivals: dict[int, Arrival]
    """By space."""
    held_bytes = 0


class Storage:
    """An open store folder, safe to share between threads.

    Its attributes (`states`, `turns`, `edges` and so on) query the catalog. Its methods do whatever
    also touches tensors. Every change belongs inside `write()`.
    """

    def __init__(self, root: Path, *, create: bool = True, keep_tensors: bool = True) -> None:
        """Open the store at `root`. Without `keep_tensors`, `append` writes only the catalog."""
        self.root = root
        self.db = runner.open_catalog(root, create=create)
        self._catalog_inode = self.db.path.stat().st_ino
        self.tensor_files = TensorFiles(root / layout.TENSORS)
        self.checkpoint_files = CheckpointFiles(root / layout.CHECKPOINTS)
        self._tables: dict[int, LanceTable] = {}
        self._write = _WriteState()
        self._keep_tensors = keep_tensors
        self.on_arrival: Callable[[Mapping[int, Arrival]], None] = lambda arrivals: None
        """Search sets this, to build its caches. It gets the spaces' keys."""
        self.models = Models(self.db)
        self.loader = Loader(self.payload, self.read_labels, self.read_unscoped_labels)
        self.states = States(self.db, self.loader)
        self.labels = StateLabels(self.db)
        self.label_columns = LabelCache(self.db, self.labels, self.cache_folder)
        self.tensor_locations = TensorLocations(self.db)
        self.search_pool = SearchPool(self.db)
        self.edges = Edges(self.db)
        self.turns = Turns(self.db)
        self.conversations = Conversations(self.db)
        self.text_index = TextIndex(self.db)
        self.erasures = Erasures(self.db, self.text_index)
        self.aliases = Aliases(self.db)
        self.exchanges = Exchanges(self.db)
        self.experiments = Experiments(self.db)
        self.artifacts = Artifacts(self.db)
        self.checkpoints = Checkpoints(self.db)
        self.recalls = Recalls(self.db)
        self.receipts = Receipts(self.db)
        self.revisions = Revisions(self.db)
        if (url := transfer_status.unfinished_first_pull(root)) and self.revisions.is_blank():
            _log.warning(
                "The store at %s is empty because a pull of %r has not finished. Pulling again "
                "takes it up.",
                *(root, url),
            )

    def __reduce__(self) -> tuple[Callable[[], "Storage"], tuple[()]]:
        """Pickle as the folder's path, so that another process opens the store anew."""
        return partial(Storage, self.root, create=False), ()

    @property
    def is_dry_run(self) -> bool:
        """Whether this is the throwaway copy that `dry_run` yields."""
        return not self._keep_tensors

    def close(self) -> None:
        self.db.close()
        self._tables.clear()

    def read(self) -> AbstractContextManager[object]:
        """Open a read transaction, so that several reads see one snapshot of the catalog."""
        return self.db.transaction()

    def read_tensors(self, reader: Callable[[], T]) -> T:
        """Run `reader` in a read transaction, and retry on a newer snapshot if it raises Damaged.

        A State that is removed during the read loses its tensor, which looks like damage.
        """
        for _ in range(_READ_ATTEMPTS - 1):
            with suppress(Damaged), self.read():
                return reader()
        with self.read():
            return reader()

    @contextmanager
    def write(self) -> Iterator[None]:
        """Take the write lock and open an atomic, durable transaction. A nested write joins it."""
        if self._write.after_commit is not None:
            yield
            return
        self.require_catalog_file()
        with layout.disk_errors(self.root), layout.file_lock(self.root / layout.WRITE_LOCK):
            self.require_current_catalog()
            self.drop_marked_tables()
            callbacks = self._write.after_commit = []
            arrivals = self._write.arrivals = {}
            try:
                with self.db.transaction(write=True), self.experiments.marking():
                    yield
            finally:
                self._write.after_commit, self._write.arrivals, self._write.held_bytes = None, {}, 0
            for callback in callbacks:
                try:
                    callback()
                except (OSError, ManifoldError) as error:
                    # The write is committed, and a later write finishes the cleanup.
                    _log.warning("Upkeep of %s was put off: %s", self.root, error)
        self.announce(arrivals)

    def announce(self, arrivals: Mapping[int, Arrival]) -> None:
        """Tell `on_arrival` of States that are committed. Call it outside the write lock."""
        # The write stands whatever happens here, and a query meets the same trouble and reports it.
        with suppress(OSError, ManifoldError):
            if arrivals:
                self.on_arrival(arrivals)

    @contextmanager
    def write_remote(self, write_fragments: FragmentWriter) -> Iterator[None]:
        """Open a write in which `append` takes `RemoteDraft`s, whose tensors are on workers.

        `write_fragments` has the workers write those tensors just before the commit.
        """
        with self.write():
            remote_drafts = self._write.remote_drafts = {}
            try:
                yield
            finally:
                self._write.remote_drafts = None
            for key, numbered in remote_drafts.items():
                table = self.table(model := self.models.by_key(key))
                layout.make_folder(table.path / "data")
                written = write_fragments(Destination(self.root, table.path, model.width), numbered)
                self.models.set_table_version(key, version := table.commit_fragments(written))
                self._after_commit(partial(self.maintain_table, model, version))
            self._after_commit(self.tensor_files.delete_unfinished)

    def savepoint(self) -> AbstractContextManager[None]:
        """Open a part of a write whose catalog changes are undone if it raises a ManifoldError."""
        return self.db.savepoint()

    @contextmanager
    def dry_run(self) -> Iterator["Storage"]:
        """Yield a throwaway copy of the catalog, which accepts writes and stores no tensors."""
        with layout.disk_errors(self.root), tempfile.TemporaryDirectory() as folder:
            self.db.copy_to(Path(folder, layout.CATALOG))
            copy = Storage(Path(folder), keep_tensors=False)
            try:
                yield copy
            finally:
                copy.close()

    def append(
        self, model: ModelRow, drafts: Sequence[StateDraft], seqs: Sequence[int] | None = None
    ) -> None:
        """Store new States of one model. Call it inside a write.

        A shard gives the `seqs` that they have in the backup, which must follow the model's last.
        """
        spaces = {
            (layer, site): self.models.ensure_space(model, layer, site)
            for layer, site in dict.fromkeys((draft.layer, draft.site) for draft in drafts)
        }
        if (remote_drafts := self._write.remote_drafts) is not None:
            numbered = list(enumerate(cast(Sequence[RemoteDraft], drafts), self.states.next_seq()))
            if self._keep_tensors:
                if model.key not in remote_drafts:
                    self.swept_table(model)  # Before a killed write's seqs are reused.
                remote_drafts.setdefault(model.key, []).extend(numbered)
            self.states.insert([d.entry(seq, spaces[d.layer, d.site]) for seq, d in numbered])
            for draft in drafts:
                self._arrival(spaces[draft.layer, draft.site]).count += 1
            return
        seqs = seqs or range(first := self.states.next_seq(), first + len(drafts))
        vectors, flags = tensors.search_vectors([d.payload.tensor for d in drafts], model.width)
        entries = [
            Entry.with_vector(seq, spaces[draft.layer, draft.site], draft, vector, flag)
            for seq, draft, vector, flag in zip(seqs, drafts, vectors, flags, strict=True)
        ]
        if not self._keep_tensors:
            self.states.insert(entries)
            return
        for entry in entries:
            (arrival := self._arrival(entry.space)).count += 1
            if self._write.held_bytes < _ARRIVAL_BYTES:
                arrival.vectors[entry.seq] = entry.vector
                self._write.held_bytes += entry.vector.nbytes
            if entry.needs_file:
                self.tensor_files.write(entry.hash, entry.draft.payload.tensor.tobytes())
        table = self.swept_table(model)
        # Insert catalog rows while Lance does its I/O. Its thread gets the records ready-made,
        # because any Python there would have to take turns with this one.
        records = table.records(entries, vectors)
        with ThreadPoolExecutor(1) as disk:
            appending = threads.submit_or_run(disk, table.append_records, records)
            self.states.insert(entries)
            version = appending.result()
        self.models.set_table_version(model.key, version)
        self._after_commit(lambda: self.maintain_table(model, version))

    def remove(self, states: Sequence[State]) -> None:
        """Replace States of one model with tombstones. Call it inside a write.

        Their tensors are deleted after the commit.
        """
        model = self.models.get(states[0].model)
        seqs = [self.vector_ref(state).seq for state in states]
        self.states.tombstone([state.id for state in states])
        self.models.set_table_version(model.key, _NEEDS_SWEEP)

        def delete_data() -> None:
            table = self.table(model)
            if table.version() == model.table_version:
                table.delete(seqs)
            else:
                self.swept_table(model)
            self.maintain_table(model, _NEEDS_SWEEP)
            if files := {s.hash for s in states if not tensors.fits_in_vector(s.rows, s.dtype)}:
                self.delete_unused_files(files)

        self._after_commit(delete_data)

    def remove_unswept(self, ids: Sequence[str], models: Sequence[ModelRow]) -> None:
        """Like `remove`, for States of these models whose data the caller will scrub."""
        self.states.tombstone(ids)
        for model in models:
            self.models.set_table_version(model.key, _NEEDS_SWEEP)

    def remove_model(self, model: ModelRow) -> list[str]:
        """Remove a model and all its States, and return their ids. Call it inside a write."""
        spaces = self.models.space_keys(model)
        ids, hashes = self.states.ids_in(spaces), self.states.file_hashes()
        self.states.tombstone(ids)
        self.remove_checkpoints(row.key for row in self.checkpoints.all() if row.model == model.key)
        self.models.delete(model)
        mark = self.mark_table_for_drop(model)

        def delete_data() -> None:
            self.table(model).drop()
            mark.unlink()
            self.delete_unused_files(hashes)
            for space in spaces:
                shutil.rmtree(self.cache_folder(space), ignore_errors=True)

        self._after_commit(delete_data)
        return ids

    def remove_checkpoints(self, keys: Iterable[int], replaced: Iterable[str] = ()) -> None:
        """Remove checkpoints. Call it inside a write.

        After the commit, the files that nothing needs go: theirs, and those `replaced`.
        """
        released = {*replaced, *(row.hash for row in self.checkpoints.remove(keys))}
        self._after_commit(lambda: self.checkpoint_files.sweep(self.checkpoints.files(), released))

    def payload(self, state: State) -> Payload:
        """Read a State's tensor, checked against its hash, with the rest of its payload."""
        return self.read_tensors(lambda: self._read_payload(state))

    def read_labels(self, ids: Sequence[str]) -> list[Labels]:
        """Return these States' text and metadata, in order. Raises NotFound if one is gone."""
        found = self.labels.of(ids)
        for missing in set(ids) - found.keys():
            raise removed_error(missing[:8])
        return [found[state_id] for state_id in ids]

    def read_unscoped_labels(self, ids: Sequence[str]) -> list[Labels]:
        """Like `read_labels`, but a State that has a scope, or is gone, gets empty ones."""
        from manifold.storage.scopes import owners

        with self.read():
            states = self.states.by_ids(ids)
            found = self.labels.of([each.id for each in states if not any(owners(self, each))])
        return [found.get(state_id, Labels()) for state_id in ids]

    def space_row(self, space: Space) -> SpaceRow:
        """Return a space's key and counters. Raises NotFound if the store has no such space."""
        with self.read():
            if row := self.models.space(self.models.get(space.model), space.layer, space.site):
                return row
        raise NotFound(f"The store has no States of {space}. `manifold model ls` lists its spaces.")

    def tensors(self, ids: Sequence[str]) -> Iterator[Array]:
        """Yield these States' tensors in order, checked and read-only, using bounded memory."""
        for missing in set(ids) - self.states.present(ids):
            raise removed_error(missing[:8])
        for batch in self.tensor_locations.batches_of(ids):
            for location, data in zip(batch, self.tensor_bytes(batch), strict=True):
                yield location.tensor_from(data)

    def tensor_bytes(self, locations: Sequence[TensorLocation]) -> list[bytes]:
        """Read the bytes of tensors of one model, and check each against its hash."""
        in_table = [location for location in locations if not location.is_file]
        rows = iter(
            self.vectors(self.models.by_key(in_table[0].model), in_table) if in_table else ()
        )
        found = []
        for location in locations:
            if location.is_file:
                found.append(self.tensor_files.read(location.hash))
            else:
                found.append(location.bytes_from_vector(next(rows)))
            if not location.matches(found[-1]):
                raise _damaged_error(location.id)
        return found

    def vectors(
        self, model: ModelRow, refs: Sequence[VectorRef | PoolMember | TensorLocation]
    ) -> Array:
        """Read these States' float32 search vectors, and check each against its checksum."""
        table = self.table(model)
        return _retrying(table, lambda: _read_checked(table, refs))

    def ensure_vector_index(self, model: ModelRow) -> None:
        """Build or extend the model's approximate index if too many rows are outside it."""
        if _retrying(table := self.table(model), table.index_is_due):
            with self.write():
                if self.swept_table(model).index_is_due():
                    table.build_index()
                self.models.set_table_version(model.key, table.version())

    def approximate_neighbors(
        self, model: ModelRow, space: Space, vector: Array, count: int, pool: PoolFilter
    ) -> list[int]:
        """Return the seqs of the `count` rows that Lance's approximate index ranks nearest.

        They may include rows outside `pool`, so the caller must check each.
        """
        table = self.table(model)
        # A filter costs Lance more than the search, and the caller checks each result anyway.
        is_only_space = self.models.space_keys(model) == [pool.space]
        skips_filter = is_only_space and pool.is_unfiltered and len(pool.but) < 2
        within = None if skips_filter else (space, pool)
        query = vector.astype("f4")
        return _retrying(table, lambda: table.approximate_neighbors(query, count, within))

    def vector_ref(self, state: State) -> VectorRef:
        """Return where a State's vector is. Raises NotFound if the State has been removed."""
        if ref := self.states.vector_ref(state.id):
            return ref
        raise removed_error(str(state))

    def has_older_catalog(self) -> bool:
        """Return whether the tables hold acknowledged rows that are newer than the catalog."""
        return watermarks.highest(self.root) >= self.states.next_seq()

    def cache_folder(self, space: int) -> Path:
        """Return the folder of a space's search caches, which may not exist."""
        return self.root / layout.CACHE / f"space-{space}"

    def table(self, model: ModelRow) -> "LanceTable":
        """Return the model's Lance table as it is, perhaps with orphan rows."""
        if model.key not in self._tables or self._tables[model.key].path.stem != model.table_name:
            from manifold.storage.lance_table import LanceTable  # Lance is slow to import.

            path = self.root / layout.TABLES / f"{model.table_name}.lance"
            self._tables[model.key] = LanceTable(path, model.width)
        return self._tables[model.key]

    def swept_table(self, model: ModelRow) -> "LanceTable":
        """Return the model's Lance table, after deleting rows left by killed or failed writes.

        The caller must hold the write lock.
        """
        table = self.table(model)
        if table.version() != self.models.by_key(model.key).table_version:
            table.close()
            known = self.states.seqs_in(self.models.space_keys(model))
            if known or table.version():
                table.sweep(known)
        return table

    def maintain_table(self, model: ModelRow, recorded_version: int) -> None:
        """After a commit, update the table's watermark and optimize it if that is due.

        The table's version is saved in the catalog if it is no longer `recorded_version`. The
        caller must hold the write lock.
        """
        table = self.table(model)
        watermarks.mark(table.path, self.states.next_seq() - 1)
        table.optimize_if_due()
        if (version := table.version()) != recorded_version:
            with self.db.transaction(write=True):
                self.models.set_table_version(model.key, version)

    def mark_table_for_drop(self, model: ModelRow) -> Path:
        """Create a marker file beside a table, before the commit that removes its model.

        If the process is killed after that commit, `drop_marked_tables` finishes the job. Returns
        the marker's path.
        """
        mark = self.table(model).path.with_suffix(_DROP_MARK)
        layout.make_folder(mark.parent)
        mark.touch()
        return mark

    def drop_marked_tables(self) -> None:
        """Drop each marked table whose model is gone, since no later write would sweep it."""
        for mark in list((self.root / layout.TABLES).glob(f"*{_DROP_MARK}")):
            from manifold.storage.lance_table import LanceTable

            if mark.stem not in {model.table_name for model in self.models.all()}:
                LanceTable(mark.with_suffix(".lance"), 0).drop()
                shutil.rmtree(mark.with_suffix(".dropped"), ignore_errors=True)
            mark.unlink()

    def delete_unused_files(self, hashes: set[str]) -> None:
        """Delete those of these tensor files that no State uses."""
        for unused in hashes - self.states.file_hashes():
            self.tensor_files.delete(unused)

    def require_catalog_file(self) -> None:
        """Raise Damaged if the catalog's file was deleted or replaced since it was opened.

        SQLite would go on writing to the deleted file, and every such write would be lost.
        """
        path = self.db.path
        if not path.exists() or path.stat().st_ino != self._catalog_inode:
            raise Damaged(
                f"The catalog {path} was removed or replaced while the store was open. Open the "
                "store again."
            )

    def require_current_catalog(self) -> None:
        """Raise Damaged if the catalog is older than the tables."""
        if self.has_older_catalog():
            raise Damaged(
                f"The catalog {self.db.path} is older than the tables beside it, and a write "
                f"would destroy the States that it does not know. {watermarks.OLDER_CATALOG_HINT}"
            )

    def _read_payload(self, state: State) -> Payload:
        (location,) = self.tensor_locations.by_seqs([self.vector_ref(state).seq])
        (data,) = self.tensor_bytes([location])
        return self.states.payload(location.seq, location.tensor_from(data))

    def _arrival(self, space: int) -> Arrival:
        return self._write.arrivals.get(space) or self._write.arrivals.setdefault(space, Arrival())

    def _after_commit(self, callback: Callable[[], None]) -> None:
        """Schedule a callback to run after the commit, while the write lock is still held."""
        assert self._write.after_commit is not None, "changes belong inside Storage.write()"
        self._write.after_commit.append(callback)


def removed_error(label: str) -> NotFound:
    """Build the error for a State that has been removed."""
    return NotFound(
        f"{label} was removed. To revive it, ingest its file with --restore, or if it came from "
        "`add`, repeat that call with the same origin."
    )


def _retrying(table: "LanceTable", read: Callable[[], T]) -> T:
    """Run a read of the table, and reopen the table and retry if it raises Damaged."""
    for _ in range(_READ_ATTEMPTS - 1):
        try:
            return read()
        except Damaged:  # Perhaps only because an optimize deleted the version being read.
            table.close()
    return read()


def _read_checked(
    table: "LanceTable", refs: Sequence[VectorRef | PoolMember | TensorLocation]
) -> Array:
    vectors = table.vectors([ref.seq for ref in refs])
    for vector, ref in zip(vectors, refs, strict=True):
        if hashing.checksum(vector.tobytes()) != ref.vector_checksum:
            raise _damaged_error(ref.id)
    return vectors


def _damaged_error(state_id: str) -> Damaged:
    return Damaged(
        f"The tensor of {state_id[:8]} is missing from the disk or no longer matches its hash. "
        "Run `manifold verify --repair`.",
        [state_id],
    )

"""The catalog, the tables and the tensor files, kept in agreement.

A write holds the lock, puts tensors on disk, and then commits the catalog. A kill before that
commit leaves rows that the catalog does not know: no read finds them, and the next writer to
that table sweeps them. `watermarks` keeps acknowledged rows from being taken for those.
"""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

from manifold.errors import Damaged, ManifoldError, NotFound
from manifold.schemas import hashing, tensors
from manifold.schemas.states import Payload, Space, State, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage import layout, threads, transfer_status, vector_index, watermarks
from manifold.storage.catalog.aliases import Aliases
from manifold.storage.catalog.artifacts import Artifacts
from manifold.storage.catalog.edges import Edges
from manifold.storage.catalog.experiments import Experiments
from manifold.storage.catalog.models import ModelRow, Models
from manifold.storage.catalog.receipts import Receipts
from manifold.storage.catalog.revisions import Revisions
from manifold.storage.catalog.search_pool import PoolFilter, PoolMember, SearchPool
from manifold.storage.catalog.states import Entry, States, VectorRef
from manifold.storage.catalog.tensor_locations import TensorLocation, TensorLocations
from manifold.storage.catalog.text_index import TextIndex
from manifold.storage.catalog.turns import Erasures, Exchanges, Turns
from manifold.storage.migrations import runner
from manifold.storage.remote_drafts import Destination, FragmentWriter, RemoteDraft
from manifold.storage.tensor_files import TensorFiles

if TYPE_CHECKING:
    from manifold.storage.lance_table import LanceTable

T = TypeVar("T")

_log = logging.getLogger("manifold")
_NEEDS_SWEEP = -1
_DOOMED = ".doomed"
_READ_ATTEMPTS = 3


class _Write(threading.local):
    afterwards: list[Callable[[], None]] | None = None
    owed: dict[int, list[tuple[int, RemoteDraft]]] | None = None


class Storage:
    def __init__(self, root: Path, *, create: bool = True) -> None:
        self.root = root
        self.db = runner.open_catalog(root, create=create)
        self._catalog_file = self.db.path.stat().st_ino
        self.tensor_files = TensorFiles(root / layout.TENSORS)
        self._tables: dict[int, LanceTable] = {}
        self._write = _Write()
        self._keeps_tensors = True
        self.models = Models(self.db)
        self.states = States(self.db, self.payload)
        self.tensor_locations = TensorLocations(self.db)
        self.members = SearchPool(self.db)
        self.edges = Edges(self.db)
        self.turns = Turns(self.db)
        self.text_index = TextIndex(self.db)
        self.erasures = Erasures(self.db, self.text_index)
        self.aliases = Aliases(self.db)
        self.exchanges = Exchanges(self.db)
        self.experiments = Experiments(self.db)
        self.artifacts = Artifacts(self.db)
        self.receipts = Receipts(self.db)
        self.revisions = Revisions(self.db)
        if (url := transfer_status.unfinished_first_pull(root)) and self.revisions.is_blank():
            _log.warning(
                "The store at %s is empty because a pull of %r has not finished. Pulling again "
                "takes it up.",
                *(root, url),
            )

    def close(self) -> None:
        self.db.close()
        self._tables.clear()

    def read(self) -> AbstractContextManager[object]:
        """One snapshot of the catalog, for reads that must agree with each other."""
        return self.db.transaction()

    def read_tensors(self, reader: Callable[[], T]) -> T:
        """Run `reader` on one snapshot; on a newer one if a State is removed under its hands."""
        for _ in range(_READ_ATTEMPTS - 1):
            with suppress(Damaged), self.read():
                return reader()
        with self.read():
            return reader()

    @contextmanager
    def write(self) -> Iterator[None]:
        """One atomic, durable change. Inside another write, it is part of that one."""
        if self._write.afterwards is not None:
            yield
            return
        self.require_catalog_file()
        with layout.disk_errors(self.root), layout.file_lock(self.root / layout.WRITE_LOCK):
            self.require_current_catalog()
            self.drop_marked_tables()
            chores = self._write.afterwards = []
            try:
                with self.db.transaction(write=True):
                    yield
            finally:
                self._write.afterwards = None
            for chore in chores:
                try:
                    chore()
                except (OSError, ManifoldError) as error:
                    # The write is safe by now, and a later one takes up what is left.
                    _log.warning("Upkeep of %s was put off: %s", self.root, error)

    @contextmanager
    def write_remote(self, holders: FragmentWriter) -> Iterator[None]:
        """A write that appends outlines. Their holders write the tensors just before its commit."""
        from manifold.storage import remote_drafts

        with self.write():
            owed = self._write.owed = {}
            try:
                yield
            finally:
                self._write.owed = None
            for key, placed in owed.items():
                table = self.table(model := self.models.by_key(key))
                layout.make_folder(table.path / "data")
                written = holders(Destination(self.root, table.path, model.width), placed)
                self.models.set_table_version(key, version := table.commit_fragments(written))
                self._afterwards(partial(self.maintain_table, model, version))
            self._afterwards(partial(remote_drafts.drop_unfinished, self.root))

    def savepoint(self) -> AbstractContextManager[None]:
        """A part of a write that leaves the catalog as it was if it is refused."""
        return self.db.savepoint()

    @contextmanager
    def dry_run(self) -> Iterator["Storage"]:
        """A throwaway copy of the catalog that takes writes and keeps no tensors."""
        with layout.disk_errors(self.root), tempfile.TemporaryDirectory() as folder:
            self.db.copy_to(Path(folder, layout.CATALOG))
            copy = Storage(Path(folder))
            copy._keeps_tensors = False
            try:
                yield copy
            finally:
                copy.close()

    def append(self, model: ModelRow, drafts: Sequence[StateDraft]) -> None:
        """Store new States of one model, inside a write."""
        spaces = {
            place: self.models.ensure_space(model, *place)
            for place in dict.fromkeys((draft.layer, draft.site) for draft in drafts)
        }
        if (owed := self._write.owed) is not None:
            placed = list(enumerate(cast(Sequence[RemoteDraft], drafts), self.states.next_seq()))
            if self._keeps_tensors:
                if model.key not in owed:
                    self.swept_table(model)  # Now, before a killed write's seqs are in use again.
                owed.setdefault(model.key, []).extend(placed)
            self.states.insert([o.entry(seq, spaces[o.layer, o.site]) for seq, o in placed])
            return
        entries = [
            Entry.of(seq, spaces[draft.layer, draft.site], draft)
            for seq, draft in enumerate(drafts, self.states.next_seq())
        ]
        if not self._keeps_tensors:
            self.states.insert(entries)
            return
        for entry in entries:
            tensor = entry.draft.payload.tensor
            if not tensors.fits_in_vector(len(tensor), tensors.dtype_name(tensor.dtype)):
                self.tensor_files.write(entry.hash, tensor.tobytes())
        with ThreadPoolExecutor(1) as disk:  # The catalog's rows are made while Lance waits.
            appending = threads.submit_or_run(disk, self.swept_table(model).append, entries)
            self.states.insert(entries)
            version = appending.result()
        self.models.set_table_version(model.key, version)
        self._afterwards(lambda: self.maintain_table(model, version))

    def remove(self, states: Sequence[State]) -> None:
        """Replace States of one model with tombstones, inside a write. Their data goes after it."""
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

        self._afterwards(delete_data)

    def remove_model(self, model: ModelRow) -> list[str]:
        """Remove a model with all its States, inside a write. Returns their ids."""
        spaces = self.models.space_keys(model)
        ids, hashes = self.states.ids_in(spaces), self.states.file_hashes()
        self.states.tombstone(ids)
        self.models.delete(model)
        mark = self.mark_table_for_drop(model)

        def delete_data() -> None:
            self.table(model).drop()
            mark.unlink()
            self.delete_unused_files(hashes)
            for space in spaces:
                shutil.rmtree(self.cache_folder(space), ignore_errors=True)

        self._afterwards(delete_data)
        return ids

    def payload(self, state: State) -> Payload:
        return self.read_tensors(lambda: self._payload(state))

    def tensors(self, ids: Sequence[str]) -> Iterator[Array]:
        """These States' tensors, in order, checked, read-only, and in bounded memory."""
        for missing in set(ids) - self.states.present(ids):
            raise removed_error(missing[:8])
        for batch in self.tensor_locations.batches_of(ids):
            for holding, data in zip(batch, self.tensor_bytes(batch), strict=True):
                yield holding.tensor_from(data)

    def tensor_bytes(self, holdings: Sequence[TensorLocation]) -> list[bytes]:
        """The bytes of these tensors of one model, each checked against its hash."""
        in_table = [holding for holding in holdings if not holding.is_file]
        rows = iter(
            self.vectors(self.models.by_key(in_table[0].model), in_table) if in_table else ()
        )
        found = []
        for holding in holdings:
            if holding.is_file:
                found.append(self.tensor_files.read(holding.hash))
            else:
                found.append(holding.bytes_from_vector(next(rows)))
            if not holding.matches(found[-1]):
                raise _damaged(holding.id)
        return found

    def vectors(
        self, model: ModelRow, places: Sequence[VectorRef | PoolMember | TensorLocation]
    ) -> Array:
        """The float32 vectors of these States, each checked against the catalog."""
        table = self.table(model)
        return _patiently(table, lambda: _checked(table, places))

    def ensure_vector_index(self, model: ModelRow) -> None:
        if _patiently(table := self.table(model), table.index_is_due):
            with self.write():
                if self.swept_table(model).index_is_due():
                    table.build_index()
                self.models.set_table_version(model.key, table.version())

    def approximate_neighbors(
        self, model: ModelRow, space: Space, vector: Array, count: int, scope: PoolFilter
    ) -> list[int]:
        """The seqs of rows that Lance's index takes to be the nearest."""
        table = self.table(model)
        # A filter costs Lance more than the search, and the caller checks each nominee anyway.
        alone = self.models.space_keys(model) == [scope.space]
        is_plain = alone and scope.is_unfiltered and len(scope.but) < 2
        where = None if is_plain else vector_index.condition(space, scope)
        return _patiently(
            table, lambda: table.approximate_neighbors(vector.astype("f4"), count, where)
        )

    def vector_ref(self, state: State) -> VectorRef:
        if place := self.states.vector_ref(state.id):
            return place
        raise removed_error(str(state))

    def has_older_catalog(self) -> bool:
        """Whether the tables hold acknowledged rows from after the catalog's last."""
        return watermarks.highest(self.root) >= self.states.next_seq()

    def cache_folder(self, space: int) -> Path:
        return self.root / layout.CACHE / f"space-{space}"

    def _payload(self, state: State) -> Payload:
        (holding,) = self.tensor_locations.by_seqs([self.vector_ref(state).seq])
        (data,) = self.tensor_bytes([holding])
        return self.states.payload(holding.seq, holding.tensor_from(data))

    def table(self, model: ModelRow) -> "LanceTable":
        if model.key not in self._tables or self._tables[model.key].path.stem != model.table_name:
            from manifold.storage.lance_table import (
                LanceTable,  # Only commands that need Lance pay for it.
            )

            path = self.root / layout.TABLES / f"{model.table_name}.lance"
            self._tables[model.key] = LanceTable(path, model.width)
        return self._tables[model.key]

    def swept_table(self, model: ModelRow) -> "LanceTable":
        """The model's table, without rows that a killed or refused write left in it."""
        table = self.table(model)
        if table.version() != self.models.by_key(model.key).table_version:
            table.forget()
            known = self.states.seqs_in(self.models.space_keys(model))
            if known or table.version():
                table.sweep(known)
        return table

    def maintain_table(self, model: ModelRow, recorded: int) -> None:
        table = self.table(model)
        watermarks.mark(table.path, self.states.next_seq() - 1)
        table.optimize_if_due()
        if (version := table.version()) != recorded:
            with self.db.transaction(write=True):
                self.models.set_table_version(model.key, version)

    def mark_table_for_drop(self, model: ModelRow) -> Path:
        """Leave a mark beside a table, before the commit that removes its model."""
        mark = self.table(model).path.with_suffix(_DOOMED)
        layout.make_folder(mark.parent)
        mark.touch()
        return mark

    def drop_marked_tables(self) -> None:
        """Finish a killed removal of a model, whose table no later write would sweep."""
        for mark in list((self.root / layout.TABLES).glob(f"*{_DOOMED}")):
            from manifold.storage.lance_table import LanceTable

            if mark.stem not in {model.table_name for model in self.models.all()}:
                LanceTable(mark.with_suffix(".lance"), 0).drop()
                shutil.rmtree(mark.with_suffix(".dropped"), ignore_errors=True)
            mark.unlink()

    def delete_unused_files(self, hashes: set[str]) -> None:
        for unused in hashes - self.states.file_hashes():
            self.tensor_files.delete(unused)

    def _afterwards(self, chore: Callable[[], None]) -> None:
        """Run after the commit, still under the lock."""
        assert self._write.afterwards is not None, "changes belong inside Storage.write()"
        self._write.afterwards.append(chore)

    def require_catalog_file(self) -> None:
        """SQLite would go on writing to a deleted file, and every such write would be lost."""
        path = self.db.path
        if not path.exists() or path.stat().st_ino != self._catalog_file:
            raise Damaged(
                f"The catalog {path} was removed or replaced while the store was open. Open the "
                "store again."
            )

    def require_current_catalog(self) -> None:
        if self.has_older_catalog():
            raise Damaged(
                f"The catalog {self.db.path} is older than the tables beside it, and a write "
                f"would destroy the States that it does not know. {watermarks.OLDER_CATALOG}"
            )


def removed_error(label: str) -> NotFound:
    return NotFound(
        f"{label} was removed. To revive it, ingest its file with --restore, or if it came from "
        "`add`, repeat that call with the same origin."
    )


def _patiently(table: "LanceTable", read: Callable[[], T]) -> T:
    for _ in range(_READ_ATTEMPTS - 1):
        try:
            return read()
        except Damaged:  # Or upkeep has retired the version that was being read.
            table.forget()
    return read()


def _checked(
    table: "LanceTable", places: Sequence[VectorRef | PoolMember | TensorLocation]
) -> Array:
    vectors = table.vectors([place.seq for place in places])
    for vector, place in zip(vectors, places, strict=True):
        if hashing.checksum(vector.tobytes()) != place.vector_checksum:
            raise _damaged(place.id)
    return vectors


def _damaged(state_id: str) -> Damaged:
    return Damaged(
        f"The tensor of {state_id[:8]} is missing from the disk or no longer matches its hash. "
        "Run `manifold verify --repair`.",
        [state_id],
    )

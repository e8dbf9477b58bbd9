"""The store's side of a pull, which is a long write: tensors first, then one catalog commit.

Until that commit the new rows are ones that the catalog does not know, so no read finds them. A
pull that is repeated after a kill keeps those that are right.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from manifold.schemas import identity
from manifold.schemas.backup import DamagedBackup
from manifold.schemas.errors import Conflict, Damaged, ManifoldError, Unavailable
from manifold.storage import layout
from manifold.storage.catalog import foreign
from manifold.storage.catalog.database import Database
from manifold.storage.catalog.holdings import Holding, Holdings
from manifold.storage.catalog.models import ModelRow, Models
from manifold.storage.catalog.revisions import Remote, Revisions
from manifold.storage.columns import Columns
from manifold.storage.storage import Storage


class Incoming:
    def __init__(self, storage: Storage, folder: Path, origin: str) -> None:
        """`origin` names the snapshot, for messages."""
        self._storage = storage
        self._origin = origin
        self._db = Database(folder / layout.CATALOG)
        self.revisions = Revisions(self._db)
        self.holdings = Holdings(self._db)
        self.models = Models(self._db)
        with storage.read():
            self.base = storage.revisions.current()
            self.onto_blank = storage.revisions.is_blank()
            self.after = storage.revisions.extent().last_seq
            storage._db.copy_to(self._db.path)

    def close(self) -> None:
        self._db.close()

    def patch_catalog(self, size: int, step: int, patched: Callable[[int, bytes], bytes]) -> None:
        """Turn a copy of the store's catalog into the snapshot's, `step` bytes at a time."""
        with self._db.path.open("r+b") as file:
            for number, offset in enumerate(range(0, size, step)):
                file.seek(offset)
                old = file.read(min(step, size - offset))
                if (new := patched(number, old)) != old:
                    file.seek(offset)
                    file.write(new)
            file.truncate(size)
        try:
            flaw = foreign.flaw(self._db, self._storage._db)
        except Damaged:
            flaw = "cannot be read"
        if flaw:
            raise self.damaged(f"its catalog {flaw}")

    def missing(self, model: ModelRow) -> Iterator[Holding]:
        """The tensors to fetch, in order. Stray rows of earlier writes are cleared away first."""
        table = self._storage._table(model)
        with self._writing():
            rows = table.ids_after(self.after)
            ids = {each.seq: each.id for each in self._present(model, [seq for seq, _ in rows])}
            counts = Counter(seq for seq, _ in rows)
            right = {seq for seq, found in rows if counts[seq] == 1 and ids.get(seq) == found}
            table.delete(sorted(counts.keys() - right))
        for batch in self.holdings.batches(model.key, self.after):
            yield from (holding for holding in batch if holding.seq not in right)

    def put(self, model: ModelRow, held: Sequence[tuple[Holding, bytes]]) -> None:
        for holding, data in held:
            if len(data) != holding.size or not holding.is_held_by(data):
                raise self.damaged(f"the tensor of {holding.id[:8]} does not match its hash")
        try:
            entries = self.holdings.entries(held)
            found = [(e.draft.id, identity.checksum(e.vector.tobytes())) for e in entries]
        except (ValueError, TypeError, AttributeError):
            found = []
        if found != [(holding.id, holding.vector_checksum) for holding, _ in held]:
            raise self.damaged("its catalog does not describe its tensors")
        with self._writing():
            for holding, data in held:
                if holding.is_a_file:
                    self._storage._files.write(holding.hash, data)
            table = self._storage._table(model)
            table.append(entries)
            table.tidy()

    def commit(self, remote: Remote) -> None:
        storage = self._storage
        with self._writing():
            for model in self.models.all():
                self._require_whole(model)
            before = {model: storage.models.space_keys(model) for model in storage.models.all()}
            hashes = storage.states.file_hashes()
            erased = foreign.erased_turns(storage._db) != foreign.erased_turns(self._db)
            kept = {model.table_name for model in self.models.all()}
            for model in before:
                if model.table_name not in kept:
                    storage._doom(model)
            foreign.install(self._db, storage._db, remote)
            with suppress(OSError, ManifoldError):  # The pull is safe, and the rest is upkeep.
                if erased:  # The only way in which a turn's text changes.
                    Columns.discard([storage.root / layout.CACHE / "turns"])
                self._clear_away(before, hashes)

    def damaged(self, problem: str) -> DamagedBackup:
        return DamagedBackup(
            f"{self._origin} is damaged: {problem}. Nothing was pulled. If the store that it came "
            "from is whole, push that to a new prefix."
        )

    def _present(self, model: ModelRow, seqs: list[int]) -> Iterator[Holding]:
        for holding in self.holdings.by_seqs(seqs):
            has_file = not holding.is_a_file or self._storage._files.path(holding.hash).exists()
            if holding.model == model.key and has_file:
                yield holding

    def _require_whole(self, model: ModelRow) -> None:
        wanted = sum(map(len, self.holdings.batches(model.key, self.after)))
        if self._storage._table(model).count_after(self.after) != wanted:
            raise Unavailable(
                f"Upkeep of {self._storage.root} swept away what the pull had fetched. Pull again."
            )

    def _clear_away(self, before: dict[ModelRow, list[int]], hashes: set[str]) -> None:
        """What the snapshot has removed."""
        storage = self._storage
        now = storage.models.all()
        for model, spaces in before.items():
            if model.table_name not in {each.table_name for each in now}:
                storage._table(model).drop()
            if model.key not in {each.key for each in now}:
                for space in spaces:
                    shutil.rmtree(storage.cache_folder(space), ignore_errors=True)
        storage._drop_doomed_tables()
        storage._delete_files(hashes)
        for model in now:
            if storage._swept(model).version():
                storage._tidy(model, model.table_version)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        storage = self._storage
        storage._require_catalog()
        with layout.locked(storage.root / layout.WRITE_LOCK):
            revisions = storage.revisions
            if revisions.current() != self.base or (self.onto_blank and not revisions.is_blank()):
                raise Conflict(
                    f"The store at {storage.root} was written to during the pull, and keeps that "
                    "work. Pull into a new folder with --store."
                )
            yield

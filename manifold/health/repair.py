"""Mending a model's tensors from whatever still holds them. Nothing is trusted but the hashes."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator

from manifold.backup import tensor_packs
from manifold.errors import Damaged, ManifoldError
from manifold.health.survey import Survey
from manifold.schemas import hashing
from manifold.schemas.health import Remedy
from manifold.schemas.tensors import Array
from manifold.search import rows
from manifold.storage import Storage, recovery
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.states import Entry
from manifold.storage.catalog.tensor_locations import TensorLocation

Held = tuple[TensorLocation, bytes]

_BATCH_BYTES = 32 * 2**20


class Repair:
    """Inside a write."""

    def __init__(self, storage: Storage, model: ModelRow, found: Survey) -> None:
        self._storage = storage
        self._model = model
        self._found = found
        self._wanted = dict(found.tensor_locations)
        self.remedies: dict[str, Remedy] = {}
        self.notes: list[str] = []
        self.missed_backup = False
        """Whether the backup may have what is lacking, and was out of reach."""

    def run(self) -> None:
        found = self._found
        for holding, data in self._from_backup(
            [found.tensor_locations[seq] for seq in found.bad_files]
        ):
            self._storage.tensor_files.write(holding.hash, data)
            self.remedies[holding.id] = "backup"
        # A rebuilt table would lack the sound row of a trace whose file is lost.
        lost_files = {
            s for s in found.bad_files if found.tensor_locations[s].id not in self.remedies
        }
        if found.unreadable or found.bad_rows - lost_files:
            self._rebuild_table()

    def drop_wreckage(self) -> None:
        """Once every State of the model is sound, its old tables have nothing left to give."""
        for folder in recovery.set_aside(self._storage.table(self._model)):
            shutil.rmtree(folder, ignore_errors=True)

    def _rebuild_table(self) -> None:
        table, last_seq = self._storage.table(self._model), self._storage.states.next_seq() - 1
        kept = recovery.replace(table, self._batched(self._gather()), last_seq)
        self._storage.models.set_table_version(self._model.key, table.version())
        if not self._wanted:
            shutil.rmtree(kept, ignore_errors=True)

    def _gather(self) -> Iterator[Held]:
        storage, model = self._storage, self._model
        yield from self._taking("table", self._among(recovery.remnants(storage.table(model))))
        traces = [holding for holding in self._wanted.values() if holding.is_file]
        yield from self._taking("file", ((h, storage.tensor_files.read(h.hash)) for h in traces))
        for space in {holding.space for holding in self._wanted.values()}:
            cached = rows.salvage_vectors(storage.cache_folder(space) / "rows", model.width)
            yield from self._taking("cache", self._among(cached))
        reduced = [holding for holding in self._wanted.values() if not holding.is_file]
        yield from self._taking("backup", self._from_backup(reduced))

    def _among(self, batches: Iterable[Array]) -> Iterator[Held]:
        by_checksum = defaultdict(list)
        for holding in self._wanted.values():
            if not holding.is_file:
                by_checksum[holding.vector_checksum].append(holding)
        for vectors in batches:
            for vector in vectors:
                for holding in by_checksum.pop(hashing.checksum(vector.tobytes()), ()):
                    yield holding, holding.bytes_from_vector(vector)

    def _taking(self, remedy: Remedy, offers: Iterable[Held]) -> Iterator[Held]:
        for holding, data in offers:
            if holding.seq in self._wanted and holding.matches(data):
                del self._wanted[holding.seq]
                self.remedies.setdefault(holding.id, remedy)
                yield holding, data

    def _from_backup(self, holdings: list[TensorLocation]) -> Iterator[Held]:
        try:
            yield from tensor_packs.salvage_tensors(self._storage, holdings) if holdings else ()
        except ManifoldError as error:
            self.notes.append(f"The backup could not be read. {error}")
            self.missed_backup |= not isinstance(error, Damaged)

    def _batched(self, held: Iterable[Held]) -> Iterator[list[Entry]]:
        batch: list[Held] = []
        size = 0
        for each in held:
            batch.append(each)
            if (size := size + len(each[1])) >= _BATCH_BYTES:
                yield self._storage.tensor_locations.entries(batch)
                batch, size = [], 0
        if batch:
            yield self._storage.tensor_locations.entries(batch)

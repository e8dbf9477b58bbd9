"""Restore a model's damaged tensors from any copy that matches their hashes."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator

from manifold.backup import tensor_packs
from manifold.errors import Damaged, ManifoldError
from manifold.schemas import hashing
from manifold.schemas.health import Remedy
from manifold.schemas.tensors import Array
from manifold.search import rows
from manifold.storage import Storage, recovery
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.states import Entry
from manifold.storage.catalog.tensor_locations import TensorLocation

_Tensor = tuple[TensorLocation, bytes]

_BATCH_BYTES = 32 * 2**20


class ModelRepair:
    """One repair of a model, given its tensors' locations by seq. Use it inside a write."""

    def __init__(
        self, storage: Storage, model: ModelRow, locations: dict[int, TensorLocation]
    ) -> None:
        self._storage = storage
        self._model = model
        self._locations = locations
        self._missing = dict(locations)
        self.remedies: dict[str, Remedy] = {}
        """Where each recovered tensor came from, by State id."""
        self.notes: list[str] = []
        self.backup_was_unreachable = False
        """Whether the backup could not be reached, and so may still have what is missing."""

    def run(self, bad_files: set[int], bad_rows: set[int], *, table_is_unreadable: bool) -> None:
        """Restore the tensor files of the seqs `bad_files`, and rebuild the table if need be."""
        for location, data in self._from_backup([self._locations[seq] for seq in bad_files]):
            self._storage.tensor_files.write(location.hash, data)
            self.remedies[location.id] = "backup"
        # A rebuilt table would lack the sound row of a trace whose file is lost.
        lost_files = {seq for seq in bad_files if self._locations[seq].id not in self.remedies}
        if table_is_unreadable or bad_rows - lost_files:
            self._rebuild_table()

    def delete_quarantined_tables(self) -> None:
        """Delete the old tables that repairs kept. Call it only once the model is sound."""
        for folder in recovery.quarantined_copies(self._storage.table(self._model)):
            shutil.rmtree(folder, ignore_errors=True)

    def _rebuild_table(self) -> None:
        table, last_seq = self._storage.table(self._model), self._storage.states.next_seq() - 1
        quarantine = recovery.rebuild(table, self._batched(self._recover_tensors()), last_seq)
        self._storage.models.set_table_version(self._model.key, table.version())
        if not self._missing:
            shutil.rmtree(quarantine, ignore_errors=True)

    def _recover_tensors(self) -> Iterator[_Tensor]:
        """Yield each tensor from the first place that has it: table, file, cache or backup."""
        storage, model = self._storage, self._model
        yield from self._accept(
            "table", self._match_by_checksum(recovery.salvage_vectors(storage.table(model)))
        )
        traces = [location for location in self._missing.values() if location.is_file]
        yield from self._accept("file", ((h, storage.tensor_files.read(h.hash)) for h in traces))
        for space in {location.space for location in self._missing.values()}:
            cached = rows.salvage_vectors(storage.cache_folder(space) / "rows", model.width)
            yield from self._accept("cache", self._match_by_checksum(cached))
        in_table = [location for location in self._missing.values() if not location.is_file]
        yield from self._accept("backup", self._from_backup(in_table))

    def _match_by_checksum(self, batches: Iterable[Array]) -> Iterator[_Tensor]:
        """Find the missing tensors among unlabelled vectors."""
        by_checksum = defaultdict(list)
        for location in self._missing.values():
            if not location.is_file:
                by_checksum[location.vector_checksum].append(location)
        for vectors in batches:
            for vector in vectors:
                for location in by_checksum.pop(hashing.checksum(vector.tobytes()), ()):
                    yield location, location.bytes_from_vector(vector)

    def _accept(self, remedy: Remedy, candidates: Iterable[_Tensor]) -> Iterator[_Tensor]:
        """Yield the candidates that are still missing and match their hash, noting their source."""
        for location, data in candidates:
            if location.seq in self._missing and location.matches(data):
                del self._missing[location.seq]
                self.remedies.setdefault(location.id, remedy)
                yield location, data

    def _from_backup(self, locations: list[TensorLocation]) -> Iterator[_Tensor]:
        try:
            yield from tensor_packs.salvage_tensors(self._storage, locations) if locations else ()
        except ManifoldError as error:
            self.notes.append(f"The backup could not be read. {error}")
            self.backup_was_unreachable |= not isinstance(error, Damaged)

    def _batched(self, tensors: Iterable[_Tensor]) -> Iterator[list[Entry]]:
        batch: list[_Tensor] = []
        size = 0
        for each in tensors:
            batch.append(each)
            if (size := size + len(each[1])) >= _BATCH_BYTES:
                yield self._storage.tensor_locations.entries(batch)
                batch, size = [], 0
        if batch:
            yield self._storage.tensor_locations.entries(batch)

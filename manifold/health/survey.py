"""Reading all of a model's tensors, and holding each to the catalog."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from manifold.errors import ManifoldError
from manifold.schemas import hashing
from manifold.schemas.health import Fault
from manifold.storage import Storage, recovery
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.tensor_locations import TensorLocation


@dataclass
class Survey:
    tensor_locations: dict[int, TensorLocation]
    """By seq, as are the sets below."""
    bad_rows: set[int]
    bad_files: set[int] = field(default_factory=set)
    bad_records: set[int] = field(default_factory=set)
    unreadable: list[Fault] = field(default_factory=list)

    def faults(self) -> list[Fault]:
        problems = [
            (self.bad_rows, "Its row in the table is missing or changed."),
            (self.bad_files, "Its tensor file is missing or changed."),
            (self.bad_records, "Its record in the catalog no longer gives its id."),
        ]
        return self.unreadable + [
            Fault(state=self.tensor_locations[seq].id, problem=problem)
            for seqs, problem in problems
            for seq in sorted(seqs)
        ]


def survey(storage: Storage, model: ModelRow, advance: Callable[[int], None]) -> Survey:
    """Inside a read or a write."""
    holdings = {
        each.seq: each for batch in storage.tensor_locations.batches(model.key) for each in batch
    }
    found = Survey(holdings, bad_rows=set(holdings))
    table = storage.table(model)
    for part in recovery.scan(table) if holdings or table.path.exists() else ():
        if isinstance(part, recovery.Unreadable):
            file = str(part.path.relative_to(storage.root))
            found.unreadable.append(Fault(file=file, problem=part.problem))
        else:
            held = list(_sound_rows(found, part))
            _check_records(storage, found, held)
            advance(len(held))
    for holding in holdings.values():
        if holding.is_file:
            if holding.matches(data := storage.tensor_files.read(holding.hash)):
                _check_records(storage, found, [(holding, data)])
            else:
                found.bad_files.add(holding.seq)
            advance(1)
    return found


def _sound_rows(found: Survey, part: recovery.Found) -> Iterator[tuple[TensorLocation, bytes]]:
    """Tick off the rows that are right, and give the tensors that they hold."""
    for seq, state_id, vector in zip(*part, strict=True):
        holding = found.tensor_locations.get(
            seq
        )  # A killed write's rows are nobody's, and no damage.
        if holding and holding[1:3] == (state_id, hashing.checksum(vector.tobytes())):
            found.bad_rows.discard(seq)
            if not holding.is_file:
                yield holding, holding.bytes_from_vector(vector)


def _check_records(
    storage: Storage, found: Survey, held: list[tuple[TensorLocation, bytes]]
) -> None:
    """An id is a hash of the tensor and its provenance, so it checks the catalog as well."""
    try:
        entries = storage.tensor_locations.entries(held)
        are_right = [
            (e.draft.id, e.hash) == (h.id, h.hash) for e, (h, _) in zip(entries, held, strict=True)
        ]
    except (ManifoldError, ValueError):
        are_right = [False] * len(held)
    found.bad_records.update(h.seq for (h, _), ok in zip(held, are_right, strict=True) if not ok)

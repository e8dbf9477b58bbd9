"""Check a store's catalog and tensors against their checksums, and repair them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from manifold.errors import Damaged, ManifoldError
from manifold.health.catalog_repair import CatalogRepair
from manifold.health.checkpoint_repair import verify_checkpoints
from manifold.health.repair import ModelRepair
from manifold.schemas import hashing
from manifold.schemas.health import Fault, Verification
from manifold.storage import Storage, layout, recovery, watermarks
from manifold.storage.catalog.inspection import Flaw
from manifold.storage.catalog.models import ModelRow
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.validation import counted

_UNCHECKED_TENSORS_NOTE = "The tensors are checked only once the catalog is sound."
_LOST_ROW_HINT = (
    "For rows that nothing here can restore, pull an earlier snapshot into a new folder, or run "
    "`manifold verify --accept` to go on with them as they are now."
)
_LOST_STATE_HINT = (
    "For a State that nothing here can mend, `manifold rm` it, and ingest its file again with "
    "--restore. Until then, searches of its space may be refused."
)
_RETRY_BACKUP_HINT = (
    "Remove nothing yet: the backup may have it. Repair again once that can be read."
)


@dataclass
class _ModelCheck:
    """The result of checking one model. States are given by their seqs."""

    locations: dict[int, TensorLocation]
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
            Fault(state=self.locations[seq].id, problem=problem)
            for seqs, problem in problems
            for seq in sorted(seqs)
        ]


def verify(
    storage: Storage,
    *,
    repair: bool,
    accept: bool,
    backup: bool,
    progress: Callable[[int, int], None] | None,
) -> Verification:
    """Check the catalog, the tensors and perhaps the backup. `Store.verify` has the options."""
    repair = repair or accept
    report = Verification(states=0, damaged=[], mended=[], notes=[])
    _verify_catalog(storage, report, repair=repair, accept=accept)
    if report.damaged:
        report.notes.append(_UNCHECKED_TENSORS_NOTE)
        return report
    _verify_tensors(storage, report, repair=repair, progress=progress)
    verify_checkpoints(storage, report, repair=repair)
    if backup:
        from manifold.backup.verification import verify_backup  # boto3 takes long to import.

        found = verify_backup(storage, repair=repair, progress=progress)
        report.damaged += found.damaged
        report.mended += found.mended
        report.notes += found.notes
    return report


def _verify_catalog(storage: Storage, report: Verification, *, repair: bool, accept: bool) -> None:
    flaws = storage.db.find_flaws()
    if flaws and repair:
        flaws = _repair_catalog(storage, flaws, report, accept=accept)
    report.damaged += map(_catalog_fault, flaws)
    if not flaws and storage.has_older_catalog():
        unknown = counted(_count_orphan_rows(storage), "row")
        problem = f"It is older than the tables, and does not know {unknown} in them."
        report.damaged.append(Fault(file=layout.CATALOG, problem=problem))
        report.notes.append(watermarks.OLDER_CATALOG_HINT)


def _repair_catalog(
    storage: Storage, flaws: list[Flaw], report: Verification, *, accept: bool
) -> list[Flaw]:
    """Repair the catalog, add to the report, and return the flaws that remain."""
    repairer = CatalogRepair(storage)
    try:
        repairer.run(flaws, accept=accept)
    except Damaged as error:
        report.notes += [*repairer.notes, str(error)]
        return flaws
    remaining = storage.db.find_flaws()
    report.notes += repairer.notes
    if remaining:
        report.notes.append(
            _RETRY_BACKUP_HINT if repairer.backup_was_unreachable else _LOST_ROW_HINT
        )
    places = {(flaw.table, flaw.key) for flaw in remaining}
    places |= repairer.accepted
    for flaw in flaws:
        if (place := (flaw.table, flaw.key)) not in places:
            remedy = repairer.remedies.get(place, None if accept else "catalog")
            report.mended.append(_catalog_fault(flaw).model_copy(update={"mended_from": remedy}))
    return remaining


def _catalog_fault(flaw: Flaw) -> Fault:
    row = None if flaw.key is None else f"{flaw.key} of {flaw.table}"
    return Fault(state=flaw.state, file=layout.CATALOG, row=row, problem=flaw.problem)


def _verify_tensors(
    storage: Storage,
    report: Verification,
    *,
    repair: bool,
    progress: Callable[[int, int], None] | None,
) -> None:
    done, total = 0, storage.states.count()

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(min(done, total), total)

    for model in storage.models.all():
        with storage.read():
            check = _check_model(storage, model, advance)
        report.states += len(check.locations)
        if check.faults():
            # A writer may have been at work. Only what is also wrong under the lock is damage.
            with storage.write():
                if model.key in (each.key for each in storage.models.all()):
                    _recheck(storage, model, report, repair=repair)
    if (
        repair
        and any(fault.state for fault in report.damaged)
        and _RETRY_BACKUP_HINT not in report.notes
    ):
        report.notes.append(_LOST_STATE_HINT)
    report.notes = [*dict.fromkeys(report.notes), *_leftover_notes(storage)]


def _check_model(storage: Storage, model: ModelRow, advance: Callable[[int], None]) -> _ModelCheck:
    """Check every tensor of a model against the catalog. Call it inside a read or a write."""
    locations = {
        each.seq: each for batch in storage.tensor_locations.batches(model.key) for each in batch
    }
    check = _ModelCheck(locations, bad_rows=set(locations))
    table = storage.table(model)
    for batch in recovery.scan(table) if locations or table.path.exists() else ():
        if isinstance(batch, recovery.UnreadableFile):
            file = str(batch.path.relative_to(storage.root))
            check.unreadable.append(Fault(file=file, problem=batch.problem))
        else:
            pairs = list(_sound_rows(check, batch))
            _check_records(storage, check, pairs)
            advance(len(pairs))
    for location in locations.values():
        if location.is_file:
            if location.matches(data := storage.tensor_files.read(location.hash)):
                _check_records(storage, check, [(location, data)])
            else:
                check.bad_files.add(location.seq)
            advance(1)
    return check


def _sound_rows(
    check: _ModelCheck, batch: recovery.RowBatch
) -> Iterator[tuple[TensorLocation, bytes]]:
    """Take the rows that are right out of `bad_rows`, and yield the tensors that they hold."""
    for seq, state_id, vector in zip(*batch, strict=True):
        location = check.locations.get(seq)  # None for a killed write's row, which is no damage.
        if location is None or location.id != state_id:
            continue
        if location.vector_checksum == hashing.checksum(vector.tobytes()):
            check.bad_rows.discard(seq)
            if not location.is_file:
                yield location, location.bytes_from_vector(vector)


def _check_records(
    storage: Storage, check: _ModelCheck, pairs: list[tuple[TensorLocation, bytes]]
) -> None:
    """Recompute each State's id. It hashes tensor and provenance, so it checks the catalog too."""
    try:
        entries = storage.tensor_locations.entries(pairs)
        are_right = [
            (entry.draft.id, entry.hash) == (location.id, location.hash)
            for entry, (location, _) in zip(entries, pairs, strict=True)
        ]
    except (ManifoldError, ValueError):
        are_right = [False] * len(pairs)
    check.bad_records.update(
        location.seq for (location, _), ok in zip(pairs, are_right, strict=True) if not ok
    )


def _recheck(storage: Storage, model: ModelRow, report: Verification, *, repair: bool) -> None:
    """Check a model again under the write lock, repair it if asked, and add to the report."""
    check = _check_model(storage, model, lambda _: None)
    if not repair:
        report.damaged += check.faults()
        return
    repairer = ModelRepair(storage, model, check.locations)
    repairer.run(check.bad_files, check.bad_rows, table_is_unreadable=bool(check.unreadable))
    remaining = _check_model(storage, model, lambda _: None).faults()
    still_damaged = {(fault.state, fault.file) for fault in remaining}
    report.damaged += remaining
    report.notes += repairer.notes
    if not remaining:
        repairer.delete_quarantined_tables()
    elif repairer.backup_was_unreachable:
        report.notes.append(_RETRY_BACKUP_HINT)
    report.mended += [
        fault.model_copy(update={"mended_from": repairer.remedies.get(fault.state or "")})
        for fault in check.faults()
        if (fault.state, fault.file) not in still_damaged
    ]


def _leftover_notes(storage: Storage) -> Iterator[str]:
    """Describe what is on the disk and in no listing, but is not damage."""
    if unknown := _count_orphan_rows(storage):
        yield (
            f"The tables hold {counted(unknown, 'row')} that the catalog does not know, as a write "
            "or pull leaves while it runs or if it is cut short. The next write to a table sweeps "
            "them, so if you replaced the catalog, write nothing and pull into a new folder."
        )
    for folder in sorted((storage.root / layout.DAMAGED).glob("*")):
        yield (
            f"What a repair replaced is kept in {folder}. Delete it once you want nothing "
            "more from it: erasing leaves it alone."
        )


def _count_orphan_rows(storage: Storage) -> int:
    counts = recovery.row_counts(storage.root)
    with storage.read():
        known = {m.table_name: storage.models.describe(m).states for m in storage.models.all()}
    return sum(max(0, rows - known.get(table, 0)) for table, rows in counts.items())

"""`verify` from start to end."""

from collections.abc import Callable, Iterator
from typing import get_args

from manifold.errors import Damaged, NotFound
from manifold.health.repair import Repair
from manifold.health.survey import survey
from manifold.schemas.health import Fault, Verification
from manifold.storage import Storage, layout, recovery, watermarks
from manifold.storage.catalog.artifacts import ArtifactKind
from manifold.storage.catalog.models import ModelRow
from manifold.validation import counted

_NEW_CATALOG = "A catalog cannot be mended in place. Pull your backup into a new folder."
_LAST_RESORT = (
    "For a State that nothing here can mend, `manifold rm` it, and ingest its file again with "
    "--restore. Until then, searches of its space may be refused."
)
_TRY_AGAIN = "Remove nothing yet: the backup may have it. Repair again once that can be read."


def verify(
    storage: Storage, *, repair: bool, progress: Callable[[int, int], None] | None
) -> Verification:
    if problems := _catalog_problems(storage):
        faults = [Fault(file=layout.CATALOG, problem=problem) for problem in problems]
        return Verification(states=0, damaged=faults, mended=[], notes=[_NEW_CATALOG])
    if storage.has_older_catalog():
        unknown = counted(_unknown_rows(storage), "row")
        problem = f"It is older than the tables, and does not know {unknown} in them."
        faults = [Fault(file=layout.CATALOG, problem=problem)]
        return Verification(states=0, damaged=faults, mended=[], notes=[watermarks.OLDER_CATALOG])
    report, total = Verification(states=0, damaged=[], mended=[], notes=[]), storage.states.count()
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(min(done, total), total)

    for model in storage.models.all():
        with storage.read():
            found = survey(storage, model, advance)
        report.states += len(found.tensor_locations)
        if found.faults():
            # A writer may have been at work. Only what is also wrong under the lock is damage.
            with storage.write():
                if model.key in (each.key for each in storage.models.all()):
                    _confirm(storage, model, report, repair=repair)
    if repair and any(fault.state for fault in report.damaged) and _TRY_AGAIN not in report.notes:
        report.notes.append(_LAST_RESORT)
    report.damaged += _damaged_artifacts(storage)
    report.notes = [*dict.fromkeys(report.notes), *_leftovers(storage)]
    return report


def _damaged_artifacts(storage: Storage) -> Iterator[Fault]:
    for artifact in (
        each for kind in get_args(ArtifactKind) for each in storage.artifacts.all(kind)
    ):
        try:
            storage.artifacts.content(artifact)
        except Damaged as error:
            yield Fault(file=layout.CATALOG, problem=str(error))
        except NotFound:
            continue


def _leftovers(storage: Storage) -> Iterator[str]:
    """No damage, but on the disk and in no listing."""
    if unknown := _unknown_rows(storage):
        yield (
            f"The tables hold {counted(unknown, 'row')} that the catalog does not know, as a write "
            "or pull leaves while it runs or if it is cut short. The next write to a table sweeps "
            "them, so if you replaced the catalog, write nothing and pull into a new folder."
        )
    for folder in sorted((storage.root / layout.DAMAGED).glob("*")):
        yield (
            f"A table that a repair replaced is kept in {folder}. Delete it once you want nothing "
            "more from it: erasing leaves it alone."
        )


def _unknown_rows(storage: Storage) -> int:
    counts = recovery.row_counts(storage.root)
    with storage.read():
        known = {m.table_name: storage.models.describe(m).states for m in storage.models.all()}
    return sum(max(0, rows - known.get(table, 0)) for table, rows in counts.items())


def _catalog_problems(storage: Storage) -> list[str]:
    try:
        return storage.db.integrity_errors()
    except Damaged:
        return ["SQLite cannot read it."]


def _confirm(storage: Storage, model: ModelRow, report: Verification, *, repair: bool) -> None:
    found = survey(storage, model, lambda _: None)
    if not repair:
        report.damaged += found.faults()
        return
    mending = Repair(storage, model, found)
    mending.run()
    left = survey(storage, model, lambda _: None).faults()
    still_damaged = {(fault.state, fault.file) for fault in left}
    report.damaged += left
    report.notes += mending.notes
    if not left:
        mending.drop_wreckage()
    elif mending.missed_backup:
        report.notes.append(_TRY_AGAIN)
    report.mended += [
        fault.model_copy(update={"mended_from": mending.remedies.get(fault.state or "")})
        for fault in found.faults()
        if (fault.state, fault.file) not in still_damaged
    ]

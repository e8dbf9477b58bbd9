"""`verify` from start to end."""

from collections.abc import Callable

from manifold.health.repair import Repair
from manifold.health.survey import survey
from manifold.schemas.errors import Damaged
from manifold.schemas.health import Fault, Verification
from manifold.storage import Storage, layout
from manifold.storage.catalog.models import ModelRow

_NEW_CATALOG = "A catalog cannot be mended in place. Pull your backup into a new folder."
_LAST_RESORT = (
    "For a State that nothing here can mend, `manifold rm` it, and ingest its file again with "
    "--restore. Until then, searches of its space may be refused."
)


def verify(
    storage: Storage, *, repair: bool, progress: Callable[[int, int], None] | None
) -> Verification:
    if problems := _catalog_problems(storage):
        faults = [Fault(file=layout.CATALOG, problem=problem) for problem in problems]
        return Verification(states=0, damaged=faults, mended=[], notes=[_NEW_CATALOG])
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
        report.states += len(found.holdings)
        if found.faults():
            # A writer may have been at work. Only what is also wrong under the lock is damage.
            with storage.write():
                if model.key in (each.key for each in storage.models.all()):
                    _confirm(storage, model, report, repair=repair)
    if repair and any(fault.state for fault in report.damaged):
        report.notes.append(_LAST_RESORT)
    return report


def _catalog_problems(storage: Storage) -> list[str]:
    try:
        return storage._db.problems()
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
    report.mended += [
        fault.model_copy(update={"mended_from": mending.remedies.get(fault.state or "")})
        for fault in found.faults()
        if (fault.state, fault.file) not in still_damaged
    ]

"""Find the migration steps, and apply one to a catalog in a single transaction."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from manifold.schemas.tensors import Array
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.revisions import Revisions
from manifold.storage.catalog.tensor_locations import TensorLocation, TensorLocations

FOLDER = Path(__file__).parent

TensorReader = Callable[[Sequence[TensorLocation]], Sequence[bytes | None]]
"""Returns the bytes of some tensors of one model, each checked against its hash.

None stands for one that a damaged backup has lost, where the reader has chosen to go on without it.
"""

RowConverter = Callable[[Any], Any]
"""Turns a `pyarrow.RecordBatch` of a Lance table's rows into the same rows in the new format."""


class Migration:
    """What a Python step's `migrate(migration)` works on: a store, or a snapshot being pulled.

    The whole step is one transaction. It must give the same result on every machine, because two
    copies of a store keep their common revision. It must not change any State's seq, id or tensor,
    because the backups hold those, and it must also work on an empty catalog.

    Attributes:
        db: The catalog, inside the step's write. The revision triggers are off, and the checksums
            are written afresh after the step.
    """

    def __init__(
        self,
        db: Database,
        read_tensors: TensorReader = lambda locations: [],
        rewrite_tables: Callable[[RowConverter], None] = lambda convert: None,
    ) -> None:
        self.db = db
        self._read_tensors = read_tensors
        self._rewrite_tables = rewrite_tables

    def tensors(self, ids: Iterable[str]) -> Iterator[tuple[str, Array]]:
        """Yield these States' ids and tensors, a model at a time, in bounded memory.

        A pull downloads them for this, so ask only for those that the step needs. A partial
        pull skips those that the backup has lost, and leaves their States out afterwards.
        """
        in_order = self.db.column(
            "SELECT id FROM states JOIN spaces ON spaces.key = space "
            f"WHERE id IN {EACH} ORDER BY model, seq",
            each(ids),
        )
        for batch in TensorLocations(self.db).batches_of(in_order):
            for location, data in zip(batch, self._read_tensors(batch), strict=True):
                if data is not None:
                    yield location.id, location.tensor_from(data)

    def rewrite_tables(self, convert: RowConverter) -> None:
        """Replace every Lance table with a converted copy, when the step commits.

        For a snapshot this does nothing, since a pull writes its rows in the current format.
        So `convert` must give the rows that this Manifold would write, and leave the catalog
        alone. Call this at most once in a step.
        """
        self._rewrite_tables(convert)


def current_format() -> int:
    """Return the format that this Manifold writes, which is the number of its last step."""
    return max(_step_files())


def apply_next_step(migration: Migration) -> None:
    """Move the catalog on by one format, atomically, and without it counting as a change."""
    db, revisions = migration.db, Revisions(migration.db)
    with db.migrating():
        number = db.format() + 1
        counters = db.all("SELECT name, seq FROM sqlite_sequence") if number > 1 else []
        had_triggers = revisions.drop_triggers()
        _run(_step_files()[number], migration)
        _restore_counters(db, counters)
        if had_triggers:
            revisions.create_triggers()  # Anew, so that they cover new tables and columns.
        db.run(f"PRAGMA user_version = {number}")


def create_catalog(path: Path, format_number: int) -> None:
    """Write the catalog of an empty store of this format."""
    path.touch(0o644, exist_ok=False)
    with closing(Database(path)) as db:
        with db.transaction(write=True):
            for _ in range(format_number):
                apply_next_step(Migration(db))
        db.enable_wal()


def _step_files() -> dict[int, Path]:
    return {
        int(path.relative_to(FOLDER).as_posix().removeprefix("format_")[:3]): path
        for ending in (".sql", ".py", "/__init__.py")
        for path in FOLDER.glob(f"format_[0-9][0-9][0-9]{ending}")
    }


def _run(step: Path, migration: Migration) -> None:
    if step.suffix == ".sql":
        migration.db.run_script(step.read_text(encoding="utf-8"))
        return
    spec = importlib.util.spec_from_file_location(f"{__package__}.step", step)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.migrate(migration)


def _restore_counters(db: Database, before: list[tuple[str, int]]) -> None:
    """Put back the AUTOINCREMENT counters of tables that the step has rebuilt.

    A copied table counts on from its last row, and would reuse the keys of removed rows, which
    backups still hold. A copy of an empty one gains a counter, and the store would not look blank.
    """
    db.run_many("UPDATE sqlite_sequence SET seq = max(seq, ?2) WHERE name = ?1", before)
    db.run("DELETE FROM sqlite_sequence WHERE seq = 0")

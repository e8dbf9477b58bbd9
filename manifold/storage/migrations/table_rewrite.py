"""A migration step's access to a store's tensors, and its atomic rewrite of the Lance tables.

Lance cannot join SQLite's transaction, so the step for format N builds new tables in
`migration/tables-N/`, and the catalog's commit decides their fate. If the catalog says N, whoever
opens the store next swaps them in. If it does not, they are deleted.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manifold import files
from manifold.errors import Damaged
from manifold.storage import layout, watermarks
from manifold.storage.catalog.database import EACH, Database, each
from manifold.storage.catalog.revisions import Revisions
from manifold.storage.catalog.tensor_locations import TensorLocation
from manifold.storage.migrations.steps import RowConverter
from manifold.storage.tensor_files import TensorFiles

if TYPE_CHECKING:
    from manifold.storage.lance_table import LanceTable

_BATCH_BYTES = 32 * 2**20


class StoreTables:
    """A store's tables as they are before the step to `format_number`."""

    def __init__(self, root: Path, db: Database, format_number: int) -> None:
        self._root = root
        self._db = db
        self._staged = _staged_folder(root, format_number)
        self._tensor_files = TensorFiles(root / layout.TENSORS)
        self._tables: dict[int, LanceTable] = {}

    def read_tensors(self, locations: Sequence[TensorLocation]) -> list[bytes]:
        """Read some tensors of one model, and check each against its hash."""
        seqs = [location.seq for location in locations if not location.is_file]
        vectors = iter(self._table(locations[0].model).vectors(seqs) if seqs else ())
        found = []
        for location in locations:
            if location.is_file:
                found.append(self._tensor_files.read(location.hash))
            else:
                found.append(location.bytes_from_vector(next(vectors)))
            if not location.matches(found[-1]):
                problem = f"The tensor of {location.id[:8]} is missing or does not match its hash."
                raise Damaged(problem, [location.id])
        return found

    def stage(self, convert: RowConverter) -> None:
        """Build a converted copy of every table, durably, for `swap_in`."""
        assert not self._staged.exists(), "a step may rewrite the tables only once"
        last_seq = Revisions(self._db).extent().last_seq
        if watermarks.highest(self._root) > last_seq:
            raise Damaged(
                "Its catalog is older than its tables, and rewriting them would destroy the States "
                f"that it does not know. {watermarks.OLDER_CATALOG_HINT}"
            )
        layout.make_folder(self._staged)
        for model in self._db.column("SELECT key FROM models"):
            table, version = self._table(model), 0
            if table.version():
                path = self._staged / table.path.name
                version = _write_table(path, map(convert, self._live_rows(table)))
                watermarks.mark(path, last_seq)
            self._db.run("UPDATE models SET table_version = ? WHERE key = ?", version, model)

    def _table(self, model: int) -> "LanceTable":
        if model not in self._tables:
            from manifold.storage.lance_table import LanceTable  # Lance takes long to import.

            ((name, width),) = self._db.all(
                "SELECT table_name, width FROM models WHERE key = ?", model
            )
            self._tables[model] = LanceTable(self._root / layout.TABLES / f"{name}.lance", width)
        return self._tables[model]

    def _live_rows(self, table: "LanceTable") -> Iterator[Any]:
        """Yield an empty batch, for the schema, and then the rows that the catalog knows.

        A killed write's rows are left out. The step could not convert them, and a later pull
        would take them for its own.
        """
        import pyarrow as pa

        seen: set[int] = set()
        with table.reading():
            dataset = table.open_uncached()
            yield pa.RecordBatch.from_pylist([], schema=dataset.schema)
            rows = max(1, _BATCH_BYTES // (4 * table.width))
            for batch in dataset.to_batches(batch_size=rows, batch_readahead=1):
                seqs, ids = batch["seq"].to_pylist(), batch["id"].to_pylist()
                sql = f"SELECT seq, id FROM states WHERE seq IN {EACH}"
                known, keep = set(self._db.all(sql, each(seqs))), []
                for seq, state_id in zip(seqs, ids, strict=True):
                    keep.append((seq, state_id) in known and seq not in seen)
                    if keep[-1]:
                        seen.add(seq)
                if any(keep):
                    yield batch.filter(pa.array(keep))


def swap_in(root: Path, format_number: int) -> None:
    """Put in place any tables that a committed step staged. Safe to repeat after a kill."""
    staged, tables = _staged_folder(root, format_number), root / layout.TABLES
    replaced = staged.with_name(f"replaced-{format_number}")
    if staged.exists():
        if tables.exists():
            files.publish(tables, replaced)
        files.publish(staged, tables)
        shutil.rmtree(replaced, ignore_errors=True)  # Now, since the next step may need the room.


def _staged_folder(root: Path, format_number: int) -> Path:
    return root / layout.MIGRATION / f"tables-{format_number}"


def _write_table(path: Path, batches: Iterator[Any]) -> int:
    """Write a table in one commit, and return its version. The first batch gives only its schema.

    The batches are drawn here, because Lance would draw them on a thread of its own, outside the
    step's transaction.
    """
    import lance

    from manifold.storage.lance_table import STORAGE_OPTIONS

    layout.make_folder(path)
    schema, fragments = next(batches).schema, []
    for batch in batches:
        fragments += lance.fragment.write_fragments(
            batch, path, schema, mode="create", storage_options=STORAGE_OPTIONS
        )
    overwrite = lance.LanceOperation.Overwrite(schema, fragments)
    return int(lance.LanceDataset.commit(path, overwrite, storage_options=STORAGE_OPTIONS).version)

"""Read a Lance table that may be damaged, and replace it with a rebuilt one."""

import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lance.file import LanceFileReader

from manifold import files
from manifold.errors import Damaged
from manifold.schemas.tensors import Array
from manifold.storage import layout, watermarks
from manifold.storage.catalog.states import Entry
from manifold.storage.lance_table import LanceTable, probe_index

_BATCH_BYTES = 16 * 2**20


class RowBatch(NamedTuple):
    """Rows that Lance could read. Their values are not yet checked against the catalog."""

    seqs: list[int]
    ids: list[str]
    vectors: Array


class UnreadableFile(NamedTuple):
    """A part of a table that Lance could not read."""

    path: Path
    problem: str


def scan(table: LanceTable) -> Iterator[RowBatch | UnreadableFile]:
    """Read every column of the newest version, and its index. A bad file does not stop the scan."""
    table.close()
    try:
        with table.reading():
            dataset = table.open_uncached()
            fragments = dataset.get_fragments()
    except Damaged:
        manifests = sorted((table.path / "_versions").glob("*.manifest"))
        yield _unreadable(next(iter(manifests), table.path))  # The newest sorts first.
        return
    for fragment in fragments:
        try:
            with table.reading():
                for batch in fragment.to_batches(batch_size=_batch_rows(table), batch_readahead=1):
                    batch.validate(full=True)
                    yield RowBatch(
                        batch["seq"].to_pylist(), batch["id"].to_pylist(), _vectors(batch)
                    )
        except Damaged:
            yield _unreadable(table.path / "data" / fragment.data_files()[0].path)
    try:
        with table.reading():
            probe_index(dataset, np.ones(table.width, np.float32))
    except Damaged:
        yield _unreadable(table.path / "_indices")


def salvage_vectors(table: LanceTable) -> Iterator[Array]:
    """Yield the vectors of every readable data file, of any version or quarantined copy.

    The files are read directly, so a broken manifest does not matter.
    """
    for folder in (table.path, *quarantined_copies(table)):
        for path in sorted((folder / "data").glob("*.lance")):
            try:
                with table.reading():
                    reader = LanceFileReader(str(path), columns=["vector"])
                    yield from map(
                        _vectors, reader.read_all(batch_size=_batch_rows(table)).to_batches()
                    )
            except Damaged:
                continue


def quarantined_copies(table: LanceTable) -> list[Path]:
    """Return the old copies of this table that earlier repairs kept in `damaged/`."""
    return sorted((table.path.parents[1] / layout.DAMAGED).glob(f"{table.path.stem}-*"))


def row_counts(root: Path) -> dict[str, int]:
    """Count the rows of each readable table, by name, whether or not the catalog has its model."""
    counts = {}
    for path in (root / layout.TABLES).glob("*.lance"):
        with suppress(Damaged):
            counts[path.stem] = LanceTable(path, 0).count_after(0)
    return counts


def rebuild(table: LanceTable, batches: Iterable[Sequence[Entry]], last_seq: int) -> Path:
    """Build a table from these rows and swap it in. Returns where the old one is quarantined."""
    rebuilt = LanceTable(table.path.with_suffix(".mended"), table.width)
    shutil.rmtree(rebuilt.path, ignore_errors=True)
    rebuilt.append([])
    for entries in batches:
        rebuilt.append(entries)
    watermarks.mark(rebuilt.path, last_seq)
    quarantine = table.path.parents[1] / layout.DAMAGED / f"{table.path.stem}-{time.time_ns()}"
    if table.path.exists():
        layout.make_folder(quarantine.parent)
        files.publish(table.path, quarantine)
    files.publish(rebuilt.path, table.path)
    table.close()
    return quarantine


def _batch_rows(table: LanceTable) -> int:
    return max(1, min(4096, _BATCH_BYTES // (4 * table.width)))


def _vectors(batch: Any) -> Array:
    return np.asarray(batch["vector"].flatten().to_numpy()).reshape(len(batch), -1)


def _unreadable(path: Path) -> UnreadableFile:
    return UnreadableFile(path, "Lance cannot read it." if path.exists() else "It is missing.")

"""Reading a table that may be damaged, and putting a sound one in its place."""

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
from manifold.storage import layout, vector_index, watermarks
from manifold.storage.catalog.states import Entry
from manifold.storage.lance_table import LanceTable

_BATCH_BYTES = 16 * 2**20


class Found(NamedTuple):
    seqs: list[int]
    ids: list[str]
    vectors: Array


class Unreadable(NamedTuple):
    path: Path
    problem: str


def scan(table: LanceTable) -> Iterator[Found | Unreadable]:
    """Every column of the newest version. A file that fails hides no other."""
    table.forget()
    try:
        with table._reading():
            dataset = table._fresh()
            fragments = dataset.get_fragments()
    except Damaged:
        manifests = sorted((table.path / "_versions").glob("*.manifest"))
        yield _unreadable(next(iter(manifests), table.path))  # The newest sorts first.
        return
    for fragment in fragments:
        try:
            with table._reading():
                for batch in fragment.to_batches(batch_size=_rows(table), batch_readahead=1):
                    batch.validate(full=True)
                    yield Found(batch["seq"].to_pylist(), batch["id"].to_pylist(), _vectors(batch))
        except Damaged:
            yield _unreadable(table.path / "data" / fragment.data_files()[0].path)
    try:
        with table._reading():
            vector_index.read_through(dataset, np.ones(table.width, np.float32))
    except Damaged:
        yield _unreadable(table.path / "_indices")


def remnants(table: LanceTable) -> Iterator[Array]:
    """Whatever vectors any data file still gives, of any version. No manifest is needed."""
    for folder in (table.path, *set_aside(table)):
        for path in sorted((folder / "data").glob("*.lance")):
            try:
                with table._reading():
                    reader = LanceFileReader(str(path), columns=["vector"])
                    yield from map(_vectors, reader.read_all(batch_size=_rows(table)).to_batches())
            except Damaged:
                continue


def set_aside(table: LanceTable) -> list[Path]:
    """What earlier repairs have kept of it."""
    return sorted((table.path.parents[1] / layout.DAMAGED).glob(f"{table.path.stem}-*"))


def row_counts(root: Path) -> dict[str, int]:
    """Of each table that can be read, by its name, whether or not the catalog has its model."""
    counts = {}
    for path in (root / layout.TABLES).glob("*.lance"):
        with suppress(Damaged):
            counts[path.stem] = LanceTable(path, 0).count_after(0)
    return counts


def replace(table: LanceTable, batches: Iterable[Sequence[Entry]], last_seq: int) -> Path:
    """Build a table of these rows, and swap it in. Returns where the old one is kept."""
    draft = LanceTable(table.path.with_suffix(".mended"), table.width)
    shutil.rmtree(draft.path, ignore_errors=True)
    draft.append([])
    for entries in batches:
        draft.append(entries)
    watermarks.mark(draft.path, last_seq)
    kept = table.path.parents[1] / layout.DAMAGED / f"{table.path.stem}-{time.time_ns()}"
    if table.path.exists():
        layout.make_folder(kept.parent)
        files.publish(table.path, kept)
    files.publish(draft.path, table.path)
    table.forget()
    return kept


def _rows(table: LanceTable) -> int:
    return max(1, min(4096, _BATCH_BYTES // (4 * table.width)))


def _vectors(batch: Any) -> Array:
    return np.asarray(batch["vector"].flatten().to_numpy()).reshape(len(batch), -1)


def _unreadable(path: Path) -> Unreadable:
    return Unreadable(path, "Lance cannot read it." if path.exists() else "It is missing.")

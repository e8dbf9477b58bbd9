"""Leave attention sinks out of each trace's search vector, which format 1 made the plain mean.

The arithmetic repeats that of `schemas/tensors.py`, which a later format is free to change.
"""

from typing import Any

import numpy as np

from manifold.schemas import hashing, tensors
from manifold.schemas.tensors import Array, Flag
from manifold.storage.migrations.steps import Migration


def migrate(migration: Migration) -> None:
    """Give the traces that have sinks a new vector, in the catalog and in the Lance tables."""
    traces = migration.db.column("SELECT id FROM states WHERE rows > 1")
    updates = []
    for state_id, trace in migration.tensors(traces):
        if _sinks(trace).any():
            vector, flag = _search_vector(trace)
            updates.append((state_id, hashing.checksum(vector.tobytes()), flag))
    if not updates:
        return
    sql = "UPDATE states SET vector_checksum = ?2, flag = ?3 WHERE id = ?1"
    migration.db.run_many(sql, updates)
    changed = {state_id for state_id, _, _ in updates}
    migration.rewrite_tables(lambda batch: _with_new_vectors(migration, batch, changed))


def _with_new_vectors(migration: Migration, batch: Any, changed: set[str]) -> Any:
    """Convert a batch of Lance rows. Traces are read again, so that memory stays bounded."""
    import pyarrow as pa

    field = batch.schema.field("vector")
    width = field.type.list_size
    vectors = np.array(batch["vector"].flatten()).reshape(-1, width)
    rows = {state_id: row for row, state_id in enumerate(batch["id"].to_pylist())}
    for state_id, trace in migration.tensors(rows.keys() & changed):
        vectors[rows[state_id]], _ = _search_vector(trace)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), width)
    return batch.set_column(batch.schema.get_field_index("vector"), field, column)


def _search_vector(trace: Array) -> tuple[Array, Flag | None]:
    with np.errstate(over="ignore", invalid="ignore"):
        vector = trace[~_sinks(trace)].mean(axis=0, dtype=np.float64).astype(np.float32)
    if not np.isfinite(vector).all():
        return np.zeros_like(vector), "overflow"
    return vector, None if vector.any() else "zero"


def _sinks(trace: Array) -> Array:
    norms = tensors.row_norms(trace)
    median = min(_lower_median(norms), _lower_median(norms[1:]))
    return np.asarray(norms > (3 if norms[0] > 3 * median else 10) * median)


def _lower_median(norms: Array) -> float:
    ordered = np.sort(norms[norms > 0])
    return float(ordered[(len(ordered) - 1) // 2]) if len(ordered) else np.inf

"""LanceDB's own approximate index on a model's table."""

import math
from collections.abc import Sequence
from typing import Any

from manifold.schemas.states import Space
from manifold.schemas.tensors import Array
from manifold.storage.catalog.search_pool import PoolFilter

_NAME = "vector_idx"
# Lance scans rows that are not in the index. Up to this many, that is quick enough.
_UNINDEXED_ROWS = 4096
_PROBED_SHARE = 0.08
_REFINE = 2


def is_due(dataset: Any) -> bool:
    indexed = sum(index.num_rows_indexed for index in _indices(dataset))
    return bool(dataset.count_rows() - indexed > max(_UNINDEXED_ROWS, indexed // 20))


def build(dataset: Any) -> None:
    """Add new rows to the index; train it afresh once they outnumber the old."""
    rows = dataset.count_rows()
    if 2 * sum(index.num_rows_indexed for index in _indices(dataset)) > rows:
        dataset.optimize.optimize_indices()
    else:
        options = {"name": _NAME, "metric": "cosine", "num_partitions": _partitions(rows)}
        dataset.create_index("vector", "IVF_SQ", replace=True, **options)


def drop(dataset: Any) -> None:
    for index in dataset.describe_indices():
        dataset.drop_index(index.name)


def nominate(dataset: Any, vector: Array, count: int, where: str | None) -> list[int]:
    probes = max(8, round(_PROBED_SHARE * _partitions(dataset.count_rows())))
    nearest = {"column": "vector", "q": vector, "k": count, "metric": "cosine"}
    # With no maximum, Lance probes further for as long as a filter leaves it short of k.
    nearest |= {"minimum_nprobes": probes, "maximum_nprobes": None, "refine_factor": _REFINE}
    found = dataset.to_table(["seq", "_distance"], filter=where, prefilter=True, nearest=nearest)
    seqs: list[int] = found["seq"].to_pylist()
    return seqs


def read_through(dataset: Any, vector: Array) -> None:
    """Probe every partition, which fails if the index cannot be read."""
    if _indices(dataset):
        nearest = {"column": "vector", "q": vector, "k": 1, "metric": "cosine", "nprobes": 2**16}
        dataset.to_table(["seq", "_distance"], nearest=nearest)


def condition(space: Space, scope: PoolFilter) -> str:
    """Lance's SQL has no parameters. Doubling quotes is its one escape; a backslash is plain."""
    parts = [f"layer = {space.layer:d}", f"site = {_quoted(space.site)}"]
    for by, value in scope.among.conditions:
        literal = _quoted(value) if isinstance(value, str) else repr(value)
        parts.append(f"{by.column} {by.operator} {literal}")
    if scope.only is not None:
        parts.append(f"seq IN ({_listed(scope.only.tolist())})")
    if scope.but:
        parts.append(f"seq NOT IN ({_listed(scope.but)})")
    return " AND ".join(parts)


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _listed(seqs: Sequence[int]) -> str:
    return ", ".join(f"{seq:d}" for seq in [0, *seqs])  # No row has seq 0, and IN () is an error.


def _indices(dataset: Any) -> list[Any]:
    return [index for index in dataset.describe_indices() if index.name == _NAME]


def _partitions(rows: int) -> int:
    return max(1, round(0.4 * math.sqrt(rows)))

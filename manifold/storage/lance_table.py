"""A model's Lance table of search vectors, and its approximate index.

It is written through pylance, the engine inside LanceDB, because that imports five times faster and
takes the fsync option in one place. The files are the same, and `lancedb` opens them.
"""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from manifold.errors import Damaged
from manifold.schemas import tensors
from manifold.schemas.states import Space
from manifold.schemas.tensors import Array
from manifold.storage import layout
from manifold.storage.catalog.search_pool import PoolFilter
from manifold.storage.catalog.states import Entry

# Without this Lance never calls fsync, and it gives no warning.
STORAGE_OPTIONS = {"local_fsync": "true"}
_COMMITS_BETWEEN_OPTIMIZES = 32
# Fragments at least this large are left alone, which bounds the work of each optimize.
_FRAGMENT_BYTES = 8 * 2**20
# Lance copies each batch that it writes. At this size it reuses memory, and faults no pages in.
_BATCH_BYTES = 16 * 2**20
_VERSIONS_KEPT = 2
# By default a handle caches up to 1 GiB about versions and files that are long gone.
_METADATA_CACHE_BYTES = 16 * 2**20
# Otherwise Lance trains a compressor on each column of ids at every append, which takes a third of
# its time and saves some 60 bytes a row.
_UNCOMPRESSED = {"lance-encoding:compression": "none"}

_INDEX_NAME = "vector_idx"
# Lance scans the rows that are not in the index. Up to this many, that is quick enough.
_MAX_UNINDEXED_ROWS = 4096
_PROBED_SHARE = 0.08
_REFINE_FACTOR = 2


def state_schema(width: int) -> pa.Schema:
    """Return a table's Arrow schema: what never changes about a State.

    Names and lineage do change, so they live in the catalog.
    """
    return pa.schema(
        [
            pa.field("id", pa.string(), nullable=False, metadata=_UNCOMPRESSED),
            pa.field("seq", pa.int64(), nullable=False),
            pa.field("model", pa.string(), nullable=False),
            pa.field("layer", pa.int32(), nullable=False),
            pa.field("site", pa.string(), nullable=False),
            pa.field("policy", pa.string(), nullable=False),
            pa.field("dtype", pa.string(), nullable=False),
            pa.field("rows", pa.int32(), nullable=False),
            pa.field("origin", pa.string(), nullable=False, metadata=_UNCOMPRESSED),
            pa.field("request_id", pa.string(), metadata=_UNCOMPRESSED),
            pa.field("session", pa.string()),
            pa.field("created_at", pa.float64(), nullable=False),
            pa.field("tier", pa.string()),
            pa.field("hash", pa.string(), nullable=False, metadata=_UNCOMPRESSED),
            # float32 holds BF16 and F16 exactly, and unlike them LanceDB can search it safely.
            pa.field("vector", pa.list_(pa.float32(), width), nullable=False),
        ]
    )


class LanceTable:
    """One row for each State of a model, found by its `seq` in the catalog.

    Reading needs no lock, and raises Damaged if Lance fails. Changing the table needs the write
    lock, and raises OSError if Lance fails.
    """

    def __init__(self, path: Path, width: int) -> None:
        self.path = path
        self.width = width
        self._dataset: Any = None
        self._folder_stamp: tuple[int, int] | None = None
        self._offsets: tuple[Any, Array, Array] | None = None

    def version(self) -> int:
        """Return the newest version on disk, or 0 if there is no table yet."""
        if not any((self.path / "_versions").glob("*.manifest")):
            return 0
        with self.reading():
            return int(self._latest().version)

    def vectors(self, seqs: Sequence[int]) -> Array:
        """Read the rows' vectors as float32 [len(seqs), width].

        Lance does not notice damage, so the caller must check them.
        """
        with self.reading():
            dataset = self._latest()
            column = self._take_vectors(dataset, seqs)
            vectors: Array = column.combine_chunks().flatten().to_numpy()
            return vectors.reshape(-1, self.width)

    def ids_after(self, seq: int) -> list[tuple[int, str]]:
        """Return (seq, id) for each row after `seq`, whether or not the catalog knows it."""
        if not self.version():
            return []
        with self.reading():
            rows = self._latest().to_table(columns=["seq", "id"], filter=f"seq > {seq:d}")
        return list(zip(rows["seq"].to_pylist(), rows["id"].to_pylist(), strict=True))

    def count_after(self, seq: int) -> int:
        with self.reading():
            return int(self._latest().count_rows(f"seq > {seq:d}")) if self.version() else 0

    def records(self, entries: Sequence[Entry], vectors: Array | None = None) -> pa.Table:
        """Build the Arrow rows. Given the vectors as one matrix, it does not copy them."""
        if vectors is None:
            vectors = np.array([entry.vector for entry in entries], np.float32)
        drafts = [entry.draft for entry in entries]
        columns: dict[str, Any] = {
            name: list(map(attrgetter(name), drafts))
            for name in ("id", "layer", "site", "policy", "request_id", "session", "tier")
        }
        columns.update(
            seq=[entry.seq for entry in entries],
            hash=[entry.hash for entry in entries],
            created_at=[draft.created_at for draft in drafts],
            model=[draft.payload.source_model for draft in drafts],
            origin=[draft.payload.origin for draft in drafts],
            dtype=[tensors.dtype_name(draft.payload.tensor.dtype) for draft in drafts],
            rows=[len(draft.payload.tensor) for draft in drafts],
            vector=pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel()), self.width),
        )
        table = pa.table(columns, schema=state_schema(self.width))
        batches = table.to_batches(max(1, _BATCH_BYTES // (4 * self.width)))
        return pa.Table.from_batches(batches, table.schema)

    def append(self, entries: Sequence[Entry]) -> int:
        """Append rows, creating the table if need be, and return the new version."""
        return self.append_records(self.records(entries))

    def append_records(self, records: pa.Table) -> int:
        """Like `append`, for what `records` has built."""
        with self._writing():
            if self.version():
                self._dataset = lance.write_dataset(
                    records, self._latest(), mode="append", storage_options=STORAGE_OPTIONS
                )
            else:
                layout.make_folder(self.path)
                self._dataset = lance.write_dataset(
                    records, self.path, storage_options=STORAGE_OPTIONS
                )
        return int(self._dataset.version)

    def write_fragments(self, entries: Sequence[Entry]) -> list[object]:
        """Write data files for `commit_fragments`. Several may do so at once, without the lock."""
        records, mode = self.records(entries), "append" if self.version() else "create"
        with self._writing():
            write = lance.fragment.write_fragments
            return list(write(records, self.path, mode=mode, storage_options=STORAGE_OPTIONS))

    def commit_fragments(self, fragments: list[object]) -> int:
        """Add the fragments from `write_fragments` to the table, and return the new version."""
        with self._writing():
            if version := self.version():
                change = lance.LanceOperation.Append(fragments)
            else:
                change = lance.LanceOperation.Overwrite(state_schema(self.width), fragments)
            lance.LanceDataset.commit(self.path, change, version, storage_options=STORAGE_OPTIONS)
        return self.version()

    def delete(self, seqs: Sequence[int]) -> None:
        self._delete("seq", seqs)

    def sweep(self, known: Sequence[int]) -> None:
        """Delete the rows whose seqs are not `known`, and all but the first row of each seq."""
        with self.reading():
            rows = self._latest().to_table(columns=["seq"], with_row_id=True)
        seqs = rows["seq"].to_numpy()
        keep = np.zeros(len(seqs), bool)
        keep[np.unique(seqs, return_index=True)[1]] = True
        keep &= np.isin(seqs, known)
        self._delete("_rowid", rows["_rowid"].to_numpy()[~keep].tolist())

    def optimize_if_due(self) -> None:
        """Merge small fragments and delete old versions, once enough commits have piled up."""
        if len(list((self.path / "_versions").iterdir())) < _COMMITS_BETWEEN_OPTIMIZES:
            return
        with self._writing():
            dataset = self.open_uncached()
            rows = self._fragment_rows()
            dataset.optimize.compact_files(target_rows_per_fragment=rows, num_threads=1)
            # Under the write lock no other write is in flight, so a crash left any stray file.
            # A reader whose version goes away opens the newest and reads again.
            self.open_uncached().cleanup_old_versions(
                retain_versions=_VERSIONS_KEPT,
                delete_unverified=True,
                error_if_tagged_old_versions=False,
            )
        self.close()  # The handle's cache describes files that are now gone.

    def purge(self) -> None:
        """Rewrite the table so that no file, old version or index holds a deleted row."""
        with self._writing():
            dataset = self.open_uncached()
            for index in dataset.describe_indices():
                dataset.drop_index(index.name)
            self.open_uncached().optimize.compact_files(
                target_rows_per_fragment=self._fragment_rows(),
                materialize_deletions_threshold=0.0,
                num_threads=1,
            )
            self.open_uncached().cleanup_old_versions(
                retain_versions=1, delete_unverified=True, error_if_tagged_old_versions=False
            )
        self.close()

    def has_index(self) -> bool:
        """Return whether the table has an approximate index."""
        return any(self.path.glob("_indices/*/*"))

    def index_is_due(self) -> bool:
        """Return whether enough rows are outside the approximate index to call `build_index`."""
        with self.reading():
            if not self.path.exists():
                return False
            dataset = self._latest()
            indexed = _indexed_rows(dataset)
            return bool(dataset.count_rows() - indexed > max(_MAX_UNINDEXED_ROWS, indexed // 20))

    def build_index(self) -> None:
        """Add new rows to the approximate index, or retrain it once they outnumber the old."""
        with self._writing():
            dataset = self.open_uncached()
            rows = dataset.count_rows()
            if 2 * _indexed_rows(dataset) > rows:
                dataset.optimize.optimize_indices()
            else:
                dataset.create_index(
                    "vector",
                    "IVF_SQ",
                    replace=True,
                    name=_INDEX_NAME,
                    metric="cosine",
                    num_partitions=_partitions(rows),
                )

    def approximate_neighbors(
        self, vector: Array, count: int, within: tuple[Space, PoolFilter] | None
    ) -> list[int]:
        """Return the seqs of the `count` nearest rows by cosine, as the index ranks them."""
        where = None if within is None else _filter_sql(*within)
        with self.reading():
            dataset = self._latest()
            nearest = {
                "column": "vector",
                "q": vector,
                "k": count,
                "metric": "cosine",
                "minimum_nprobes": max(8, round(_PROBED_SHARE * _partitions(dataset.count_rows()))),
                # With no maximum, Lance probes further while a filter leaves it short of k.
                "maximum_nprobes": None,
                "refine_factor": _REFINE_FACTOR,
            }
            found = dataset.to_table(
                ["seq", "_distance"], filter=where, prefilter=True, nearest=nearest
            )
            seqs: list[int] = found["seq"].to_pylist()
            return seqs

    def drop(self) -> None:
        """Delete the table's folder."""
        if self.path.exists():
            # Renamed first, because half a table under its own name would read as damage.
            renamed = self.path.with_suffix(".dropped")
            shutil.rmtree(renamed, ignore_errors=True)
            shutil.rmtree(self.path.replace(renamed))
        self.close()

    def close(self) -> None:
        """Discard the open handle and whatever Lance has cached. The next read reopens it."""
        self._dataset = self._offsets = None

    def open_uncached(self) -> Any:
        """Open the newest version as a new `lance.LanceDataset`, which no other thread shares."""
        return lance.dataset(
            self.path,
            storage_options=STORAGE_OPTIONS,
            metadata_cache_size_bytes=_METADATA_CACHE_BYTES,
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn a failure of Lance inside the block into Damaged."""
        try:
            yield
        except BaseException as error:
            if not _is_lance_error(error):
                raise
            self.close()
            raise Damaged(
                f"The table {self.path} cannot be read ({_first_sentence(error)}). Run "
                "`manifold verify --repair`."
            ) from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn a failure of Lance inside the block into OSError."""
        try:
            yield
        except BaseException as error:
            if not _is_lance_error(error):
                raise
            self.close()
            raise OSError(_first_sentence(error)) from error

    def _fragment_rows(self) -> int:
        return max(256, _FRAGMENT_BYTES // (4 * self.width))

    def _latest(self) -> Any:
        """Return the newest version. Threads share the handle, so it is replaced, never mutated."""
        dataset, status = self._dataset, self.path.stat()
        # A repair puts another table at this path, whose version numbers start again.
        if dataset is None or self._folder_stamp != (status.st_ino, status.st_ctime_ns):
            dataset, self._folder_stamp = self.open_uncached(), (status.st_ino, status.st_ctime_ns)
        elif dataset.version != (latest := dataset.latest_version):
            dataset = dataset.checkout_version(latest)
        self._dataset = dataset
        return dataset

    def _take_vectors(self, dataset: Any, seqs: Sequence[int]) -> Any:
        cached, count = self._offsets, dataset.count_rows()
        if cached is not None and cached[0] is not dataset and len(seqs) <= count:
            # What has just been added is at the end, which spares reading every seq again.
            last = dataset.take(np.arange(count - len(seqs), count), columns=["seq", "vector"])
            if last["seq"].to_pylist() == list(seqs):
                return last["vector"]
        known, offsets = self._seq_offsets(dataset)
        slots = np.searchsorted(known, seqs).clip(max=len(known) - 1)
        if not len(known) or (known[slots] != seqs).any():
            raise LookupError("it lacks rows that the catalog lists")
        return dataset.take(offsets[slots], columns=["vector"])["vector"]

    def _seq_offsets(self, dataset: Any) -> tuple[Array, Array]:
        """Return the sorted seqs, and the row offset of each in this version."""
        cached = self._offsets
        if cached is None or cached[0] is not dataset:
            seqs = dataset.to_table(columns=["seq"])["seq"].to_numpy()
            order = np.argsort(seqs, kind="stable")
            cached = self._offsets = (dataset, seqs[order], order)
        return cached[1], cached[2]

    def _delete(self, column: str, numbers: Sequence[int]) -> None:
        if numbers:
            with self._writing():
                self.open_uncached().delete(f"{column} IN ({', '.join(f'{n:d}' for n in numbers)})")


def probe_index(dataset: Any, vector: Array) -> None:
    """Search every partition of a dataset's approximate index, which fails if it is damaged."""
    if _indices(dataset):
        nearest = {"column": "vector", "q": vector, "k": 1, "metric": "cosine", "nprobes": 2**16}
        dataset.to_table(["seq", "_distance"], nearest=nearest)


def _indices(dataset: Any) -> list[Any]:
    return [index for index in dataset.describe_indices() if index.name == _INDEX_NAME]


def _indexed_rows(dataset: Any) -> int:
    return sum(index.num_rows_indexed for index in _indices(dataset))


def _partitions(rows: int) -> int:
    return max(1, round(0.4 * math.sqrt(rows)))


def _filter_sql(space: Space, pool: PoolFilter) -> str:
    """Write a search's filters in Lance's SQL, which has no parameters."""
    parts = [f"layer = {space.layer:d}", f"site = {_sql_string(space.site)}"]
    for by, value in pool.among.conditions:
        literal = _sql_string(value) if isinstance(value, str) else repr(value)
        parts.append(f"{by.column} {by.operator} {literal}")
    if pool.only is not None:
        parts.append(f"seq IN ({_sql_seqs(pool.only.tolist())})")
    if pool.but:
        parts.append(f"seq NOT IN ({_sql_seqs(pool.but)})")
    return " AND ".join(parts)


def _sql_string(text: str) -> str:
    """Quote a string. A doubled quote is Lance's only escape, and a backslash is literal."""
    return "'" + text.replace("'", "''") + "'"


def _sql_seqs(seqs: Sequence[int]) -> str:
    return ", ".join(f"{seq:d}" for seq in [0, *seqs])  # No row has seq 0, and IN () is an error.


def _is_lance_error(error: BaseException) -> bool:
    """Return whether Lance raised this. A damaged file can cause a panic, which is no Exception."""
    expected = (OSError, ValueError, RuntimeError, LookupError, pa.ArrowException)
    return isinstance(error, expected) or type(error).__name__ == "PanicException"


def _first_sentence(error: BaseException) -> str:
    """Return an error's message without the Rust source location that Lance appends."""
    return str(error).split(", /")[0].split(", location:")[0]

"""The Arrow record of a State, as plain LanceDB sees it."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from manifold.errors import Damaged
from manifold.schemas import tensors
from manifold.schemas.tensors import Array
from manifold.storage import layout, vector_index
from manifold.storage.catalog.states import Entry


def state_schema(width: int) -> pa.Schema:
    """What never changes about a State. Names and lineage do change, and live in the catalog."""
    return pa.schema(
        [
            pa.field("id", pa.string(), nullable=False),
            pa.field("seq", pa.int64(), nullable=False),
            pa.field("model", pa.string(), nullable=False),
            pa.field("layer", pa.int32(), nullable=False),
            pa.field("site", pa.string(), nullable=False),
            pa.field("policy", pa.string(), nullable=False),
            pa.field("dtype", pa.string(), nullable=False),
            pa.field("rows", pa.int32(), nullable=False),
            pa.field("origin", pa.string(), nullable=False),
            pa.field("request_id", pa.string()),
            pa.field("session", pa.string()),
            pa.field("created_at", pa.float64(), nullable=False),
            pa.field("tier", pa.string()),
            pa.field("hash", pa.string(), nullable=False),
            # float32 holds BF16 and F16 exactly, and unlike them LanceDB can search it safely.
            pa.field("vector", pa.list_(pa.float32(), width), nullable=False),
        ]
    )


# MERGED: A model's LanceDB table.
# MERGED:
# MERGED: It is written through pylance, the engine inside LanceDB, because that imports five times faster
# MERGED: and takes the fsync option in one place. The files are the same, and `lancedb` opens them.


# Without this Lance never calls fsync, and it gives no warning.
_OPTIONS = {"local_fsync": "true"}
_COMMITS_BETWEEN_UPKEEP = 32
# Fragments at least this large are left alone, which bounds the work of each compaction.
_FRAGMENT_BYTES = 8 * 2**20
_VERSIONS_KEPT = 2
# Left alone, a handle caches up to 1 GiB about versions and files that are long gone.
_METADATA_BYTES = 16 * 2**20


class LanceTable:
    """Anyone may read. Whatever changes the table needs the write lock."""

    def __init__(self, path: Path, width: int) -> None:
        self.path = path
        self.width = width
        self._dataset: Any = None
        self._folder: tuple[int, int] | None = None
        self._offsets: tuple[Any, Array, Array] | None = None

    def version(self) -> int:
        """The newest version on disk, or 0 if there is no table yet."""
        if not any((self.path / "_versions").glob("*.manifest")):
            return 0
        with self._reading():
            return int(self._open().version)

    def vectors(self, seqs: Sequence[int]) -> Array:
        """[len(seqs), width] float32. Lance does not notice damage, so the caller checks it."""
        with self._reading():
            dataset = self._open()
            column = self._take(dataset, seqs)
            vectors: Array = column.combine_chunks().flatten().to_numpy()
            return vectors.reshape(-1, self.width)

    def ids_after(self, seq: int) -> list[tuple[int, str]]:
        """(seq, id) of the later rows, whether or not the catalog knows them."""
        if not self.version():
            return []
        with self._reading():
            rows = self._open().to_table(columns=["seq", "id"], filter=f"seq > {seq:d}")
        return list(zip(rows["seq"].to_pylist(), rows["id"].to_pylist(), strict=True))

    def count_after(self, seq: int) -> int:
        with self._reading():
            return int(self._open().count_rows(f"seq > {seq:d}")) if self.version() else 0

    def index_is_due(self) -> bool:
        with self._reading():
            return self.path.exists() and vector_index.is_due(self._open())

    def approximate_neighbors(self, vector: Array, count: int, where: str | None) -> list[int]:
        with self._reading():
            return vector_index.nominate(self._open(), vector, count, where)

    def build_index(self) -> None:
        with self._writing():
            vector_index.build(self._fresh())

    def append(self, entries: Sequence[Entry]) -> int:
        """Returns the new version."""
        records = self._records(entries)
        with self._writing():
            if self.version():
                self._dataset = lance.write_dataset(
                    records, self._open(), mode="append", storage_options=_OPTIONS
                )
            else:
                layout.make_folder(self.path)
                self._dataset = lance.write_dataset(records, self.path, storage_options=_OPTIONS)
        return int(self._dataset.version)

    def write_fragments(self, entries: Sequence[Entry]) -> list[object]:
        """Data files for the holder of the write lock to commit. Several may write at once."""
        records, mode = self._records(entries), "append" if self.version() else "create"
        with self._writing():
            write = lance.fragment.write_fragments
            return list(write(records, self.path, mode=mode, storage_options=_OPTIONS))

    def commit_fragments(self, fragments: list[object]) -> int:
        """Returns the new version."""
        with self._writing():
            if version := self.version():
                change = lance.LanceOperation.Append(fragments)
            else:
                change = lance.LanceOperation.Overwrite(state_schema(self.width), fragments)
            lance.LanceDataset.commit(self.path, change, version, storage_options=_OPTIONS)
        return self.version()

    def delete(self, seqs: Sequence[int]) -> None:
        self._delete("seq", seqs)

    def sweep(self, known: Sequence[int]) -> None:
        """Delete every row but the first for each seq that the catalog knows."""
        with self._reading():
            rows = self._open().to_table(columns=["seq"], with_row_id=True)
        seqs = rows["seq"].to_numpy()
        keep = np.zeros(len(seqs), bool)
        keep[np.unique(seqs, return_index=True)[1]] = True
        keep &= np.isin(seqs, known)
        self._delete("_rowid", rows["_rowid"].to_numpy()[~keep].tolist())

    def optimize_if_due(self) -> None:
        """Merge small fragments and drop old versions, once enough commits have piled up."""
        if len(list((self.path / "_versions").iterdir())) < _COMMITS_BETWEEN_UPKEEP:
            return
        with self._writing():
            dataset = self._fresh()
            rows = self._fragment_rows()
            dataset.optimize.compact_files(target_rows_per_fragment=rows, num_threads=1)
            # Under the write lock no other write is in flight, so stray files are a crash's.
            # A reader whose version goes away opens the newest and reads again.
            self._fresh().cleanup_old_versions(
                retain_versions=_VERSIONS_KEPT,
                delete_unverified=True,
                error_if_tagged_old_versions=False,
            )
        self.forget()  # All that the handle has cached is of files that are now gone.

    def purge(self) -> None:
        """Leave no deleted row in any file, old version or index."""
        with self._writing():
            vector_index.drop(self._fresh())
            self._fresh().optimize.compact_files(
                target_rows_per_fragment=self._fragment_rows(),
                materialize_deletions_threshold=0.0,
                num_threads=1,
            )
            self._fresh().cleanup_old_versions(
                retain_versions=1, delete_unverified=True, error_if_tagged_old_versions=False
            )
        self.forget()

    def drop(self) -> None:
        if self.path.exists():
            # Renamed first, because half a table under its own name would read as damage.
            doomed = self.path.with_suffix(".dropped")
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(self.path.replace(doomed))
        self.forget()

    def forget(self) -> None:
        """Drop the open handle, and with it whatever Lance has cached."""
        self._dataset = self._offsets = None

    def _fragment_rows(self) -> int:
        return max(256, _FRAGMENT_BYTES // (4 * self.width))

    def _fresh(self) -> Any:
        return lance.dataset(
            self.path, storage_options=_OPTIONS, metadata_cache_size_bytes=_METADATA_BYTES
        )

    def _open(self) -> Any:
        """The newest version. Threads share the handle, so it is replaced and never changed."""
        dataset, status = self._dataset, self.path.stat()
        # A repair puts another table at this path, whose version numbers start again.
        if dataset is None or self._folder != (status.st_ino, status.st_ctime_ns):
            dataset, self._folder = self._fresh(), (status.st_ino, status.st_ctime_ns)
        elif dataset.version != (latest := dataset.latest_version):
            dataset = dataset.checkout_version(latest)
        self._dataset = dataset
        return dataset

    def _take(self, dataset: Any, seqs: Sequence[int]) -> Any:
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
        """The seqs in order, and each one's offset in this version."""
        cached = self._offsets
        if cached is None or cached[0] is not dataset:
            seqs = dataset.to_table(columns=["seq"])["seq"].to_numpy()
            order = np.argsort(seqs, kind="stable")
            cached = self._offsets = (dataset, seqs[order], order)
        return cached[1], cached[2]

    def _delete(self, column: str, numbers: Sequence[int]) -> None:
        if numbers:
            with self._writing():
                self._fresh().delete(f"{column} IN ({', '.join(f'{n:d}' for n in numbers)})")

    def _records(self, entries: Sequence[Entry]) -> Any:
        drafts = [entry.draft for entry in entries]
        vectors = np.concatenate([np.empty(0, np.float32), *(entry.vector for entry in entries)])
        columns: dict[str, Any] = {
            name: [getattr(draft, name) for draft in drafts]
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
            vector=pa.FixedSizeListArray.from_arrays(pa.array(vectors), self.width),
        )
        return pa.table(columns, schema=state_schema(self.width))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not _is_lances(error):
                raise
            self.forget()
            raise Damaged(
                f"The table {self.path} cannot be read ({_first_sentence(error)}). Run "
                "`manifold verify --repair`."
            ) from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not _is_lances(error):
                raise
            self.forget()
            raise OSError(_first_sentence(error)) from error


def _is_lances(error: BaseException) -> bool:
    """A damaged file can make Rust panic, which reaches Python as no Exception at all."""
    expected = (OSError, ValueError, RuntimeError, LookupError, pa.ArrowException)
    return isinstance(error, expected) or type(error).__name__ == "PanicException"


def _first_sentence(error: BaseException) -> str:
    """Lance appends the Rust source location to its messages."""
    return str(error).split(", /")[0].split(", location:")[0]

"""Read States for a file, a table or a training loop: a few tensors at a time, and in one dtype.

The `read_*` functions at the end serve a local store. A remote one fetches the same over HTTP.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, Protocol, get_args

import numpy as np

from manifold import limits, validation
from manifold.codecs import arrow_parquet, sigcap
from manifold.errors import Incompatible, InvalidInput
from manifold.schemas import tensors
from manifold.schemas.exports import ExportedLineage, Place
from manifold.schemas.literals import Dtype, EdgeKind
from manifold.schemas.metadata import Labels, is_reserved
from manifold.schemas.states import Refs, Space, State
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage, refs, scopes
from manifold.storage.storage import removed_error

TrainingBatch = tuple[list[State], Array]
"""A matrix, after the State that each of its rows belongs to."""


class TensorReader(Protocol):
    """The reads that an export needs from a store's backend."""

    recheck_seconds: float
    writes: int

    def read_tensors(self, states: Sequence[State]) -> list[Array]: ...

    def read_places(self, states: Sequence[State]) -> list[Place]: ...

    def read_deposit(self, state: State) -> bytes: ...

    def read_labels(self, ids: list[str]) -> list[Labels]: ...

    def count_edits(self, space: Space) -> int: ...

    def create_copy(self, space: Space) -> BinaryIO: ...


class ExportSource(Protocol):
    """A store to export from, local or remote."""

    @property
    def backend(self) -> TensorReader: ...

    def select(self, selection: Refs | None, *, where: Where = None) -> list[State]: ...


def batches(
    store: ExportSource, selection: Refs | None, where: Where, size: int, dtype: str | None
) -> Iterator[TrainingBatch]:
    """Check a selection, and return an iterator over its rows, `size` at a time.

    It is no generator itself, so that a wrong call is refused where it is made.
    """
    size = validation.whole_number(size, "The size", 1, limits.ROWS)
    states, dtype = select_matrix(store, selection, where, dtype, get_args(Dtype))
    return _iter_batches(store, states, size, dtype)


def to_arrow(store: ExportSource, selection: Refs | None, where: Where, dtype: str | None) -> Any:
    """Return the table that an export of one space would write."""
    import pyarrow as pa

    states, dtype = select_matrix(store, selection, where, dtype)
    values, places = iter_tensors(store, states, dtype), iter_places(store, states)
    table = arrow_parquet.table_stream(states, values, dtype, places)
    return pa.Table.from_batches(table.batches, table.schema)


def select_matrix(
    store: ExportSource,
    selection: Refs | None,
    where: Where,
    dtype: str | None,
    offered: Sequence[str] = ("float16", "float32", "float64"),
) -> tuple[list[State], str]:
    """Resolve a selection of one space, and choose the dtype of its rows among those offered."""
    if dtype and validation.one_of(dtype, Dtype, "dtype") not in offered:
        raise InvalidInput(f"NumPy and Arrow have no {dtype}. Use float32, which holds it exactly.")
    states = select_some(store, selection, where)
    first = states[0]
    if other := next((state for state in states if state.space != first.space), None):
        raise Incompatible(
            f"{first} is from {first.space} and {other} from {other.space}, and States compare "
            f"only within a space. {refs.one_space_hint(first, other)}"
        )
    return states, dtype or lossless_dtype(states, ["float32"]) or "float64"


def _iter_batches(
    store: ExportSource, states: Sequence[State], size: int, dtype: str
) -> Iterator[TrainingBatch]:
    rows = (
        (state, row)
        for state, tensor in zip(states, iter_tensors(store, states, dtype), strict=True)
        for row in tensor
    )
    total = sum(state.rows for state in states)
    for start in range(0, total, size):
        matrix = np.empty((min(size, total - start), states[0].width), tensors.dtype_named(dtype))
        owners = []
        for index in range(len(matrix)):
            state, matrix[index] = next(rows)
            owners.append(state)
        yield owners, matrix


def select_some(store: ExportSource, selection: Refs | None, where: Where) -> list[State]:
    """Resolve a selection. Raises InvalidInput if it is empty."""
    if states := store.select(selection, where=where):
        return states
    raise InvalidInput("The selection is empty. Give a ref, or a pattern such as model/*@12.")


def iter_tensors(store: ExportSource, states: Sequence[State], dtype: str) -> Iterator[Array]:
    """Yield each State's tensor in `dtype`, with one chunk in memory at a time."""
    for chunk in read_chunks(states):
        for state, tensor in zip(chunk, store.backend.read_tensors(chunk), strict=True):
            yield _cast(state, tensor, dtype)


def iter_places(store: ExportSource, states: Sequence[State]) -> Iterator[Place]:
    for chunk in read_chunks(states):
        yield from store.backend.read_places(chunk)


def read_chunks(states: Sequence[State]) -> Iterator[list[State]]:
    """Split States into chunks that one read may fetch. A large trace goes alone."""
    chunk: list[State] = []
    chunk_bytes = 0
    for state in states:
        state_bytes = state.rows * state.width * tensors.dtype_named(state.dtype).itemsize
        is_full = chunk_bytes + state_bytes > limits.FETCHED_BYTES or len(chunk) == limits.FETCHED
        if chunk and is_full:
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(state)
        chunk_bytes += state_bytes
    if chunk:
        yield chunk


def lossless_dtype(states: Iterable[State], candidates: Iterable[str]) -> str | None:
    """Return the first candidate that loses no bit of any of the States, if there is one."""
    dtypes = {state.dtype for state in states}
    return next((to for to in candidates if all(tensors.widens(own, to) for own in dtypes)), None)


def _cast(state: State, tensor: Array, dtype: str) -> Array:
    """Convert a tensor. Values may be rounded, but an overflow is refused and never clipped."""
    if state.dtype == dtype:
        return tensor
    if tensors.widens(state.dtype, dtype):
        return tensor.astype(dtype)
    wide = tensor if tensor.itemsize > 2 else tensor.astype(np.float32)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        narrow = wide.astype(tensors.dtype_named(dtype))
        overflows = ~np.isfinite(narrow)
    if overflows.any():
        raise InvalidInput(
            f"{state} overflows {dtype} in {overflows.sum():,} of {overflows.size:,} values, of up "
            f"to {np.abs(wide).max():.6g}. Nothing is clipped: choose a wider dtype, or scale it "
            "down with `manifold derive normalize`."
        )
    return narrow


def read_tensors(storage: Storage, states: Sequence[State]) -> list[Array]:
    """Read these States' tensors from one snapshot of the store."""
    return storage.read_tensors(lambda: list(storage.tensors([state.id for state in states])))


def read_places(storage: Storage, states: Sequence[State]) -> list[Place]:
    """Look up where each State's rows came from, and its labels."""
    details, found = storage.states.details(state.id for state in states), []
    texts, has_scopes = storage.labels.texts(details), storage.conversations.has_scopes()
    for state in states:
        if state.id not in details:
            raise removed_error(str(state))
        _, metadata, tokens = details[state.id]
        fields = {
            "key": metadata.get("key"),
            "place": metadata.get("place"),
            "token_ids": None if tokens is None else tokens.tolist(),
            "text": texts.get(state.id),
            "labels": {key: value for key, value in metadata.items() if not is_reserved(key)},
            "scopes": _scopes_of(storage, state) if has_scopes else [],
        }
        found.append(Place.model_validate(fields))
    return found


def read_deposit(storage: Storage, state: State) -> bytes:
    """Encode a State as a sigcap file, with its current name and lineage."""

    def encode() -> bytes:
        current = refs.resolve(storage, state)
        return sigcap.encode(current, storage.payload(current), _exported_lineage(storage, current))

    return storage.read_tensors(encode)


def _exported_lineage(storage: Storage, state: State) -> ExportedLineage:
    parents: dict[EdgeKind, list[str]] = {}
    gaps = []
    for edge in storage.edges.into(state.id):
        if edge.gap in (None, "cycle", "model"):  # The next store judges those two for itself.
            parents.setdefault(edge.kind, []).append(edge.parent)
        else:
            gaps.append(edge.parent)
    root = storage.edges.root_kind(state.id) if state.ancestry == "root" else None
    whose = _scopes_of(storage, state)
    return ExportedLineage(
        id=state.id, name=state.name, root=root, parents=parents, gaps=gaps, scopes=whose
    )


def _scopes_of(storage: Storage, state: State) -> list[str]:
    owners = scopes.owners(storage, state)
    return sorted(scope or "" for scope in owners) if any(owners) else []

"""Parquet and Arrow tables with a column of vectors, among them those that Manifold exports."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, pairwise
from typing import IO, Any, NamedTuple

import numpy as np

from manifold import limits, validation
from manifold.codecs import arrays, arrow_sizes, label_columns
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas import metadata, tensors
from manifold.schemas.exports import SCOPES_COLUMN, SCOPES_KEY, Place, parse_scopes
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

Batches = Callable[[list[str]], Iterator[Any]]
"""Reads the table from its start, as record batches with only these columns."""

_REQUIRED_COLUMNS = ("id", "name", "model", "layer", "site", "policy", "dtype", "row")
_DTYPES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_BATCH_ROWS = 256
_LEAST_ROW_BYTES = 2
_GROUP_BYTES = 16 * 2**20
_GROUP_ROWS = 65_536
_MIXED = {b"manifold.cells": b"mixed"}
"""The field metadata of a label whose values are of several types."""
_INTEGER_COLUMNS = ("layer", "row", "token_id")
_METADATA_COLUMNS = ("id", "name", "conversation", "session", "source", "key", "place")


def looks_like_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1") and head[4:5] == b"\x15"


def looks_like_arrow(head: bytes) -> bool:
    length = int.from_bytes(head[4:8], "little")
    is_stream = head.startswith(b"\xff" * 4) and 0 < length < 2**24 and length % 8 == 0
    return is_stream or head.startswith(b"ARROW1\0\0")


def read_parquet(stream: IO[bytes]) -> ArrayFile:
    """Open a Parquet file as lazy arrays."""
    import pyarrow.parquet as pq

    size = arrays.size_of(stream)
    file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    # Never `group.column`: on a damaged footer, pyarrow ends the process there.
    arrays.require_no_bomb(sum(group.total_byte_size for group in groups), size)

    def batches(columns: list[str]) -> Iterator[Any]:
        yield from file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)

    return _read_table("Parquet", file.schema_arrow, file.metadata.num_rows, size, batches)


def read_arrow(stream: IO[bytes]) -> ArrayFile:
    """Open an Arrow IPC file or stream as lazy arrays."""
    import pyarrow as pa

    size = arrays.size_of(stream)
    start = 8 if stream.read(6) == b"ARROW1" else 0  # The file form holds a stream.

    def batches(columns: list[str]) -> Iterator[Any]:
        stream.seek(start)
        for batch in pa.ipc.open_stream(stream):
            batch.validate(full=True)
            position = stream.tell()
            yield batch.select(columns)
            stream.seek(position)  # Another column may have been read meanwhile.

    stream.seek(start)
    arrays.require_no_bomb(arrow_sizes.unpacked_bytes(stream), size)
    stream.seek(start)
    schema = (pa.ipc.open_file if start else pa.ipc.open_stream)(stream).schema
    count = sum(batch.num_rows for batch in batches([]))
    return _read_table("Arrow", schema, count, size, batches)


def _read_table(format: str, schema: Any, count: int, size: int, batches: Batches) -> ArrayFile:
    """Make an array of each column, or of each row if rows name their own model or layer.

    A table that Manifold exported gives an array for each State, and may have any number of rows.
    """
    is_export = {*_REQUIRED_COLUMNS, "vector"} <= set(schema.names)
    if count > limits.ROWS and not is_export:
        raise TooLarge(f"It has {count:,} rows; the limit is {limits.ROWS:,}. Split it.")
    found = [_column(field, count, batches) for field in schema]
    labels = [
        c.key for c in found if c.dtype == arrays.PLAIN and c.key not in label_columns.BUILT_IN
    ]
    wanted = (*label_columns.BUILT_IN, *labels) if is_export else ("model", "layer")
    used = [name for name in wanted if name in schema.names]
    if not used:
        return ArrayFile(format, found)
    rest = [c for c in found if c.key not in used and not c.is_float]
    if is_export:
        arrays.require_no_bomb(count * _LEAST_ROW_BYTES, size)
        vectors = next(column for column in found if column.key == "vector")
        mixed = {field.name for field in schema if field.metadata == _MIXED}
        states = list(_exported_states(vectors, _runs(batches(used)), mixed))
        return ArrayFile(format, states, columns=rest, is_export=True)
    records = (record for batch in batches(used) for record in batch.to_pylist())
    rows = [
        _row_array(column, row, record)
        for row, record in enumerate(records)
        for column in found
        if column.is_float and len(column.shape) > 1
    ]
    return ArrayFile(format, rows, columns=rest) if rows else ArrayFile(format, found)


def _column(field: Any, count: int, batches: Batches) -> LazyArray:
    """Describe a column as a lazy array.

    Lists of no fixed size are taken to be as long as the first row's, which reading checks.
    """
    shape, kind = [count], getattr(field.type, "storage_type", field.type)
    if hasattr(kind, "list_size") and not hasattr(kind.value_type, "value_field"):
        shape, kind = [count, kind.list_size], kind.value_type
    elif count and hasattr(kind, "value_field"):
        values = next(batch for batch in batches([field.name]) if len(batch)).column(0)[:1]
        values = getattr(values, "storage", values)
        while hasattr(values.type, "value_field"):
            values = values[:1].flatten()
            shape.append(len(values))
        kind = values.type
    if not getattr(field.type, "permutation", None):
        shape[1:] = getattr(field.type, "shape", shape[1:])
    is_vector = len(shape) > 1 and str(kind) in _DTYPES
    dtype = _DTYPES[str(kind)] if is_vector else f"({str(kind)[:24]!r})"
    if len(shape) > 1 and str(kind).startswith(("int", "uint", "bool")):
        dtype = str(kind)
    if len(shape) == 1 and not kind.num_fields and "binary" not in str(kind):
        read = arrays.cached_reader(partial(_scalars, field.name, batches))
        return LazyArray(field.name, (count,), arrays.PLAIN, read, field.name)
    axes = ("sample", "width") if len(shape) == 2 else None
    read = _ColumnReader(field.name, tuple(shape), batches).read
    return LazyArray(field.name, tuple(shape), dtype, read, field.name, axes=axes)


def _scalars(name: str, batches: Batches) -> Array:
    """Read a column's values. An overlong text is cut, but stays too long to be kept as a label."""
    cells = (cell for batch in batches([name]) for cell in metadata.column_values(batch.column(0)))
    longest = limits.LABEL_LENGTH + 1
    return np.array([cell[:longest] if isinstance(cell, str) else cell for cell in cells], object)


class _ColumnReader:
    """Reads rows of a list column. Going back past the current batch starts the table again."""

    def __init__(self, name: str, shape: arrays.Shape, batches: Batches) -> None:
        self._name, self._shape, self._batches = name, shape, batches
        self._remaining: Iterator[Any] | None = None
        self._start, self._batch = 0, np.empty((0, 0))

    def read(self, rows: range) -> Array:
        parts = []
        while rows:
            self._move_to(rows[0])
            parts.append(self._batch[rows[0] - self._start :: rows.step][: len(rows)].copy())
            rows = rows[len(parts[-1]) :]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _move_to(self, row: int) -> None:
        if self._remaining is None or row < self._start:
            self._remaining = self._batches([self._name])
            self._start, self._batch = 0, np.empty((0, 0))
        while row >= self._start + len(self._batch):
            self._start += len(self._batch)
            self._batch = self._matrix(next(self._remaining).column(0))

    def _matrix(self, values: Any) -> Array:
        values, size = getattr(values, "storage", values), len(values) * math.prod(self._shape[1:])
        is_even = True
        while is_even and hasattr(values.type, "value_field"):
            is_even = not values.null_count and len(values.value_lengths().unique()) <= 1
            values = values.flatten()
        if not is_even or values.null_count or len(values) != size:
            raise InvalidInput(
                f"Its column {validation.quoted(self._name)} has nulls, or rows that are not "
                f"{list(self._shape[1:])} as the first is. Drop those rows, or pad and mask them."
            )
        matrix: Array = values.to_numpy(zero_copy_only=False).reshape(-1, self._shape[-1])
        return matrix


def _read_rows_as(column: LazyArray, first: int, dtype: str, rows: range) -> Array:
    """Read rows, counted from `first`, and cast them to `dtype`, which must lose nothing."""
    values = column.read(range(first + rows.start, first + rows.stop, rows.step))
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = values.astype(tensors.dtype_named(dtype), copy=False)
    if narrow is not values and not np.array_equal(narrow.astype(values.dtype), values):
        raise InvalidInput(f"A vector is not of its dtype, {dtype}. Drop the `dtype` column.")
    return narrow


def _row_array(column: LazyArray, row: int, record: dict[str, Any]) -> LazyArray:
    if "layer" in record:
        validation.whole_number(record["layer"], f"The layer in row {row}", -1, limits.LAYER)
    return replace(
        column,
        shape=column.shape[1:],
        read=partial(_read_rows_as, column, row * math.prod(column.shape[1:-1]), column.dtype),
        axes=None,
        layer=record.get("layer"),
        model=validation.label(record["model"], "Its model") if "model" in record else None,
        sample=f"{column.key} row {row}",
        row=row,
    )


class _Run(NamedTuple):
    """Rows that follow each other in one batch of an exported table, and have one id."""

    labels: dict[str, Any]
    """Those of its first row."""
    rows: Array
    token_ids: Array | None


def _runs(batches: Iterator[Any]) -> Iterator[_Run]:
    """Cut batches where the id changes. A row of a trace never becomes a Python object."""
    for batch in filter(len, batches):
        ids, rows = (batch[name].to_numpy(zero_copy_only=False) for name in ("id", "row"))
        starts = [0, *(np.flatnonzero(ids[1:] != ids[:-1]) + 1).tolist()]
        cells = zip(*map(metadata.column_values, batch.take(starts).columns), strict=True)
        names = batch.schema.names
        firsts = (dict(zip(names, each, strict=True)) for each in cells)
        for labels, (start, end) in zip(firsts, pairwise([*starts, len(batch)]), strict=True):
            tokens = None if labels.get("token_id") is None else batch["token_id"][start:end]
            is_known = tokens is not None and not tokens.null_count
            yield _Run(labels, rows[start:end], np.array(tokens, np.int64) if is_known else None)


def _exported_states(
    column: LazyArray, runs: Iterator[_Run], mixed: Collection[str]
) -> Iterator[LazyArray]:
    """Yield an array for each exported State, whose rows must be together and in order."""
    first = 0
    for count, (state_id, group) in enumerate(groupby(runs, lambda run: run.labels["id"]), 1):
        if count > limits.ROWS:
            raise TooLarge(f"It has over {limits.ROWS:,} States. Split it.")
        labels, numbers, tokens = zip(*group, strict=True)
        record, rows = labels[0], np.concatenate(numbers)
        policy = validation.one_of(record["policy"], Policy, "policy")
        if not np.array_equal(rows, np.arange(len(rows) if policy == "all" else 1)):
            raise InvalidInput(
                f"The rows of {validation.quoted(state_id)} are not whole and in order. Sort by id "
                "and row, or drop the `id` column to make each row a State."
            )
        if len(column.shape) != 2 or not column.is_float or record["dtype"] not in tensors.DTYPES:
            raise InvalidInput("Its `vector` or `dtype` column was changed. Export it again.")
        stated = {
            label_columns.key_of(name): label_columns.decode(str(cell)) if name in mixed else cell
            for name, cell in record.items()
            if name not in (*label_columns.BUILT_IN, SCOPES_COLUMN) and cell is not None
        }
        own = metadata.labels_of(record.get("text"), stated)
        notes = {
            f"exported_{key}": str(record[key]) for key in _METADATA_COLUMNS if record.get(key)
        }
        if whose := record.get(SCOPES_COLUMN):
            notes[SCOPES_KEY] = json.dumps(parse_scopes(whose))
        yield replace(
            _row_array(column, first, record),
            shape=(len(rows), column.shape[1]),
            dtype=record["dtype"],
            read=partial(_read_rows_as, column, first, record["dtype"]),
            axes=("position" if policy == "all" else "sample", "width"),
            site=validation.one_of(record["site"], Site, "site"),
            numbering="block",
            policy=policy,
            token_ids=None if any(each is None for each in tokens) else np.concatenate(tokens),
            notes=own.metadata | notes,
            text=own.text,
        )
        first += len(rows)


def write_parquet(
    file: IO[bytes],
    states: Sequence[State],
    values: Iterable[Array],
    dtype: str,
    places: Iterable[Place],
) -> None:
    """Write a Parquet table with a row for each row of each State."""
    import pyarrow.parquet

    table = table_stream(states, values, dtype, places)
    # Activations do not repeat, so a dictionary of them would only cost time.
    repeating = table.schema.names[:-1]
    with pyarrow.parquet.ParquetWriter(file, table.schema, use_dictionary=repeating) as writer:
        for group in table.batches:
            writer.write_batch(group)


def write_arrow(
    file: IO[bytes],
    states: Sequence[State],
    values: Iterable[Array],
    dtype: str,
    places: Iterable[Place],
) -> None:
    """Write an Arrow IPC file with a row for each row of each State."""
    import pyarrow as pa

    table = table_stream(states, values, dtype, places)
    with pa.ipc.new_file(file, table.schema) as writer:
        for group in table.batches:
            writer.write_batch(group)


class TableStream(NamedTuple):
    schema: Any
    batches: Iterator[Any]


def table_stream(
    states: Sequence[State], values: Iterable[Array], dtype: str, places: Iterable[Place]
) -> TableStream:
    """Make the table of some States, whose tensors are read only as its batches are."""
    import pyarrow as pa

    listed, width = list(places), states[0].width
    described = _describe(states, listed, dtype)
    schema = described.schema.append(
        pa.field("vector", pa.list_(pa.from_numpy_dtype(dtype), width))
    )
    # Each row of a trace repeats its text and labels.
    longest = max(len(f"{place.text}{place.labels}") for place in listed)
    size = min(_GROUP_ROWS, 1 + _GROUP_BYTES // (width * np.dtype(dtype).itemsize + longest))

    def batches() -> Iterator[Any]:
        rows = (
            (owner, number, place.token_ids and place.token_ids[number], row)
            for owner, (tensor, place) in enumerate(zip(values, listed, strict=True))
            for number, row in enumerate(tensor)
        )
        while group := list(islice(rows, size)):
            owners, numbers, tokens, vectors = zip(*group, strict=True)
            repeated = described.take(pa.array(owners))
            columns = dict(zip(repeated.schema.names, repeated.columns, strict=True))
            vector = pa.FixedSizeListArray.from_arrays(np.concatenate(vectors), width)
            own = {"row": numbers, "token_id": tokens, "vector": vector}
            yield pa.RecordBatch.from_pydict(columns | own, schema)

    return TableStream(schema, batches())


def _describe(states: Sequence[State], places: Sequence[Place], dtype: str) -> Any:
    """Make a batch with a row for each State, in which `row` and `token_id` are still null."""
    import pyarrow as pa

    columns: dict[str, Sequence[Any]] = {
        # This says how to get a State's bits back.
        "dtype": [s.dtype if tensors.widens(s.dtype, dtype) else dtype for s in states]
    }
    fields = []
    for name in label_columns.BUILT_IN:
        holders = places if name in Place.model_fields else states
        columns.setdefault(name, [getattr(each, name, None) for each in holders])
        fields.append(pa.field(name, pa.int32() if name in _INTEGER_COLUMNS else pa.string()))
    if any(place.scopes for place in places):
        columns[SCOPES_COLUMN] = [json.dumps(p.scopes) if p.scopes else None for p in places]
        fields.append(pa.field(SCOPES_COLUMN, pa.string()))
    for name, cells in label_columns.gather([place.labels for place in places]).items():
        if (kind := label_columns.kind_of(cells)) == "mixed":
            columns[name] = [None if cell is None else label_columns.encode(cell) for cell in cells]
            fields.append(pa.field(name, pa.string(), metadata=_MIXED))
        else:
            columns[name] = cells
            fields.append(pa.field(name, kind))
    return pa.RecordBatch.from_pydict(columns, pa.schema(fields))

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from manifold.schemas import tensors
from manifold.schemas.states import State
from manifold.schemas.tensors import Array

if TYPE_CHECKING:
    import pyarrow as pa

_GROUP_BYTES = 16 * 2**20
_GROUP_ROWS = 65_536
_LABELS = "id name model layer site policy dtype row conversation session source".split()


def write_parquet(
    file: BinaryIO, states: Sequence[State], values: Iterable[Array], dtype: str
) -> None:
    import pyarrow.parquet

    schema = _schema(states[0].width, dtype)
    # Activations do not repeat, so a dictionary of them would only cost time.
    with pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=_LABELS) as writer:
        for group in _groups(schema, states, values, dtype):
            writer.write_batch(group)


def write_arrow(
    file: BinaryIO, states: Sequence[State], values: Iterable[Array], dtype: str
) -> None:
    import pyarrow as pa

    schema = _schema(states[0].width, dtype)
    with pa.ipc.new_file(file, schema) as writer:
        for group in _groups(schema, states, values, dtype):
            writer.write_batch(group)


def _schema(width: int, dtype: str) -> "pa.Schema":
    import pyarrow as pa

    labels = [(name, pa.int32() if name in ("layer", "row") else pa.string()) for name in _LABELS]
    vector = ("vector", pa.list_(pa.from_numpy_dtype(dtype), width))
    return pa.schema([*labels, vector], {"manifold.numbering": "block"})


def _groups(
    schema: "pa.Schema", states: Sequence[State], values: Iterable[Array], dtype: str
) -> Iterator["pa.RecordBatch"]:
    """A row for each row of each State. Its `dtype` is the one that gives the State's bits back."""
    import pyarrow as pa

    width = states[0].width
    size = min(_GROUP_ROWS, _GROUP_BYTES // (width * np.dtype(dtype).itemsize))
    pairs = zip(states, values, strict=True)
    rows = ((state, number, row) for state, tensor in pairs for number, row in enumerate(tensor))
    while group := list(islice(rows, size)):
        owners, numbers, vectors = zip(*group, strict=True)
        columns = {
            "row": numbers,
            "dtype": [s.dtype if tensors.widens(s.dtype, dtype) else dtype for s in owners],
            "vector": pa.FixedSizeListArray.from_arrays(np.concatenate(vectors), width),
        }
        columns |= {n: [getattr(s, n) for s in owners] for n in _LABELS if n not in columns}
        yield pa.RecordBatch.from_pydict(columns, schema)

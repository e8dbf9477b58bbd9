"""A space's vectors as one moment of the catalog saw them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from manifold.schemas import identity
from manifold.schemas.tensors import Array
from manifold.storage.catalog.members import Member
from manifold.storage.columns import Columns, Shapes

_CHUNK_VALUES = 2**18  # 2 MB in float64, which stays in a core's cache


def shapes(width: int) -> Shapes:
    """A float32 is cached as two halves, because for a BF16 State the low half is all zeros."""
    return {
        "seq": ("<i8", ()),
        "id": (">u8", (2,)),
        "policy": ("<i8", ()),
        "session": ("<i8", ()),
        "created_at": ("<f8", ()),
        "norm": ("<f8", ()),
        "high": ("<u2", (width,)),
        "low_row": ("<i8", ()),
        "low": ("<u2", (width,)),
    }


def label_code(label: str | None) -> int:
    return -1 if label is None else identity.checksum(label.encode())


def id_words(members: Sequence[Member]) -> Array:
    return np.frombuffer(bytes.fromhex("".join(m.id for m in members)), ">u8").reshape(-1, 2)


def encode(members: Sequence[Member], vectors: Array) -> dict[str, Array]:
    """The cache's rows for these States. `low_row` counts from the first of them."""
    halves = vectors.view("<u2").reshape(*vectors.shape, 2)
    has_low = (np.bitwise_or.reduce(vectors.view("<u4"), axis=1) & 0xFFFF) != 0
    wide = (part.astype(np.float64) for part in chunks(vectors, vectors.shape[1]))
    return {
        "seq": np.array([member.seq for member in members], np.int64),
        "id": id_words(members),
        "policy": np.array([label_code(member.policy) for member in members]),
        "session": np.array([label_code(member.session) for member in members]),
        "created_at": np.array([member.created_at for member in members]),
        "norm": np.sqrt(np.concatenate([[], *(np.vecdot(part, part) for part in wide)])),
        "high": np.ascontiguousarray(halves[:, :, 1]),
        "low_row": np.where(has_low, np.cumsum(has_low) - 1, -1),
        "low": halves[has_low, :, 0],
    }


def remnants(folder: Path, width: int) -> Iterator[Array]:
    """Whatever vectors a cache's files still hold. Nothing is checked, the header least of all."""
    high, low = (_mapped(folder / name, "<u2", width) for name in ("high", "low"))
    low_rows = _mapped(folder / "low_row", "<i8", 1)[:, 0]
    for numbers in chunks(np.arange(min(len(high), len(low_rows))), width):
        bits = np.left_shift(high[numbers], 16, dtype=np.uint32)
        has_low = (low_rows[numbers] >= 0) & (low_rows[numbers] < len(low))
        bits[has_low] |= low[low_rows[numbers][has_low]]
        yield bits.view(np.float32)


def _mapped(path: Path, dtype: str, width: int) -> Array:
    try:
        count = path.stat().st_size // (np.dtype(dtype).itemsize * width)
        return np.memmap(path, dtype, "r", shape=(count, width))
    except (OSError, ValueError):
        return np.empty((0, width), dtype)


def chunks(rows: Array, width: int) -> Iterator[Array]:
    step = max(1, _CHUNK_VALUES // width)
    return (rows[start : start + step] for start in range(0, len(rows), step))


@dataclass(frozen=True, eq=False)
class Rows:
    """Immutable, so any number of threads can search it. Rows are in order of arrival."""

    generation: str
    """Row numbers mean the same in every Rows of one generation."""
    live: Array
    """False where the State has since been removed."""
    seq: Array
    id: Array
    policy: Array
    session: Array
    created_at: Array
    norm: Array
    high: Array
    low_row: Array
    low: Array

    @classmethod
    def of(cls, columns: Columns, live: Array) -> "Rows":
        per_row = {name: columns[name][: len(live)] for name in shapes(0) if name != "low"}
        return cls(columns.generation, live, low=columns["low"], **per_row)

    @property
    def width(self) -> int:
        return int(self.high.shape[1])

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.live))

    @property
    def halves(self) -> tuple[Array, Array, Array]:
        return self.high, self.low_row, self.low

    def numbers(self, seqs: Sequence[int] | Array) -> Array:
        """The rows of those of these States that are here."""
        wanted = np.asarray(seqs, np.int64)
        if not len(self.seq):
            return wanted[:0]
        if self.seq[-1] - self.seq[0] == len(self.seq) - 1:  # One space, and nothing skipped.
            found = wanted - self.seq[0]
            return np.asarray(found[(found >= 0) & (found < len(self.seq))])
        found = np.searchsorted(self.seq, wanted).clip(max=len(self.seq) - 1)
        return np.asarray(found[self.seq[found] == wanted])

    def state_id(self, row: int) -> str:
        return str(self.id[row].tobytes().hex())

    def vectors(self, rows: Array) -> Array:
        """The stored float32 vectors, bit for bit."""
        bits = np.left_shift(self.high[rows], 16, dtype=np.uint32)
        low_rows = self.low_row[rows]
        if (has_low := low_rows >= 0).all():
            bits |= self.low[low_rows]
        elif has_low.any():
            bits[has_low] |= self.low[low_rows[has_low]]
        return np.asarray(bits.view(np.float32))

    def wide(self, rows: Array) -> Array:
        return self.vectors(rows).astype(np.float64)

    def in_float64(self, rows: Array) -> Iterator[Array]:
        return map(self.wide, chunks(rows, self.width))

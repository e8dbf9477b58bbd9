"""Narrow a pool of rows to a few candidates. A row goes only if k others are certain to beat it."""

from collections.abc import Sequence

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.metrics import LinearScore
from manifold.search.rows import RowSnapshot
from manifold.search.sketch import encoding, kernels
from manifold.search.sketch.encoding import Probe, Sketch, Tier
from manifold.search.sketch.kernels import in_parallel

_SPARE_SEEDS = 32
_QUERIES_WORTH_A_PRODUCT = 4
_PRODUCT_BYTES = 256 * 2**20
_ABSENT = np.frombuffer(b"", np.float64)
_NONE_KNOWN = np.zeros(0, np.int32)


def candidates(sketch: Sketch, queries: Sequence[LinearScore], pool: Array, k: int) -> list[Array]:
    """Return, for each query, rows of `pool` that certainly include its top k and any ties."""
    found: list[Array] = []
    unpruned: dict[int, _Search] = {}
    batch_size = max(_QUERIES_WORTH_A_PRODUCT, _PRODUCT_BYTES // (4 * len(sketch.along)))
    for number, query in enumerate(queries):
        search = _Search(sketch, query, pool, k)
        search.narrow_by_prefixes()
        barely_pruned = len(search.rows) > len(sketch.along) // 4
        if barely_pruned and len(queries) >= _QUERIES_WORTH_A_PRODUCT:
            unpruned[number] = search
        else:
            search.narrow_by_whole_rows()
        found.append(search.rows)
        if unpruned and (len(unpruned) == batch_size or number == len(queries) - 1):
            _narrow_together(sketch, list(unpruned.values()))
            for waiting, search in unpruned.items():
                found[waiting] = search.rows
            unpruned = {}
    return found


def widen(rows: RowSnapshot, numbers: Array) -> Array:
    """Read these rows' vectors in float64, with the compiled kernel."""
    return kernels.widen(rows.halves, numbers)


def warm_up(sketch: Sketch, rows: RowSnapshot) -> None:
    """Compile or load the kernels now, so that no query waits for that."""
    candidates(sketch, [LinearScore(sketch.basis.axis)], np.arange(len(sketch.along[:64])), k=1)
    widen(rows, np.arange(1))


class _Search:
    """One query's progress. `rows` are those that may still be among its top k."""

    def __init__(self, sketch: Sketch, linear: LinearScore, pool: Array, k: int) -> None:
        self._tiers = sketch.tiers
        self._k = k
        self._floor = -np.inf  # A score that k rows are certain to reach.
        gain = _ABSENT if linear.gain is None else _read_only(linear.gain)
        offset = _ABSENT if linear.offset is None else _read_only(linear.offset)
        self._form = (sketch.along, gain, offset, float(linear.shift), float(linear.shift_error))
        self._prefixes, self.whole = sketch.probes(linear.direction)
        self.rows = pool

    def narrow_by_prefixes(self) -> None:
        for tier, probe in zip(self._tiers[:-1], self._prefixes, strict=True):
            if probe is not None:
                self._narrow(tier, probe, self._k + _SPARE_SEEDS)

    def narrow_by_whole_rows(self) -> None:
        self._narrow(self._tiers[-1], self.whole, self._k + 2)

    def narrow_by_products(self, probe: Probe, products: Array) -> None:
        """Narrow by `products`, which holds every whole row's product with `probe`."""
        self._narrow(self._tiers[-1], probe, self._k + _SPARE_SEEDS, products)

    def _narrow(self, tier: Tier, probe: Probe, seeds: int, known: Array = _NONE_KNOWN) -> None:
        if len(self.rows) <= self._k:
            return
        sides = (*tier, *probe), (*self._tiers[-1], *self.whole), self._form, known
        parts = in_parallel(
            lambda part: kernels.narrow(*sides, self.rows[part], self._k, seeds, self._floor),
            len(self.rows),
            0 if len(known) else len(probe.weights),
        )
        rows, ceilings, floors = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
        self._floor = max(self._floor, sorted(floors.tolist())[-self._k])
        # Each part knew only its own floor.
        self.rows = rows if len(parts) == 1 else rows[ceilings >= self._floor]


def _read_only(values: Array) -> Array:
    """Return a read-only view.

    numba compiles anew for each mix of argument types, and being writable is part of a type.
    """
    view = values.view()
    view.flags.writeable = False
    return view


def _narrow_together(sketch: Sketch, batch: list[_Search]) -> None:
    """Narrow queries that prefixes pruned little, reading the codes once in an int8 product."""
    import numkong

    codes = sketch.tiers[-1].codes
    if len(batch) >= _QUERIES_WORTH_A_PRODUCT and codes.shape[1] * 127**2 < 2**31:
        coarse = [encoding.int8_probe(search.whole) for search in batch]
        weights = np.array([probe.weights for probe in coarse], np.int8)
        packed = numkong.dots_pack(weights, dtype="int8")
        products = np.empty((len(batch), len(codes)), np.int32)

        def multiply(part: slice) -> None:
            for start in range(part.start, part.stop, 1024):
                block = slice(start, min(start + 1024, part.stop))
                products[:, block] = np.asarray(numkong.dots_packed(codes[block], packed)).T

        in_parallel(multiply, len(codes), codes.shape[1])
        for search, probe, known in zip(batch, coarse, products, strict=True):
            search.narrow_by_products(probe, known)
    for search in batch:
        search.narrow_by_whole_rows()

"""From intervals to candidates: a row is dropped only if k others are certain to beat it."""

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


def candidates(sketch: Sketch, forms: Sequence[LinearScore], pool: Array, k: int) -> list[Array]:
    """For each query, rows of `pool` among which its top k certainly are, ties included."""
    found: list[Array] = []
    unpruned: dict[int, _Search] = {}
    batch_size = max(_QUERIES_WORTH_A_PRODUCT, _PRODUCT_BYTES // (4 * len(sketch.along)))
    for number, form in enumerate(forms):
        search = _Search(sketch, form, pool, k)
        search.narrow_by_prefixes()
        if len(forms) >= _QUERIES_WORTH_A_PRODUCT and len(search.rows) > len(sketch.along) // 4:
            unpruned[number] = search
        else:
            search.narrow_by_whole_rows()
        found.append(search.rows)
        if unpruned and (len(unpruned) == batch_size or number == len(forms) - 1):
            _narrow_together(sketch, list(unpruned.values()))
            for waiting, search in unpruned.items():
                found[waiting] = search.rows
            unpruned = {}
    return found


def widen(rows: RowSnapshot, numbers: Array) -> Array:
    return kernels.widen(rows.halves, numbers)


def warm_up(sketch: Sketch, rows: RowSnapshot) -> None:
    """Have the kernels compiled or loaded now, so that no query waits for that."""
    candidates(sketch, [LinearScore(sketch.frame.axis)], np.arange(len(sketch.along[:64])), k=1)
    widen(rows, np.arange(1))


class _Search:
    def __init__(self, sketch: Sketch, linear: LinearScore, pool: Array, k: int) -> None:
        self._tiers = sketch.tiers
        self._k = k
        self._floor = -np.inf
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
        """`products` holds every whole row's product with `probe`."""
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
    """numba compiles anew for each mix of argument types, and being writable is part of a type."""
    view = values.view()
    view.flags.writeable = False
    return view


def _narrow_together(sketch: Sketch, searches: list[_Search]) -> None:
    """Where prefixes prune little, read the codes once for all queries, as an int8 product."""
    import numkong

    codes = sketch.tiers[-1].codes
    if len(searches) >= _QUERIES_WORTH_A_PRODUCT and codes.shape[1] * 127**2 < 2**31:
        coarse = [encoding.coarser(search.whole) for search in searches]
        packed = numkong.dots_pack(np.array([probe.weights for probe in coarse], np.int8))
        products = np.empty((len(searches), len(codes)), np.int32)

        def multiply(part: slice) -> None:
            for start in range(part.start, part.stop, 1024):
                block = slice(start, min(start + 1024, part.stop))
                products[:, block] = np.asarray(numkong.dots_packed(codes[block], packed)).T

        in_parallel(multiply, len(codes), codes.shape[1])
        for search, probe, known in zip(searches, coarse, products, strict=True):
            search.narrow_by_products(probe, known)
    for search in searches:
        search.narrow_by_whole_rows()

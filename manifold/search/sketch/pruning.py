"""From intervals to candidates: a row is dropped only if k others are certain to beat it."""

from collections.abc import Sequence

import numpy as np

from manifold.schemas.tensors import Array
from manifold.search.metrics import Linear
from manifold.search.sketch import kernels, tiers
from manifold.search.sketch.tiers import Sketch

_SPARE_SEEDS = 6
_ONE_PASS_SELECTION = 128
_QUERIES_WORTH_A_PRODUCT = 4
_PRODUCT_BYTES = 256 * 2**20


def candidates(sketch: Sketch, forms: Sequence[Linear], pool: Array, k: int) -> list[Array]:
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


def rehearse(sketch: Sketch) -> None:
    """Have the kernels compiled or loaded now, so that no query waits for that."""
    candidates(sketch, [Linear(sketch.frame.axis)], np.arange(len(sketch.along[:64])), k=1)


class _Search:
    def __init__(self, sketch: Sketch, form: Linear, pool: Array, k: int) -> None:
        self._sketch = sketch
        self._form = form
        self._k = k
        self._floor = -np.inf
        """k rows are known to score at least this."""
        self.probes = sketch.probes(form.direction)
        self.rows = pool

    def narrow_by_prefixes(self) -> None:
        seeds = self._k + _SPARE_SEEDS
        for tier in range(len(self.probes) - 1):
            if len(self.rows) <= 2 * seeds:
                return
            estimates, ceilings = self._intervals(tier, self.rows)
            # A prefix's own lower bounds are weak, so its favourites are measured in full.
            self._raise_floor(*self._intervals(-1, self.rows[_largest(estimates, seeds)]))
            self._keep(ceilings)

    def narrow_by_whole_rows(self) -> None:
        if len(self.rows) > self._k:
            estimates, ceilings = self._intervals(-1, self.rows)
            self._raise_floor(estimates, ceilings)
            self._keep(ceilings)

    def narrow_by_products(self, products: Array, error: float) -> None:
        """`products` are <code, weights> for all rows, from weights that are off by `error`."""
        on_axis, size, _, slack = self.probes[-1].factors
        terms = self._sketch.tiers[-1].terms[: len(products)]
        estimates = self._sketch.along[: len(products)] * on_axis + terms[:, 0] * products
        # A code times its step is no longer than its unit vector plus its own error.
        ceilings = estimates + (terms[:, 1] * np.float64(size + error) + (error + slack))
        if len(self.rows) > self._k:
            estimates, ceilings = estimates[self.rows], ceilings[self.rows]
            self._form.rescale(self.rows, estimates, ceilings)
            self._raise_floor(estimates, ceilings)
            self._keep(ceilings)

    def _intervals(self, tier: int, rows: Array) -> tuple[Array, Array]:
        (codes, terms), probe = self._sketch.tiers[tier], self.probes[tier]
        estimates, ceilings = np.empty(len(rows)), np.empty(len(rows))

        def scan(part: slice) -> None:
            kernels.intervals(
                codes,
                terms,
                self._sketch.along,
                rows[part],
                *probe,
                estimates[part],
                ceilings[part],
            )

        kernels.in_parallel(scan, len(rows), codes.shape[1])
        self._form.rescale(rows, estimates, ceilings)
        return estimates, ceilings

    def _raise_floor(self, estimates: Array, ceilings: Array) -> None:
        floors = 2 * estimates - ceilings
        self._floor = max(self._floor, floors[_largest(floors, self._k)].min())

    def _keep(self, ceilings: Array) -> None:
        possible = ceilings >= self._floor
        if not possible.all():
            self.rows = self.rows[possible]


def _largest(values: Array, count: int) -> Array:
    if count <= _ONE_PASS_SELECTION:
        return kernels.largest(values, count)
    return np.argpartition(values, -count)[-count:]


def _narrow_together(sketch: Sketch, searches: list[_Search]) -> None:
    """Where prefixes prune little, read the codes once for all queries, as an int8 product."""
    import numkong

    codes = sketch.tiers[-1].codes
    if len(searches) >= _QUERIES_WORTH_A_PRODUCT and codes.shape[1] * 127**2 < 2**31:
        weights = np.stack([search.probes[-1].weights for search in searches])
        coarse, steps, errors, _ = tiers.quantized(weights, np.ones(codes.shape[1], np.float32))
        packed = numkong.dots_pack(coarse)
        products = np.empty((len(searches), len(codes)), np.int32)

        def multiply(part: slice) -> None:
            for start in range(part.start, part.stop, 1024):
                block = slice(start, min(start + 1024, part.stop))
                products[:, block] = np.asarray(numkong.dots_packed(codes[block], packed)).T

        kernels.in_parallel(multiply, len(codes), codes.shape[1])
        for search, row, step, error in zip(searches, products, steps, errors, strict=True):
            search.narrow_by_products(row * step, error)
    for search in searches:
        search.narrow_by_whole_rows()

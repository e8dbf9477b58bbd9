"""A studentised bootstrap over prompts, for distances and their ratio on the log scale.

For unit vectors, the mean cosine distance over pairs is the sum of their squared distances from
their centre, over n - 1. So each prompt has a term of its own, and it is those that are drawn.
No pair is formed, and a prompt that is drawn twice is never taken for a pair at distance zero.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from networkx.utils import UnionFind

from manifold.lab.geometry.arrays import VALUES_AT_A_TIME
from manifold.schemas.tensors import Array

DRAWS = 1999
LEVEL = 0.05
ROUNDING = 1e-9
"""A relative difference below this is arithmetic, as between two copies of one model."""
_LEAST_VARIANCE = 0.1
"""A draw of few distinct prompts has almost none, and would make an interval boundless."""


class Cell(NamedTuple):
    """One stem's prompts at one layer of one model."""

    layer: int
    """A place among the measured layers."""
    side: int
    """0 for the model, 1 for the one that it is held against."""
    prompts: Sequence[Hashable]
    """Those that are equal, as one conversation's are, are drawn as one."""
    influence: Array
    """Each prompt's pull on the log of the pooled distance. The squares sum to its variance."""


class Margins(NamedTuple):
    """Half-widths on the log scale."""

    pointwise: Array
    """[layers, 3]: for the model, the other model and their ratio."""
    simultaneous: Array
    """[layers]: for the ratio."""


def influence(terms: Array, units: int | None = None) -> Array:
    """On one stem's distance, scaled so that the squares sum to the jackknife's variance.

    `units` is the number of conversations, if whole ones are drawn.
    """
    count, units = len(terms), units or len(terms)
    rest = count - count / units - 1
    return np.asarray(
        (terms - terms.mean()) * np.sqrt((units - 1) / units) * count / (count - 1) / rest
    )


def margins(cells: Sequence[Cell], has_ratio: Array, seed: int) -> Margins:
    random = np.random.default_rng(seed)
    variance = np.zeros((len(has_ratio), 3))
    shifts, variances = np.zeros((2, DRAWS, *variance.shape))
    for layers, pulls in _strata(cells):
        count, flat = len(pulls), pulls.reshape(len(pulls), -1)
        variance[layers] += (pulls**2).sum(axis=0)
        for draws, weights in _resamples(count, random):
            shift = weights @ flat
            spread = (weights @ flat**2 - shift**2 / count) * count / (count - 1)
            shifts[draws, layers] += shift.reshape(len(shift), -1, 3)
            variances[draws, layers] += spread.reshape(len(shift), -1, 3)
    error = np.sqrt(variance)
    t = np.abs(shifts) / np.sqrt(np.maximum(variances, _LEAST_VARIANCE * variance + ROUNDING**2))
    t[:, error < ROUNDING] = 0
    # The largest t of any layer, so that layers which move together cost no more than one.
    largest = t[:, has_ratio, 2].max(axis=1, initial=0)
    return Margins(
        np.quantile(t, 1 - LEVEL, axis=0) * error, np.quantile(largest, 1 - LEVEL) * error[:, 2]
    )


def _strata(cells: Sequence[Cell]) -> Iterator[tuple[list[int], Array]]:
    """Cells that share prompts are drawn together: their layers, and [prompts, layers, 3]."""
    joined: UnionFind[int] = UnionFind()
    first_cell: dict[Hashable, int] = {}
    for number, cell in enumerate(cells):
        joined.union(number, *{first_cell.setdefault(prompt, number) for prompt in cell.prompts})
    strata = defaultdict(list)
    for number, cell in enumerate(cells):
        strata[joined[number]].append(cell)
    for stratum in strata.values():
        layers = sorted({cell.layer for cell in stratum})
        prompts = dict.fromkeys(prompt for cell in stratum for prompt in cell.prompts)
        places = {prompt: place for place, prompt in enumerate(prompts)}
        pulls = np.zeros((len(places), len(layers), 3))
        for cell in stratum:
            rows = [places[prompt] for prompt in cell.prompts]
            np.add.at(pulls[:, layers.index(cell.layer), cell.side], rows, cell.influence)
        pulls[..., 2] = pulls[..., 0] - pulls[..., 1]
        yield layers, pulls


def _resamples(count: int, random: np.random.Generator) -> Iterator[tuple[slice, Array]]:
    """How often each prompt comes up in each draw, some draws at a time."""
    step = max(1, VALUES_AT_A_TIME // count)
    for start in range(0, DRAWS, step):
        draws = min(step, DRAWS - start)
        drawn = random.integers(count, size=(draws, count)) + count * np.arange(draws)[:, None]
        weights = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(draws, count)
        yield slice(start, start + draws), weights.astype(np.float64)

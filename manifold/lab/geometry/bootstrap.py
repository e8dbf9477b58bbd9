"""A studentised bootstrap over prompts, for distances and their ratio on the log scale.

For unit vectors, the mean cosine distance over pairs is the sum of their squared distances from
their centre, over n - 1. So each prompt has a term of its own, and it is those that are drawn.
No pair is formed, and a prompt that is drawn twice is never taken for a pair at distance zero.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from networkx.utils import UnionFind

from manifold.lab.geometry.linalg import VALUES_AT_A_TIME
from manifold.lab.geometry.records import Interval, LayerDivergence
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


def bootstrap_margins(cells: Sequence[Cell], has_ratio: Array, seed: int) -> Margins:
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


# MERGED: From each prompt's term to pooled distances, their ratios and their intervals.


_ZERO = 1e-14
"""Rounding to float32 moves two parallel vectors about a tenth of this apart."""
_FEWEST, _FEWEST_IN_A_STEM = 5, 3
_WIDEST = math.log(1e6)


class Stem(NamedTuple):
    """At one layer of one model."""

    prompts: Sequence[Hashable]
    terms: Array
    """Each unit vector's squared distance from their centre."""
    conversations: Sequence[Hashable] = ()
    """Each prompt's, if whole ones are drawn."""

    @property
    def units(self) -> Sequence[Hashable]:
        return self.conversations or self.prompts

    @property
    def influence(self) -> Array:
        return influence(self.terms, len(set(self.units)))

    @property
    def pairs(self) -> int:
        return math.comb(len(self.terms), 2)


Measured = dict[tuple[int, int], list[Stem]]
"""By layer and side: 0 for the model, 1 for the one that it is held against."""


def layer_divergences(measured: Measured, seed: int, warnings: list[str]) -> list[LayerDivergence]:
    layers = sorted(layer for layer, side in measured if side == 0)
    distances = {key: _pooled(stems) for key, stems in measured.items()}
    drawn = {key for key, stems in measured.items() if distances[key] and _are_enough(stems)}
    cells = [
        Cell(place, side, stem.units, stem.influence * weight)
        for place, layer in enumerate(layers)
        for side in (0, 1)
        if (layer, side) in drawn
        for stem, weight in _weighted(measured[layer, side], distances[layer, side])
    ]
    has_ratio = np.array([{(layer, 0), (layer, 1)} <= drawn for layer in layers])
    margins = bootstrap_margins(cells, has_ratio, seed)
    if any(
        distance and key not in drawn for key, distance in distances.items() if key[0] in layers
    ):
        whole = any(stem.conversations for stems in measured.values() for stem in stems)
        warnings.append(
            f"An interval needs {_FEWEST} {'conversations' if whole else 'prompts'}, and "
            f"{_FEWEST_IN_A_STEM} in each stem."
            f"{' The States of one conversation are not independent.' if whole else ''}"
        )
    found = []
    for place, layer in enumerate(layers):
        own, other = distances[layer, 0], distances.get((layer, 1))
        ratio = own / other if own and other else None
        drawn_ratio, margin = ratio if has_ratio[place] else None, margins.pointwise[place]
        found.append(
            LayerDivergence(
                layer=layer,
                states=_count(measured[layer, 0]),
                distance=own,
                interval=_around(own, margin[0], 2) if (layer, 0) in drawn else None,
                against_states=_count(measured.get((layer, 1), [])) or None,
                against_distance=other,
                against_interval=_around(other, margin[1], 2) if (layer, 1) in drawn else None,
                ratio=ratio,
                ratio_interval=_around(drawn_ratio, margin[2]),
                simultaneous_interval=_around(drawn_ratio, margins.simultaneous[place]),
            )
        )
    return found


def are_tied(measured: Measured) -> bool:
    """Whether every layer of a model has the same prompts."""
    sets = {
        (side, frozenset(prompt for stem in stems for prompt in stem.prompts))
        for (_, side), stems in measured.items()
    }
    return len(sets) == len({side for side, _ in sets})


def _pooled(stems: Sequence[Stem]) -> float:
    """Over all the pairs, so a larger stem counts for more."""
    total = sum(len(stem.terms) * stem.terms.sum() / 2 for stem in stems)
    distance = float(total / sum(stem.pairs for stem in stems))
    return distance if distance > _ZERO else 0.0


def _weighted(stems: Sequence[Stem], distance: float) -> list[tuple[Stem, float]]:
    pairs = sum(stem.pairs for stem in stems)
    return [(stem, stem.pairs / pairs / distance) for stem in stems]


def _count(stems: Sequence[Stem]) -> int:
    return sum(len(stem.terms) for stem in stems)


def _are_enough(stems: Sequence[Stem]) -> bool:
    units = [set(stem.units) for stem in stems]
    return len(set().union(*units)) >= _FEWEST and min(map(len, units)) >= _FEWEST_IN_A_STEM


def _around(value: float | None, margin: float, most: float = math.inf) -> Interval | None:
    """None too where one prompt carries the whole distance, and the draws put no bound on it."""
    if value is None or margin > _WIDEST:
        return None
    return value * math.exp(-margin), min(value * math.exp(margin), most)

"""From each prompt's term to pooled distances, their ratios and their intervals."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from manifold.lab.geometry import bootstrap
from manifold.schemas.geometry import Interval, LayerDivergence
from manifold.schemas.tensors import Array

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
        return bootstrap.influence(self.terms, len(set(self.units)))

    @property
    def pairs(self) -> int:
        return math.comb(len(self.terms), 2)


Measured = dict[tuple[int, int], list[Stem]]
"""By layer and side: 0 for the model, 1 for the one that it is held against."""


def by_layer(measured: Measured, seed: int, warnings: list[str]) -> list[LayerDivergence]:
    layers = sorted(layer for layer, side in measured if side == 0)
    distances = {key: _pooled(stems) for key, stems in measured.items()}
    drawn = {key for key, stems in measured.items() if distances[key] and _are_enough(stems)}
    cells = [
        bootstrap.Cell(place, side, stem.units, stem.influence * weight)
        for place, layer in enumerate(layers)
        for side in (0, 1)
        if (layer, side) in drawn
        for stem, weight in _weighted(measured[layer, side], distances[layer, side])
    ]
    has_ratio = np.array([{(layer, 0), (layer, 1)} <= drawn for layer in layers])
    margins = bootstrap.margins(cells, has_ratio, seed)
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

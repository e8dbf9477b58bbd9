"""Confidence intervals for layer divergence, by a studentised bootstrap on the log scale.

For unit vectors, the mean cosine distance over pairs is the sum of their squared distances from
their centre, over n - 1. So each prompt has a term of its own, and those terms are resampled.
No pair is formed, and a prompt that is drawn twice is never taken for a pair at distance zero.

A "side" is 0 for the model, and 1 for the model that it is compared against.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from manifold.derive.leakage_groups import union_find
from manifold.lab.geometry.findings import LEVEL, MIN_UNITS, MIN_UNITS_PER_STEM, too_few_units
from manifold.lab.geometry.linalg import VALUES_AT_A_TIME
from manifold.lab.geometry.records import Interval, LayerDivergence
from manifold.schemas.tensors import Array

DRAWS = 1999
ROUNDING = 1e-9
"""A relative difference below this is rounding error, as between two copies of one model."""
_ZERO_DISTANCE = 1e-14
"""Rounding to float32 moves two parallel vectors about a tenth of this apart."""
_MIN_VARIANCE_SHARE = 0.1
"""A resample of few distinct prompts has almost no variance, and would unbound an interval."""
_MAX_MARGIN = math.log(1e6)


class Stem(NamedTuple):
    """One family of prompts, at one layer of one model."""

    prompts: Sequence[Hashable]
    """A key for each prompt, which is the same at every layer."""
    terms: Array
    """Each prompt's unit vector's squared distance from their centre."""
    conversations: Sequence[Hashable] = ()
    """Each prompt's conversation, if whole conversations are resampled."""

    @property
    def units(self) -> Sequence[Hashable]:
        """Each prompt's resampling unit. Prompts of one unit are drawn together."""
        return self.conversations or self.prompts

    @property
    def pairs(self) -> int:
        return math.comb(len(self.terms), 2)


StemsByLayer = dict[tuple[int, int], list[Stem]]
"""Keyed by layer and side."""


class _StemInfluence(NamedTuple):
    layer_index: int
    """An index into the measured layers."""
    side: int
    units: Sequence[Hashable]
    influence: Array
    """Each prompt's influence on the log of the pooled distance. Squares sum to its variance."""


def layer_divergences(
    measured: StemsByLayer, seed: int, warnings: list[str]
) -> list[LayerDivergence]:
    """Pool each layer's stems, and return the distances, their ratio and the intervals."""
    layers = sorted(layer for layer, side in measured if side == 0)
    distances = {key: _pooled_distance(stems) for key, stems in measured.items()}
    resampled = {key for key, stems in measured.items() if distances[key] and _are_enough(stems)}
    influences = [
        _StemInfluence(index, side, stem.units, influence(stem.terms, len(set(stem.units))) * w)
        for index, layer in enumerate(layers)
        for side in (0, 1)
        if (layer, side) in resampled
        for stem, w in _weighted(measured[layer, side], distances[layer, side])
    ]
    has_ratio = np.array([{(layer, 0), (layer, 1)} <= resampled for layer in layers])
    pointwise, simultaneous = _margins(influences, has_ratio, seed)
    if any(distances[key] and key not in resampled for key in distances if key[0] in layers):
        by_conversation = any(stem.conversations for stems in measured.values() for stem in stems)
        warnings.append(too_few_units("conversation" if by_conversation else "prompt"))
    results = []
    for index, layer in enumerate(layers):
        own, other = distances[layer, 0], distances.get((layer, 1))
        ratio = own / other if own and other else None
        resampled_ratio = ratio if has_ratio[index] else None
        own_margin, other_margin, ratio_margin = pointwise[index]
        results.append(
            LayerDivergence(
                layer=layer,
                states=_count_states(measured[layer, 0]),
                distance=own,
                interval=_interval(own, own_margin, 2) if (layer, 0) in resampled else None,
                against_states=_count_states(measured.get((layer, 1), [])) or None,
                against_distance=other,
                against_interval=(
                    _interval(other, other_margin, 2) if (layer, 1) in resampled else None
                ),
                ratio=ratio,
                ratio_interval=_interval(resampled_ratio, ratio_margin),
                simultaneous_interval=_interval(resampled_ratio, simultaneous[index]),
            )
        )
    return results


def are_tied(measured: StemsByLayer) -> bool:
    """Return whether every layer of a model has the same prompts."""
    prompt_sets = {
        (side, frozenset(prompt for stem in stems for prompt in stem.prompts))
        for (_, side), stems in measured.items()
    }
    return len(prompt_sets) == len({side for side, _ in prompt_sets})


def influence(terms: Array, units: int | None = None) -> Array:
    """Compute each prompt's influence on its stem's distance.

    The values are scaled so that their squares sum to the jackknife's variance. `units` is the
    number of conversations, if whole ones are resampled.
    """
    count, units = len(terms), units or len(terms)
    rest = count - count / units - 1
    return np.asarray(
        (terms - terms.mean()) * np.sqrt((units - 1) / units) * count / (count - 1) / rest
    )


def _pooled_distance(stems: Sequence[Stem]) -> float:
    """Average over all the pairs, so that a larger stem counts for more."""
    total = sum(len(stem.terms) * stem.terms.sum() / 2 for stem in stems)
    distance = float(total / sum(stem.pairs for stem in stems))
    return distance if distance > _ZERO_DISTANCE else 0.0


def _weighted(stems: Sequence[Stem], distance: float) -> list[tuple[Stem, float]]:
    """Pair each stem with the weight of its distance in the log of the pooled `distance`."""
    pairs = sum(stem.pairs for stem in stems)
    return [(stem, stem.pairs / pairs / distance) for stem in stems]


def _count_states(stems: Sequence[Stem]) -> int:
    return sum(len(stem.terms) for stem in stems)


def _are_enough(stems: Sequence[Stem]) -> bool:
    units = [set(stem.units) for stem in stems]
    return len(set().union(*units)) >= MIN_UNITS and min(map(len, units)) >= MIN_UNITS_PER_STEM


def _interval(value: float | None, margin: float, maximum: float = math.inf) -> Interval | None:
    """Turn a margin on the log scale into an interval around `value`.

    There is none where one prompt carries the whole distance, so that resampling cannot bound it.
    """
    if value is None or margin > _MAX_MARGIN:
        return None
    return value * math.exp(-margin), min(value * math.exp(margin), maximum)


def _margins(stems: Sequence[_StemInfluence], has_ratio: Array, seed: int) -> tuple[Array, Array]:
    """Bootstrap the intervals' half-widths, on the log scale.

    Returns:
        The pointwise ones, [layers, 3], for the two sides and their ratio; and the simultaneous
        ones, [layers], for the ratio.
    """
    rng = np.random.default_rng(seed)
    variance = np.zeros((len(has_ratio), 3))
    shifts, variances = np.zeros((2, DRAWS, *variance.shape))
    for layers, influences in _strata(stems):
        count, flat = len(influences), influences.reshape(len(influences), -1)
        variance[layers] += (influences**2).sum(axis=0)
        for draws, weights in _resamples(count, rng):
            shift = weights @ flat
            spread = (weights @ flat**2 - shift**2 / count) * count / (count - 1)
            shifts[draws, layers] += shift.reshape(len(shift), -1, 3)
            variances[draws, layers] += spread.reshape(len(shift), -1, 3)
    error, floor = np.sqrt(variance), _MIN_VARIANCE_SHARE * variance + ROUNDING**2
    t = np.abs(shifts) / np.sqrt(np.maximum(variances, floor))
    t[:, error < ROUNDING] = 0
    # The largest t of any layer, so that layers which move together cost no more than one.
    max_t = t[:, has_ratio, 2].max(axis=1, initial=0)
    return np.quantile(t, 1 - LEVEL, axis=0) * error, np.quantile(max_t, 1 - LEVEL) * error[:, 2]


def _strata(stems: Sequence[_StemInfluence]) -> Iterator[tuple[list[int], Array]]:
    """Group the stems that share units, since those must be resampled together.

    Yields:
        Each group's layer indices, and its influences as [units, layers, 3].
    """
    joined = union_find()
    first_stem: dict[Hashable, int] = {}
    for index, stem in enumerate(stems):
        joined.union(index, *{first_stem.setdefault(unit, index) for unit in stem.units})
    strata = defaultdict(list)
    for index, stem in enumerate(stems):
        strata[joined[index]].append(stem)
    for stratum in strata.values():
        layers = sorted({stem.layer_index for stem in stratum})
        units = dict.fromkeys(unit for stem in stratum for unit in stem.units)
        row_of = {unit: row for row, unit in enumerate(units)}
        influences = np.zeros((len(units), len(layers), 3))
        for stem in stratum:
            column = influences[:, layers.index(stem.layer_index), stem.side]
            np.add.at(column, [row_of[unit] for unit in stem.units], stem.influence)
        influences[..., 2] = influences[..., 0] - influences[..., 1]
        yield layers, influences


def _resamples(count: int, rng: np.random.Generator) -> Iterator[tuple[slice, Array]]:
    """Yield batches of resamples: which draws they are, and how often each unit is in each."""
    step = max(1, VALUES_AT_A_TIME // count)
    for start in range(0, DRAWS, step):
        draws = min(step, DRAWS - start)
        picks = rng.integers(count, size=(draws, count)) + count * np.arange(draws)[:, None]
        weights = np.bincount(picks.ravel(), minlength=picks.size).reshape(draws, count)
        yield slice(start, start + draws), weights.astype(np.float64)

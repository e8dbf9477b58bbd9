"""Layer divergence: how far apart a model holds a set of prompts at each layer."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from statistics import geometric_mean
from typing import TypeVar, cast

import numpy as np

from manifold import limits, validation
from manifold.errors import InvalidInput, NotFound, TooLarge
from manifold.lab.geometry import bootstrap, linalg, selection
from manifold.lab.geometry.bootstrap import DRAWS, ROUNDING
from manifold.lab.geometry.records import Band, Divergence, LayerDivergence
from manifold.lab.geometry.selection import SpaceFilter
from manifold.lab.local import storage_of
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.storage.catalog.states import Pattern
from manifold.store import Store

T = TypeVar("T")


def divergence(
    store: Store,
    model: str | None = None,
    against: str | None = None,
    *,
    stems: Iterable[Refs] | None = None,
    layers: Iterable[int] | None = None,
    site: Site | None = None,
    policy: Policy | None = None,
    seed: int = 0,
) -> Divergence:
    """The mean pairwise cosine distance at each layer, and its ratio to that of `against`.

    Each of `stems` is a selection, which may hold States of both models. Pairs are taken within
    a stem, and pooled. Without stems, all the model's States are one.
    """
    storage, seed, warnings = storage_of(store), selection.seed_of(seed), list[str]()
    with storage.read():
        models = _models(storage, model, against)
        wanted = [SpaceFilter.of(storage, name, None, site, policy) for name in models]
        chosen = _stems(storage, wanted, stems, layers, warnings)
        own = [selection.samples(storage, stem) for stem in chosen]
        shared = [
            selection.across_models(storage, stem, keys) if against else None
            for stem, keys in zip(chosen, own, strict=True)
        ]
        paired = all(shared)
        keys: dict[str, Hashable] = {
            state_id: (number, key)
            for number, (both, one) in enumerate(zip(shared, own, strict=True))
            for state_id, key in (both if paired and both else one).items()
        }
        whole = selection.conversations(storage, list(chain(*chosen)), keys)
        doubts = (selection.doubts(storage, *each) for each in zip(chosen, own, strict=True))
        warnings += dict.fromkeys(chain(*doubts))
    measured: bootstrap.Measured = defaultdict(list)
    repeats = list[tuple[str, int, bool]]()
    for stem in chosen:
        for (layer, name), states in _by_layer(stem):
            if len(states) > 1:
                prompts = [keys[state.id] for state in states]
                terms, distinct = _terms(storage, states)
                repeats.append((name, layer, distinct < len(states)))
                stem_at = bootstrap.Stem(prompts, terms, [whole[p] for p in prompts if whole])
                measured[layer, models.index(name)].append(stem_at)
    for side, name in enumerate(models):
        if all(its != side for _, its in measured):
            raise InvalidInput(
                f"No layer of {name} has two States in one stem, so there is no pair to measure. "
                f"Capture more prompts. {' '.join(warnings)}".rstrip()
            )
        # At some layers only is no fault: prompts that end alike share their last embedding.
        if {n for its, n, _ in repeats if its == name} == {
            n for its, n, repeated in repeats if its == name and repeated
        }:
            warnings.append(
                f"At every layer, some States of {name} are identical. If they were added twice, "
                "their pairs lower the distance: give a stem that holds each once."
            )
    found = bootstrap.layer_divergences(measured, seed, warnings)
    present = {state.layer for stem in chosen for state in stem}
    if skipped := sorted(present - {each.layer for each in found}):
        warnings.append(f"Left out, for want of a pair in {models[0]}: layers {skipped}.")
    if against and any(len({state.model for state in stem}) < 2 for stem in chosen):
        warnings.append("A stem lacks one of the models, so the ratio compares different stems.")
    first = chosen[0][0]
    if first.policy == "all":
        warnings.append("Each trace counts as the mean of its rows, without attention sinks.")
    return Divergence(
        model=models[0],
        against=models[1] if against else None,
        site=first.site,
        policy=first.policy,
        stems=len(chosen),
        layers=found,
        bands=list(_bands(found)),
        paired=paired,
        tied=bootstrap.are_tied(measured),
        unit="conversation" if whole else "prompt",
        draws=DRAWS,
        seed=seed,
        warnings=warnings,
    )


def _models(storage: Storage, model: str | None, against: str | None) -> list[str]:
    def name(given: str) -> str:
        return storage.models.get(validation.label(given, "The model")).name

    others = [] if against is None else [name(against)]
    if model is None:
        held = sorted({space.model for space in storage.models.occupied_spaces()} - set(others))
        if len(held) != 1:
            raise InvalidInput(f"Give the model. Those that fit: {', '.join(held[:12]) or 'none'}.")
        model = held[0]
    if name(model) in others:
        raise InvalidInput(f"{others[0]} cannot be held against itself. Give another model.")
    return [name(model), *others]


def _stems(
    storage: Storage,
    wanted: Sequence[SpaceFilter],
    stems: Iterable[Refs] | None,
    layers: Iterable[int] | None,
    warnings: list[str],
) -> list[list[State]]:
    asked = None if layers is None else set(map(validation.layer_number, _listed(layers)))
    stem_of: dict[str, int] = {}
    states: list[State] = []
    for number, stem in enumerate([None] if stems is None else _listed(stems, limits.STEMS)):
        given = (
            _all_of(storage, wanted, asked) if stem is None else selection.selected(storage, stem)
        )
        before = len(states)
        for state in given:
            if any(w.takes(state) for w in wanted) and (asked is None or state.layer in asked):
                if stem_of.setdefault(state.id, number) != number:
                    raise InvalidInput(f"{state} is in two stems. Give each State to one.")
                states.append(state)
            if len(states) > limits.SELECTED:
                raise TooLarge(f"That is over {limits.SELECTED:,} States. Give fewer layers.")
        if len(states) == before:
            where = "" if stem is None else f" in stem {number + 1}"
            raise NotFound(
                f"No State of {' or '.join(str(w.model) for w in wanted)} fits{where}. "
                "`manifold model ls` shows the layers."
            )
    if not (states := selection.unflagged(states, warnings)):
        raise InvalidInput("There is no State that has a direction. Give a stem that holds some.")
    states = selection.of_one_kind(states, warnings)
    if sum(state.rows * state.width for state in states) > limits.GEOMETRY_VALUES:
        raise TooLarge(f"That is over {limits.GEOMETRY_VALUES:,} values. Give fewer layers.")
    if len({state.layer for state in states}) > limits.GEOMETRY_LAYERS:
        raise TooLarge(f"That is over {limits.GEOMETRY_LAYERS} layers. Give fewer.")
    if absent := sorted((asked or set()) - {state.layer for state in states}):
        warnings.append(f"Left out, for want of any State: layers {absent}.")
    return [list(stem) for _, stem in groupby(states, lambda state: stem_of[state.id])]


def _listed(values: Iterable[T], most: int = limits.GEOMETRY_LAYERS) -> list[T]:
    """One alone is a list of one."""
    is_one = isinstance(values, str | State) or not isinstance(values, Iterable)
    listed = [cast(T, values)] if is_one else list(islice(values, most + 1))
    if len(listed) > most:
        raise TooLarge(f"That is over {most:,} stems or layers. Give fewer.")
    return listed


def _all_of(
    storage: Storage, wanted: Sequence[SpaceFilter], layers: set[int] | None
) -> Iterator[State]:
    for each in wanted:
        for layer in [None] if layers is None else sorted(layers):
            pattern = Pattern("model", str(each.model), layer, each.site, each.policy)
            found = storage.states.matching(pattern, limits.SELECTED + 1)
            # A * in one model's name would let in another's States.
            yield from (state for state in found if state.model == each.model)


def _by_layer(states: Sequence[State]) -> Iterable[tuple[tuple[int, str], list[State]]]:
    found = defaultdict(list)
    for state in states:
        found[state.layer, state.model].append(state)
    return sorted(found.items())


def _terms(storage: Storage, states: Sequence[State]) -> tuple[Array, int]:
    """Each unit vector's squared distance from their centre, and how many of them differ.

    Many States are read twice.
    """

    def read() -> Iterator[Array]:
        vectors = map(_vector, storage.tensors([state.id for state in states]))
        return map(linalg.normalize, linalg.in_blocks(vectors))

    kept = list(read()) if len(states) * states[0].width <= linalg.VALUES_HELD else None
    centre = sum(block.sum(axis=0) for block in kept or read()) / len(states)
    terms, seen = [], set[int]()
    for block in kept or read():
        terms.append(linalg.squared_norms(block - centre))
        seen.update(hash(row.tobytes()) for row in block)
    return np.concatenate(terms), len(seen)


def _vector(tensor: Array) -> Array:
    if len(tensor) > 1:
        tensor = tensor[linalg.non_sink_rows(tensor)[0]].sum(0, np.float64, keepdims=True)
    return np.asarray(tensor[0])


def _bands(layers: Sequence[LayerDivergence]) -> Iterator[Band]:
    def side(layer: LayerDivergence) -> int:
        low, high = layer.simultaneous_interval or (1, 1)
        return (low > 1 + ROUNDING) - (high < 1 - ROUNDING)

    for sign, run in groupby(layers, side):
        if sign and (band := list(run)):
            yield Band(
                first=band[0].layer,
                last=band[-1].layer,
                direction="above" if sign > 0 else "below",
                ratio=geometric_mean(each.ratio for each in band if each.ratio),
            )

"""Layer divergence: how far apart a model holds a set of prompts at each layer."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from statistics import geometric_mean
from typing import TypeVar, cast

import numpy as np

from manifold import limits, validation
from manifold.errors import InvalidInput, NotFound, TooLarge
from manifold.lab.geometry import bootstrap, linalg
from manifold.lab.geometry.bootstrap import DRAWS, ROUNDING
from manifold.lab.geometry.records import Band, Divergence, LayerDivergence
from manifold.lab.geometry.selection import (
    SpaceFilter,
    bias_warnings,
    check_seed,
    conversation_keys,
    drop_flagged,
    keep_one_site_and_policy,
    paired_keys,
    resolve_model,
    resolve_selection,
    sample_keys,
)
from manifold.schemas.literals import Policy, Site
from manifold.schemas.states import Refs, State
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage
from manifold.storage.catalog.states import Pattern
from manifold.store import Store, local_storage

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
    where: Where = None,
    seed: int = 0,
) -> Divergence:
    """Measure the mean pairwise cosine distance between a model's States at each layer.

    The intervals are a studentised bootstrap of the prompts, or of whole conversations where one
    holds several. They need five of those, and three in each stem. They treat the prompts as
    independent, so for variants that only toggle a few switches they are no more than a guide.

    Args:
        store: A local store, from `manifold.open`.
        model: The model to measure. It may be left out if the store has only one besides `against`.
        against: Another model, by whose distances the first one's are divided.
        stems: Families of prompts, each a selection that may hold States of both models. Pairs are
            taken within a stem, and pooled. By default all of a model's States are one stem.
        layers: The layers to measure. The default is all of them.
        site: Use only States of this site. The default is the residual.
        policy: Use only States of this policy. The default is the commonest one-row policy. With
            `all`, a trace counts as the mean of its rows, without attention sinks.
        where: Use only States whose metadata fits, as for `store.search`.
        seed: Seeds the bootstrap.

    Returns:
        Each layer's distance and ratio with 95% intervals, and the bands of layers in which the
        ratio differs from 1.

    Raises:
        InvalidInput: The model is unclear, a State is in two stems, or there is no pair to measure.
        NotFound: There is no such model, or a stem has no State that fits.
        TooLarge: There are too many stems, layers, States or values to read.
    """
    storage, seed, warnings = local_storage(store), check_seed(seed), list[str]()
    with storage.read():
        models = _resolve_models(storage, model, against)
        filters = [SpaceFilter.parse(storage, name, None, site, policy, where) for name in models]
        selected = _select_stems(storage, filters, stems, layers, warnings)
        keys, paired = _prompt_keys(storage, selected, len(models), warnings)
        conversations = conversation_keys(storage, list(chain(*selected)), keys)
    measured = _measure(storage, models, selected, keys, conversations, warnings)
    results = bootstrap.layer_divergences(measured, seed, warnings)
    present = {state.layer for stem in selected for state in stem}
    if skipped := sorted(present - {each.layer for each in results}):
        warnings.append(f"Left out, for want of a pair in {models[0]}: layers {skipped}.")
    if against and any(len({state.model for state in stem}) < 2 for stem in selected):
        warnings.append("A stem lacks one of the models, so the ratio compares different stems.")
    first = selected[0][0]
    if first.policy == "all":
        warnings.append("Each trace counts as the mean of its rows, without attention sinks.")
    return Divergence(
        model=models[0],
        against=models[1] if against else None,
        site=first.site,
        policy=first.policy,
        stems=len(selected),
        layers=results,
        bands=list(_find_bands(results)),
        paired=paired,
        tied=bootstrap.are_tied(measured),
        unit="conversation" if conversations else "prompt",
        draws=DRAWS,
        seed=seed,
        warnings=warnings,
    )


def _resolve_models(storage: Storage, model: str | None, against: str | None) -> list[str]:
    """Return the model's name, and then that of `against` if there is one."""
    others = [] if against is None else [resolve_model(storage, against)]
    if model is None:
        held = [name for name in storage.models.default_models() if name not in others]
        if len(held) != 1:
            raise InvalidInput(f"Give the model. Those that fit: {', '.join(held[:12]) or 'none'}.")
        model = held[0]
    if (model := resolve_model(storage, model)) in others:
        raise InvalidInput(f"{model} cannot be held against itself. Give another model.")
    return [model, *others]


def _select_stems(
    storage: Storage,
    filters: Sequence[SpaceFilter],
    stems: Iterable[Refs] | None,
    layers: Iterable[int] | None,
    warnings: list[str],
) -> list[list[State]]:
    """Return each stem's usable States, all of one site and policy."""
    asked = None if layers is None else set(map(validation.layer_number, _as_list(layers)))
    stem_of: dict[str, int] = {}
    states: list[State] = []
    for number, stem in enumerate([None] if stems is None else _as_list(stems, limits.STEMS)):
        given = (
            _all_states(storage, filters, asked)
            if stem is None
            else resolve_selection(storage, stem, filters[0].where)
        )
        before = len(states)
        for state in given:
            if any(w.matches(state) for w in filters) and (asked is None or state.layer in asked):
                if stem_of.setdefault(state.id, number) != number:
                    raise InvalidInput(f"{state} is in two stems. Give each State to one.")
                states.append(state)
            if len(states) > limits.SELECTED:
                raise TooLarge(f"That is over {limits.SELECTED:,} States. Give fewer layers.")
        if len(states) == before:
            where = "" if stem is None else f" in stem {number + 1}"
            raise NotFound(
                f"No State of {' or '.join(str(w.model) for w in filters)} fits{where}. "
                "`manifold model ls` shows the layers."
            )
    if not (states := drop_flagged(states, warnings)):
        raise InvalidInput("There is no State that has a direction. Give a stem that holds some.")
    states = keep_one_site_and_policy(states, warnings)
    if sum(state.rows * state.width for state in states) > limits.GEOMETRY_VALUES:
        raise TooLarge(f"That is over {limits.GEOMETRY_VALUES:,} values. Give fewer layers.")
    if len({state.layer for state in states}) > limits.GEOMETRY_LAYERS:
        raise TooLarge(f"That is over {limits.GEOMETRY_LAYERS} layers. Give fewer.")
    if absent := sorted((asked or set()) - {state.layer for state in states}):
        warnings.append(f"Left out, for want of any State: layers {absent}.")
    return [list(stem) for _, stem in groupby(states, lambda state: stem_of[state.id])]


def _as_list(values: Iterable[T], limit: int = limits.GEOMETRY_LAYERS) -> list[T]:
    """Read up to `limit` values into a list. A single value becomes a list of one."""
    is_one = isinstance(values, str | State) or not isinstance(values, Iterable)
    listed = [cast(T, values)] if is_one else list(islice(values, limit + 1))
    if len(listed) > limit:
        raise TooLarge(f"That is over {limit:,} stems or layers. Give fewer.")
    return listed


def _all_states(
    storage: Storage, filters: Sequence[SpaceFilter], layers: set[int] | None
) -> Iterator[State]:
    for each in filters:
        kept = each.kept(storage)
        for layer in [None] if layers is None else sorted(layers):
            pattern = Pattern("model", str(each.model), layer, each.site, each.policy)
            found = storage.states.matching(pattern, limits.SELECTED + 1, kept)
            # A * in one model's name would let in another's States.
            yield from (state for state in found if state.model == each.model)


def _prompt_keys(
    storage: Storage, stems: Sequence[Sequence[State]], model_count: int, warnings: list[str]
) -> tuple[dict[str, Hashable], bool]:
    """Map each State's id to its prompt, and say whether the two models share those prompts."""
    by_sample = [sample_keys(storage, stem) for stem in stems]
    by_text = [
        paired_keys(storage, stem, keys) if model_count > 1 else None
        for stem, keys in zip(stems, by_sample, strict=True)
    ]
    biases = (bias_warnings(storage, *each) for each in zip(stems, by_sample, strict=True))
    warnings += dict.fromkeys(chain(*biases))
    paired = all(by_text)
    return {
        state_id: (index, key)
        for index, keys in enumerate(filter(None, by_text) if paired else by_sample)
        for state_id, key in keys.items()
    }, paired


def _measure(
    storage: Storage,
    models: list[str],
    stems: Sequence[Sequence[State]],
    keys: dict[str, Hashable],
    conversations: dict[Hashable, Hashable],
    warnings: list[str],
) -> bootstrap.StemsByLayer:
    """Read the States of every stem that has a pair at a layer, and compute their terms."""
    measured: bootstrap.StemsByLayer = defaultdict(list)
    with_duplicates = set[tuple[int, int]]()
    for stem in stems:
        for (layer, model), states in _by_layer_and_model(stem):
            if len(states) < 2:
                continue
            where, prompts = (layer, models.index(model)), [keys[state.id] for state in states]
            terms, distinct = _distance_terms(storage, states)
            units = [conversations[prompt] for prompt in prompts if conversations]
            measured[where].append(bootstrap.Stem(prompts, terms, units))
            if distinct < len(states):
                with_duplicates.add(where)
    for side, model in enumerate(models):
        if not (own := {where for where in measured if where[1] == side}):
            raise InvalidInput(
                f"No layer of {model} has two States in one stem, so there is no pair to measure. "
                f"Capture more prompts. {' '.join(warnings)}".rstrip()
            )
        # Duplicates at only some layers are normal: prompts that end alike share an embedding.
        if own <= with_duplicates:
            warnings.append(
                f"At every layer, some States of {model} are identical. If they were added twice, "
                "their pairs lower the distance: give a stem that holds each once."
            )
    return measured


def _by_layer_and_model(states: Sequence[State]) -> Iterable[tuple[tuple[int, str], list[State]]]:
    groups = defaultdict(list)
    for state in states:
        groups[state.layer, state.model].append(state)
    return sorted(groups.items())


def _distance_terms(storage: Storage, states: Sequence[State]) -> tuple[Array, int]:
    """Return each unit vector's squared distance from their centre, and how many are distinct.

    States that do not fit in memory together are read twice.
    """

    def read() -> Iterator[Array]:
        vectors = map(_direction, storage.tensors([state.id for state in states]))
        return map(linalg.normalize, linalg.in_blocks(vectors))

    cached = list(read()) if len(states) * states[0].width <= linalg.VALUES_HELD else None
    centre = sum(block.sum(axis=0) for block in cached or read()) / len(states)
    terms, seen = [], set[int]()
    for block in cached or read():
        terms.append(linalg.squared_norms(block - centre))
        seen.update(hash(row.tobytes()) for row in block)
    return np.concatenate(terms), len(seen)


def _direction(tensor: Array) -> Array:
    """Return a State's only row, or the sum of a trace's rows without its sinks."""
    if len(tensor) > 1:
        tensor = tensor[linalg.non_sink_rows(tensor)[0]].sum(0, np.float64, keepdims=True)
    return np.asarray(tensor[0])


def _find_bands(layers: Sequence[LayerDivergence]) -> Iterator[Band]:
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

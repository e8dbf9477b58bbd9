"""Fit a map: pair the States, split the pairs, read their rows, and store the result."""

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated

import numpy as np
from pydantic import GetPydanticSchema

from manifold import files, limits
from manifold.backend import LocalBackend
from manifold.codecs import pair_lists
from manifold.errors import Incompatible, InvalidInput, TooLarge
from manifold.ingest.sources import read_bytes
from manifold.lab import splits
from manifold.lab.maps import regression
from manifold.lab.maps.records import (
    FitSettings,
    FittedMap,
    Map,
    MapSide,
    Pairing,
    SplitSize,
    why_not_accepted,
)
from manifold.lab.maps.regression import MIN_GROUPS, MIN_PAIRS, PairedRows, ScoredFit
from manifold.lab.maps.storage import MapArrays, pack_hashes, save_map
from manifold.lab.pairs import (
    ListedPair,
    PairedStates,
    StatePair,
    by_text,
    from_list,
    in_order,
    original_capture,
)
from manifold.operations import Selection, operation
from manifold.schemas import names, tensors
from manifold.schemas.base import FailFastList, validated
from manifold.schemas.literals import MapMethod, MapReduction
from manifold.schemas.recall import RefText
from manifold.schemas.states import Refs, State, ref_list
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage, refs
from manifold.store import BaseStore
from manifold.validation import counted

PairList = str | os.PathLike[str] | Iterable[ListedPair]

_Pair = tuple[RefText, RefText] | tuple[RefText, RefText, str | int | None]
# In process these may be any iterable, and in JSON they are lists.
_Pairs = Annotated[
    Iterable[ListedPair],
    GetPydanticSchema(lambda _, handler: handler.generate_schema(FailFastList[_Pair])),
]
_HeldOut = Annotated[
    splits.HeldOut,
    GetPydanticSchema(
        lambda _, handler: handler.generate_schema(int | float | FailFastList[str | int])
    ),
]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def fit(
    store: BaseStore,
    source: Refs | None = None,
    target: Refs | None = None,
    *,
    where: Where = None,
    pairs: PairList | None = None,
    in_order: bool = False,
    method: MapMethod = "ridge",
    strength: float | None = None,
    reduce: MapReduction = "mean",
    held_out: splits.HeldOut = 0.2,
    seed: int = 0,
    name: str | None = None,
) -> FittedMap:
    """Fit a linear map between two spaces, test it on held-out pairs, and store it.

    Give either `source` and `target`, or `pairs`. Each side must have one space and one policy.

    A State may depend on its reply, so pairing by text needs equal replies too, unless the policy
    is `first`. `store.capture` makes no reply. A State that ran under a mount is not paired by
    text.

    Pairs stay on one side of the split if they share a group, a conversation or a branch of one, a
    text, a request or a tensor. Each prompt of `store.capture` is a conversation of its own, so
    list the groups if your prompts are related. The map must beat both baselines on R² and on top-1
    retrieval, each at p ≤ 0.05 by flipping the signs of whole groups.

    Args:
        store: A local or a remote store.
        source: The States to map from, as refs or patterns.
        target: The States to map to. Each pairs with the source that has the same stored turns.
        where: On both sides, use only States whose metadata fits, as for `store.search`.
        pairs: Tuples of (source, target) or (source, target, group), or a CSV or JSON Lines file
            with those columns. The pairs of one group are held out together.
        in_order: Pair the first source with the first target and so on, and not by their text.
        method: "ridge", or "procrustes" for a rotation with one scale.
        strength: Ridge's penalty, as a multiple of a source column's mean sum of squares. By
            default it is cross-validated on the training pairs.
        reduce: The row that stands for a trace: "mean" (without attention sinks), "rest" (the mean
            without the first row, or any of over ten times the median norm) or "last". A State that
            was captured as a mean already includes any sink, so capture traces.
        held_out: A share of the pairs, a number of them, or the names of the groups,
            conversations or sessions to test on.
        seed: The seed of the split and of the shuffled baseline.
        name: A name for the map.

    Returns:
        The map with its scores. Read `findings`: a map that is not shown to beat both of its
        baselines is stored too, but cannot be applied. The same fit again gives the same map.

    Raises:
        InvalidInput: The States do not pair, both sides are in one space, or the training or the
            held-out part would have fewer than 20 pairs in 5 groups.
        Incompatible: A side has States of several spaces.
        NotFound: A ref, a pattern or a held-out name matches nothing.
        Conflict: Another map has that name, or this map already has another.
        TooLarge: The spaces are too wide, or there are too many pairs.
    """
    if isinstance(pairs, str | os.PathLike):
        pairs = pair_lists.decode(read_bytes(files.local_path(pairs)))
    sources, targets = (None if each is None else ref_list(each) for each in (source, target))
    held_out = [held_out] if isinstance(held_out, str) else held_out
    return store.backend.call(
        fit_map,
        sources,
        targets,
        pairs,
        in_order,
        method,
        strength,
        reduce,
        held_out,
        seed,
        name,
        where,
    )


@operation("POST", "/v1/maps", "lab", json=True, queue="analyses")
def fit_map(
    local: LocalBackend,
    source: Selection | None = None,
    target: Selection | None = None,
    pairs: _Pairs | None = None,
    in_order: bool = False,
    method: MapMethod = "ridge",
    strength: float | None = None,
    reduce: MapReduction = "mean",
    held_out: _HeldOut = 0.2,
    seed: int = 0,
    name: str | None = None,
    where: Where = None,
) -> FittedMap:
    """Fit a linear map between two selections, or on listed pairs. Test it, and store it."""
    storage = local.storage
    settings = validated(FitSettings, method=method, strength=strength, reduce=reduce, seed=seed)
    if settings.method == "procrustes" and settings.strength is not None:
        raise InvalidInput("Only ridge has a strength. Leave it out, or use ridge.")
    # Whether the name is taken shows only after the fit, which may be that very map again.
    name = None if name is None else names.valid_name(name)
    with storage.read():
        pairing, paired = _pair_states(storage, source, target, pairs, where, ordered=in_order)
    return _fit_pairs(storage, pairing, paired, held_out, settings, name)


def _pair_states(
    storage: Storage,
    source: Refs | None,
    target: Refs | None,
    listed: Iterable[ListedPair] | None,
    where: Where,
    *,
    ordered: bool,
) -> tuple[Pairing, PairedStates]:
    if listed is not None and source is None and target is None and not (ordered or where):
        return "list", from_list(storage, listed)
    if listed is not None or source is None or target is None:
        raise InvalidInput("Give a source and a target selection, or else only a list of pairs.")
    if ordered:
        sources, targets = (_select_with_repeats(storage, each, where) for each in (source, target))
        return "order", in_order(sources, targets)
    sources, targets = (
        refs.select(storage, ref_list(s), where=where, derived=False) for s in (source, target)
    )
    for states, label in ((sources, "sources"), (targets, "targets")):
        if states:  # Pairing would pick one layer of several, and say nothing.
            _require_uniform(states, label)
    return "text", by_text(storage, sources, targets)


def _select_with_repeats(storage: Storage, selection: Refs, where: Where) -> list[State]:
    """Select term by term, since dropping a repeated State would shift all that follow it."""
    states: list[State] = []
    for term in ref_list(selection):
        states += refs.select(storage, [term], derived=False)
        if len(states) > limits.SELECTED:
            raise TooLarge(f"That is over {limits.SELECTED:,} States. Select fewer.")
    if not where:
        return states
    kept = {state.id for state in refs.select(storage, ref_list(states), where=where)}
    return [state for state in states if state.id in kept]


def _fit_pairs(
    storage: Storage,
    pairing: Pairing,
    paired: PairedStates,
    held_out: splits.HeldOut,
    settings: FitSettings,
    name: str | None,
) -> FittedMap:
    if not paired.pairs:
        raise InvalidInput(f"There are no pairs. A map needs at least {2 * MIN_PAIRS}.")
    source = _describe_side([pair.source for pair in paired.pairs], "sources", settings.reduce)
    target = _describe_side([pair.target for pair in paired.pairs], "targets", settings.reduce)
    _require_fittable(source, target, len(paired.pairs))
    try:
        with storage.read():
            split = splits.split(
                storage,
                paired.pairs,
                held_out,
                settings.seed,
                min_pairs=MIN_PAIRS,
                min_groups=MIN_GROUPS,
            )
            hashes = [original_capture(storage, pair.source).hash for pair in split.training.pairs]
    except InvalidInput as error:  # What pairing left out may be the cause.
        raise type(error)(" ".join([str(error), *paired.warnings])) from None

    training, test, row_warnings = _read_split(storage, split, settings.reduce)
    scored = regression.fit_and_score(
        training, test, settings.method, settings.strength, settings.seed
    )
    why_not = why_not_accepted(scored.mean, scored.shuffled, regression.SIGNIFICANCE)
    fitted = Map(
        id="",  # The catalog sets this and the time.
        name=name,
        fitted_at=datetime.now(UTC),
        method=settings.method,
        strength=scored.strength,
        source=source,
        target=target,
        pairing=pairing,
        unit=split.unit,
        seed=settings.seed,
        training=SplitSize(pairs=len(training.sources), groups=split.training.group_count),
        held_out=SplitSize(pairs=len(test.sources), groups=split.held_out.group_count),
        score=scored.score,
        mean=scored.mean,
        shuffled=scored.shuffled,
        level=regression.SIGNIFICANCE,
        accepted=why_not is None,
        why_not=why_not,
        warnings=[
            *paired.warnings,
            *split.warnings,
            *row_warnings,
            *_fit_warnings(storage, paired.pairs, settings, scored),
        ],
    )
    distances = np.linalg.norm(training.sources - scored.weights.source_mean, axis=1)
    arrays = MapArrays(
        weights=scored.weights,
        training_hashes=pack_hashes(hashes),
        training_radius=distances.max(keepdims=True),
        retrieval=scored.retrieval,
        errors=scored.errors,
    )
    ids = [(pair.source.id, pair.target.id) for pair in split.held_out.pairs]
    return FittedMap(**dict(save_map(storage, fitted, arrays)), held_out_pairs=ids)


def _require_uniform(states: Sequence[State], label: str) -> None:
    """Raise unless the States of one side share a space and a policy."""
    first = states[0]
    for state in states:
        if state.space != first.space:
            raise Incompatible(
                f"The {label} are in more than one space: {first} in {first.space}, and {state} "
                f"in {state.space}. {refs.one_space_hint(first, state)}"
            )
    if mixed := refs.mixed_policy_warnings(states):
        raise InvalidInput(f"The {label} must have one policy. {mixed[0]}")


def _describe_side(states: Sequence[State], label: str, reduce: MapReduction) -> MapSide:
    _require_uniform(states, label)
    first = states[0]
    policy, are_traces = first.policy, first.policy == "all"
    if are_traces:
        policy = "last" if reduce == "last" else "mean"
    return MapSide(
        model=first.model,
        layer=first.layer,
        site=first.site,
        width=first.width,
        policy=policy,
        reduce=reduce if are_traces else None,
    )


def _require_fittable(source: MapSide, target: MapSide, pair_count: int) -> None:
    if source.space == target.space:
        raise InvalidInput(
            f"Both sides are in {source.space}, and a map leads to another space. Check the order "
            "of the selections, or their layers."
        )
    if (weights := source.width * target.width) > limits.MAP_WEIGHTS:
        raise TooLarge(
            f"A map from {source.width:,} to {target.width:,} has {weights:,} weights, and the "
            f"limit is {limits.MAP_WEIGHTS:,}. Use narrower spaces."
        )
    if pair_count > (most := limits.MAP_VALUES // (source.width + target.width)):
        raise TooLarge(
            f"At these widths a fit takes {most:,} pairs, not {pair_count:,}. Use fewer."
        )


def _read_split(
    storage: Storage, split: splits.Split, reduce: MapReduction
) -> tuple[PairedRows, PairedRows, list[str]]:
    """Return the rows of the training part and of the held-out part, and any warnings."""

    def read(states: list[State]) -> tuple[Array, list[str]]:
        return storage.read_tensors(lambda: _read_rows(storage, states, reduce))

    pairs, cut = split.training.pairs + split.held_out.pairs, len(split.training.pairs)
    sources, source_warnings = read([pair.source for pair in pairs])
    targets, target_warnings = read([pair.target for pair in pairs])
    return (
        PairedRows(sources[:cut], targets[:cut], np.array(split.training.groups)),
        PairedRows(sources[cut:], targets[cut:], np.array(split.held_out.groups)),
        source_warnings + target_warnings,
    )


def _read_rows(
    storage: Storage, states: Sequence[State], reduce: MapReduction
) -> tuple[Array, list[str]]:
    """Return one float64 row for each State, and any warnings."""
    rows, first_row_sinks = np.empty((len(states), states[0].width)), 0
    for index, tensor in enumerate(storage.tensors([state.id for state in states])):
        if float(abs(tensor).max()) > _FLOAT32_MAX:
            raise InvalidInput(f"{states[index]} overflows float32. Leave it out, or scale it.")
        if reduce == "last" or len(tensor) == 1:
            rows[index] = tensor[-1]
        else:  # A sink is much the same for every text, and would swamp the mean.
            kept = tensor[1:] if reduce == "rest" else tensor
            find_sinks = tensors.are_outsized if reduce == "rest" else tensors.are_sinks
            is_sink = find_sinks(tensors.row_norms(kept))
            rows[index] = kept[~is_sink].mean(axis=0, dtype=np.float64)
            first_row_sinks += bool(is_sink[0])
    if reduce != "mean" or first_row_sinks in (0, len(states)):
        return rows, []
    return rows, [
        f"In {states[0].space}, the first row counts as a sink in only some traces, so their means "
        "are unlike. `--reduce rest` always leaves it out."
    ]


def _fit_warnings(
    storage: Storage, pairs: Sequence[StatePair], settings: FitSettings, scored: ScoredFit
) -> Iterator[str]:
    details = storage.states.details(pair.target.id for pair in pairs)
    if mapped := sum(origin.startswith("map:") for origin, _, _ in details.values()):
        yield (
            f"A map made {counted(mapped, 'target')}, so the scores say how well it is copied, and "
            "not how well the model is predicted."
        )
    if settings.strength is None and scored.strength == regression.STRENGTHS[-1]:
        yield "Cross-validation chose the strongest penalty, as it does when it finds no relation."

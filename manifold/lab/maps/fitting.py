"""From what the user asked for to a stored map."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from manifold import files, limits
from manifold.codecs import pair_lists
from manifold.errors import InvalidInput, TooLarge
from manifold.ingest.sources import read_bytes
from manifold.lab import pairs, readings, splits
from manifold.lab.maps import keeping, linear, scoring, sides, trial
from manifold.lab.maps.records import FitSettings, FittedMap, MapSide, Pairing, SplitSize
from manifold.lab.pairs import Listed, Pairs
from manifold.schemas.states import Refs, State, ref_list
from manifold.storage import Storage, refs
from manifold.validation import counted

PairList = str | os.PathLike[str] | Iterable[Listed]


def paired(
    storage: Storage,
    source: Refs | None,
    target: Refs | None,
    listed: PairList | None,
    in_order: bool,
) -> tuple[Pairing, Pairs]:
    if listed is not None and source is None and target is None and not in_order:
        if isinstance(listed, str | os.PathLike):
            listed = pair_lists.decode(read_bytes(files.local_path(listed)))
        return "list", pairs.listed(storage, listed)
    if listed is not None or source is None or target is None:
        raise InvalidInput("Give a source and a target selection, or else only a list of pairs.")
    if in_order:
        return "order", pairs.in_order(_ordered(storage, source), _ordered(storage, target))
    both = [refs.select(storage, ref_list(s), derived=False) for s in (source, target)]
    for states, which in zip(both, ("sources", "targets"), strict=True):
        if states:  # Pairing would pick one layer of several, and say nothing.
            sides.side_of(states, which, "mean")
    return "text", pairs.by_text(storage, *both)


def _ordered(storage: Storage, selection: Refs) -> list[State]:
    """Term by term, since dropping a repeated State would shift all that follow it."""
    found: list[State] = []
    for term in ref_list(selection):
        found += refs.select(storage, [term], derived=False)
        if len(found) > limits.SELECTED:
            raise TooLarge(f"That is over {limits.SELECTED:,} States. Select fewer.")
    return found


def fit(
    storage: Storage,
    pairing: Pairing,
    given: Pairs,
    held_out: splits.HeldOut,
    asked: FitSettings,
    name: str | None,
) -> FittedMap:
    if not given.pairs:
        raise InvalidInput(f"There are no pairs. A map needs at least {2 * scoring.FEWEST_PAIRS}.")
    source = sides.side_of([pair.source for pair in given.pairs], "sources", asked.reduce)
    target = sides.side_of([pair.target for pair in given.pairs], "targets", asked.reduce)
    _require_possible(source, target, len(given.pairs))
    fewest = {"fewest_pairs": scoring.FEWEST_PAIRS, "fewest_groups": scoring.FEWEST_GROUPS}
    try:
        with storage.read():
            split = splits.split(storage, given.pairs, held_out, asked.seed, **fewest)
            taught = [readings.captured(storage, pair.source) for pair in split.training.pairs]
    except InvalidInput as error:  # What pairing left out may be the cause.
        raise type(error)(" ".join([str(error), *given.warnings])) from None

    parts = split.training, split.held_out
    pairs_in_order = [pair for part in parts for pair in part.pairs]

    def rows_of(states: list[State]) -> sides.Reduced:
        return storage.read_tensors(lambda: sides.rows_of(storage, states, asked.reduce))

    sources = rows_of([pair.source for pair in pairs_in_order])
    targets = rows_of([pair.target for pair in pairs_in_order])
    training, tested = (
        trial.Rows(sources.rows[own], targets.rows[own], np.array(part.groups))
        for part, own in zip(parts, (slice(len(taught)), slice(len(taught), None)), strict=True)
    )
    found = trial.run(training, tested, asked.method, asked.strength, asked.seed)
    why_not = scoring.why_not(found.mean, found.shuffled)
    sizes = [SplitSize(pairs=len(part.pairs), groups=part.group_count) for part in parts]
    warnings = [*given.warnings, *split.warnings, *sources.warnings, *targets.warnings]
    warnings += _doubts(storage, given.pairs, asked, found)
    fields = {
        **{key: getattr(found, key) for key in ("strength", "score", "mean", "shuffled")},
        "method": asked.method,
        "seed": asked.seed,
        "source": source,
        "target": target,
        "pairing": pairing,
        "unit": split.unit,
        "training": sizes[0],
        "held_out": sizes[1],
        "level": scoring.LEVEL,
        "accepted": why_not is None,
        "why_not": why_not,
        "warnings": warnings,
    }
    reach = np.linalg.norm(training.sources - found.weights.source_mean, axis=1).max(keepdims=True)
    hashes = keeping.packed(state.hash for state in taught)
    content = keeping.Content(found.weights, hashes, reach, found.retrieval, found.errors)
    ids = [(pair.source.id, pair.target.id) for pair in split.held_out.pairs]
    return FittedMap(**dict(keeping.put(storage, name, fields, content)), held_out_pairs=ids)


def _require_possible(source: MapSide, target: MapSide, count: int) -> None:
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
    if count > (most := limits.MAP_VALUES // (source.width + target.width)):
        raise TooLarge(f"At these widths a fit takes {most:,} pairs, not {count:,}. Use fewer.")


def _doubts(
    storage: Storage, given: Sequence[pairs.Pair], asked: FitSettings, found: trial.Trial
) -> Iterable[str]:
    details = storage.states.details(pair.target.id for pair in given)
    if made := sum(origin.startswith("map:") for origin, _, _ in details.values()):
        yield (
            f"A map made {counted(made, 'target')}, so the scores say how well it is copied, and "
            "not how well the model is predicted."
        )
    if asked.strength is None and found.strength == linear.STRENGTHS[-1]:
        yield "Cross-validation chose the strongest penalty, as it does when it finds no relation."

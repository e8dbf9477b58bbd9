"""Pairs from stored States: along recorded edges, or from two selections in order."""

from collections import Counter
from collections.abc import Iterable, Iterator

from manifold import validation
from manifold.errors import Incompatible, InvalidInput, NotFound
from manifold.lab import pairs as pairing
from manifold.lab import splits
from manifold.lab.adapters import datasets
from manifold.lab.adapters.records import Pairs, PairsProvenance
from manifold.lab.local import storage_of
from manifold.lab.pairs import Pair
from manifold.schemas.adapters import AdapterSite
from manifold.schemas.lineage import edge_kinds
from manifold.schemas.states import Refs, Space, State
from manifold.storage import Storage
from manifold.store import Store


def pairs_from_lineage(
    store: Store, model: str, layer: int, kinds: str | Iterable[str] = "mount"
) -> Pairs:
    """X from the parent and Y from the child of each such edge within one layer of one model.

    A `mount` edge counts only with its verified receipt. No edge counts if either end ran under a
    mount that is not verified.
    """
    storage, wanted, layer = storage_of(store), edge_kinds(kinds), validation.layer_number(layer)
    left_out, found = Counter[str](), []
    with storage.read():
        row = storage.models.get(validation.label(model, "The model"))
        space = Space(row.name, layer)
        held = storage.models.space(row, layer, space.site)
        ids = storage.states.ids_in([held.key] if held else [])
        states = {state.id: state for state in storage.states.by_ids(ids)}
        for child, parent, kind in sorted(e[:3] for e in storage.edges.out_of(ids) if not e.gap):
            if kind not in wanted or child not in states:
                continue
            pair = Pair(states[parent], states[child])
            if kind == "mount" and not _is_proved(storage, pair):
                left_out["with no verified receipt in this store"] += 1
            else:
                found.append(pair)
    if not found:
        raise NotFound(
            f"No {' or '.join(wanted)} edge that counts has both ends in {space}. Capture the "
            "children at their source's layer, or name other kinds of edge."
        )
    about = PairsProvenance(site=_site(space), made_from="lineage", sources=[], left_out=left_out)
    return _data_set(storage, found, about)


def pairs_from_selections(store: Store, x: Refs, y: Refs) -> Pairs:
    """The first State of `x` with the first of `y`, and so on. All are of one space."""
    storage = storage_of(store)
    if not (found := pairing.in_order(store.select(x), store.select(y)).pairs):
        raise InvalidInput("The selections are empty. Name some States.")
    first = found[0].source
    for state in (state for pair in found for state in pair[:2]):
        if state.space != first.space:
            raise Incompatible(
                f"{first} is of {first.space}, and {state} of {state.space}. An adapter stays in "
                f"one space, so narrow the selections, as with @{first.layer}."
            )
    if first.site != "residual":
        raise Incompatible(
            f"{first} was taken after the final norm, where nothing mounts. Select residuals."
        )
    about = PairsProvenance(site=_site(first.space), made_from="selections", sources=[])
    return _data_set(storage, found, about)


def _site(space: Space) -> AdapterSite:
    return AdapterSite(model=space.model, layer=space.layer, module=None)


def _is_proved(storage: Storage, pair: Pair) -> bool:
    receipts = storage.receipts.for_request(pair.target.request_id)
    return any(each.verified and each.source == pair.source.id for each in receipts)


def _is_in_doubt(storage: Storage, pair: Pair) -> bool:
    under = storage.receipts.for_request
    return not all(each.verified for state in pair[:2] for each in under(state.request_id))


def _data_set(storage: Storage, given: list[Pair], about: PairsProvenance) -> Pairs:
    with storage.read():
        if not (sound := [pair for pair in given if not _is_in_doubt(storage, pair)]):
            raise InvalidInput(
                "Every pair has a State that ran under an unverified mount. Run them again."
            )
        grouped, warnings = _grouped(storage, sound)
    dropped = {"under an unverified mount": len(given) - len(sound)}
    dropped["that repeat another"] = len(sound) - len(grouped)

    parts, values = [], 0
    for part in _parts(grouped):
        datasets.require_room(values := values + 2 * part.x.size)
        parts.append(part)
    update = {
        "sources": [{"x": pair.source.id, "y": pair.target.id} for pair in grouped],
        "left_out": about.left_out | {why: count for why, count in dropped.items() if count},
        "warnings": warnings,
    }
    return datasets.joined(parts, about.model_copy(update=update))


def _grouped(storage: Storage, pairs: list[Pair]) -> tuple[list[Pair], list[str]]:
    """Each once, with the lowest id among its kin. Nothing is held out before the fit."""
    split = splits.split(storage, pairs, (), fewest_pairs=0, fewest_groups=0)
    lowest: dict[int, str] = {}
    members = list(zip(split.training.pairs, split.training.groups, strict=True))
    for pair, group in members:
        lowest[group] = min(lowest.get(group, pair.source.id), pair.source.id)
    grouped = [pair._replace(group=lowest[group]) for pair, group in members]
    return grouped, split.doubts


def _parts(pairs: list[Pair]) -> Iterator[datasets.Part]:
    for pair in pairs:
        rows = _shared_rows(pair.source, pair.target)
        x, y = (datasets.single(state.tensor[-rows:]).copy() for state in pair[:2])
        yield datasets.Part(x, y, x, str(pair.group), [datasets.number(r.tobytes()) for r in x])


def _shared_rows(source: State, target: State) -> int:
    """Traces pair on the tokens that both end with. Otherwise each stands for its last row."""
    ours, theirs = source.token_ids, target.token_ids
    if ours is None or theirs is None:
        return 1
    return max(datasets.common_ending(ours.tolist(), theirs.tolist()), 1)

"""Apply a map to States, and store the predictions as their children in the target space."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

from manifold import limits
from manifold.backend import LocalBackend
from manifold.derive import writer
from manifold.errors import Conflict, Incompatible, InvalidInput, TooLarge
from manifold.lab.maps.records import Map, MappedState, MappedStateList
from manifold.lab.maps.storage import (
    MapArrays,
    map_ref,
    original_target_model,
    pack_hashes,
    read_arrays,
    read_record,
)
from manifold.lab.pairs import original_capture
from manifold.operations import Selection, operation
from manifold.schemas import names, uncertainty
from manifold.schemas.literals import Policy
from manifold.schemas.states import Payload, Ref, Refs, State, StateDraft, ref_list
from manifold.schemas.tensors import Array
from manifold.schemas.where import Where
from manifold.storage import Storage, refs
from manifold.storage.catalog.artifacts import Artifact
from manifold.store import BaseStore
from manifold.validation import counted

_EXTRAPOLATION_FACTOR = 2
"""A row gets a warning if it lies this many times as far out as the farthest training row."""


@overload
def apply(  # type: ignore[overload-overlap]
    store: BaseStore, ref: str | Map, states: Ref, *, where: Where = None, name: str | None = None
) -> MappedState: ...
@overload
def apply(
    store: BaseStore,
    ref: str | Map,
    states: Iterable[Ref],
    *,
    where: Where = None,
    name: str | None = None,
) -> list[MappedState]: ...
def apply(
    store: BaseStore, ref: str | Map, states: Refs, *, where: Where = None, name: str | None = None
) -> MappedState | list[MappedState]:
    """Map States into the target space, and store each result as a child of its input.

    Either all are stored or none is. Mapping a State again gives the same State.

    A result is float32, and has no token ids or turns, so recall finds it only by vector. Erasing a
    State also erases its images that are traces, but only names those of one row.

    Args:
        store: A local or a remote store.
        ref: An accepted map, its name, or 8 or more digits of its id.
        states: One ref, or a list of refs and patterns. A trace is mapped row by row.
        where: Map only those whose metadata fits, as for `store.search`.
        name: A name for the result, if there is only one.

    Returns:
        One State for one ref, and a list for a list. Read their `warnings`, which say where the
        map's scores may not hold.

    Raises:
        NotFound: The store has no such map or State.
        Conflict: The map was not accepted, the name is taken, or the result has another name.
        Incompatible: A State is not in the map's source space.
        InvalidInput: A name was given for several States, or a result overflows float32.
        TooLarge: The States have too many rows for one call.
    """
    is_one = isinstance(states, str | State)
    selection = ref_list(store.get(states) if isinstance(states, str) else states)
    mapped = store.backend.call(apply_map, map_ref(ref), selection, name, where).states
    return mapped[0] if is_one else mapped


@operation("POST", "/v1/maps/apply", "lab", json=True, queue="analyses")
def apply_map(
    local: LocalBackend,
    map: str,
    selection: Selection,
    name: str | None = None,
    where: Where = None,
) -> MappedStateList:
    """Store each State's image in the map's target space: all of them, or none."""
    storage = local.storage
    artifact = storage.artifacts.find("map", map)
    states = refs.select(storage, selection, where=where)
    return MappedStateList(states=_apply(storage, artifact, states, name))


def _apply(
    storage: Storage, artifact: Artifact, states: Sequence[State], name: str | None
) -> list[MappedState]:
    name = None if name is None else names.valid_name(name)
    if name is not None and len(states) != 1:
        raise InvalidInput(f"A name is for one State, and that is {len(states):,}. Leave it out.")
    record = read_record(storage, artifact)
    _require_applicable(record, states)
    arrays, source_model = read_arrays(storage, artifact), original_target_model(artifact)
    ids = [state.id for state in states]

    def predict() -> tuple[list[StateDraft], list[list[str]]]:
        drafts, warnings = [], []
        for state, rows in zip(states, storage.tensors(ids), strict=True):
            drafts.append(_make_draft(record, source_model, state, arrays.weights.predict(rows)))
            warnings.append(list(_warnings(storage, record, arrays, state, rows)))
        return drafts, warnings

    with np.errstate(over="ignore", invalid="ignore"):  # The result is checked for both.
        drafts, warnings = storage.read_tensors(predict)
    with storage.write():
        writer.require_present(storage, ids)
        target = record.target
        model = storage.models.get_or_create(target.model, target.width, target.layer)
        edges = [(draft, [parent]) for draft, parent in zip(drafts, ids, strict=True)]
        writer.insert_children(storage, model, edges, "mapped")
        children = storage.states.by_ids([draft.id for draft in drafts])
        if name is not None:
            children = [writer.name_child(storage, children[0], name, "mapped")]
    return [
        MappedState.model_validate(
            dict(child) | {"map": record.id, "parent": parent, "warnings": own_warnings},
            context=storage.loader,
        )
        for child, parent, own_warnings in zip(children, ids, warnings, strict=True)
    ]


def _require_applicable(record: Map, states: Sequence[State]) -> None:
    if not record.accepted:
        raise Conflict(
            f"The map {record} cannot be applied. {record.why_not} Fit one on more pairs, or "
            "between other layers."
        )
    source = record.source
    for state in states:
        if (state.space, state.width) != (source.space, source.width):
            raise Incompatible(
                f"The map {record} takes States of {source.space}, {source.width:,} wide, but "
                f"{state} is in {state.space}, {state.width:,} wide. Give one of its space; "
                "REF@LAYER picks another layer."
            )
    rows, most = sum(state.rows for state in states), limits.MAP_VALUES // record.target.width
    if rows > most:
        raise TooLarge(f"One call maps {most:,} rows, not {rows:,}. Give fewer at a time.")


def _make_draft(record: Map, source_model: str, state: State, predicted: Array) -> StateDraft:
    tensor = predicted.astype(np.float32)
    if not np.isfinite(tensor).all():
        raise InvalidInput(f"Mapped, {state} overflows float32. Use a smaller State.")
    # A whole id in a recipe joins a leakage group, and sharing a map does not make States related.
    recipe = {"operation": "map", "map": record.id[:8], "source": state.id}
    metadata = {"map": record.id, "recipe": json.dumps(recipe, separators=(",", ":"))}
    metadata |= uncertainty.inherited([state.uncertainty])
    # Positions and token ids are not copied, since they are the other tokenizer's.
    payload = Payload(tensor, f"map:{record.id}:{state.id}", source_model, {**metadata})
    policy: Policy = "all" if len(tensor) > 1 else "derived"
    layer, site = record.target.layer, record.target.site
    return StateDraft(payload, layer, policy, time.time(), site, truncated=state.truncated)


def _warnings(
    storage: Storage, record: Map, arrays: MapArrays, state: State, rows: Array
) -> Iterator[str]:
    own_hash = pack_hashes([original_capture(storage, state).hash])
    if (arrays.training_hashes == own_hash).all(axis=1).any():
        yield "The map was trained on this input, so it does better here than its scores say."
    if state.rows > 1:
        yield (
            f"The trace was mapped row by row, but the map was fitted and scored on the policy "
            f"{record.source.policy}."
        )
    elif state.policy != record.source.policy:
        yield (
            f"Its policy is {state.policy}, but the map was fitted and scored on "
            f"{record.source.policy}."
        )
    distances = np.linalg.norm(rows.astype(np.float64) - arrays.weights.source_mean, axis=1)
    if far := int((distances > _EXTRAPOLATION_FACTOR * arrays.training_radius).sum()):
        yield (
            f"The map extrapolates for {counted(far, 'row')}, over {_EXTRAPOLATION_FACTOR} times "
            "as far out as any that it was trained on. An attention sink is, and so is a mean "
            "that includes one."
        )

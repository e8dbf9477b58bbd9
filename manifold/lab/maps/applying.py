"""From a map and a State to a stored State in the map's target space."""

import json
import time
from collections.abc import Iterator, Sequence

import numpy as np

from manifold import limits
from manifold.errors import Conflict, Incompatible, InvalidInput, TooLarge
from manifold.ingest import manual_edits, write
from manifold.lab import readings
from manifold.lab.maps import keeping
from manifold.lab.maps.records import Map, MappedState
from manifold.lineage import ancestry, links
from manifold.schemas import names
from manifold.schemas.literals import Policy
from manifold.schemas.states import Payload, State, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage import Storage
from manifold.storage.catalog.artifacts import Artifact
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.storage import removed_error
from manifold.validation import counted

_FAR = 2
"""Times the distance of the farthest training row from their mean."""


def apply(
    storage: Storage, artifact: Artifact, states: Sequence[State], name: str | None
) -> list[MappedState]:
    """All or none."""
    name = None if name is None else names.valid_name(name)
    if name is not None and len(states) != 1:
        raise InvalidInput(f"A name is for one State, and that is {len(states):,}. Leave it out.")
    used = keeping.described(storage, artifact)
    _require_fit(used, states)
    content, model = keeping.content_of(storage, artifact), keeping.target_as_fitted(artifact)

    def work_out() -> list[tuple[StateDraft, list[str]]]:
        inputs = zip(states, storage.tensors([state.id for state in states]), strict=True)
        return [
            (_draft(used, model, content, s, rows), [*_warnings(storage, used, content, s, rows)])
            for s, rows in inputs
        ]

    with np.errstate(over="ignore", invalid="ignore"):  # The result is checked for both.
        made = storage.read_tensors(work_out)
    drafts = [draft for draft, _ in made]
    with storage.write():
        _store(storage, used, states, drafts)
        if name is not None:
            _give_name(storage, drafts[0].id, name)
        stored = storage.states.by_ids([draft.id for draft in drafts])
    return [
        MappedState.model_validate(
            dict(child) | {"map": used.id, "parent": parent.id, "warnings": warnings},
            context=storage.payload,
        )
        for child, parent, (_, warnings) in zip(stored, states, made, strict=True)
    ]


def _require_fit(used: Map, states: Sequence[State]) -> None:
    if not used.accepted:
        raise Conflict(
            f"The map {used} cannot be applied. {used.why_not} Fit one on more pairs, or between "
            "other layers."
        )
    for state in states:
        if (state.space, state.width) != (used.source.space, used.source.width):
            raise Incompatible(
                f"The map {used} takes States of {used.source.space}, {used.source.width:,} wide, "
                f"but {state} is in {state.space}, {state.width:,} wide. Give one of its space; "
                "REF@LAYER picks another layer."
            )
    if (rows := sum(state.rows for state in states)) > (
        most := limits.MAP_VALUES // used.target.width
    ):
        raise TooLarge(f"One call maps {most:,} rows, not {rows:,}. Give fewer at a time.")


def _draft(
    used: Map, model: str, content: keeping.Content, state: State, rows: Array
) -> StateDraft:
    tensor = content.weights.predict(rows).astype(np.float32)
    if not np.isfinite(tensor).all():
        raise InvalidInput(f"Mapped, {state} overflows float32. Use a smaller State.")
    # Whole ids in a recipe make kin, and States are no kin for sharing a map.
    recipe = {"operation": "map", "map": used.id[:8], "source": state.id}
    metadata = {"map": used.id, "recipe": json.dumps(recipe, separators=(",", ":"))}
    # Positions and token ids stay behind, since they are the other tokenizer's.
    payload = Payload(tensor, f"map:{used.id}:{state.id}", model, metadata)
    policy: Policy = "all" if len(tensor) > 1 else "derived"
    side = used.target
    return StateDraft(
        payload, side.layer, policy, time.time(), side.site, truncated=state.truncated
    )


def _warnings(
    storage: Storage, used: Map, content: keeping.Content, state: State, rows: Array
) -> Iterator[str]:
    hashed = keeping.packed([readings.captured(storage, state).hash])
    if (content.taught == hashed).all(axis=1).any():
        yield "The map was trained on this input, so it does better here than its scores say."
    if state.rows > 1:
        yield (
            f"The trace was mapped row by row, but the map was fitted and scored on the policy "
            f"{used.source.policy}."
        )
    elif state.policy != used.source.policy:
        yield (
            f"Its policy is {state.policy}, but the map was fitted and scored on "
            f"{used.source.policy}."
        )
    distances = np.linalg.norm(rows.astype(np.float64) - content.weights.source_mean, axis=1)
    if far := int((distances > _FAR * content.reach).sum()):
        yield (
            f"The map extrapolates for {counted(far, 'row')}, over {_FAR} times as far out as any "
            "that it was trained on. An attention sink is, and so is a mean that includes one."
        )


def _store(
    storage: Storage, used: Map, parents: Sequence[State], drafts: Sequence[StateDraft]
) -> None:
    ids = [parent.id for parent in parents]
    for missing in set(ids) - storage.states.present(ids):
        raise removed_error(missing[:8])
    model = storage.models.get_or_create(used.target.model, used.target.width, used.target.layer)
    present = storage.states.present([draft.id for draft in drafts])
    new = {d.id: (d, parent) for d, parent in zip(drafts, ids, strict=True) if d.id not in present}
    write.insert_states(storage, [(model, draft) for draft, _ in new.values()])
    cut = set(storage.edges.cuts(new))
    for draft, parent in new.values():
        if (draft.id, parent) not in cut:
            links.record_edge(storage, EdgeRow(draft.id, parent, "mapped"))
    ancestry.refresh(storage, new)


def _give_name(storage: Storage, state_id: str, name: str) -> None:
    (state,) = storage.states.by_ids([state_id])
    if state.name is None:
        manual_edits.rename(storage, state_id, name)
    elif names.name_key(name) != names.name_key(state.name):
        raise Conflict(
            f"That was mapped before, as {state}. Leave the name out, or rename it with "
            "`manifold name`.",
            [state.id],
        )

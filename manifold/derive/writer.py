"""Store a computed State, with edges from the States that it was computed from."""

import json
import time
from collections.abc import Iterable, Sequence

import numpy as np

from manifold.derive import arithmetic
from manifold.derive.arithmetic import RecipeResult
from manifold.errors import Conflict, InvalidInput
from manifold.ingest import manual_edits, write
from manifold.lineage import ancestry, links
from manifold.schemas import hashing, names, uncertainty
from manifold.schemas.literals import EdgeKind
from manifold.schemas.metadata import Metadata
from manifold.schemas.recipes import Derivation, Derived
from manifold.schemas.states import Payload, State, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.catalog.models import ModelRow
from manifold.storage.storage import removed_error


def derive(storage: Storage, derivation: Derivation) -> Derived:
    """Compute a recipe and store the result. The same recipe again gives the same State."""
    name = None if derivation.name is None else names.valid_name(derivation.name)
    with np.errstate(over="ignore", invalid="ignore"):  # The result is checked for both.
        result = storage.read_tensors(
            lambda: arithmetic.compute(storage, derivation.recipe, derivation.where)
        )
        draft = _make_draft(result)
    parents = list(dict.fromkeys(state.id for state in result.inputs))
    with storage.write():
        require_present(storage, parents)
        model = storage.models.get(result.inputs[0].model)
        insert_children(storage, model, [(draft, parents)], "derived")
        storage.experiments.release([draft.id])  # One may have derived the same before.
        state = refs.resolve(storage, draft.id)
        if name is not None:
            state = name_child(storage, state, name, "derived")
    found = {
        "recipe": result.recipe,
        "rows_left_out": result.rows_left_out,
        "separation": result.separation,
        "warnings": result.warnings,
    }
    return Derived.model_validate(dict(state) | found, context=storage.loader)


def require_present(storage: Storage, ids: Sequence[str]) -> None:
    """Raise if one of these States was removed after it was read."""
    if missing := set(ids) - storage.states.present(ids):
        raise removed_error(min(missing)[:8])


def insert_children(
    storage: Storage,
    model: ModelRow,
    children: Iterable[tuple[StateDraft, Sequence[str]]],
    kind: EdgeKind,
) -> None:
    """Insert each (draft, parent ids) that is new, with its edges. The caller must hold a write.

    An edge that the user has cut stays cut.
    """
    by_id = {draft.id: (draft, parents) for draft, parents in children}
    present = storage.states.present(list(by_id))
    if not (new := {child: each for child, each in by_id.items() if child not in present}):
        return
    write.insert_states(storage, [(model, draft) for draft, _ in new.values()])
    cuts = set(storage.edges.cuts(new))
    for child, (_, parents) in new.items():
        for parent in parents:
            if (child, parent) not in cuts:
                links.record_edge(storage, EdgeRow(child, parent, kind))
    ancestry.refresh(storage, new)


def name_child(storage: Storage, state: State, name: str, kind: EdgeKind) -> State:
    """Name a State that has no name yet. Raises Conflict if it has another."""
    if state.name is None:
        return manual_edits.rename(storage, state.id, name)
    if names.name_key(name) != names.name_key(state.name):
        raise Conflict(
            f"That was {kind} before, as {state}. Leave the name out, or rename it with "
            "`manifold name`.",
            [state.id],
        )
    return state


def _make_draft(result: RecipeResult) -> StateDraft:
    first = result.inputs[0]
    source, tensor = first.read_payload(), _cast_for_storage(result)
    metadata: Metadata = {"recipe": result.recipe.model_dump_json()}
    metadata |= uncertainty.inherited(state.uncertainty for state in result.inputs)
    if result.rows_left_out:
        metadata["rows_left_out"] = str(result.rows_left_out)
    if result.separation:
        metadata["separation"] = result.separation.model_dump_json()

    def pick_rows(values: Array | None) -> Array | None:
        return None if values is None or result.rows is None else values[result.rows]

    settings = result.recipe.model_dump(exclude_defaults=True)
    if not settings.get("skip_sinks"):  # With no sink to keep, keeping sinks is the same State.
        settings.pop("skip_sinks", None)
    canonical = json.dumps(settings, sort_keys=True)
    payload = Payload(
        tensor,
        origin=f"{result.recipe.operation}:{hashing.content_hash(canonical.encode())}",
        source_model=source.source_model,
        metadata=metadata,
        positions=pick_rows(source.positions),
        token_ids=pick_rows(source.token_ids),
    )
    policy = result.policy or ("all" if len(tensor) > 1 else "derived")
    return StateDraft(payload, first.layer, policy, time.time(), first.site)


def _cast_for_storage(result: RecipeResult) -> Array:
    """Return the tensor in float32, or float64 if an input was. Copied rows keep their bits."""
    if result.is_copy:
        return result.tensor
    is_wide = any(state.dtype == "float64" for state in result.inputs)
    tensor = result.tensor.astype(np.float64 if is_wide else np.float32)
    if not np.isfinite(tensor).all():
        raise InvalidInput(f"The result overflows {tensor.dtype}. Use smaller weights or inputs.")
    if not tensor.any():
        result.warnings.append("The result is zero, so it is left out of search.")
    return tensor

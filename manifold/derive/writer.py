"""From a recipe to a stored State, with its inputs as parents."""

import json
import time

import numpy as np

from manifold.derive import operations
from manifold.derive.operations import Result
from manifold.errors import Conflict, InvalidInput
from manifold.ingest import manual_edits, write
from manifold.lineage import ancestry, links
from manifold.schemas import hashing, names
from manifold.schemas.recipes import Derivation, Derived
from manifold.schemas.states import Payload, StateDraft
from manifold.schemas.tensors import Array
from manifold.storage import Storage, refs
from manifold.storage.catalog.edges import EdgeRow
from manifold.storage.storage import removed_error


def derive(storage: Storage, asked: Derivation) -> Derived:
    name = None if asked.name is None else names.valid_name(asked.name)
    with np.errstate(over="ignore", invalid="ignore"):  # The result is checked for both.
        result = storage.read_tensors(lambda: operations.work_out(storage, asked.recipe))
        draft = _draft(result)
    parents = list(dict.fromkeys(state.id for state in result.inputs))
    with storage.write():
        for missing in set(parents) - storage.states.present(parents):
            raise removed_error(missing[:8])
        if not storage.states.present([draft.id]):
            write.insert_states(storage, [(storage.models.get(result.inputs[0].model), draft)])
            cut = {parent for _, parent in storage.edges.cuts([draft.id])}
            for parent in (parent for parent in parents if parent not in cut):
                links.record_edge(storage, EdgeRow(draft.id, parent, "derived"))
            ancestry.refresh(storage, [draft.id])
        state = refs.resolve(storage, draft.id)
        if name is not None and state.name is None:
            state = manual_edits.rename(storage, draft.id, name)
        elif name is not None and names.name_key(name) != names.name_key(state.name or ""):
            raise Conflict(
                f"That was derived before, as {state}. Leave the name out, or rename it with "
                "`manifold name`.",
                [state.id],
            )
    found = {key: getattr(result, key) for key in Derived.model_fields.keys() - dict(state).keys()}
    return Derived.model_validate(dict(state) | found, context=storage.payload)


def _draft(result: Result) -> StateDraft:
    first, recipe = result.inputs[0], result.recipe.model_dump_json()
    source, tensor = first.read_payload(), _stored_form(result)
    metadata = {"recipe": recipe}
    if result.rows_left_out:
        metadata["rows_left_out"] = str(result.rows_left_out)
    if result.separation:
        metadata["separation"] = result.separation.model_dump_json()

    def of_rows(values: Array | None) -> Array | None:
        return None if values is None or result.rows is None else values[result.rows]

    canonical = json.dumps(result.recipe.model_dump(exclude_defaults=True), sort_keys=True)
    payload = Payload(
        tensor,
        origin=f"{result.recipe.operation}:{hashing.content_hash(canonical.encode())}",
        source_model=source.source_model,
        metadata=metadata,
        positions=of_rows(source.positions),
        token_ids=of_rows(source.token_ids),
    )
    policy = result.policy or ("all" if len(tensor) > 1 else "derived")
    return StateDraft(payload, first.layer, policy, time.time(), first.site)


def _stored_form(result: Result) -> Array:
    if result.is_a_copy:
        return result.tensor
    is_wide = any(state.dtype == "float64" for state in result.inputs)
    tensor = result.tensor.astype(np.float64 if is_wide else np.float32)
    if not np.isfinite(tensor).all():
        raise InvalidInput(f"The result overflows {tensor.dtype}. Use smaller weights or inputs.")
    if not tensor.any():
        result.warnings.append("The result is zero, so it is left out of search.")
    return tensor

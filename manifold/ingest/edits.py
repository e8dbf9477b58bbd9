"""What a user does by hand: add tensors, name States, remove States and models."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from manifold.ingest import arrivals
from manifold.lineage import changes, links, turn_edges
from manifold.schemas import checks, names, tensors
from manifold.schemas.errors import InvalidInput
from manifold.schemas.states import Draft, Model, Payload, Ref, Refs, State, ref_list
from manifold.schemas.tensors import Array
from manifold.schemas.words import Policy, Site
from manifold.storage import Storage, refs, selections

_APPEND_BYTES = 64 * 2**20


@dataclass
class Provenance:
    """What the caller says of the tensors that it adds."""

    model: str
    layer: int
    policy: Policy | None
    origin: str | None
    site: Site
    session: str | None

    def __post_init__(self) -> None:
        self.model = names.model_string(self.model)
        self.layer = checks.layer_number(self.layer)
        checks.one_of(self.site, Site, "site")
        if self.policy is not None:
            checks.one_of(self.policy, Policy, "policy")
        if self.session is not None:
            checks.label(self.session, "The session")
        if self.origin is None:
            self.origin = f"added:{uuid.uuid4().hex}"
        checks.label(self.origin, "The origin")
        self._time = time.time()

    def draft(self, tensor: Array, place: str = "") -> Draft:
        if len(tensor) > 1 and self.policy not in (None, "all"):
            raise InvalidInput(
                f"The policy {self.policy!r} means one row, and this tensor has {len(tensor)}. "
                "Leave the policy out to store a trace, or use add_many for a State per row."
            )
        return Draft(
            Payload(tensor, origin=f"{self.origin}{place}", source_model=self.model),
            layer=self.layer,
            policy=self.policy or ("all" if len(tensor) > 1 else "unspecified"),
            site=self.site,
            session=self.session,
            created_at=self._time,
        )


def add(
    storage: Storage,
    tensor: object,
    provenance: Provenance,
    name: str | None,
    parents: Ref | Iterable[Ref],
) -> State:
    draft = provenance.draft(tensors.as_matrix(tensor))
    with storage.write():
        _store(storage, [draft])
        if name is not None:
            rename(storage, draft.id, name)
        for parent in ref_list(parents):
            links.link(storage, parent, draft.id)
        return refs.resolve(storage, draft.id)


def add_many(storage: Storage, matrix: object, provenance: Provenance) -> list[str]:
    if tensors.has_no_rows(matrix):
        return []
    rows = tensors.as_matrix(matrix)
    step = max(1, _APPEND_BYTES // (4 * rows.shape[1]))
    starts = range(0, len(rows), step)
    for start in starts:
        tensors.require_finite(rows[start : start + step], first_row=start)
    ids = []
    with storage.write():
        for start in starts:
            numbers = range(start, min(start + step, len(rows)))
            drafts = [provenance.draft(rows[row : row + 1], f"#{row}") for row in numbers]
            _store(storage, drafts)
            ids += [draft.id for draft in drafts]
    return ids


def _store(storage: Storage, drafts: list[Draft]) -> None:
    first = drafts[0].payload
    model = storage.models.admit(first.source_model, first.tensor.shape[1], drafts[0].layer)
    present = storage.states.present(draft.id for draft in drafts)
    arrivals.store(storage, ((model, draft) for draft in drafts if draft.id not in present))


def rename(storage: Storage, ref: Ref, name: str | None) -> State:
    with storage.write():
        state = refs.resolve(storage, ref)
        refs.give_name(storage, state, name)
        storage.aliases.mark_renamed(state.id)
        turn_edges.resolve_branches(storage)
        return refs.resolve(storage, state)


def remove(storage: Storage, ref: Ref) -> State:
    with storage.write():
        state = refs.resolve(storage, ref)
        storage.remove([state])
        changes.left(storage, [state.id])
    return state


def remove_many(storage: Storage, selection: Refs) -> list[State]:
    with storage.write():
        states = selections.select(storage, ref_list(selection))
        for model in {state.model for state in states}:
            storage.remove([state for state in states if state.model == model])
        changes.left(storage, [state.id for state in states])
    return states


def remove_model(storage: Storage, model: str) -> Model:
    with storage.write():
        row = storage.models.get(model)
        removed = storage.models.describe(row)
        changes.left(storage, storage.remove_model(row))
    return removed

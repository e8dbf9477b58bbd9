"""Adding, renaming and removing by hand: tensors, States, statements, models and conversations."""

import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from manifold import limits, validation
from manifold.errors import InvalidInput
from manifold.ingest import annotations, erased, write
from manifold.lineage import edge_sync, links
from manifold.schemas import names, tensors
from manifold.schemas.exchanges import AWAITED
from manifold.schemas.literals import Policy, Site
from manifold.schemas.metadata import Labels
from manifold.schemas.responses import Forgotten
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import Model, Payload, Ref, State, StateDraft, ref_list
from manifold.schemas.tensors import Array
from manifold.schemas.turns import Turn, TurnDraft
from manifold.schemas.where import Where
from manifold.storage import Storage, browse, checkpoints, conversations, refs
from manifold.storage.catalog.turns import TurnRow

_APPEND_BYTES = 64 * 2**20


@dataclass
class AddOptions:
    """What the caller says about the tensors that it adds, validated."""

    model: str
    layer: int
    policy: Policy | None
    origin: str | None
    site: Site
    session: str | None

    def __post_init__(self) -> None:
        self.model = names.model_string(self.model)
        self.layer = validation.layer_number(self.layer)
        validation.one_of(self.site, Site, "site")
        if self.policy is not None:
            validation.one_of(self.policy, Policy, "policy")
        if self.session is not None:
            validation.label(self.session, "The session")
        if self.origin is None:
            self.origin = f"added:{uuid.uuid4().hex}"
        validation.label(self.origin, "The origin")
        self._time = time.time()

    def draft(self, tensor: Array, labels: Labels | None, origin_suffix: str = "") -> StateDraft:
        """Make a draft of one tensor under these options."""
        if len(tensor) > 1 and self.policy not in (None, "all"):
            raise InvalidInput(
                f"The policy {self.policy!r} means one row, and this tensor has {len(tensor)}. "
                "Leave the policy out to store a trace, or use add_many for a State per row."
            )
        text, metadata = (labels.text, labels.metadata) if labels else (None, {})
        return StateDraft(
            Payload(tensor, f"{self.origin}{origin_suffix}", self.model, metadata, text=text),
            layer=self.layer,
            policy=self.policy or ("all" if len(tensor) > 1 else "unspecified"),
            site=self.site,
            session=self.session,
            created_at=self._time,
        )


def add(
    storage: Storage,
    tensor: object,
    options: AddOptions,
    name: str | None,
    parents: Ref | Iterable[Ref],
    labels: Sequence[Labels] | None = None,
) -> State:
    """Store a tensor as one State, with its name and parents, in one commit."""
    draft = options.draft(tensors.as_matrix(tensor), _for_each(1, labels)[0])
    with storage.write():
        _insert_new(storage, [draft])
        if name is not None:
            rename(storage, draft.id, name)
        for parent in ref_list(parents):
            links.link(storage, parent, draft.id)
        return refs.resolve(storage, draft.id)


def add_many(
    storage: Storage, matrix: object, options: AddOptions, labels: Sequence[Labels] | None = None
) -> list[str]:
    """Store each row of a matrix as a State, in one commit. Returns the ids in order."""
    if tensors.has_no_rows(matrix):
        _for_each(0, labels)
        return []
    rows = tensors.as_matrix(matrix)
    own = _for_each(len(rows), labels)
    step = max(1, _APPEND_BYTES // (4 * rows.shape[1]))
    starts = range(0, len(rows), step)
    for start in starts:
        tensors.require_finite(rows[start : start + step], first_row=start)
    ids = []
    with storage.write():
        for start in starts:
            numbers = range(start, min(start + step, len(rows)))
            drafts = [options.draft(rows[row : row + 1], own[row], f"#{row}") for row in numbers]
            _insert_new(storage, drafts)
            ids += [draft.id for draft in drafts]
    return ids


def _for_each(count: int, labels: Sequence[Labels] | None) -> Sequence[Labels | None]:
    if labels is not None and len(labels) != count:
        raise InvalidInput(
            f"That is text or metadata for {len(labels):,} and tensors for "
            f"{validation.counted(count, 'State')}. Give one of each, with None for a gap."
        )
    return labels or [None] * count


def _insert_new(storage: Storage, drafts: list[StateDraft]) -> None:
    first = drafts[0].payload
    model = storage.models.get_or_create(first.source_model, first.tensor.shape[1], drafts[0].layer)
    present = storage.states.present(draft.id for draft in drafts)
    write.insert_states(storage, ((model, draft) for draft in drafts if draft.id not in present))
    annotations.fill_in(storage, [draft for draft in drafts if draft.id in present])


def remember(storage: Storage, text: str, scope: str | None) -> Turn:
    """Store a user's statement as a conversation of its own, so that it can be erased alone."""
    if not validation.text(text, "A statement", limits.TEXT_LENGTH).strip():
        raise InvalidInput("The statement is empty. Give the words to remember.")
    if scope is not None:
        validation.label(scope, "A scope")
    name = f"note-{uuid.uuid4().hex[:16]}"
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    with storage.write():
        key = storage.turns.put(name, 0, TurnDraft(0, name, "user", text, time=now))
        storage.conversations.add(name, key, scope)
        return storage.turns.by_keys([key])[0].record()


def rename(storage: Storage, ref: Ref, name: str | None) -> State:
    """Set a State's name, or clear it with None. A later ingest does not undo this."""
    with storage.write():
        state = refs.resolve(storage, ref)
        refs.set_name(storage, state, name)
        storage.aliases.mark_renamed(state.id)
        edge_sync.resolve_branches(storage)
        return refs.resolve(storage, state)


def remove(storage: Storage, ref: Ref) -> State:
    """Remove a State, and return it as it was."""
    with storage.write():
        state = refs.resolve(storage, ref)
        storage.remove([state])
        edge_sync.on_states_removed(storage, [state.id])
    return state


def remove_many(
    storage: Storage, selection: Sequence[str] | None, where: Where, viewer: Viewer | None
) -> list[State]:
    """Remove the selected States in one commit, and return them as they were."""
    with storage.write():
        states = conversations.select_to_remove(storage, selection, where, viewer)
        remove_states(storage, states)
    return states


def remove_states(storage: Storage, states: Sequence[State]) -> None:
    """Remove States of any models, inside a write."""
    for model in {state.model for state in states}:
        storage.remove([state for state in states if state.model == model])
    edge_sync.on_states_removed(storage, [state.id for state in states])


def remove_model(storage: Storage, model: str) -> Model:
    """Remove a model with all its States, and return it as it was."""
    with storage.write():
        row = storage.models.get(model)
        removed = storage.models.describe(row)
        edge_sync.on_states_removed(storage, storage.remove_model(row))
    return removed


def forget_conversation(storage: Storage, label: str, viewer: Viewer | None) -> Forgotten:
    """Drop a conversation's turns and the edges that they record.

    The branches that its export gave it go too. Their outlines stay, by which a later erasure still
    finds what continued from them, and their States stay in their scope.
    """
    with storage.write():
        conversation, scope = conversations.find_to_remove(storage, label, viewer)
        if storage.conversations.scope_of(conversation) != scope:  # Another has its name now.
            raise browse.conversation_not_found(label)
        browse.conversation_rows(storage, conversation)
        family = storage.conversations.with_exported_branches(conversation)
        stored = (storage.turns.of_conversation(name) for name in reversed(family))
        saved = len(storage.checkpoints.all())
        count = sum(_forget(storage, turns) for turns in stored if turns)
        saved -= len(storage.checkpoints.all())
    return Forgotten(count=count, conversation=conversation, scope=scope, checkpoints=saved)


def _forget(storage: Storage, turns: list[TurnRow]) -> int:
    conversation = turns[0].conversation
    keys = [turn.key for turn in turns]
    scope = storage.conversations.scopes_of(keys[:1]).get(keys[0])
    storage.erasures.put_forgotten(conversation, scope, erased.outlines(storage, turns))
    requests = [request for key in keys for request in storage.turns.requests(key)]
    sent = [request.removesuffix(AWAITED) for request in requests]
    storage.conversations.mark([*sent, *storage.turns.bound_states(keys)], [scope])
    storage.conversations.delete(conversation)
    checkpoints.remove_readers(storage, keys)
    storage.turns.delete(keys)
    storage.text_index.delete(keys)
    edge_sync.relink_requests(storage, requests)
    return len(keys)

"""Decide whose a State is, and so which callers may use it.

A State is its conversation's, and one that was derived or mapped is its sources'. A State that is
nobody's is open to callers without a scope, and to every caller once it has a name.
"""

from collections.abc import Iterable
from typing import TypeVar

from manifold.schemas import names
from manifold.schemas.exchanges import AWAITED
from manifold.schemas.scopes import Viewer
from manifold.schemas.states import State
from manifold.storage.catalog.states import Tombstone
from manifold.storage.storage import Storage

S = TypeVar("S", bound=State | Tombstone)


def owners(storage: Storage, state: State | Tombstone) -> set[str | None]:
    """Return the scopes whose words a State was made from. None stands for unscoped words."""
    if found := _own_scopes(storage, state):
        return found
    seen, queue = {state.id}, [] if state.request_id else [state.id]
    while queue:
        ids = list({parent for child in queue for parent in storage.edges.sources(child)} - seen)
        seen.update(ids)
        sources: list[State | Tombstone] = [*storage.states.by_ids(ids)]
        sources += storage.states.tombstones(ids)
        found.update(*(_own_scopes(storage, source) for source in sources))
        queue = [source.id for source in sources if not source.request_id]
    # What the operator derives from unscoped States, such as a steering vector, has no text.
    return set() if found == {None} else found


def visible(storage: Storage, states: Iterable[S], viewer: Viewer | None) -> list[S]:
    """Keep the States that a caller may name, mount and go on from."""
    if viewer is None:
        return list(states)
    return [
        state
        for state in states
        if (found := owners(storage, state)) == {viewer.scope}
        or (not found and (viewer.scope is None or state.name))
    ]


def name_holders(storage: Storage, name: str, scope: str | None) -> list[State]:
    """Return the State that has a name in one scope, or among the unscoped States, if any does."""
    found = storage.states.by_name(name, Viewer(scope))
    return [state for state in found if name_scope(storage, state) == scope]


def name_scope(storage: Storage, state: State | Tombstone) -> str | None:
    """Return the scope within which a State's name is unique."""
    found = owners(storage, state)
    return found.pop() if len(found) == 1 else None


def _own_scopes(storage: Storage, state: State | Tombstone) -> set[str | None]:
    """Go by a State's turns, else by any that wait for its request, and else by its marks."""
    forms = names.request_id_forms(state.request_id) if state.request_id else set()
    replies = storage.turns.replies_of(state.id)
    if forms and not replies:
        spellings = [*forms, *(form + AWAITED for form in forms)]
        replies = [turn for turn, _ in storage.turns.replies_for_requests(spellings)]
    if replies:
        return set(storage.conversations.scopes_of(replies).values())
    return storage.conversations.marks([state.id]) or storage.conversations.marks(forms)

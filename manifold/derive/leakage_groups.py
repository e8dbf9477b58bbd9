"""Group the States that are not independent of each other, and so must be held out together."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from manifold.schemas.states import State
from manifold.storage import Storage

if TYPE_CHECKING:
    from networkx.utils import UnionFind

_STATE_ID = re.compile(r"\b[0-9a-f]{32}\b")


class LeakageGroups:
    """Links States that share a sample, a request, their values, or an input of their recipes.

    Recipes are followed to any depth. Conversations are kept apart from the other links, since a
    caller with too few of them has to split them.
    """

    def __init__(self, storage: Storage, states: Sequence[State]) -> None:
        self._ids = [state.id for state in states]
        self._links: list[tuple[str, str]] = []
        self._conversation_links: list[tuple[str, str]] = []
        seen, origins = set(self._ids), set()
        while states:
            details, inputs = storage.states.details(state.id for state in states), set()
            for state in states:
                origin, metadata, _ = details[state.id]
                # The recipe and not the edges, since cutting an edge makes nothing independent.
                older = _STATE_ID.findall(f"{metadata.get('recipe')} {metadata.get('exported_id')}")
                shared = [*older, f"origin {origin}", f"values {state.hash}"]
                if state.request_id:
                    shared.append(f"request {state.request_id}")
                self._links += [(state.id, each) for each in shared]
                if state.conversation:
                    self._conversation_links.append(
                        (state.id, f"conversation {state.conversation}")
                    )
                inputs.update(older)
                origins.add(f"origin {origin}")
            states = storage.states.by_ids(sorted(inputs - seen))
            seen |= inputs
        for origin in origins:
            self._links += [
                (origin, each) for each in _enclosing_samples(origin) if each in origins
            ]

    @property
    def has_conversations(self) -> bool:
        return bool(self._conversation_links)

    def groups(self, *, by_conversation: bool) -> dict[str, str]:
        """Map each State's id to the lowest id in its group."""
        joined = union_find()
        for link in self._links + (self._conversation_links if by_conversation else []):
            joined.union(*link)
        lowest: dict[object, str] = {}
        return {each: lowest.setdefault(joined[each], each) for each in sorted(self._ids)}


def union_find() -> "UnionFind[Any]":
    """Return an empty union-find. networkx is imported here, so that a server starts without it."""
    from networkx.utils import UnionFind

    return UnionFind()


def _enclosing_samples(origin: str) -> Iterator[str]:
    """Yield the origins that contain this one: a file's sample [3, 5] is a part of its [3]."""
    if origin.startswith("origin content:"):
        yield from (f"{origin[: comma.start()]}]" for comma in re.finditer(", ", origin))

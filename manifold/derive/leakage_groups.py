"""Which States are not independent of each other, and so must be held out together."""

import re
from collections.abc import Iterator, Sequence

import networkx as nx

from manifold.schemas.states import State
from manifold.storage import Storage

_ID = re.compile(r"\b[0-9a-f]{32}\b")


class LeakageGroups:
    """States are kin if they share a sample, a request, their values or an input of a recipe."""

    def __init__(self, storage: Storage, states: Sequence[State]) -> None:
        self._ids = [state.id for state in states]
        self._ties: list[tuple[str, str]] = []
        self._conversations: list[tuple[str, str]] = []
        seen, origins = set(self._ids), set()
        while states:
            details, inputs = storage.states.details(state.id for state in states), set()
            for state in states:
                origin, metadata, _ = details[state.id]
                # The recipe and not the edges, since cutting an edge makes nothing independent.
                older = _ID.findall(f"{metadata.get('recipe')} {metadata.get('exported_id')}")
                shared = [*older, f"origin {origin}", f"values {state.hash}"]
                shared += [f"request {state.request_id}"] if state.request_id else []
                self._ties += [(state.id, each) for each in shared]
                if state.conversation:
                    self._conversations.append((state.id, f"conversation {state.conversation}"))
                inputs.update(older)
                origins.add(f"origin {origin}")
            states = storage.states.by_ids(sorted(inputs - seen))
            seen |= inputs
        self._ties += [(o, whole) for o in origins for whole in _wholes(o) if whole in origins]

    @property
    def has_conversations(self) -> bool:
        return bool(self._conversations)

    def groups(self, *, by_conversation: bool) -> dict[str, str]:
        """For each State, the lowest id in its group."""
        joined: nx.utils.UnionFind[str] = nx.utils.UnionFind()
        for tie in self._ties + (self._conversations if by_conversation else []):
            joined.union(*tie)
        lowest: dict[str, str] = {}
        return {each: lowest.setdefault(joined[each], each) for each in sorted(self._ids)}


def _wholes(origin: str) -> Iterator[str]:
    """A file's sample [3, 5] is a part of what another reading of it calls [3]."""
    if origin.startswith("origin content:"):
        yield from (f"{origin[: comma.start()]}]" for comma in re.finditer(", ", origin))

"""The source's first step: list what a selection and its lineage consist of."""

from collections.abc import Iterable, Sequence
from typing import get_args

from manifold.errors import NotFound
from manifold.merge.records import MergePlan, PlannedConversation
from manifold.schemas import names
from manifold.schemas.literals import MEMORY_TIER, EdgeKind
from manifold.schemas.merge import Ancestor
from manifold.schemas.where import Where
from manifold.storage import Storage, refs, snapshot_export
from manifold.storage.catalog.portable import Portable
from manifold.storage.catalog.states import Pattern

_OWN_LINE: tuple[EdgeKind, ...] = ("turn", "declared")
_TURN_BYTES = 2048
"""What a turn takes in a bundle, besides its text."""


def plan(
    storage: Storage, selection: Sequence[str] | None, where: Where, *, ancestor_text: bool
) -> MergePlan:
    """Plan the merge of a selection, or of all that the store has but for its experiments."""
    rows, lineage = Portable(storage.db), _Lineage(storage)
    is_whole = selection is None and not where
    with storage.read():
        if is_whole:
            lineage.add(rows.own_states(), rows.conversation_ends("*").values())
        elif selection is None or where:
            lineage.add(refs.select_ids(storage, selection, where), [])
        else:
            lineage.add(*_select(storage, selection))
        outside = _outside(rows, lineage.states)
        if ancestor_text:
            lineage.add(outside, rows.recalled(lineage.turns), with_recalled=True)
        ancestors = [
            Ancestor(
                id=id,
                name=name,
                via=outside[id],
                has_text=ancestor_text,
                comes=ancestor_text or tier != MEMORY_TIER,
            )
            for id, name, tier, _ in rows.summaries(outside)
        ]
        states = lineage.states.union(each.id for each in ancestors if each.comes)
        left_behind = rows.unmerged()
        if spooled := snapshot_export.count_spooled(storage):
            left_behind["unrecorded exchange"] = spooled
        return MergePlan(
            cuts=storage.edges.cuts(states),
            conversations=lineage.conversations(),
            receipts=rows.receipt_ids(_requests(rows, states, lineage.turns), all_own=is_whole),
            states=rows.state_sizes(states),
            ancestors=ancestors,
            left_behind=left_behind,
        )


def _select(storage: Storage, terms: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return the selected States, and the last turn of each conversation that is named whole."""
    states, turns = list[str](), list[int]()
    for term in terms:
        pattern, ends = refs.pattern_of(storage, term), {}
        if pattern and pattern == Pattern("conversation", pattern.text):
            ends = Portable(storage.db).conversation_ends(pattern.text)
        turns += ends.values()
        try:
            states += refs.select_ids(storage, [term])
        except NotFound:
            if not ends:
                raise
    return states, turns


def _outside(rows: Portable, own: set[str]) -> dict[str, EdgeKind]:
    """Find some States' further ancestors, each with the kind of edge that leaves their line."""
    found: dict[str, EdgeKind] = {}
    nearest = rows.parents(own)
    for kind in get_args(EdgeKind):
        new = {parent for parent, by in nearest if by == kind}
        while new := {parent for parent in new if parent not in own and parent not in found}:
            found |= dict.fromkeys(new, kind)
            new = {parent for parent, _ in rows.parents(new)}
    return found


def _requests(rows: Portable, states: Iterable[str], turns: Iterable[int]) -> set[str]:
    own = [request for *_, request in rows.summaries(states) if request]
    own += [request for passes in rows.requests(turns).values() for request in passes]
    return {form for request in own for form in names.request_id_forms(request)}


class _Lineage:
    """States and turns that come with their text, with all that came before them in their line."""

    def __init__(self, storage: Storage) -> None:
        self._rows = Portable(storage.db)
        self.states: set[str] = set()
        self.turns: set[int] = set()
        self._planned: dict[str, PlannedConversation] = {}
        self._origins: dict[str, int | None] = {}
        self._first_turns: dict[str, int] = {}

    def add(self, ids: Iterable[str], keys: Iterable[int], *, with_recalled: bool = False) -> None:
        rows, states, turns = self._rows, set(ids) - self.states, list(keys)
        while states or turns:
            self.states |= states
            new, turns = self._add_turns([*turns, *rows.replies(states)])
            turns += rows.recalled(new) if with_recalled else []
            parents = {parent for parent, kind in rows.parents(states) if kind in _OWN_LINE}
            states = parents.union(rows.memory_traces(new)) - self.states

    def conversations(self) -> list[PlannedConversation]:
        """List the conversations, oldest first, but each after the one that it branches from."""
        ordered: dict[str, PlannedConversation] = {}
        for first in sorted(self._planned, key=self._first_turns.__getitem__):
            line, name = {}, first
            while name in self._planned and name not in ordered and name not in line:
                line[name] = self._planned[name]
                origin = self._origins[name]
                name = next((each[0] for each in self._rows.places([origin] if origin else [])), "")
            ordered.update(reversed(line.items()))
        return list(ordered.values())

    def _add_turns(self, keys: list[int]) -> tuple[list[int], list[int]]:
        """Add conversations up to these turns. Returns the new turns, and the new origins."""
        new: list[int] = []
        origins = []
        places = self._rows.places(key for key in keys if key not in self.turns)
        for name, count, origin in sorted(places, key=lambda place: -place[1]):
            _, had, size = self._planned.get(name, (name, 0, 0))
            if count > had:
                sizes = self._rows.turn_sizes(name, had, count)
                size += sum(sizes.values()) + _TURN_BYTES * len(sizes)
                self._planned[name] = PlannedConversation(name, count, size)
                self._origins[name] = origin
                self._first_turns.setdefault(name, min(sizes))
                new += sizes
                origins += [origin] if origin else []
        self.turns.update(new)
        return new, origins

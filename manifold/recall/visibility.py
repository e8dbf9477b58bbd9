"""Decide which turns a query sees, and which of those it may return."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from manifold.propositions import terms
from manifold.recall.layout import LayoutCache, TurnLayout
from manifold.schemas import folding
from manifold.schemas.scopes import Viewer
from manifold.schemas.tensors import Array
from manifold.storage import Storage, browse


@dataclass(frozen=True, eq=False)
class View:
    """The turns that one query sees. No other turn has any effect on its result.

    Attributes:
        layout: All the turns of the catalog read.
        visible: The mask of those that it sees.
        allowed: The mask of those that also pass its filters.
        abandoned: The keys of those that its branch has left behind.
    """

    layout: TurnLayout
    visible: Array
    allowed: Array
    abandoned: frozenset[int] = frozenset()

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.visible))

    def turns_with(self, any_of: Collection[str]) -> Array:
        """Return the visible turns that hold any of these terms."""
        turns = self.layout.turns_with(any_of)
        return turns if self.count == len(self.visible) - 1 else turns[self.visible[turns]]

    def holds(self, term: str, kinds: Collection[str] | None = None) -> bool:
        """Return whether any allowed turn holds a term, in a proposition of `kinds` if given."""
        forms = (
            [terms.of_kind(term, kind) for kind in kinds] if kinds else [term, terms.asked(term)]
        )
        return any(self.allowed[self.layout.turns_with([form])].any() for form in forms)

    def names_speaker(self, term: str) -> bool:
        """Return whether a term is part of the name of a visible turn's speaker."""
        is_known = term in self.layout.speakers_by_term
        return is_known and bool((self.layout.spoken_by(term) & self.visible).any())

    def rarity(self, frequency: int) -> float:
        """Return the inverse document frequency of a term that so many visible turns hold."""
        return float(np.log1p((max(self.count - frequency, 0) + 0.5) / (frequency + 0.5)))


class Views:
    """Makes the views of a store's queries."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._layouts = LayoutCache(storage)

    def of(
        self,
        viewer: Viewer | None,
        *,
        abandoned: Collection[int] = (),
        lineage: Collection[str] | None = None,
        conversation: str | None = None,
        speaker: str | None = None,
        states: Array | None = None,
        experiments: bool = False,
    ) -> View:
        """Return what a query sees. Call it inside a catalog read.

        Args:
            viewer: The scope whose turns it sees, or None for every scope.
            abandoned: The keys of turns that it does not see.
            lineage: If given, it sees only the turns of the States with these ids.
            conversation: Allow only this conversation's turns.
            speaker: Allow only this speaker's turns.
            states: If given, allow only the turns of the States with these seqs.
            experiments: Also see the turns that experiments made. A `lineage` or a `conversation`
                is seen whole in any case.

        Raises:
            NotFound: The scope has no such `conversation`.
        """
        layout = self._layouts.current()
        in_scope = layout.seen_by(viewer)
        visible = in_scope.copy()
        visible[[key for key in abandoned if key < len(layout)]] = False
        if lineage is not None:
            in_lineage = np.zeros(len(layout), bool)
            in_lineage[self._storage.turns.bound_to(lineage)] = True
            visible &= in_lineage
        hidden = layout.in_experiment & (lineage is None and not experiments)
        allowed = visible
        if conversation is not None:
            name = viewer and self._storage.conversations.known_as(conversation, viewer)
            its_turns = layout.conversation == layout.conversation_codes.get(
                name or conversation, -1
            )
            if not (its_turns & in_scope).any():
                raise browse.conversation_not_found(conversation)
            allowed, hidden = allowed & its_turns, hidden & ~its_turns
        if speaker is not None:
            allowed = allowed & _spoken_by(layout, speaker, in_scope)
        if states is not None:
            of_states = np.zeros(len(layout), bool)
            of_states[self._storage.turns.bound_to_seqs(states.tolist())] = True
            allowed = allowed & of_states
        return View(layout, visible & ~hidden, allowed & ~hidden, frozenset(abandoned))


def _spoken_by(layout: TurnLayout, speaker: str, in_scope: Array) -> Array:
    """Return the mask of a speaker's turns. Accents count only if they tell two speakers apart."""
    counts = np.bincount(layout.speaker[in_scope], minlength=1)
    codes = layout.speaker_codes.copy()  # Another thread may add to it.
    present = [name for name, code in codes.items() if code < len(counts) and counts[code]]
    return np.isin(layout.speaker, [codes[name] for name in folding.closest(speaker, present)])

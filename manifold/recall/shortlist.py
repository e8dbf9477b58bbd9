"""Choose which of a need's candidate turns are worth reading."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from manifold.recall.candidates import Candidates
from manifold.recall.layout import Role
from manifold.recall.rules.needs import Need
from manifold.recall.semantic import Meaning
from manifold.recall.visibility import View
from manifold.schemas.tensors import Array

_DEPTH = 8
"""How many of people's turns are read for each need, at the least."""
_GREATEST_DEPTH = 100
"""While a question has no good answer, turns that have every word are read up to this many."""
_TURNS_PER_BATCH = 500


@dataclass(frozen=True)
class Options:
    """How `rank` narrows and widens its search.

    Attributes:
        count: How many turns the caller wants at least, if so many answer.
        kinds: Return only sentences of these kinds.
        keep: Given turns' keys, returns those that the caller can use.
        backstage: Also return instructions and reasoning.
        meaning: Also match words by their meaning, and let a model look for updates.
    """

    count: int = 0
    kinds: Collection[str] | None = None
    keep: Callable[[list[int]], Collection[int]] | None = None
    backstage: bool = False
    meaning: Meaning | None = None


class Shortlist:
    """The turns to read for one need."""

    def __init__(self, view: View, need: Need, candidates: Candidates, options: Options) -> None:
        self._view, self._need, self._candidates, self._options = view, need, candidates, options

    def peoples_turns(self, *, may_deepen: bool) -> Iterator[list[int]]:
        """Yield the keys of the turns to read: the best few, and then more that have every word."""
        by_people = self._view.layout.role[self._candidates.turns] == Role.PERSON
        turns = self._candidates.turns[by_people]
        # A turn that the caller cannot use may still supersede one that it can.
        first = {*turns[:_DEPTH].tolist(), *self._usable(turns, 2 * self._options.count or _DEPTH)}
        first.update(self._nearest(by_people=True))
        yield sorted(first)
        if may_deepen:
            complete = self._usable(turns[self._candidates.is_complete[by_people]], _GREATEST_DEPTH)
            rest = [key for key in complete if key not in first]
            for start in range(0, len(rest), 2 * _DEPTH):
                yield rest[start : start + 2 * _DEPTH]

    def replies(self) -> list[int]:
        """Return the keys of the best few turns of models and tools."""
        roles = self._view.layout.role[self._candidates.turns]
        wanted = (roles != Role.PERSON) & (self._options.backstage | (roles != Role.BACKSTAGE))
        depth = max(self._options.count, _DEPTH if self._need.is_for_assistant else _DEPTH // 2)
        best = self._usable(self._candidates.turns[wanted], depth)
        return sorted({*best, *self._nearest(by_people=False)})

    def _nearest(self, *, by_people: bool) -> list[int]:
        """Return the few turns that are nearest by meaning, if that is asked for."""
        if not (meaning := self._options.meaning):
            return []
        roles = [Role.PERSON] if by_people else [Role.MODEL, Role.TOOL]
        turns = np.flatnonzero(meaning.matches & np.isin(self._view.layout.role, roles))
        return self._usable(turns[np.argsort(-meaning.cosines[turns], kind="stable")], _DEPTH)

    def _usable(self, turns: Array, count: int) -> list[int]:
        """Return the first `count` of these turns that pass the caller's filters."""
        turns, kept = turns[self._view.allowed[turns]], []
        for start in range(0, len(turns), _TURNS_PER_BATCH):
            batch = turns[start : start + _TURNS_PER_BATCH].tolist()
            usable = set(self._options.keep(batch) if self._options.keep else batch)
            kept += [key for key in batch if key in usable]
            if len(kept) >= count:
                break
        return kept[:count]

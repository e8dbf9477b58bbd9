"""Find the turns that may answer a need."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from manifold.propositions import terms
from manifold.recall.layout import Role
from manifold.recall.rules.needs import Need
from manifold.recall.visibility import View
from manifold.schemas.tensors import Array
from manifold.storage.catalog.turns import TurnRow

_OPTIONAL_WEIGHT = 0.25
# What a word counts for in a turn that does not state it.
_ASKED_HERE = 0.5
_ASKED_BEFORE = 0.7
_STATED_BEFORE = 0.3
_NAMED_SPEAKER = 2


class Passage(NamedTuple):
    """A stretch of a turn's text, from `span[0]` up to `span[1]` in characters."""

    turn: TurnRow
    span: tuple[int, int]

    @property
    def text(self) -> str:
        return self.turn.text[slice(*self.span)]


@dataclass(frozen=True, eq=False)
class Candidates:
    """The turns that hold enough of a need's words.

    Attributes:
        turns: Their keys, best first. Among equals, the later one is first.
        is_complete: For each, whether it states every required word.
        weights: What each word of the need counts for, by its rarity.
        holds_any: The mask of all the turns that hold any required word.
    """

    turns: Array
    is_complete: Array
    weights: dict[str, float]
    holds_any: Array


def for_need(view: View, need: Need) -> Candidates:
    """Rank the visible turns by the need's words that they hold, or that they reply to."""
    size = len(view.layout)
    scores, credit = np.zeros((2, size), np.float32)
    reached, stated_count = np.zeros((2, size), np.int8)
    holds_any, weights = np.zeros(size, bool), {}
    for word, alike in need.words.items():
        stated, asked = view.turns_with(alike), view.turns_with([*map(terms.asked, alike)])
        frequency = len(stated) + len(asked)
        # A word that nobody has said would only lower every score alike.
        weights[word] = view.rarity(frequency if frequency else view.count)
        if word in need.required:
            replies = next_spoken(view, stated)
            credits = [
                (np.concatenate([replies, next_spoken(view, replies)]), _STATED_BEFORE),
                (asked, _ASKED_HERE),
                (next_spoken(view, asked), _ASKED_BEFORE),
                (stated, 1),
            ]
            stated_count[stated] += 1
            holds_any[stated] = holds_any[asked] = True
        else:
            weights[word] *= _OPTIONAL_WEIGHT
            credits = [(stated, 1)]
        for turns, share in credits:  # The greatest comes last, and stays.
            credit[turns] = share
        touched = np.concatenate([turns for turns, _ in credits])
        scores[touched] += weights[word] * credit[touched]  # once for each turn
        # "My car is a Kia" answers "What car do I drive?".
        reached[touched] += word in need.required or word in need.category
    # One word of a question may be all that an update has.
    enough = (
        1 if need.is_lookup or need.speakers else len(need.topic) or len(need.required) // 2 + 1
    )
    if need.is_foreign:
        enough = (len(need.required) + 1) // 2
    turns = np.flatnonzero((reached >= enough) & view.visible)[::-1]
    scores = scores[turns]
    for name in need.speakers:
        scores[view.layout.spoken_by(name)[turns]] *= _NAMED_SPEAKER
    turns = turns[np.argsort(-scores, kind="stable")]
    return Candidates(turns, stated_count[turns] == len(need.required), weights, holds_any)


def next_spoken(view: View, turns: Array) -> Array:
    """Return the turn after each of these, passing over a model's reasoning."""
    following = view.layout.after(turns)
    is_unspoken = view.layout.role[following] == Role.BACKSTAGE
    following[is_unspoken] = view.layout.after(following[is_unspoken])
    return following

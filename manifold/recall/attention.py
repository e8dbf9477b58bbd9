"""Concept attention: weights over the sentences of a State's lineage that answer a question.

Only words and recorded edges enter a weight. No tensor is read, and nothing outside the lineage is,
so neither a near vector nor what a sibling said can move one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from manifold.recall.caller import Lineage
from manifold.recall.findings import Memory
from manifold.schemas.recall import AttentionWeight
from manifold.schemas.states import State
from manifold.storage import Storage

# These are judgements, and were fitted to nothing. What settles or corrects outweighs what merely
# reports, and a question holds no answer.
_KIND_FACTORS = {"decision": 1.25, "realization": 1.25, "unresolved_question": 0.3}
_DISTANCE_POWER = 0.25
"""A power of the distance and not a rate, so that a hundred turns do not bury an exact match."""


class Attended(NamedTuple):
    """A sentence of the lineage, with the nearest State of its turn and its weight."""

    memory: Memory
    state: State
    weight: AttentionWeight


def attend(storage: Storage, memories: Sequence[Memory], lineage: Lineage) -> list[Attended]:
    """Weigh memories to sum to 1, and return them heaviest first. Call it inside a catalog read.

    `lineage` has only the States that may be offered.
    """
    bound = storage.turns.states_of({memory.turn.key for memory in memories})
    found = []
    for memory in memories:
        holders = [each for _, each in bound[memory.turn.key] if each in lineage]
        if not (holders and memory.proposition):
            continue
        (state,) = storage.states.by_ids([min(holders, key=lineage.__getitem__)])
        distance = lineage[state.id]
        kind = _KIND_FACTORS.get(memory.proposition.kind, 1)
        nearness = (1 + distance) ** -_DISTANCE_POWER
        weight = AttentionWeight(
            weight=memory.score * kind * nearness,
            relevance=memory.relevance,
            standing=memory.standing,
            kind=kind,
            nearness=nearness,
            distance=distance,
            turn=memory.turn.record().id,
        )
        found.append(Attended(memory, state, weight))
    total = sum(each.weight.weight for each in found)
    return [
        Attended(memory, state, weight.model_copy(update={"weight": weight.weight / total}))
        for memory, state, weight in sorted(found, key=lambda each: -each.weight.weight)
    ]

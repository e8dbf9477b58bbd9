"""Pick the few passages that are worth putting before a model, out of a ranking of memories."""

from collections import Counter
from collections.abc import Collection, Sequence

from manifold.recall.candidates import Passage
from manifold.recall.findings import Memory

BUDGET = 800
_PER_NEED = 3
_SHARE_OF_BEST = 0.75


def pick(
    memories: Sequence[Memory], *, budget: int = BUDGET, held: Collection[str] = ()
) -> list[Passage]:
    """Return the passages that answer, in the order in which they were stored.

    They are the best answer to each thing that was asked, and the few that are nearly as good. Each
    comes with the question or the sentence that it cannot be read without. None is superseded, a
    model's guess or echo, or a question by itself.

    Args:
        memories: What `Memories.find` returned.
        budget: The most characters that the passages may have in all.
        held: The texts of the messages that the request already has, whose turns are left out.
    """
    best: dict[int, float] = {}
    taken: Counter[int] = Counter()
    passages: list[Passage] = []
    said: set[str] = set()
    for memory in memories:
        if not memory.is_usable or taken[memory.need] >= _PER_NEED:
            continue
        # An answer that is left out still sets the bar, so that no weaker one takes its place.
        if memory.score < _SHARE_OF_BEST * best.setdefault(memory.need, memory.score):
            continue
        if memory.turn.text in held or memory.passage.text in said:
            continue
        context = [each for each in memory.context if each.turn.text not in held]
        grown = _merged([*passages, *context, memory.passage])
        if sum(len(each.text) for each in grown) <= budget:
            passages = grown
            taken[memory.need] += 1
            said.add(memory.passage.text)
    return passages


def _merged(passages: list[Passage]) -> list[Passage]:
    """Sort passages, and join those of one turn that overlap or have only space between them."""
    merged: list[Passage] = []
    for turn, (start, end) in sorted(passages, key=lambda each: (each.turn.key, each.span)):
        last = merged[-1] if merged and merged[-1].turn.key == turn.key else None
        if last and not turn.text[last.span[1] : start].strip():
            merged[-1] = Passage(turn, (last.span[0], max(last.span[1], end)))
        else:
            merged.append(Passage(turn, (start, end)))
    return merged

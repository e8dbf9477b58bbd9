"""Which rows of a trace stand on a sentence, and which sentences fit in a number of rows."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from manifold.codecs import tokenizers
from manifold.schemas.recall import Evidence
from manifold.schemas.states import State

SINK = 0
"""The row that later tokens rest their attention on. A prefix needs one, and more do harm."""


def rows_of(state: State, evidence: Evidence, sentence: str) -> range | None:
    """Empty if the trace does not run over the sentence; None if that cannot be told."""
    name = evidence.turn.tokenizer if evidence.turn else None
    if name is None or state.token_ids is None or state.token_ids.min() < 0:
        return None
    token_ids: list[int] = state.token_ids.tolist()
    if (text := tokenizers.decode(name, token_ids)) is None:
        return None
    # A chat's trace begins with the earlier turns, so the last occurrence is this turn's.
    if (start := text.rfind(sentence)) < 0:
        return range(0)

    def rows_until(end: int) -> int:
        """The fewest that spell this much. A character may take several tokens."""
        return bisect_left(
            range(len(token_ids)),
            True,
            key=lambda rows: str(tokenizers.decode(name, token_ids[:rows])).startswith(text[:end]),
        )

    first = rows_until(start)
    # The token that ends the text before the sentence may begin the sentence too, as " The" does.
    shared = tokenizers.decode(name, token_ids[:first]) != text[:start]
    return range(first - shared, rows_until(start + len(sentence)))


def share(found: Sequence[tuple[State, Evidence]], budget: int) -> dict[str, list[int]]:
    """Rows for each State, to be mounted together in this order: only the first has a sink.

    Sentences are taken best first, up to one that does not fit: a weaker never takes its place.
    """
    taken: dict[str, set[int]] = {}
    used = 0
    for state, rows in _best_first(found):
        own = taken.get(state.id, set())
        new = (set(rows) - {SINK} if taken else {SINK, *rows}) - own
        if (used := used + len(new)) > budget:
            break
        if new:
            taken[state.id] = own | new
    return {state_id: sorted(rows) for state_id, rows in taken.items()}


def _best_first(found: Sequence[tuple[State, Evidence]]) -> Iterator[tuple[State, range]]:
    """A trace counts whole where its sentence's rows cannot be told."""
    sentences = [
        (evidence.weights[number].weight if evidence.weights else 0, state, evidence, each)
        for state, evidence in found
        for number, each in enumerate(evidence.propositions or [None])
    ]
    for _, state, evidence, each in sorted(sentences, key=lambda entry: -entry[0]):
        rows = rows_of(state, evidence, each.text) if each else None
        if state.rows > 1 and rows != range(0):
            yield state, rows or range(state.rows)

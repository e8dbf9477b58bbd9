"""What the search for a need finds, and the order in which it was said."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime

from manifold.recall.candidates import Passage
from manifold.recall.rules.answers import Answer
from manifold.schemas.turns import Proposition
from manifold.storage.catalog.turns import TurnRow

GOOD_STANDING = 0.7


@dataclass(frozen=True, eq=False)
class Memory:
    """A sentence that answers a message.

    Attributes:
        passage: Its turn, and its span in that turn's text.
        proposition: The sentence. It is None for keywords found in code, and the span is then all.
        context: What it cannot be read without: a question, or the sentence that it points back at.
        need: Which of the things that the message asks it answers, counted from 0.
        coverage: The share of the question's required words that it holds, with its context.
        relevance: The share of all the question's words that it holds, each counted by its rarity.
        standing: 1 for a plain statement, and less for a mention, a reply or a superseded fact.
        superseded_by: The later statement that replaced it.
        is_usable: Whether it may be put before a model as a memory.
    """

    passage: Passage
    proposition: Proposition | None
    context: tuple[Passage, ...]
    need: int
    coverage: float
    relevance: float
    standing: float
    superseded_by: "Memory | None"
    is_usable: bool

    @property
    def turn(self) -> TurnRow:
        return self.passage.turn

    @property
    def score(self) -> float:
        return self.relevance * self.standing


@dataclass(eq=False)
class Finding:
    """An answer, with what the search has learnt of it."""

    answer: Answer
    passage: Passage
    relevance: float
    standing: float
    is_usable: bool = True
    is_statement: bool = True
    bridge: tuple[Passage, ...] = ()
    successor: "Finding | None" = field(default=None, repr=False)
    rivals: "list[Finding]" = field(default_factory=list, repr=False)


def has_good_answer(found: list[Finding]) -> bool:
    return any(each.answer.is_whole and each.standing >= GOOD_STANDING for each in found)


def in_order_said(found: list[Finding]) -> list[Finding]:
    order = order_said([each.passage for each in found])
    return sorted(found, key=lambda each: order[each.passage])


def order_said(passages: Collection[Passage]) -> dict[Passage, tuple[float, int, int]]:
    """Return sort keys: by time if every turn has one, as an import may bring older turns later."""
    times = {each: _moment(each.turn.time) for each in passages}
    is_timed = None not in times.values()
    return {p: ((time or 0) * is_timed, p.turn.key, p.span[0]) for p, time in times.items()}


def _moment(time: str | None) -> float | None:
    try:
        moment = datetime.fromisoformat(time or "")
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()

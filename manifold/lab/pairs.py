"""States in pairs, none of them guessed. `splits` holds some out."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from manifold import limits, validation
from manifold.errors import Conflict, InvalidInput, NotFound, TooLarge
from manifold.lab.readings import Readings
from manifold.schemas.states import Ref, State
from manifold.storage import Storage, refs
from manifold.validation import counted

Listed = tuple[Ref, Ref] | tuple[Ref, Ref, str | int | None]


class Pair(NamedTuple):
    source: State
    target: State
    group: str | None = None


@dataclass
class Pairs:
    pairs: list[Pair]
    warnings: list[str] = field(default_factory=list)


def by_text(storage: Storage, sources: Sequence[State], targets: Sequence[State]) -> Pairs:
    """States whose models had read the same conversation, word for word, and under no mount."""
    readings = Readings(storage)

    def by_reading(states: Sequence[State]) -> dict[str, State]:
        """Of the States of one text, the first."""
        read = ((readings.of(state), state) for state in reversed(states))
        return {each.history: state for each, state in read if each and not each.was_mounted}

    left, right = by_reading(sources), by_reading(targets)
    pairs = [Pair(left[history], right[history]) for history in sorted(left.keys() & right)]
    if len(pairs) == len(sources) == len(targets):
        return Pairs(pairs)
    why = (
        "A State pairs by text only if it ran under no mount and its stored turns are the other's, "
        "the reply included unless its policy is `first`."
    )
    if not pairs:
        raise InvalidInput(
            f"None of {counted(len(sources), 'source')} has the text of any of "
            f"{counted(len(targets), 'target')}. {why} List the pairs, or if the selections are "
            "in the same order, say so with --in-order."
        )
    return Pairs(
        pairs,
        [
            f"Left out {counted(len(sources) - len(pairs), 'source')} and "
            f"{counted(len(targets) - len(pairs), 'target')} that repeat a text or have no "
            f"partner. {why}"
        ],
    )


def in_order(sources: Sequence[State], targets: Sequence[State]) -> Pairs:
    if len(sources) != len(targets):
        raise InvalidInput(
            f"{counted(len(sources), 'source')} and {counted(len(targets), 'target')} cannot pair "
            "in order. Select equally many, or list the pairs."
        )
    return Pairs([Pair(*both) for both in zip(sources, targets, strict=True)])


def listed(storage: Storage, rows: Iterable[Listed]) -> Pairs:
    pairs: list[Pair] = []
    for number, row in enumerate(rows if isinstance(rows, Iterable) else [rows], 1):
        if not isinstance(row, tuple | list) or len(row) not in (2, 3):
            raise InvalidInput(
                f"Pair {number} is {validation.quoted(row)}. Give a source, a target and perhaps a "
                "group."
            )
        if number > limits.SELECTED:
            raise TooLarge(f"That is over {limits.SELECTED:,} pairs. Use fewer.")
        try:
            source, target = (refs.resolve(storage, ref) for ref in row[:2])
            pairs.append(Pair(source, target, *(group_name(g) for g in row[2:] if g is not None)))
        except (NotFound, Conflict, InvalidInput) as error:
            raise type(error)(f"Pair {number}: {error}", error.candidates) from None
        if (pairs[-1].group is None) != (pairs[0].group is None):
            raise InvalidInput(f"Of pairs 1 and {number}, one has a group. Give all one, or none.")
    return Pairs(pairs)


def group_name(group: object) -> str:
    """Text, or a whole number, which is the same group as its digits."""
    return validation.label(str(group) if isinstance(group, numbers.Integral) else group, "A group")

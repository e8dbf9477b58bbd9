"""The digests by which a later request is found to repeat a history.

Stored values depend on every byte of these recipes, so they never change.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple, Self

from manifold.schemas import hashing

Line = tuple[str, str]
"""A message's speaker and text."""

TAIL_LENGTHS = (4, 2, 1)
"""The numbers of messages by which the end of a history is known, longest first."""


def is_instruction(speaker: str) -> bool:
    """Return whether a speaker's messages are system prompts. All others are the dialogue."""
    return speaker.casefold() in ("system", "developer")


class Digests(NamedTuple):
    """The digests of some messages. They can be extended without the text of those messages."""

    verbatim: str = ""
    dialogue: str = "dialogue"
    """Of the messages without their system prompts."""
    last: tuple[Line, ...] = ()
    """The end of the dialogue, as far as the longest tail needs it."""

    def extended(self, lines: Iterable[Line]) -> Self:
        verbatim, dialogue, last = self
        for line in lines:
            verbatim = _hash(verbatim, *line)
            if not is_instruction(line[0]):
                dialogue, last = _hash(dialogue, *line), (*last, line)[-TAIL_LENGTHS[0] :]
        return type(self)(verbatim, dialogue, last)

    def tails(self, label: str | None) -> dict[int, str]:
        """Return the digests of the dialogue's end, by length. Only a named history has any."""
        lengths = [length for length in TAIL_LENGTHS if label and length <= len(self.last)]
        return {length: _hash("tail", label, self.last[-length:]) for length in lengths}

    def all(self, label: str | None) -> list[str]:
        return [self.verbatim, self.dialogue, *self.tails(label).values()]


def _hash(*fields: object) -> str:
    return hashing.content_hash(json.dumps(fields).encode())

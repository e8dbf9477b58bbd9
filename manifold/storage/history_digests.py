"""The digests by which a later request is found to repeat a history.

Stored values depend on every byte of these recipes, so they never change.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from manifold.codecs import tool_text
from manifold.schemas import hashing
from manifold.schemas.exchanges import ASSISTANT

Line = tuple[str, str]
"""A message's speaker and text."""

TAIL_LENGTHS = (4, 2, 1)
"""The numbers of messages by which the end of a history is known, longest first."""
_LINE_END = re.compile(r"\r\n?")
_SPACES_AFTER_A_WORD = re.compile(r"(?<=\S) {2,}")


def is_instruction(speaker: str) -> bool:
    """Return whether a speaker's messages are system prompts. All others are the dialogue."""
    return speaker.casefold() in ("system", "developer")


def normalized(text: str) -> str:
    """Return a text without what clients change in a reply as they send it back.

    They strip it, convert its line ends, join it to its prefill with one space, or add their
    agent's name. The indentation of its later lines stays.
    """
    text = _LINE_END.sub("\n", tool_text.read_name(text)[1]).strip()
    return _SPACES_AFTER_A_WORD.sub(" ", text) if "  " in text else text


def comparable(speaker: str, text: str) -> Line:
    """Return a message as histories compare it: a reply normalized, and all else as it was said."""
    return speaker, normalized(text) if speaker == ASSISTANT else text


class Digests(NamedTuple):
    """The digests of some messages. They can be extended without the text of those messages."""

    verbatim: str = ""
    dialogue: str = "dialogue"
    """Of the messages without their system prompts."""
    last: tuple[Line, ...] = ()
    """The end of the dialogue, as far as the longest tail needs it."""
    format1: str = ""
    """What format 1 stored for `verbatim`, in which each character of a reply counts."""

    def extended(self, lines: Iterable[Line]) -> Self:
        verbatim, dialogue, last, format1 = self
        for said in lines:
            line = comparable(*said)
            is_alike = (format1, said) == (verbatim, line)
            verbatim = _hash(verbatim, *line)
            format1 = verbatim if is_alike else _hash(format1, *said)
            if not is_instruction(line[0]):
                dialogue, last = _hash(dialogue, *line), (*last, said)[-TAIL_LENGTHS[0] :]
        return type(self)(verbatim, dialogue, last, format1)

    def tails(self, label: str | None) -> dict[int, str]:
        """Return the digests of the dialogue's end, by length. Only a named history has any."""
        lengths = [length for length in TAIL_LENGTHS if label and length <= len(self.last)]
        last = [comparable(*line) for line in self.last]
        return {length: _hash("tail", label, last[-length:]) for length in lengths}

    def all(self, label: str | None) -> list[str]:
        return [self.verbatim, self.dialogue, *self.tails(label).values()]


def _hash(*fields: object) -> str:
    return hashing.content_hash(json.dumps(fields).encode())

"""Find a text among the tokens of a prompt, after a chat template has trimmed or escaped it.

Both are reduced to their letters: what is left once JSON's and HTML's escapes are undone, accents
are decomposed, and blank space is dropped.
"""

import html
import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

# Escaped text can be escaped again, so any number of backslashes counts as one.
_UNIT = re.compile(
    r"(?P<code>\\++u[dD][89abAB][0-9a-fA-F]{2}\\++u[0-9a-fA-F]{4}|\\++u[0-9a-fA-F]{4})"
    r"|(?P<blank>\\++[nrtf]?|\s++)"
    r"|&(?:amp;)*+(?P<entity>lt;|gt;|quot;|#34;|#39;|#x27;|)"
    r"|.",
    re.DOTALL,
)
_DROPPED = "\\\ufffd"


@dataclass(frozen=True, slots=True)
class Letters:
    """The letters of a text, with the span that each has in it."""

    text: str
    starts: list[int]
    ends: list[int]

    @classmethod
    def of(cls, source: str) -> Self:
        letters, starts, ends = [], [], []
        for unit in _UNIT.finditer(source):
            for letter in unicodedata.normalize("NFD", _unescaped(unit)):
                if not letter.isspace() and letter not in _DROPPED:
                    letters.append(letter)
                    starts.append(unit.start())
                    ends.append(unit.end())
        return cls("".join(letters), starts, ends)

    def find_last(self, wanted: str, end: int, avoided: Iterable[str] = ()) -> int | None:
        """Return where these letters last stand as whole words, before the letter `end`.

        A place that lies inside one of the `avoided` texts does not count.
        """
        others = [Letters.of(each).text for each in avoided]
        while wanted and (start := self.text.rfind(wanted, 0, end)) >= 0:
            stop = start + len(wanted)
            is_avoided = any(
                self.text.find(other, max(stop - len(other), 0), start + len(other)) >= 0
                for other in others
                if len(other) >= len(wanted)
            )
            if not (is_avoided or self._is_inside_word(start) or self._is_inside_word(stop)):
                return start
            end = stop - 1
        return None

    def _is_inside_word(self, at: int) -> bool:
        """Return whether the letter `at` and the one before it belong to one word."""
        is_joined = 0 < at < len(self.text) and self.ends[at - 1] == self.starts[at]
        return is_joined and re.fullmatch(r"\w\w", self.text[at - 1 : at + 1]) is not None


class TokenText:
    """Consecutive tokens, given the text of each. One that ends inside a character has none."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self.letters = Letters.of("".join(pieces))
        self._pieces = pieces
        self._ends = list(accumulate(map(len, pieces)))

    def align(self, text: str, at: int) -> tuple[int, list[int]]:
        """Return the first token of a text whose letters begin at the letter `at`.

        The second value says, for that token and each further one of the text, how many of its
        characters are spelled by then.
        """
        own = Letters.of(text)
        span = slice(at, at + len(own.text))
        starts, ends = self.letters.starts[span], self.letters.ends[span]
        first, last = bisect_right(self._ends, starts[0]), bisect_left(self._ends, ends[-1])
        while first and not self._pieces[first - 1]:
            first -= 1
        spelled = [0]
        for end in self._ends[first : last + 1]:
            done = bisect_right(ends, end)
            if done == len(ends):
                reached = len(text)
            elif not done or end > starts[done]:  # It ends inside a character or an escape.
                reached = 0
            else:
                reached = min(own.ends[done - 1] + end - ends[done - 1], own.starts[done])
            spelled.append(max(reached, spelled[-1]))
        return first, spelled[1:]


def _unescaped(unit: re.Match[str]) -> str:
    if unit["code"]:
        return str(json.loads(re.sub(r"\\+", r"\\", f'"{unit["code"]}"')))
    if unit["entity"] is not None:
        return html.unescape(f"&{unit['entity']}")
    return "" if unit["blank"] else unit[0]

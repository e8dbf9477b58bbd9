"""The index of a memory trace: which characters of which text each of its rows covers.

It is one entry of the State's metadata, and holds hashes and lengths but no words.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from manifold.schemas import hashing

KEY = "text_rows"


class TextRows(NamedTuple):
    """The rows of one text. They follow those of the text before it."""

    digest: str
    length: NonNegativeInt
    start: NonNegativeInt
    """The first character that a row covers."""
    widths: list[NonNegativeInt]
    """How many characters each row covers. A row with none is part of the next one's."""

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Yield each row's number, first character and end."""
        start, first = self.start, 0
        for row, width in enumerate(self.widths):
            if width:
                yield from ((each, start, start + width) for each in range(first, row + 1))
                start, first = start + width, row + 1


_INDEX = TypeAdapter(list[TextRows])


def digest(text: str) -> str:
    return hashing.content_hash(text.encode(errors="backslashreplace"))[:16]


def encode(texts: Iterable[TextRows]) -> dict[str, str]:
    """Return the index as metadata."""
    return {KEY: _INDEX.dump_json(list(texts)).decode()}


def rows_of(metadata: Mapping[str, object], text: str, start: int, end: int) -> list[int] | None:
    """Return the rows of a memory trace that spell `text[start:end]`, in order.

    Args:
        metadata: The trace's metadata.
        text: The whole text of a turn of the trace's exchange.
        start: The span's first character.
        end: Where the span ends.

    Returns:
        None unless every character of the span, but for blank space, has its rows. So a part of a
        sentence never passes for all of it. Nor may the span run from a prefill into its reply.
    """
    wanted = {at for at in range(start, min(end, len(text))) if not text[at].isspace()}
    for offset, first_row, entry in _entries_in(metadata, text):
        spans = {
            first_row + row: range(offset + left, offset + right)
            for row, left, right in entry.spans()
            if offset + left < end and offset + right > start
        }
        if wanted and not wanted.difference(*spans.values()):
            return list(spans)
    return None


def is_within(metadata: Mapping[str, object], texts: Iterable[str]) -> bool:
    """Return whether a memory trace has rows of nothing but these turns' texts."""
    held = {entry.digest for text in texts for _, _, entry in _entries_in(metadata, text)}
    return bool(held) and all(e.digest in held for e in _INDEX.validate_json(str(metadata[KEY])))


def _entries_in(metadata: Mapping[str, object], text: str) -> Iterator[tuple[int, int, TextRows]]:
    """Yield the offset, the first row and the entry of each traced text that a turn holds.

    One may open or close the turn without being all of it: a tool's result has a heading, a reply
    may have tool calls after it, and a prefill and its reply are one turn.
    """
    try:
        entries = _INDEX.validate_json(str(metadata.get(KEY)))
    except ValidationError:
        return
    numbered, first_row = [], 0
    for entry in entries:
        numbered.append((first_row, entry))
        first_row += len(entry.widths)
    left, right = len(text) - len(text.lstrip()), len(text.rstrip())
    for first_row, entry in sorted(numbered, key=lambda pair: -pair[1].length):
        if entry.length > right - left:
            continue
        if digest(text[left : left + entry.length]) == entry.digest:
            yield left, first_row, entry
            left += entry.length
        elif digest(text[right - entry.length : right]) == entry.digest:
            right -= entry.length
            yield right, first_row, entry

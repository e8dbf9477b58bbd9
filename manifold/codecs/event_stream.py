"""Split a stream of server-sent events as it arrives, keeping every byte.

Servers bend the format: they begin with a byte-order mark, leave out the blank line between events,
or send lines of bare JSON. So an event ends as soon as its data is a whole JSON document.
"""

import codecs
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

_FIELD = b"data:"
_DONE = b"[DONE]"


class Event(NamedTuple):
    """Some lines of a stream. Without `data` they are only comments, blank or other fields."""

    lines: list[bytes]
    data: bytes = b""
    document: Any = None
    """The data's value, if it is a JSON object."""

    @property
    def raw(self) -> bytes:
        return b"".join(self.lines)

    @property
    def is_done(self) -> bool:
        """Whether it is the mark with which OpenAI's streams end."""
        return self.data == _DONE

    def with_data(self, data: bytes) -> bytes:
        """Return the event's bytes with other data, which must be one line."""
        last = self.lines[-1]
        ending = last[len(last.rstrip(b"\r\n")) :]
        others = [line for line in self.lines if not _text(line).startswith(_FIELD)]
        if len(others) == len(self.lines):
            return data + ending
        return b"".join([*others, _FIELD, b" ", data, ending])


class EventReader:
    """Takes a stream's chunks, cut anywhere, and yields its events."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        """The line that has not ended yet."""
        self._lines: list[bytes] = []
        self._data: list[bytes] = []
        self._is_bare = False

    def feed(self, chunk: bytes) -> Iterator[Event]:
        """Yield the events that this chunk completes."""
        for piece in chunk.splitlines(keepends=True):
            if piece == b"\n" and self._is_after_return():
                self._lines[-1] += piece  # The chunk before ended inside a CRLF.
                continue
            self._partial.append(piece)
            if piece.endswith((b"\n", b"\r")):
                yield from self._take_line()

    def close(self) -> Iterator[Event]:
        """Yield what is left when the stream has ended."""
        if self._partial:
            yield from self._take_line()
        if self._lines:
            yield self._event()

    def _is_after_return(self) -> bool:
        return not self._partial and bool(self._lines) and self._lines[-1].endswith(b"\r")

    def _take_line(self) -> Iterator[Event]:
        line, self._partial = b"".join(self._partial), []
        self._lines.append(line)
        text = _text(line)
        self._is_bare |= text.startswith(b"{")
        if not text or (text.startswith(b":") and len(self._lines) == 1):
            yield self._event()
        elif self._is_bare or text.startswith(_FIELD):
            self._data.append(text.removeprefix(_FIELD).lstrip())
            document = json_object(b"\n".join(self._data)) if text.endswith(b"}") else None
            if document is not None or self._data == [_DONE]:
                yield self._event(document)

    def _event(self, document: Any = None) -> Event:
        event = Event(self._lines, b"\n".join(self._data).strip(), document)
        self._lines, self._data, self._is_bare = [], [], False
        return event


def json_object(data: bytes) -> dict[str, Any] | None:
    """Parse a JSON object, or return None if the data is anything else."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def _text(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()

"""Tool calls and their results as the text of a turn, and back.

    [tool call call_1: get_weather({"city": "Zürich"})]

    [tool result call_1]
    Sunny.

They come after a message's own words. A call that has no id goes by its tool's name.
"""

import re
from collections.abc import Container
from typing import NamedTuple

from manifold.codecs import json_text

_CALL = re.compile(r"^\[tool call(?: (\S+))?: ([^\n(]*)\(", re.MULTILINE)
_CALL_END = re.compile(r"\)\](?:\n|\Z)")
_RESULT = re.compile(r"^\[tool result(?: (\S+))?\](?:\n|\Z)", re.MULTILINE)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """A JSON object."""


def write_call(call_id: object, name: object, arguments: object) -> str:
    """Write a call. `arguments` is JSON text, a value, or the free text of a custom tool."""
    label = f" {call_id}" if call_id not in (None, "", name) else ""
    shown = "{}" if arguments in (None, "") else json_text.canonical(arguments)
    return f"[tool call{label}: {name or ''}({shown})]"


def write_result(call_id: object, text: str) -> str:
    return f"[tool result{f' {call_id}' if call_id else ''}]\n{text}"


def own_words(text: str) -> str:
    """Return a message's text without its calls, or the result that it is without its heading."""
    heading = _RESULT.match(text)
    return text[heading.end() :] if heading else read_calls(text)[0]


def read_calls(text: str) -> tuple[str, list[ToolCall]]:
    """Split a reply into its own words and its calls.

    All of it counts as words unless every call's arguments are a JSON object, as engines require.
    """
    first = _CALL.search(text)
    calls, offset = [], first.start() if first else len(text)
    words = text[:offset]
    while offset < len(text):
        if not (head := _CALL.match(text, offset)):
            return text, []
        try:
            arguments, end = json_text.DECODER.raw_decode(text, head.end())
        except (ValueError, RecursionError):
            return text, []
        if not isinstance(arguments, dict) or not (tail := _CALL_END.match(text, end)):
            return text, []
        written = json_text.strict(text[head.end() : end])
        calls.append(ToolCall(head[1] or head[2], head[2], written))
        offset = tail.end()
    return words.removesuffix("\n") if calls else text, calls


def read_results(text: str, open_calls: Container[str]) -> tuple[str, list[tuple[str, str]]]:
    """Split a message into its own words and the (call id, result) of each call that it answers."""
    heads = [head for head in _RESULT.finditer(text) if head[1] in open_calls]
    if not heads:
        return text, []
    ends = [head.start() - 1 for head in heads[1:]] + [len(text)]
    results = [
        (head[1], json_text.strict(text[head.end() : end]))
        for head, end in zip(heads, ends, strict=True)
    ]
    return text[: heads[0].start()].removesuffix("\n"), results

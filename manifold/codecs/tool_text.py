"""Tool calls and their results as the text of a turn, and back.

    [tool call call_1: get_weather({"city": "Zürich"})]

    [tool result call_1]
    Sunny.

A call that has no id goes by its tool's name. A message's own `name` is a first line, such as
`[from: Alice]`.
"""

import re
from collections.abc import Container
from typing import NamedTuple

from manifold.codecs import json_text

_CALL = re.compile(r"^\[tool call(?: (\S+))?: ([^\n(]*)\(", re.MULTILINE)
_CALL_END = re.compile(r"\)\](?:\n|\Z)")
_RESULT = re.compile(r"^\[tool result(?: (\S+))?\](?:\n|\Z)", re.MULTILINE)
_NAME = re.compile(r"\[from: (.+)\]\n")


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


def is_call(text: str) -> bool:
    return bool(_CALL.match(text))


def write_name(name: str, text: str) -> str:
    return f"[from: {' '.join(name.split())}]\n{text}"


def read_name(text: str) -> tuple[str | None, str]:
    """Split a message into its author's name, if it has one, and the rest."""
    heading = _NAME.match(text)
    return (heading[1], text[heading.end() :]) if heading else (None, text)


def own_words(text: str) -> str:
    """Return a message's text without its name, its calls, or the heading of its result."""
    _, text = read_name(text)
    heading = _RESULT.match(text)
    return text[heading.end() :] if heading else read_calls(text)[0]


def read_calls(text: str) -> tuple[str, list[ToolCall]]:
    """Split a reply into its own words and its calls.

    All of it counts as words unless every call is still unanswered, and has a JSON object for its
    arguments, as engines require.
    """
    calls, words, offset = [], [], 0
    while head := _CALL.search(text, offset):
        words.append(text[offset : head.start()].removesuffix("\n"))
        try:
            arguments, end = json_text.DECODER.raw_decode(text, head.end())
        except (ValueError, RecursionError):
            return text, []
        if not isinstance(arguments, dict) or not (tail := _CALL_END.match(text, end)):
            return text, []
        written = json_text.strict(text[head.end() : end])
        calls.append(ToolCall(head[1] or head[2], head[2], written))
        offset = tail.end()
    words.append(text[offset:])
    if any(map(_RESULT.search, words[1:])):
        return text, []
    return "\n".join(filter(None, words)), calls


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

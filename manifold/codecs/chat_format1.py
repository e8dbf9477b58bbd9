"""A message's text as stores of format 1 hold it, by which their conversations are recognised."""

from collections.abc import Mapping
from typing import Any

from manifold.codecs.content_parts import label


def message_text(message: Mapping[str, Any]) -> str:
    content, calls = message.get("content"), message.get("tool_calls")
    lines = [
        "".join(map(_part_text, content if isinstance(content, list) else [content])),
        *map(_tool_call_text, calls if isinstance(calls, list) else []),
    ]
    return "\n".join(filter(None, lines))


def _part_text(part: object) -> str:
    if part is None or isinstance(part, str):
        return part or ""
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return str(part["text"])
    return label(part.get("type") if isinstance(part, Mapping) else None, part)


def _tool_call_text(call: object) -> str:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        return _part_text(call)
    return (
        f"[tool call {call.get('id')}: {function.get('name')}({function.get('arguments') or ''})]"
    )

"""OpenAI-style chat messages, as the text of turns.

The text is also what histories are matched on, so it leaves out whatever clients add or drop when
they send a reply back: null fields, annotations and reasoning.
"""

import json
from collections.abc import Mapping
from typing import Any

from manifold.schemas import checks, identity
from manifold.schemas.errors import InvalidInput
from manifold.schemas.exchanges import Message
from manifold.schemas.records import validated


def messages(given: object) -> list[Message]:
    if not isinstance(given, list | tuple) or not given:
        raise InvalidInput(
            f"A prompt is text or a list of chat messages, not {checks.quoted(given)}."
        )
    for each in given:
        if not isinstance(each, Mapping) or not isinstance(each.get("role"), str):
            raise InvalidInput(
                f"A chat message has a `role` and a `content`, unlike {checks.quoted(each)}."
            )
    return [validated(Message, speaker=each["role"], text=text_of(each)) for each in given]


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    calls = message.get("tool_calls")
    lines = ["".join(map(_part, parts)), *map(_call, calls if isinstance(calls, list) else [])]
    return storable("\n".join(filter(None, lines)))


def storable(text: str) -> str:
    """JSON can carry half of a surrogate pair, and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _part(part: object) -> str:
    if part is None or isinstance(part, str):
        return part or ""
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return str(part["text"])
    kind = part.get("type") if isinstance(part, Mapping) else None
    content = json.dumps(part, sort_keys=True, default=str).encode()
    return f"[{kind or 'content'} {identity.content_hash(content)[:16]}]"


def _call(call: object) -> str:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        return _part(call)
    return (
        f"[tool call {call.get('id')}: {function.get('name')}({function.get('arguments') or ''})]"
    )

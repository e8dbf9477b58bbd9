"""OpenAI-style chat: messages as the text of turns, and a reply put together from its chunks.

Histories are matched on that text, so it leaves out whatever clients add or drop when they send a
reply back: null fields, annotations and reasoning.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from manifold import validation
from manifold.errors import InvalidInput
from manifold.schemas import hashing
from manifold.schemas.base import validated
from manifold.schemas.exchanges import Message

T = TypeVar("T")


def parse_messages(given: object) -> list[Message]:
    """Validate a list of chat messages, and return each as a speaker and a text."""
    if not isinstance(given, list | tuple) or not given:
        raise InvalidInput(
            f"A prompt is text or a list of chat messages, not {validation.quoted(given)}."
        )
    for each in given:
        if not isinstance(each, Mapping) or not isinstance(each.get("role"), str):
            raise InvalidInput(
                f"A chat message has a `role` and a `content`, unlike {validation.quoted(each)}."
            )
    return [validated(Message, speaker=each["role"], text=message_text(each)) for each in given]


def message_text(message: Mapping[str, Any]) -> str:
    """Flatten a message's content parts and tool calls into one text."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    calls = message.get("tool_calls")
    lines = [
        "".join(map(_part_text, parts)),
        *map(_tool_call_text, calls if isinstance(calls, list) else []),
    ]
    return escape_surrogates("\n".join(filter(None, lines)))


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON can carry and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def _part_text(part: object) -> str:
    """Return a content part's text. Any other part, such as an image, becomes a short label."""
    if part is None or isinstance(part, str):
        return part or ""
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return str(part["text"])
    kind = part.get("type") if isinstance(part, Mapping) else None
    content = json.dumps(part, sort_keys=True, default=str).encode()
    return f"[{kind or 'content'} {hashing.content_hash(content)[:16]}]"


def _tool_call_text(call: object) -> str:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        return _part_text(call)
    return (
        f"[tool call {call.get('id')}: {function.get('name')}({function.get('arguments') or ''})]"
    )


def _field(part: dict[str, Any], key: str, kind: type[T]) -> T | None:
    """Return a field, or raise TypeError, so that nothing of the wrong type is accumulated."""
    value = part.get(key)
    if value is not None and type(value) is not kind:
        raise TypeError(f"its {key} is {validation.quoted(value)}")
    return value


def _index(part: dict[str, Any], default: int) -> int:
    index = _field(part, "index", int)
    return default if index is None else index


@dataclass(slots=True)
class ChoiceAccumulator:
    """One choice of a reply, as far as it has arrived."""

    text_parts: list[str] = field(default_factory=list)
    reasoning_parts: list[str] = field(default_factory=list)
    calls: dict[int, dict[str, Any]] = field(default_factory=dict)
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        calls = [self.calls[index] for index in sorted(self.calls)]
        return message_text({"content": "".join(self.text_parts), "tool_calls": calls})

    @property
    def reasoning(self) -> str | None:
        return escape_surrogates("".join(self.reasoning_parts)) or None

    def feed(self, choice: dict[str, Any]) -> None:
        """Add one entry of `choices`: a whole message, a delta or a text completion."""
        message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        self.text_parts.append(message_text({"content": message.get("content")}))
        reasoning = _field(message, "reasoning", str) or _field(message, "reasoning_content", str)
        self.reasoning_parts.append(reasoning or "")
        for number, part in enumerate(message.get("tool_calls") or []):
            self._feed_tool_call(_index(part, number), part)
        if (token_ids := _field(choice, "token_ids", list)) is not None:
            self.token_ids = self.token_ids or []
            self.token_ids += token_ids
        self.prompt_token_ids = _field(choice, "prompt_token_ids", list) or self.prompt_token_ids
        self.finish_reason = _field(choice, "finish_reason", str) or self.finish_reason

    def _feed_tool_call(self, index: int, part: dict[str, Any]) -> None:
        call = self.calls.setdefault(index, {"function": {"name": "", "arguments": ""}})
        call["id"] = part.get("id") or call.get("id")
        for key in ("name", "arguments"):
            call["function"][key] += (part.get("function") or {}).get(key) or ""


class ReplyAccumulator:
    """A reply, put together from one JSON document or from the chunks of a stream."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.choices: defaultdict[int, ChoiceAccumulator] = defaultdict(ChoiceAccumulator)
        self.prompt_token_ids: list[int] | None = None
        self.completion_tokens: int | None = None

    def feed(self, document: Any) -> None:
        """Add a whole reply or one chunk. Raises ValueError if it has some other shape."""
        try:
            self.id = self.id or escape_surrogates(_field(document, "id", str) or "") or None
            self.prompt_token_ids = (
                _field(document, "prompt_token_ids", list) or self.prompt_token_ids
            )
            if usage := document.get("usage"):
                self.completion_tokens = _field(usage, "completion_tokens", int)
            for number, choice in enumerate(document.get("choices") or []):
                self.choices[_index(choice, number)].feed(choice)
        except (AttributeError, TypeError) as error:
            raise ValueError(f"it is not an OpenAI-style reply: {error}") from None

    def sampled(self) -> int | None:
        """Count the tokens sampled in all choices, or return None if the reply does not tell."""
        tokens = [choice.token_ids for choice in self.choices.values()]
        if self.completion_tokens is None and tokens and None not in tokens:
            return sum(len(each or ()) for each in tokens)
        return self.completion_tokens

    def request_id(self, index: int, *, prompts: int = 1, n: int = 1) -> str:
        """Return vLLM's request id for one choice, without the suffix that only its deposit has."""
        prompt, choice = divmod(index, n)
        is_numbered = prompts * n > 1 and not str(self.id).startswith("chatcmpl-")
        return f"{f'{choice}_' if n > 1 else ''}{self.id}{f'-{prompt}' if is_numbered else ''}"

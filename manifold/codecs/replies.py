"""A reply to a chat or text completion, put together from one document or a stream's chunks."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from manifold import validation
from manifold.codecs import chat
from manifold.codecs.content_parts import Content
from manifold.codecs.tool_call_deltas import ToolCallAccumulator

T = TypeVar("T")

_DELTA_FIELDS = {
    "content",
    "refusal",
    "images",
    *chat.REASONING_FIELDS,
    *chat.REASONING_BLOCK_FIELDS,
}


def typed_field(part: dict[str, Any], key: str, kind: type[T]) -> T | None:
    """Return a field, or raise TypeError, so that nothing of the wrong type is accumulated."""
    value = part.get(key)
    if value is not None and type(value) is not kind:
        raise TypeError(f"its {key} is {validation.quoted(value)}")
    return value


@dataclass(slots=True)
class ChoiceAccumulator:
    """One choice of a reply, as far as it has arrived."""

    message: dict[str, Any] | None = None
    """The whole message, where it did not come in deltas."""
    pieces: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The deltas of each of the message's text fields."""
    calls: ToolCallAccumulator = field(default_factory=ToolCallAccumulator)
    omitted: list[str] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)
    """Where each token of a text completion starts, if its log probabilities were asked for."""
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        """The reply as the client got it, so with any echo and `<think>` block."""
        return chat.escape_surrogates(self.content().text())

    @property
    def reasoning(self) -> str | None:
        return chat.reasoning_text(self.content())

    def content(self) -> Content:
        if self.message is not None:
            content = chat.gather(self.message)
            content.omitted += chat.unread_fields(self.message)
            return content
        fields = {key: "".join(pieces) for key, pieces in self.pieces.items()}
        audio = {"transcript": fields["audio"]} if "audio" in fields else None
        content = chat.gather(fields | {"audio": audio, "tool_calls": self.calls.calls()})
        content.omitted += self.omitted
        return content

    def feed(self, choice: dict[str, Any]) -> None:
        """Add one entry of `choices`: a whole message, a delta or a text completion."""
        if message := typed_field(choice, "message", dict):
            chat.gather(message)  # One that is nested too deeply must fail now, and not later.
            self.message = message
        else:
            self._feed_delta(choice.get("delta") or {"content": choice.get("text")})
        if isinstance(logprobs := choice.get("logprobs"), dict):
            offsets = logprobs.get("text_offset") or []
            self.text_offsets += [each for each in offsets if isinstance(each, int)]
        if (token_ids := typed_field(choice, "token_ids", list)) is not None:
            self.token_ids = self.token_ids or []
            self.token_ids += token_ids
        self.prompt_token_ids = (
            typed_field(choice, "prompt_token_ids", list) or self.prompt_token_ids
        )
        self.finish_reason = typed_field(choice, "finish_reason", str) or self.finish_reason

    def _feed_delta(self, delta: dict[str, Any]) -> None:
        for key, value in delta.items():
            if value and key in _DELTA_FIELDS:
                self._feed_field(key, value)
        self.omitted += [each for each in chat.unread_fields(delta) if each not in self.omitted]
        for call in delta.get("tool_calls") or []:
            self.calls.feed(call)
        if function := delta.get("function_call"):
            self.calls.feed({"index": 0, "function": function})
        if audio := delta.get("audio"):
            self.pieces["audio"].append(typed_field(audio, "transcript", str) or "")

    def _feed_field(self, key: str, value: object) -> None:
        if isinstance(value, str):
            self.pieces[key].append(value)
            return
        if not isinstance(value, list | dict):
            raise TypeError(f"its {key} is {validation.quoted(value)}")
        parts = chat.gather({key: value})
        self.pieces[key].append(parts.text())
        self.pieces["thinking" if key == "content" else key] += parts.reasoning
        self.omitted += parts.omitted


class ReplyAccumulator:
    """A reply, put together from one JSON document or from the chunks of a stream."""

    def __init__(self) -> None:
        self.id: str | None = None
        self.choices: defaultdict[int, ChoiceAccumulator] = defaultdict(ChoiceAccumulator)
        self.prompt_token_ids: list[int] | None = None
        self.completion_tokens: int | None = None
        self.has_ended = False
        """Its closing event has come. Only a stream of the Responses API has one that is JSON."""

    def feed(self, document: Any) -> None:
        """Add a whole reply or one chunk. Raises ValueError if it has some other shape."""
        try:
            self._feed(document)
        except (AttributeError, TypeError, RecursionError) as error:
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

    def _feed(self, document: Any) -> None:
        self._take_id(document)
        self.prompt_token_ids = (
            typed_field(document, "prompt_token_ids", list) or self.prompt_token_ids
        )
        if usage := document.get("usage"):
            self.completion_tokens = typed_field(usage, "completion_tokens", int)
        for number, choice in enumerate(document.get("choices") or []):
            index = typed_field(choice, "index", int)
            self.choices[number if index is None else index].feed(choice)

    def _take_id(self, document: dict[str, Any]) -> None:
        self.id = self.id or chat.escape_surrogates(typed_field(document, "id", str) or "") or None

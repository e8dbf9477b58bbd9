"""Chat messages as the text of turns, and turns as chat messages again.

Histories are matched on that text, so it leaves out whatever clients add, drop or respell when they
send a reply back: null fields, annotations, the layout of a call's arguments, and reasoning, which
is kept beside it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from manifold import limits, validation
from manifold.codecs import chat_format1, content_parts, json_text, message_shapes, tool_text
from manifold.errors import InvalidInput
from manifold.schemas.base import validated
from manifold.schemas.exchanges import ASSISTANT, REASONING, Message

TITLE = "title"
"""The speaker of a conversation's title."""
MODEL_SPEAKERS = frozenset({ASSISTANT, "model", "ai", "gpt", "bot"})
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
REASONING_BLOCK_FIELDS = ("reasoning_details", "thinking_blocks")
CONTENT_FIELDS = frozenset(
    {"content", "refusal", "audio", "images", "tool_calls", "function_call", "tool_call_id"}
    | {*REASONING_FIELDS, *REASONING_BLOCK_FIELDS}
)
"""The fields of a message that `render` reads, beside its role."""

_TOOL_SPEAKERS = {
    "tool",
    "function",
    "observation",
    "ipython",
    "tool_response",
    "function_response",
}
_CALLING_SPEAKERS = {"function_call", "tool_call"}
_THINKING = re.compile(r"\s*+<(think|thinking)>(.*?)(?:</\1>|\Z)", re.DOTALL)
# Some chat templates write the opening tag themselves, so that a reply has only the closing one.
_THINKING_END = re.compile(r"^</think>$", re.MULTILINE)


class Rendered(NamedTuple):
    """A message as text. The fields are those of `Message`."""

    text: str
    reasoning: str | None
    format1_text: str | None
    omitted: tuple[str, ...]


def parse_messages(given: object, *, split_long: bool = False) -> list[Message]:
    """Validate a list of chat messages, and return each as a speaker and a text.

    With `split_long`, one that is too long for a turn becomes several, and is not refused.
    """
    if not isinstance(given, list | tuple) or not given:
        raise InvalidInput(
            f"A prompt is text or a list of chat messages, not {validation.quoted(given)}."
        )
    messages = []
    for each in message_shapes.as_chat(given):
        if not isinstance(each, Mapping) or not isinstance(each.get("role"), str):
            raise InvalidInput(
                f"A chat message has a `role` and a `content`, unlike {validation.quoted(each)}."
            )
        whole = render(each)
        for piece in _pieces(whole) if split_long else [whole]:
            messages.append(validated(Message, speaker=each["role"], **piece._asdict()))
    return messages


def render(message: Mapping[str, Any]) -> Rendered:
    """Turn an OpenAI-style message into the text of a turn, and the reasoning that led to it."""
    role, body = _role(message), message.get("content")
    is_plain = isinstance(body, str) and len(message.keys() & CONTENT_FIELDS) == 1
    if is_plain and role not in _TOOL_SPEAKERS and role not in _CALLING_SPEAKERS:
        text = format1_text = escape_surrogates(str(body))
        reasoning, omitted = None, []
    else:
        try:
            content = gather(message)
            format1_text = escape_surrogates(chat_format1.message_text(message))
        except (RecursionError, TypeError):
            raise InvalidInput("A message is nested too deeply, or is not JSON. Mend it.") from None
        text = escape_surrogates(content.text())
        reasoning, omitted = reasoning_text(content), content.omitted
    if role in MODEL_SPEAKERS:
        text, reasoning = split_thinking(text, reasoning)
    return Rendered(text, reasoning, None if format1_text == text else format1_text, tuple(omitted))


def gather(message: Mapping[str, Any]) -> content_parts.Content:
    """Collect what a message holds, from every field that clients and engines put it in."""
    content, role, body = content_parts.Content(), _role(message), message.get("content")
    for key in (*REASONING_FIELDS, *REASONING_BLOCK_FIELDS):
        if message.get(key):
            content.add_reasoning(message[key])
    if role in _TOOL_SPEAKERS:
        content.add_result(message.get("tool_call_id") or message.get("name"), body)
    else:
        content.add(json_text.readable(body) if role in _CALLING_SPEAKERS and body else body)
    content.add(message.get("refusal") or None)
    if audio := message.get("audio"):
        content.add(audio.get("transcript") if isinstance(audio, Mapping) else None)
        content.omitted.append("audio clip")
    for image in _listed(message.get("images")):
        content.add_media("image", {"image": image})
    # LangChain repeats in `tool_calls` the calls that are among its content's parts.
    among_parts = set(content.tool_use)
    listed = content_parts.Content(content.words, omitted=content.omitted)
    for call in _listed(message.get("tool_calls") or message.get("function_call")):
        listed.add_call(call)
    content.tool_use += [call for call in listed.tool_use if call not in among_parts]
    return content


def reasoning_text(content: content_parts.Content) -> str | None:
    """Join the reasoning. Some servers give the same both as text and as blocks."""
    kept: list[str] = []
    for piece in content.reasoning:
        if not kept or piece not in kept[0]:
            kept.append(piece)
    return escape_surrogates(content_parts.join(kept)) or None


def split_thinking(text: str, reasoning: str | None = None) -> tuple[str, str | None]:
    """Move a reply's opening `<think>` block to the end of `reasoning`, and return both."""
    if match := _THINKING.match(text):
        thought = match[2].strip()
    elif "</think>" in text and "<think>" not in text and (match := _THINKING_END.search(text)):
        thought = text[: match.start()].strip()
    else:
        return text, reasoning
    known = reasoning or ""
    joined = known if thought in known else content_parts.join([known, thought])
    return text[match.end() :].lstrip(), joined or None


def to_messages(turns: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    """Rebuild OpenAI chat messages, tool calls and results included, from (speaker, text) pairs.

    Reasoning is left out, as chat templates leave it out of a history, and so is a title.
    """
    messages: list[dict[str, Any]] = []
    open_calls: list[str] = []
    for speaker, text in turns:
        role = speaker.casefold()
        if role in MODEL_SPEAKERS:
            words, calls = tool_text.read_calls(text)
            open_calls = [call.id for call in calls]
            listed = {"tool_calls": [_call_object(call) for call in calls]} if calls else {}
            messages.append({"role": ASSISTANT, "content": words, **listed})
        elif role not in (REASONING, TITLE):
            words, results = tool_text.read_results(text, open_calls)
            if role in _TOOL_SPEAKERS and open_calls and not results:
                words, results = "", [(open_calls[0], json_text.strict(text))]
            messages += [{"role": "tool", "tool_call_id": i, "content": c} for i, c in results]
            open_calls = [each for each in open_calls if each not in dict(results)]
            if words or not results:
                messages.append({"role": "user" if role == "human" else speaker, "content": words})
    return messages


def omitted_warning(kinds: Iterable[str]) -> str | None:
    """Count the parts that are not text in a sentence, if there are any."""
    counts = [validation.counted(count, kind) for kind, count in sorted(Counter(kinds).items())]
    return f"Only text is stored, which leaves out {', '.join(counts)}." if counts else None


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON can carry and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _role(message: Mapping[str, Any]) -> str:
    return str(message.get("role")).strip().casefold()


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _call_object(call: tool_text.ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _pieces(whole: Rendered) -> list[Rendered]:
    """Cut a message into pieces that each fit in a turn."""
    size = limits.TEXT_LENGTH
    if all(len(text or "") <= size for text in (whole.text, whole.reasoning, whole.format1_text)):
        return [whole]
    return [
        Rendered(
            whole.text[start : start + size],
            (whole.reasoning or "")[start : start + size] or None,
            whole.format1_text and whole.format1_text[start : start + size],
            () if start else whole.omitted,
        )
        for start in range(0, max(len(whole.text), len(whole.reasoning or ""), 1), size)
    ]

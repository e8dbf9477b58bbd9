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
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking", "tool_plan")
REASONING_BLOCK_FIELDS = ("reasoning_details", "thinking_blocks")
_INVOCATION_FIELDS = ("toolInvocations", "toolinvocations")  # A transcript's keys lose their case.
CONTENT_FIELDS = frozenset(
    {"content", "refusal", "audio", "images", "tool_calls", "function_call", "tool_call_id"}
    | {*REASONING_FIELDS, *REASONING_BLOCK_FIELDS, *_INVOCATION_FIELDS}
)
"""The fields of a message that `render` reads, beside its role and its name."""

# Besides those, the fields that say how to treat a message, or that point into its text.
_KNOWN_FIELDS = CONTENT_FIELDS | {"role", "name", "id", "type", "status", "index", "phase"}
_KNOWN_FIELDS |= {"annotations", "cache_control", "provider_specific_fields", "parsed", "channel"}
_FIELD = "field "

TOOL_SPEAKERS = {
    "tool",
    "function",
    "observation",
    "ipython",
    "tool_response",
    "function_response",
}
_CALLING_SPEAKERS = {"function_call", "tool_call"}
PROMPT_SPEAKERS = frozenset({"user", "human", "system", "developer", *TOOL_SPEAKERS})
"""The roles of those who prompt a model."""
_THINKING = re.compile(r"\s*+<(think|thinking)>(.*?)(?:</\1>|\Z)", re.DOTALL)
# Some chat templates write the opening tag themselves, so that a reply has only the closing one.
_THINKING_END = re.compile(r"^</think>$", re.MULTILINE)
# A message's last character and a reply's first, as in "is| teal", "is |teal" and `{|"a": 1}`.
_MID_SENTENCE = re.compile(r"[\w,:;][ ,.]| \w|[{\[(].", re.DOTALL)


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
        if unread := unread_fields(each):
            whole = whole._replace(omitted=(*whole.omitted, *unread))
        for piece in _pieces(whole) if split_long else [whole]:
            messages.append(validated(Message, speaker=each["role"], **piece._asdict()))
    return messages


def render(message: Mapping[str, Any]) -> Rendered:
    """Turn an OpenAI-style message into the text of a turn, and the reasoning that led to it."""
    role, body = _role(message), message.get("content")
    is_plain = isinstance(body, str) and len(message.keys() & CONTENT_FIELDS) == 1
    if is_plain and role not in TOOL_SPEAKERS and role not in _CALLING_SPEAKERS:
        text = format1_text = escape_surrogates(str(body))
        reasoning, omitted = None, []
    else:
        try:
            content = gather(message)
            format1_text = escape_surrogates(chat_format1.message_text(message))
        except (RecursionError, TypeError):
            raise InvalidInput("A message is nested too deeply, or is not JSON. Mend it.") from None
        text = escape_surrogates("\n".join([content.text(), *content_parts.cited_passages(body)]))
        reasoning, omitted = reasoning_text(content), content.omitted
    if role in MODEL_SPEAKERS:
        text, reasoning = split_thinking(text, reasoning)
    if role not in TOOL_SPEAKERS and (name := str(message.get("name") or "").strip()):
        text = tool_text.write_name(escape_surrogates(name), text)
    return Rendered(text, reasoning, None if format1_text == text else format1_text, tuple(omitted))


def gather(message: Mapping[str, Any]) -> content_parts.Content:
    """Collect what a message holds, from every field that clients and engines put it in."""
    content, role, body = content_parts.Content(), _role(message), message.get("content")
    for key in (*REASONING_FIELDS, *REASONING_BLOCK_FIELDS):
        if message.get(key):
            content.add_reasoning(message[key])
    if role in TOOL_SPEAKERS:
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
    for call in _listed(message.get("tool_calls") or message.get("function_call")):
        content.add_call(call, unless_in=among_parts)
    for key in _INVOCATION_FIELDS:
        for invocation in _listed(message.get(key)):
            content.add_invocation(invocation)
    return content


def unread_fields(message: Mapping[str, Any]) -> list[str]:
    """Name the fields that may hold words and are not stored, as `omitted_warning` takes them."""
    return [
        _FIELD + validation.quoted(key)
        for key in message.keys() - _KNOWN_FIELDS
        if isinstance(value := message[key], str | list | dict) and value
    ]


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


def split_reply(
    said: str, reasoning: str | None, prefill: Message | None
) -> tuple[str, str | None]:
    """Like `split_thinking`, for a reply that may go on inside its prefill's `<think>` block.

    That reasoning keeps its leading space, so that it reads on from the prefill's.
    """
    start = prefill.texts[-1] if prefill else ""
    if not (block := _THINKING.match(start)) or block.end(2) < len(start):
        return split_thinking(said, reasoning)
    if reasoning is None:  # Or else the engine has split it off already.
        reasoning, _, said = said.partition(f"</{block[1]}>")
    begun = block[2].strip()
    rest = (block[2] + reasoning).strip().removeprefix(begun)
    return said.lstrip(), rest or None


def is_prefilled(request: Mapping[str, Any], reply: str) -> bool:
    """Return whether the reply to a chat request goes on with its last message, an assistant's.

    Some servers do so unasked, and others begin a new message. There the two must read as one.
    """
    last = request["messages"][-1]
    if last.get("role") != ASSISTANT:
        return False
    is_asked = request.get("continue_final_message") or last.get("prefix") or last.get("partial")
    if is_asked or request.get("add_generation_prompt") is False:
        return True
    content = gather(last)
    seam = content.text()[-1:] + reply[:1]
    return not content.tool_use and bool(_MID_SENTENCE.fullmatch(seam))


def to_messages(turns: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    """Rebuild OpenAI chat messages, tool calls and results included, from (speaker, text) pairs.

    Reasoning is left out, as chat templates leave it out of a history, and so is a title.
    """
    messages: list[dict[str, Any]] = []
    open_calls: list[str] = []
    for speaker, stored in turns:
        role, (name, text) = speaker.casefold(), tool_text.read_name(stored)
        named = {"name": name} if name else {}
        if role in MODEL_SPEAKERS:
            words, calls = tool_text.read_calls(text)
            open_calls = [call.id for call in calls]
            listed = {"tool_calls": [_call_object(call) for call in calls]} if calls else {}
            messages.append({"role": ASSISTANT, "content": words, **named, **listed})
        elif role not in (REASONING, TITLE):
            words, results = tool_text.read_results(text, open_calls)
            if role in TOOL_SPEAKERS and open_calls and not results:
                words, results = "", [(open_calls[0], json_text.strict(text))]
            messages += [{"role": "tool", "tool_call_id": i, "content": c} for i, c in results]
            open_calls = [each for each in open_calls if each not in dict(results)]
            if words or not results:
                role = "user" if role == "human" else speaker
                messages.append({"role": role, "content": words, **named})
    return messages


def omitted_warning(kinds: Iterable[str]) -> str | None:
    """Count the parts that are not text, and name the unread fields, if there are any."""
    counts = sorted(Counter(kinds).items())
    parts = [validation.counted(n, kind) for kind, n in counts if not kind.startswith(_FIELD)]
    fields = [kind.removeprefix(_FIELD) for kind, _ in counts if kind.startswith(_FIELD)]
    sentences = [
        parts and f"Only text is stored, which leaves out {', '.join(parts)}.",
        fields and f"These fields of a message are not stored: {', '.join(fields[:8])}.",
    ]
    return " ".join(each for each in sentences if each) or None


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which JSON can carry and UTF-8 cannot.

    Two that came apart, as in the deltas of a stream, make their character again.
    """
    if text.isascii():
        return text
    paired = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return paired.encode(errors="backslashreplace").decode()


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

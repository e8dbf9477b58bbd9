"""The frame that quotes memories at the start of a user's message.

Every quoted line begins with `>`, so no memory can end the quotation. The frame needs no system
role, and leaves the history before that message as an engine has cached it. Its wording was chosen
by `benchmarks/memory_sweep.py`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from manifold.codecs import chat

_CLOSING = "\nUse that to reply to this message:\n"
_LINE = re.compile(r"\S(?:[^\n\r\v\f\x1c-\x1e\x85\u2028\u2029]*\S)?")
# How special tokens begin, as in <|im_end|>, </s>, [INST], [gMASK], [|endofturn|] and ]~b].
_SPECIAL_TOKEN = re.compile(r"<(?=[^\s<]+>)|\[(?=\||/?g?[A-Z_]{3,}\]|e~\[)|\](?=~!?b)")


class Frame(NamedTuple):
    """The text to put before a message, and for each of its lines, all that precedes that line."""

    text: str
    openings: list[str]


def line_spans(text: str, start: int, end: int) -> list[tuple[int, int]]:
    """Return the span of each line of `text[start:end]`, without the blank space around it."""
    return [line.span() for line in _LINE.finditer(text, start, end)]


def escape(line: str) -> str:
    """Break up whatever a tokenizer might read as a special token, and so as a chat's turn."""
    return _SPECIAL_TOKEN.sub(r"\g<0> ", line)


def build(lines: Iterable[tuple[str, str]]) -> Frame:
    """Frame (speaker, line) pairs. Each line is escaped already, or is a run of placeholders."""
    text, openings, last = "", [], None
    for speaker, line in lines:
        if (who := _who(speaker)) != last:
            # Only one heading has "Earlier", so that each opening stands in the prompt once.
            text += f"{'Then' if text else 'Earlier,'} {who} said:\n"
            last = who
        openings.append(f"{text}>")
        text += f">{line}\n"
    return Frame(text and text + _CLOSING, openings)


def put_in(messages: Sequence[Any], frame: str) -> list[Any]:
    """Return OpenAI chat messages or Responses items with a frame in the last one of the user's."""
    listed = list(messages)
    for index, message in reversed(list(enumerate(listed))):
        if frame and isinstance(message, Mapping) and is_user(str(message.get("role"))):
            listed[index] = {**message, "content": _prefixed(message.get("content"), frame)}
            break
    return listed


def is_user(speaker: str) -> bool:
    return speaker.casefold() in ("user", "human")


def _prefixed(content: Any, frame: str) -> Any:
    if content is None or isinstance(content, str):
        return frame + (content or "")
    parts = list(content) if isinstance(content, list | tuple) else [content]
    kinds = {str(part.get("type")) for part in parts if isinstance(part, Mapping)}
    kind = "input_text" if kinds & {"input_text", "input_image", "input_file"} else "text"
    return [{"type": kind, "text": frame.rstrip()}, *parts]


def _who(speaker: str) -> str:
    """Name a speaker as the user would, in whose message the frame stands."""
    if is_user(speaker):
        return "I"
    if speaker.casefold() in chat.MODEL_SPEAKERS:
        return "you"
    if speaker.casefold() in chat.TOOL_SPEAKERS:
        return "a tool"
    return escape(" ".join(speaker.split()))

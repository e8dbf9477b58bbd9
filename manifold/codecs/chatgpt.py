"""ChatGPT's `conversations.json`, in which a conversation is a tree of messages.

The line that the user saw last is the conversation, and every other answer to a message starts a
branch. A line that is stored stays as it is, so a later export only ever adds turns.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from manifold import validation
from manifold.codecs import chat, json_text
from manifold.errors import InvalidInput
from manifold.schemas.exchanges import ASSISTANT, REASONING

_MAPPING = re.compile(r'"mapping"\s*:\s*\{')
_NODE_FIELD = re.compile(r'"(children|parent)"\s*:')
_CUSTOM_INSTRUCTIONS = ("user_editable_context", "model_editable_context")
_MARKUP_KEYS = {"content_type", "language", "response_format_name", "source_analysis_msg_id"}
_MARKUP_KEYS |= {"tether_id", "direction", "decoding_id"}
# Private-use characters enclose a widget's kind and its fields, such as the sources of a citation.
_WIDGET = re.compile(r"( ?)\ue200(\w+)((?:\ue202[^\ue200\ue201]*)?)\ue201")
_SOURCE_ID = re.compile(r"(turn\d+[a-z]+\d+,?)+")
_OTHER_MARKS = dict.fromkeys(range(0xE200, 0xE207), " ")

StoredId = Callable[[str, int], str | None]
"""Gives the id of the stored turn at a position of a conversation, counted from 0."""


class Node(NamedTuple):
    """A message that holds something."""

    id: str | None
    speaker: str
    said: chat.Rendered
    time: str | None


class Thread(NamedTuple):
    """A conversation's first line of messages, or one of its branches."""

    name: str
    nodes: list[Node]
    branches_from: tuple[str, int] | None
    """The thread that it leaves, and how many of that thread's nodes it shares."""


def looks_like(preview: str) -> bool:
    return bool(_MAPPING.search(preview) and _NODE_FIELD.search(preview))


def is_conversation(record: object) -> bool:
    if not isinstance(record, dict) or record.keys() & {"speaker", "role", "messages"}:
        return False
    return isinstance(record.get("mapping"), dict)


def threads(conversation: dict[str, Any], stored_id: StoredId | None = None) -> list[Thread]:
    """Split a conversation into threads that share no message. The first opens with its title."""
    try:
        answers = _answers(conversation["mapping"])
    except (AttributeError, TypeError):
        raise InvalidInput("Its `mapping` is not as ChatGPT writes it. Export it again.") from None
    if not answers[None]:
        return []
    name = str(conversation.get("conversation_id") or conversation.get("id") or answers[None][0].id)
    said = chat.render({"content": conversation.get("title")})
    title = Node(None, chat.TITLE, said, _time(conversation.get("create_time")))
    found = [Thread(name, [title], None)]
    shown = _shown(conversation)
    for thread in found:
        while following := answers[thread.nodes[-1].id]:
            fork = thread.name, len(thread.nodes)
            stored = stored_id(*fork) if stored_id and len(following) > 1 else None
            # Off the line that it showed last, ChatGPT opens the newest answer.
            own = max(reversed(following), key=lambda node: (node.id == stored, node.id in shown))
            found += [Thread(f"{name}~{n.id}", [n], fork) for n in following if n is not own]
            thread.nodes.append(own)
    return found


def _shown(conversation: dict[str, Any]) -> set[str]:
    """Return the ids of the messages that the user saw last."""
    mapping, key, found = conversation["mapping"], conversation.get("current_node"), set()
    while isinstance(key, str) and key in mapping:
        found.add(key)
        key = mapping[key].get("parent")
    return found


def _answers(mapping: dict[str, Any]) -> defaultdict[str | None, list[Node]]:
    """Return the messages that follow each, oldest first, passing over empty nodes."""
    children = defaultdict(list)
    for key, node in mapping.items():
        children[node.get("parent") if node.get("parent") in mapping else None].append(key)
    answers: defaultdict[str | None, list[Node]] = defaultdict(list)
    reached: list[tuple[str, str | None]] = [(key, None) for key in children[None]]
    for key, follows in reached:
        if node := _node(key, mapping[key].get("message")):
            answers[follows].append(node)
        reached += [(child, key if node else follows) for child in children[key]]
    began: dict[str | None, float] = {}
    for key, _ in reversed(reached):  # A hidden message has no time, but those after it have.
        own = (mapping[key].get("message") or {}).get("create_time")
        began[key] = own or min(map(began.__getitem__, children[key]), default=math.inf)
    if unreached := mapping.keys() - began.keys():
        shown = validation.quoted(min(unreached))
        raise InvalidInput(f"The parents of the message {shown} form a circle. Export it again.")
    for nodes in answers.values():
        nodes.sort(key=lambda node: began[node.id])
    return answers


def _node(key: str, message: dict[str, Any] | None) -> Node | None:
    if not message:
        return None
    author, content = message.get("author") or {}, message.get("content") or {}
    role, kind = str(author.get("role")), content.get("content_type")
    if kind == "reasoning_recap":  # "Thought for 5 seconds"
        return None
    metadata = message.get("metadata") or {}
    parts = list(_parts(content))
    if kind in _CUSTOM_INSTRUCTIONS:
        role = "system"
    else:  # Older exports keep the custom instructions here.
        parts += _parts(metadata.get("user_context_message_data"))
    if not any(parts) and not metadata.get("attachments"):
        return None
    parts += [
        {"type": "file", "filename": each.get("name"), "file_id": each.get("id")}
        for each in metadata.get("attachments") or []
        if not str(each.get("mime_type") or each.get("mimeType")).startswith("image/")
    ]
    said = chat.render({"content": parts})
    fields: dict[str, Any] = {"content": _without_widgets(said.text)}
    if role == "tool":
        fields |= {"role": role, "name": author.get("name")}
    elif role == ASSISTANT and (tool := message.get("recipient")) not in (None, "all"):
        fields = {"function_call": {"name": tool, "arguments": said.text}}
    whole = chat.render(fields)._replace(format1_text=None, omitted=said.omitted)
    speaker = REASONING if kind == "thoughts" else role
    return Node(key, speaker, whole, _time(message.get("create_time")))


def _without_widgets(text: str) -> str:
    """Replace each widget with the words that it shows. A citation shows none."""

    def shown(widget: re.Match[str]) -> str:
        space, kind, fields = widget[1], widget[2], widget[3].split("\ue202")[1:]
        match json_text.parse("".join(fields)) if kind.endswith("entity") else None:
            case [_, str(name), *_]:
                return space + name
        words = [each for each in fields if not _SOURCE_ID.fullmatch(each)]
        return f" {' '.join(words)}" if words and not kind.endswith("cite") else ""

    return _WIDGET.sub(shown, text).translate(_OTHER_MARKS)


def _parts(content: object) -> Iterator[object]:
    """Yield the texts and the files in a message's content, whatever its `content_type`."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, list):
        for each in content:
            yield from _parts(each)
    elif isinstance(content, Mapping) and content.get("asset_pointer"):
        yield {"type": content.get("content_type"), "asset_pointer": content["asset_pointer"]}
    elif isinstance(content, Mapping):
        # In an order that no export changes, and that puts a title or a summary first.
        keys = sorted(content.keys() - _MARKUP_KEYS, reverse=True)
        yield from _parts([content[key] for key in keys])


def _time(seconds: Any) -> str | None:
    with suppress(TypeError, ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
    return None

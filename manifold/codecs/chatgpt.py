"""ChatGPT's `conversations.json`, in which a conversation is a tree of messages.

The oldest answer to each message goes on in the same conversation, and each later one starts a
branch. Which of them the user saw last plays no part, so a later export only ever adds turns.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from manifold import validation
from manifold.codecs import chat
from manifold.errors import InvalidInput
from manifold.schemas.exchanges import ASSISTANT, REASONING

_MAPPING = re.compile(r'"mapping"\s*:\s*\{')
_NODE_FIELD = re.compile(r'"(children|parent)"\s*:')
_CUSTOM_INSTRUCTIONS = ("user_editable_context", "model_editable_context")
_MARKUP_KEYS = {"content_type", "language", "response_format_name", "source_analysis_msg_id"}
_MARKUP_KEYS |= {"tether_id", "direction", "decoding_id"}
# Citations are marked with private-use characters, which would stick to the words beside them.
_CITATION_MARKS = dict.fromkeys(range(0xE200, 0xE207), " ")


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


def threads(conversation: dict[str, Any]) -> list[Thread]:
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
    for thread in found:
        while following := answers[thread.nodes[-1].id]:
            fork = thread.name, len(thread.nodes)
            found += [Thread(f"{name}~{node.id}", [node], fork) for node in following[1:]]
            thread.nodes.append(following[0])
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
    fields: dict[str, Any] = {"content": said.text.translate(_CITATION_MARKS)}
    if role == "tool":
        fields |= {"role": role, "name": author.get("name")}
    elif role == ASSISTANT and (tool := message.get("recipient")) not in (None, "all"):
        fields = {"function_call": {"name": tool, "arguments": said.text}}
    whole = chat.render(fields)._replace(format1_text=None, omitted=said.omitted)
    speaker = REASONING if kind == "thoughts" else role
    return Node(key, speaker, whole, _time(message.get("create_time")))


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

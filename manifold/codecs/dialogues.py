"""Transcripts with a whole conversation to a record: OpenAI's `messages`, and ShareGPT."""

import json
import re
from typing import Any

from manifold import validation
from manifold.codecs import chat
from manifold.errors import InvalidInput
from manifold.schemas import hashing

Fields = dict[str, Any]

_OPENING = re.compile(r'"\s*(messages|conversations?)\s*"\s*:\s*\[\s*\{', re.IGNORECASE)
_SHAREGPT_TURN = re.compile(r'"\s*(from|value)\s*"\s*:', re.IGNORECASE)
_LISTS = ("messages", "conversations", "conversation")
_NAMES = ("conversation", "conversation_id", "id")


def looks_like(preview: str) -> bool:
    return bool(_OPENING.search(preview) and _SHAREGPT_TURN.search(preview))


def is_bare_message(record: object) -> bool:
    keys = _plain(record).keys()
    return "role" in keys and not keys & {"conversation", "speaker", "text", *_LISTS}


def turns(record: object) -> list[Fields] | None:
    """As lines of Manifold's own transcript, or None if the record is no conversation."""
    fields = _plain(record)
    key = next((key for key in _LISTS if isinstance(fields.get(key), list)), None)
    if key is None or fields.keys() & {"speaker", "role"}:
        return None
    found = [_turn(number, each) for number, each in enumerate(fields.pop(key), 1)]
    if found and (system := fields.pop("system", None)):
        found.insert(0, {"speaker": "system", "text": chat.message_text({"content": system})})
    key = next((key for key in _NAMES if fields.get(key) not in (None, "")), None)
    name = fields.pop(key) if key else _name_for(found)
    unknown = {f"conversation.{key}": None for key in fields}
    return [unknown | turn | {"conversation": name} for turn in found]


def _plain(record: object) -> Fields:
    items = record.items() if isinstance(record, dict) else ()
    return {key.strip().lower(): value for key, value in items}


def _turn(number: int, message: object) -> Fields:
    fields = _plain(message)
    speaker = fields.pop("role" if "role" in fields else "from", None)
    said = [key for key in ("content", "value", "tool_calls") if key in fields]
    if speaker is None or not said:
        raise InvalidInput(
            f"Message {number} is {validation.quoted(message)}. Each needs 'role' and 'content', or "
            "'from' and 'value'."
        )
    content = fields.pop("content" if "content" in fields else "value", None)
    content = str(content) if type(content) in (int, float) else content
    text = chat.message_text({"content": content, "tool_calls": fields.pop("tool_calls", None)})
    return fields | {"speaker": speaker, "text": text}


def _name_for(found: list[Fields]) -> str:
    """From what is said, so that it does not depend on the file or the place in it."""
    said = json.dumps([[str(turn["speaker"]).strip().casefold(), turn["text"]] for turn in found])
    return f"chat-{hashing.content_hash(said.encode())[:16]}"

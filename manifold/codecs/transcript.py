"""Transcript files. docs/ingest.md lists the fields.

A JSON record is one turn, or a whole conversation in OpenAI's `messages` form or ShareGPT's.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from manifold import limits, validation
from manifold.codecs import chat, text, u24
from manifold.errors import InvalidInput
from manifold.schemas import hashing
from manifold.schemas.turns import TurnDraft

Fields = dict[str, Any]
_Seen = dict[str, tuple[int, list[tuple[str, str]]]]
"""For each conversation's name, its line and the (speaker, text) of its turns."""

_MESSAGE_LIST = re.compile(r'"\s*(messages|conversations?)\s*"\s*:\s*\[\s*\{', re.IGNORECASE)
_SHAREGPT_TURN = re.compile(r'"\s*(from|value)\s*"\s*:', re.IGNORECASE)
_MESSAGE_LIST_KEYS = ("messages", "conversations", "conversation")
_NAME_KEYS = ("conversation", "conversation_id", "id")
_TURN_FIELD = re.compile(
    r"""["'](conversation|speaker|role)\s*["']\s*:\s*[^\s\[{]""", re.IGNORECASE
)
_FIELD_ALIASES = {"role": "speaker", "content": "text"}
_FIELDS = {"conversation", "speaker", "text", "id", "time", "request_id", "parent", "tokenizer"}
_FIELDS |= {"token_ids", *_FIELD_ALIASES}


def looks_like(preview: str) -> bool:
    """Whether the start of a file, from `text.preview`, has a transcript's fields."""
    return bool(
        _TURN_FIELD.search(preview)
        or (_MESSAGE_LIST.search(preview) and _SHAREGPT_TURN.search(preview))
    )


def decode(data: bytes) -> Iterator[TurnDraft]:
    """Yield each turn in file order. An error names its line."""
    seen: _Seen = {}
    for line, record in _records(text.decode(data)):
        try:
            if (lines := _conversation_turns(record)) is None:
                yield _turn(line, _required_fields(record))
            elif turns := [_turn(line, _required_fields(fields)) for fields in lines]:
                yield from turns if _is_new(turns, seen) else ()
        except InvalidInput as error:
            raise type(error)(f"Line {line}: {error}") from None


def _records(content: str) -> Iterator[tuple[int, object]]:
    """Return each record with its line. An array of bare chat messages becomes one record."""
    if content.lstrip().startswith("["):
        records = list(text.json_records(content))
        if records and all(_is_bare_message(record) for _, record in records):
            return iter([(records[0][0], {"messages": [record for _, record in records]})])
        return iter(records)
    return text.json_records(content)


def _is_new(turns: list[TurnDraft], seen: _Seen) -> bool:
    """Note a conversation in `seen`, and return False if it is an exact repeat.

    Two different records under one name are refused, since they would run together as one
    conversation.
    """
    name, content = turns[0].conversation, [(turn.speaker, turn.text) for turn in turns]
    if name not in seen:
        seen[name] = turns[0].line, content
        return True
    if seen[name][1] != content:
        raise InvalidInput(
            f"Another conversation is called {validation.quoted(name)}, on line {seen[name][0]}. "
            "Give each its own id, or none."
        )
    return False


def _required_fields(record: object) -> Fields:
    """Return a turn's fields under their usual names. A required one must not be absent."""
    if not isinstance(record, dict):
        raise InvalidInput(
            f"A turn is a JSON object, not {validation.quoted(record)}. Mend the line."
        )
    fields = _normalized(record)
    for other, usual in _FIELD_ALIASES.items():
        if other in fields:
            fields.setdefault(usual, fields[other])
    if fields.get("text", "") is None:
        fields["text"] = ""  # A reply that only calls a tool has null content.
    missing = [key for key in ("conversation", "speaker", "text") if fields.get(key) is None]
    if missing:
        raise InvalidInput(
            f"The turn has no {' or '.join(map(repr, missing))}. Every turn needs "
            "'conversation', 'speaker' (or 'role') and 'text' (or 'content')."
        )
    return fields


def _turn(line: int, fields: Fields) -> TurnDraft:
    requests = fields.get("request_id")
    passes = [
        _optional_label(request, "request_id")
        for request in (requests if isinstance(requests, list) else [requests])
    ]
    return TurnDraft(
        line=line,
        conversation=_label(fields["conversation"], "conversation"),
        speaker=_label(fields["speaker"], "speaker"),
        text=validation.text(fields["text"], "'text'", limits.TEXT_LENGTH),
        id=_optional_label(fields.get("id"), "id"),
        time=_optional_label(fields.get("time"), "time"),
        request_ids=tuple(dict.fromkeys(filter(None, passes))),
        parent=_optional_label(fields.get("parent"), "parent"),
        tokenizer=_optional_label(fields.get("tokenizer"), "tokenizer"),
        tokens=_tokens(fields.get("token_ids")),
        unknown_fields=frozenset(fields.keys() - _FIELDS),
    )


def _tokens(token_ids: object) -> bytes | None:
    if isinstance(token_ids, list):
        token_ids = list(map(text.int_if_whole, token_ids))
    return None if token_ids is None else u24.encode(token_ids)


def _label(value: object, key: str) -> str:
    """Read a label as text. It may be a number: conversation 7, turn 12, a Unix time."""
    value = text.int_if_whole(value)
    return validation.label(str(value) if type(value) in (int, float) else value, repr(key)).strip()


def _optional_label(value: object, key: str) -> str | None:
    return None if value is None or value == "" else _label(value, key)


def _is_bare_message(record: object) -> bool:
    keys = _normalized(record).keys()
    return "role" in keys and not keys & {"conversation", "speaker", "text", *_MESSAGE_LIST_KEYS}


def _conversation_turns(record: object) -> list[Fields] | None:
    """Split a whole conversation into the fields of its turns. Other records give None."""
    fields = _normalized(record)
    key = next((key for key in _MESSAGE_LIST_KEYS if isinstance(fields.get(key), list)), None)
    if key is None or fields.keys() & {"speaker", "role"}:
        return None
    found = [_message_fields(number, each) for number, each in enumerate(fields.pop(key), 1)]
    if found and (system := fields.pop("system", None)):
        found.insert(0, {"speaker": "system", "text": chat.message_text({"content": system})})
    key = next((key for key in _NAME_KEYS if fields.get(key) not in (None, "")), None)
    name = fields.pop(key) if key else _name_from_content(found)
    unknown = {f"conversation.{key}": None for key in fields}
    return [unknown | turn | {"conversation": name} for turn in found]


def _message_fields(number: int, message: object) -> Fields:
    fields = _normalized(message)
    speaker = fields.pop("role" if "role" in fields else "from", None)
    content_keys = [key for key in ("content", "value", "tool_calls") if key in fields]
    if speaker is None or not content_keys:
        raise InvalidInput(
            f"Message {number} is {validation.quoted(message)}. Each needs 'role' and 'content', "
            "or 'from' and 'value'."
        )
    content = fields.pop("content" if "content" in fields else "value", None)
    content = str(content) if type(content) in (int, float) else content
    words = chat.message_text({"content": content, "tool_calls": fields.pop("tool_calls", None)})
    return fields | {"speaker": speaker, "text": words}


def _name_from_content(found: list[Fields]) -> str:
    """Name a conversation by a hash of its turns, so that it has that name in any file."""
    content = json.dumps(
        [[str(turn["speaker"]).strip().casefold(), turn["text"]] for turn in found]
    )
    return f"chat-{hashing.content_hash(content.encode())[:16]}"


def _normalized(record: object) -> Fields:
    items = record.items() if isinstance(record, dict) else ()
    return {key.strip().lower(): value for key, value in items}

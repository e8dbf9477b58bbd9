"""Transcript files. docs/reference/formats.md lists the fields.

A JSON record is one turn, or a whole conversation: a list of messages, or ChatGPT's tree of them.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from manifold import limits, validation
from manifold.codecs import chat, chatgpt, message_shapes, text, u24
from manifold.errors import InvalidInput
from manifold.schemas import hashing
from manifold.schemas.exchanges import REASONING
from manifold.schemas.turns import TurnDraft

Fields = dict[str, Any]
_Seen = dict[tuple[str | None, str], tuple[int, list[tuple[str, str]]]]
"""For each conversation's scope and name, its line and the (speaker, text) of its turns."""

_MESSAGE_LIST = re.compile(r'"\s*(messages|conversations?)\s*"\s*:\s*\[\s*\{', re.IGNORECASE)
_GEMINI_CONTENTS = re.compile(r'"contents"\s*:\s*\[\s*\{\s*"parts"')
_BARE_LIST = re.compile(r"(\[\s*){1,2}\{")
_SPEAKER_WITHOUT_ROLE = re.compile(
    r'"from"\s*:\s*"(human|gpt|user)"|"type"\s*:\s*"human"|"HumanMessage"'
)
_MESSAGE_WITHOUT_ROLE = re.compile(
    r'"\s*(from|value)\s*"\s*:|"type"\s*:\s*"(human|ai)"|"HumanMessage"', re.IGNORECASE
)
_MESSAGE_LIST_KEYS = ("messages", "conversations", "conversation", "contents")
_SYSTEM_KEYS = ("system", "systeminstruction", "system_instruction")
_NAME_KEYS = ("conversation", "conversation_id", "id")
_TURN_FIELD = re.compile(
    r"""["'](conversation|speaker|role)\s*["']\s*:\s*[^\s\[{]""", re.IGNORECASE
)
_FIELD_ALIASES = {"role": "speaker", "content": "text"}
_FIELDS = {"conversation", "speaker", "text", "id", "time", "request_id", "parent", "tokenizer"}
_FIELDS |= {"scope", "token_ids", *_FIELD_ALIASES, *chat.CONTENT_FIELDS}


def looks_like(preview: str) -> bool:
    """Whether the start of a file, from `text.preview`, has a transcript's fields."""
    return bool(
        _TURN_FIELD.search(preview)
        or (_MESSAGE_LIST.search(preview) and _MESSAGE_WITHOUT_ROLE.search(preview))
        or (_BARE_LIST.match(preview) and _SPEAKER_WITHOUT_ROLE.search(preview))
        or _GEMINI_CONTENTS.search(preview)
        or chatgpt.looks_like(preview)
    )


def decode(data: bytes, stored_id: chatgpt.StoredId | None = None) -> Iterator[TurnDraft]:
    """Yield each turn in file order. An error names its line.

    With `stored_id`, a tree of messages is split into conversations as it was before.
    """
    seen: _Seen = {}
    for line, record in _records(text.decode(data)):
        try:
            if chatgpt.is_conversation(record):
                conversations = [
                    _thread_turns(line, each, record.get("scope"))
                    for each in chatgpt.threads(record, stored_id)
                ]
            elif (turns := _conversation_turns(line, record)) is not None:
                conversations = [turns]
            else:
                yield from _turns(line, _required_fields(record))
                continue
            for turns in conversations:
                yield from turns if turns and _is_new(turns, seen) else ()
        except InvalidInput as error:
            raise type(error)(f"Line {line}: {error}") from None


def as_format1(turns: list[TurnDraft]) -> list[TurnDraft]:
    """Return a conversation's turns as a store of format 1 would hold them."""
    return [
        turn if turn.format1_text is None else replace(turn, text=turn.format1_text)
        for turn in turns
        if not turn.is_split_off
    ]


def _records(content: str) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line. A list of bare chat messages is one record."""
    records = text.json_records(content)
    if content.lstrip().startswith("["):
        first = list(islice(records, 1))
        if first and _is_bare_message(first[0][1]):
            whole = [*first, *records]
            are_bare = all(_is_bare_message(record) for _, record in whole)
            first = [(whole[0][0], [record for _, record in whole])] if are_bare else whole
        records = chain(first, records)
    for line, record in records:
        if not isinstance(record, list):
            yield line, record
        elif record and _is_bare_message(record[0]):
            yield line, {"messages": record}
        else:
            yield from ((line, each) for each in record)


def _is_new(turns: list[TurnDraft], seen: _Seen) -> bool:
    """Note a conversation in `seen`, and return False if it is an exact repeat.

    Two different records under one name are refused, since they would run together as one
    conversation.
    """
    name, content = turns[0].conversation, [(turn.speaker, turn.text) for turn in turns]
    if (key := (turns[0].scope, name)) not in seen:
        seen[key] = turns[0].line, content
        return True
    if seen[key][1] != content:
        raise InvalidInput(
            f"Another conversation is called {validation.quoted(name)}, on line {seen[key][0]}. "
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
    if "text" not in fields and fields.keys() & {"tool_calls", "function_call", "refusal"}:
        fields.setdefault("content", None)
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


def _turns(line: int, fields: Fields) -> list[TurnDraft]:
    """Draft a line's turn, after one for any reasoning. A plain `text` is taken as it stands."""
    words = fields["text"]
    is_plain = isinstance(words, str) and not fields.keys() & chat.CONTENT_FIELDS
    if is_plain or not isinstance(words, str | list | dict):
        return [_turn(line, fields)]
    said = chat.render(fields | {"role": fields["speaker"], "content": words})
    format1_text = words if isinstance(words, str) and words != said.text else None
    return _with_reasoning(line, fields, said._replace(format1_text=format1_text))


def _with_reasoning(line: int, fields: Fields, said: chat.Rendered) -> list[TurnDraft]:
    turn = _turn(line, {k: v for k, v in fields.items() if k != "name"} | {"text": said.text})
    if said.omitted or said.format1_text is not None:
        turn = replace(turn, omitted=said.omitted, format1_text=said.format1_text)
    if not said.reasoning:
        return [turn]
    thought = validation.text(said.reasoning, "The reasoning", limits.TEXT_LENGTH)
    reasoning = TurnDraft(
        line,
        turn.conversation,
        REASONING,
        thought,
        time=turn.time,
        scope=turn.scope,
        is_split_off=True,
    )
    return [reasoning, turn]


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
        scope=_optional_label(fields.get("scope"), "scope"),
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
    fields = _normalized(record)
    is_more = fields.keys() & {"conversation", "speaker", "text", *_MESSAGE_LIST_KEYS}
    return not is_more and message_shapes.is_message(fields)


def _conversation_turns(line: int, record: object) -> list[TurnDraft] | None:
    """Draft the turns of a whole conversation. Other records give None."""
    fields = _normalized(record)
    key = next((key for key in _MESSAGE_LIST_KEYS if isinstance(fields.get(key), list)), None)
    if key is None or fields.keys() & {"speaker", "role"}:
        return None
    messages = message_shapes.as_chat([_normalized(each) or each for each in fields.pop(key)])
    found = [_message_fields(number, each) for number, each in enumerate(messages, 1)]
    for system in [fields.pop(key, None) for key in _SYSTEM_KEYS]:
        if found and system:
            words = system.get("parts", system) if isinstance(system, dict) else system
            found.insert(0, {"role": "system", "content": words})
    key = next((key for key in _NAME_KEYS if fields.get(key) not in (None, "")), None)
    said = [(each["role"], chat.render(each)) for each in found]
    name, former = (fields.pop(key), None) if key else _names_from_content(said)
    shared = {"scope": fields.pop("scope", None)}
    shared |= {f"conversation.{key}": None for key in fields}
    turns = [
        turn
        for each, (speaker, rendered) in zip(found, said, strict=True)
        for turn in _with_reasoning(
            line, shared | each | {"conversation": name, "speaker": speaker}, rendered
        )
    ]
    return [replace(turn, format1_conversation=former) for turn in turns] if former else turns


def _message_fields(number: int, message: object) -> Fields:
    fields = message if isinstance(message, dict) else {}
    if fields.get("role") is None or not fields.keys() & chat.CONTENT_FIELDS:
        raise InvalidInput(
            f"Message {number} is {validation.quoted(message)}. Each needs 'role' and 'content', "
            "or 'from' and 'value'."
        )
    content = fields.get("content")
    return fields | {"content": str(content)} if type(content) in (int, float) else fields


def _names_from_content(said: list[tuple[object, chat.Rendered]]) -> tuple[str, str | None]:
    """Name a conversation by a hash of its messages, so that it has that name in any file.

    Its name in a store of format 1 comes second, where that differs.
    """
    now, then = [], []
    for speaker, each in said:
        role = str(speaker).strip().casefold()
        now.append([role, each.text, each.reasoning] if each.reasoning else [role, each.text])
        then.append([role, each.text if each.format1_text is None else each.format1_text])
    return _content_name(now), None if now == then else _content_name(then)


def _content_name(content: object) -> str:
    return f"chat-{hashing.content_hash(json.dumps(content).encode())[:16]}"


def _thread_turns(line: int, thread: chatgpt.Thread, scope: object) -> list[TurnDraft]:
    turns = [
        turn
        for node in thread.nodes
        for turn in _with_reasoning(
            line,
            {
                "conversation": thread.name,
                "speaker": node.speaker,
                "id": node.id,
                "time": node.time,
                "scope": scope,
            },
            node.said,
        )
    ]
    return [replace(turns[0], branches_from=thread.branches_from), *turns[1:]]


def _normalized(record: object) -> Fields:
    items = record.items() if isinstance(record, dict) else ()
    return {key.strip().lower(): value for key, value in items}

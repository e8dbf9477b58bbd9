"""The transcript file: JSON Lines, a turn a line. docs/ingest.md lists the fields."""

import re
from collections.abc import Iterator
from typing import Any

from manifold import limits, validation
from manifold.codecs import dialogues, text, u24
from manifold.errors import InvalidInput
from manifold.schemas.turns import TurnDraft

_OPENING = re.compile(r"""["'](conversation|speaker|role)\s*["']\s*:\s*[^\s\[{]""", re.IGNORECASE)
_OTHER_SPELLINGS = {"role": "speaker", "content": "text"}
_FIELDS = {"conversation", "speaker", "text", "id", "time", "request_id", "parent", "tokenizer"}
_FIELDS |= {"token_ids", *_OTHER_SPELLINGS}


def looks_like(preview: str) -> bool:
    return _OPENING.search(preview) is not None or dialogues.looks_like(preview)


def decode(data: bytes) -> Iterator[TurnDraft]:
    whole: dict[str, tuple[int, list[tuple[str, str]]]] = {}
    for line, record in _records(text.decode(data)):
        try:
            if (lines := dialogues.turns(record)) is None:
                yield _turn(line, _fields(record))
            elif turns := [_turn(line, _fields(fields)) for fields in lines]:
                yield from turns if _is_first(turns, whole) else ()
        except InvalidInput as error:
            raise type(error)(f"Line {line}: {error}") from None


def _records(content: str) -> Iterator[tuple[int, object]]:
    """A file that is one array of chat messages is one conversation."""
    if content.lstrip("\ufeff \t\n").startswith("["):
        records = list(text.json_records(content))
        if records and all(dialogues.is_bare_message(record) for _, record in records):
            return iter([(records[0][0], {"messages": [record for _, record in records]})])
        return iter(records)
    return text.json_records(content)


def _is_first(turns: list[TurnDraft], whole: dict[str, tuple[int, list[tuple[str, str]]]]) -> bool:
    """Two records under one name would otherwise run together as one conversation."""
    name, said = turns[0].conversation, [(turn.speaker, turn.text) for turn in turns]
    if name not in whole:
        whole[name] = turns[0].line, said
        return True
    if whole[name][1] != said:
        raise InvalidInput(
            f"Another conversation is called {validation.quoted(name)}, on line {whole[name][0]}. "
            "Give each its own id, or none."
        )
    return False


def _fields(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise InvalidInput(
            f"A turn is a JSON object, not {validation.quoted(record)}. Mend the line."
        )
    fields = {key.strip().lower(): value for key, value in record.items()}
    for other, usual in _OTHER_SPELLINGS.items():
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


def _turn(line: int, fields: dict[str, Any]) -> TurnDraft:
    requests = fields.get("request_id")
    passes = [
        _optional(request, "request_id")
        for request in (requests if isinstance(requests, list) else [requests])
    ]
    return TurnDraft(
        line=line,
        conversation=_label(fields["conversation"], "conversation"),
        speaker=_label(fields["speaker"], "speaker"),
        text=validation.text(fields["text"], "'text'", limits.TEXT_LENGTH),
        id=_optional(fields.get("id"), "id"),
        time=_optional(fields.get("time"), "time"),
        request_ids=tuple(dict.fromkeys(filter(None, passes))),
        parent=_optional(fields.get("parent"), "parent"),
        tokenizer=_optional(fields.get("tokenizer"), "tokenizer"),
        tokens=_tokens(fields.get("token_ids")),
        unknown_fields=frozenset(fields.keys() - _FIELDS),
    )


def _tokens(token_ids: object) -> bytes | None:
    if isinstance(token_ids, list):
        token_ids = list(map(_without_point, token_ids))
    return None if token_ids is None else u24.encode(token_ids)


def _without_point(value: object) -> object:
    """Data frames write whole numbers as 7.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _label(value: object, key: str) -> str:
    """Labels are often written as numbers: conversation 7, turn 12, a Unix time."""
    value = _without_point(value)
    return validation.label(str(value) if type(value) in (int, float) else value, repr(key)).strip()


def _optional(value: object, key: str) -> str | None:
    return None if value is None or value == "" else _label(value, key)

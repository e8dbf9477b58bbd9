r"""JSON as a reader sees it: `Zürich` for `Z\u00fcrich`, and a real line break for `\n`.

Quotes and backslashes stay escaped, so a lenient parser still reads the same value.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from manifold.codecs.text import int_if_whole

DECODER = json.JSONDecoder(strict=False)
"""Reads JSON whose strings hold raw line breaks."""
NOT_JSON = object()

_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)("?)', re.DOTALL)
_OBJECT_START = re.compile(r'[\s\[]*+\{\s*+"')
_FIRST_KEY = re.compile(r'\{\s*+"')
_EXACT_FLOATS = 2**53


def parse(text: str, decoder: json.JSONDecoder = DECODER) -> Any:
    """Return the value of JSON text, or `NOT_JSON`."""
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def readable(value: object) -> str:
    """Write a value as readable JSON. Text is changed only if it is JSON, whole or cut short."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    is_json = "\\" in text and (_OBJECT_START.match(text) or _is_json(text))
    return _unescape_strings(text) if is_json else text


def readable_within(text: str) -> str:
    """Like `readable`, but also for JSON that comes after other words. It cannot be undone."""
    if "\\" not in text or not (start := _FIRST_KEY.search(text)):
        return readable(text)
    return text[: start.start()] + _unescape_strings(text[start.start() :])


def canonical(value: object) -> str:
    """Like `readable`, but give one text for a value, however it was spaced, ordered or escaped."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    parsed = parse(text, _CANONICAL_DECODER)
    return readable(text if parsed is NOT_JSON else json.dumps(parsed, ensure_ascii=False))


def strict(text: str) -> str:
    """Undo `readable`, so that any parser takes the JSON. Other text is returned as it is."""
    if not _is_json(text):
        return text
    return _rewrite_strings(text, lambda value: json.dumps(strict(value), ensure_ascii=False)[1:-1])


def _unescape_strings(text: str) -> str:
    """Undo the escapes in each quoted string, and in any JSON that such a string holds."""

    def rewrite(value: str) -> str:
        return readable(value).replace("\\", r"\\").replace('"', r"\"").replace("\0", r"\u0000")

    return _rewrite_strings(text, rewrite)


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "[", '"')) and parse(text) is not NOT_JSON


def _rewrite_strings(text: str, rewrite: Callable[[str], str]) -> str:
    def replace(match: re.Match[str]) -> str:
        value = parse(f'"{match[1]}"')
        return match[0] if value is NOT_JSON else f'"{rewrite(value)}{match[2]}'

    return _STRING.sub(replace, text)


def _sorted_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("A repeated key would lose its first value.")
    return dict(sorted(fields.items()))


def _number(text: str) -> object:
    """Read 1.0 as 1, which is how a JavaScript client sends it back."""
    number = float(text)
    return int_if_whole(number) if abs(number) < _EXACT_FLOATS else number


_CANONICAL_DECODER = json.JSONDecoder(
    strict=False, object_pairs_hook=_sorted_object, parse_float=_number
)

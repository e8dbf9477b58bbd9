"""Validate plain arguments, for Python, the shell and HTTP alike, and format values for messages.

Each validator returns the checked value or raises `InvalidInput`. Its `what` names the argument in
the message.
"""

import math
import operator
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, cast
from urllib.parse import urlsplit

from manifold import limits
from manifold.errors import InvalidInput, TooLarge

TimeLike = datetime | float | str
"""A moment: a datetime, Unix seconds, or ISO 8601 text. Without a zone it is UTC."""

# Control characters, line separators, and the marks that reorder right-to-left text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_FIRST_MOMENT = datetime(1, 1, 1, tzinfo=UTC).timestamp()
_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def quoted(value: object) -> str:
    """Format a user's value for a message: escaped, and cut if it is long."""
    try:
        shown = repr(value[:241] if isinstance(value, str | bytes | list) else value)
    except (RecursionError, ValueError):  # Too deep, or a number with too many digits.
        shown = f"a huge {type(value).__name__}"
    return shown if len(shown) <= 240 else f"{shown[:240]}..."


def escape(text: str) -> str:
    """Replace control characters with their escape sequences, such as `\\x1b`."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """Format a count with its noun, such as `1 State` or `1,200 States`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_ranges(layers: Iterable[int]) -> str:
    """Format layer numbers as ranges, such as `-1 to 4, 12`."""
    steps = groupby(enumerate(sorted(set(layers))), lambda pair: pair[1] - pair[0])
    runs = [[layer for _, layer in run] for _, run in steps]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def whole_number(value: object, what: str, low: int, high: int) -> int:
    """Check for an integer from `low` to `high` inclusive. A bool is not one."""
    try:
        number = None if isinstance(value, bool) else operator.index(cast(Any, value))
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise InvalidInput(
            f"{what} must be a whole number from {low} to {high:,}, not {quoted(value)}."
        )
    return number


def layer_number(value: object) -> int:
    """Check for a layer number, where -1 is the embedding."""
    return whole_number(value, "The layer", -1, limits.LAYER)


def one_of(value: object, choices: Any, what: str) -> Any:
    """Check that `value` is one of the strings of the Literal type `choices`."""
    allowed = choices.__args__
    if not isinstance(value, str) or value not in allowed:
        raise InvalidInput(f"{quoted(value)} is not a {what}. Use one of: {', '.join(allowed)}.")
    return value


def pairs(value: Any, what: str, example: str) -> list[tuple[Any, Any]]:
    """Check for a mapping or a list of pairs, and return the pairs."""
    try:
        return [(a, b) for a, b in (value.items() if isinstance(value, Mapping) else value)]
    except (TypeError, ValueError):
        raise InvalidInput(f"{what} must be {example}, or a list of such pairs.") from None


def text(value: object, what: str, limit: int = limits.LABEL_LENGTH) -> str:
    """Check for a string that encodes as UTF-8. Raises `TooLarge` past `limit` characters."""
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be text, not {quoted(value)}.")
    if len(value) > limit:
        raise TooLarge(f"{what} has {len(value):,} characters; the limit is {limit:,}. Shorten it.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"{what} holds a broken character, {value[error.start]!r}. Remove it or save the "
            "text as UTF-8."
        ) from None
    return value


def label(value: object, what: str) -> str:
    """Check for text that can identify something: it is not blank, and holds no NUL."""
    checked = text(value, what)
    if not checked.strip() or "\0" in checked:
        raise InvalidInput(f"{what} cannot be {quoted(checked)}. Give some printable text.")
    return checked


def unix_seconds(value: TimeLike, what: str) -> float:
    """Convert a datetime, ISO 8601 text or a number to Unix seconds."""
    try:
        seconds = _seconds(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not _FIRST_MOMENT <= seconds < _LAST_MOMENT:
        raise InvalidInput(
            f"{what} must be Unix seconds or an ISO 8601 time such as 2026-08-29T19:45:00Z, "
            f"not {quoted(value)}."
        )
    return seconds


def _seconds(value: TimeLike) -> float:
    if isinstance(value, str):
        moment = value.strip()
        if re.fullmatch(r"\d{4}(-\d\d)?", moment):
            moment = f"{moment}-01-01"[:10]
        # Eight digits are a compact date, not a moment in 1970.
        is_number = re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", moment) and not re.fullmatch(
            r"\d{8}", moment
        )
        value = float(moment) if is_number else datetime.fromisoformat(moment)
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    return float(value)


def is_host_and_port(address: str) -> bool:
    """Return whether a text is an address without its scheme, such as `lab:9000`."""
    return bool(re.fullmatch(r"([\w.-]{1,253}|\[[0-9a-fA-F:]{2,39}\]):\d{1,5}/?", address))


def url(value: object, example: str, key_setting: str) -> str:
    """Check for an HTTP or HTTPS address, and return it without a closing slash.

    An address is shown in messages and kept in stores, so it may hold nothing that could be a key.
    `key_setting` says where a key belongs instead.
    """
    address = text(value, "The URL").strip()
    if "@" in address or "?" in address:
        raise InvalidInput(
            f"A URL cannot carry keys, a password or a query. For a key, set {key_setting}."
        )
    try:
        parts = urlsplit(address)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not address.isprintable():
        if is_host_and_port(address):
            example = f"{urlsplit(example).scheme}://{address}"
        raise InvalidInput(f"{quoted(address)} is not a URL. Try {example}.")
    return address.rstrip("/")


def bearer_header(key: str | None) -> dict[str, str]:
    """Return the `Authorization` header for a key, or no header if there is none."""
    if key and not (key.isascii() and key.isprintable()):
        raise InvalidInput("The key holds a line break or a non-ASCII character. Check it.")
    return {"Authorization": f"Bearer {key.strip()}"} if key else {}

"""A State's metadata: its types, its reserved keys, and values from Python, a sheet or the shell.

A *label* is an entry whose key is not reserved, and so is the user's.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Annotated, Any, Literal
from uuid import UUID

import numpy as np
from pydantic import Field, FiniteFloat, StrictBool, TypeAdapter, ValidationError

from manifold import limits, validation
from manifold.errors import InvalidInput, TooLarge
from manifold.schemas.base import FailFastList, Record

Value = str | bool | int | float
"""A label's value. `True` is not `1`, while `1` equals `1.0`.

None and NaN leave the key out. A date becomes ISO 8601 text, a list or a dict JSON text, and an
infinity or an integer past 64 bits plain text. A `ClassLabel` column keeps its number, with its
name under `KEY_name`, and a column whose name is reserved becomes `file.NAME`.
"""
Metadata = dict[str, Value]
Changes = dict[str, Value | None]
"""Labels to set. None removes one."""

RESERVED = frozenset(
    {
        # An engine's deposit.
        *("format", "engine", "model", "tier", "token_reduce", "span", "layer_step", "token_step"),
        *("session", "request_id", "created_at", "truncated", "dtypes", "built_from", "text_rows"),
        *("num_captured_positions", "num_tokens", "num_prompt_tokens"),
        # A file of arrays.
        *("key", "place", "sample", "mask", "folder", "reading", "file_format", "sinks_in_mean"),
        *("exported_id", "exported_name", "exported_conversation", "exported_session"),
        *("exported_source", "exported_key", "exported_place", "exported_scopes"),
        # A derived or mapped State.
        *("recipe", "separation", "rows_left_out", "map"),
    }
)
"""The keys that Manifold or an engine writes, besides `manifold.*`. Their values are text."""

IN_FILE = "manifold.labels"
"""The entry of an uploaded safetensors header that holds a JSON list of `Labels`."""

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,40})(\.[0-9]{1,60})?([eE][-+]?[0-9]{1,3})?")
_CODE = re.compile(r"[0-9]+[eE][0-9]+")  # Such as 2310009E13. A program writes 1e+13.
_BOOLEANS = {"true": True, "false": False}
_MISSING = {"na", "n/a", "#n/a", "nan", "null"}
_INTEGERS = range(-(2**63), 2**63)
_STORED = TypeAdapter[Metadata](
    dict[str, str | StrictBool | Annotated[int, Field(strict=True)] | FiniteFloat]
)
_UPLOADED = TypeAdapter(
    Annotated[
        FailFastList[dict[Literal["text", "metadata"], Any]],
        Field(max_length=limits.UPLOADED_STATES),
    ]
)


class Labels(Record):
    """The text and the metadata of one State."""

    text: str | None = None
    metadata: Metadata = Field(default={})


class LabelList(Record):
    labels: FailFastList[Labels]


def is_reserved(key: str) -> bool:
    return key in RESERVED or key.startswith("manifold.")


def column_key(name: str) -> str:
    """Return the key for a table's column or a file's array: `file.NAME` if that is reserved."""
    return f"file.{name}" if is_reserved(name) else name


def from_json(text: str, what: str) -> Metadata:
    """Parse the metadata that an exported file carries."""
    try:
        found = _STORED.validate_json(text)
    except ValidationError:
        raise InvalidInput(f"{what} is broken. Export the State again.") from None
    return found | {key: as_text(found[key]) for key in found.keys() & RESERVED}


def from_header(header: Mapping[str, str]) -> list[Labels] | None:
    """Read and check the labels in the header of an uploaded safetensors file, if it has any."""
    if IN_FILE not in header:
        return None
    try:
        rows = _UPLOADED.validate_json(header[IN_FILE])
    except ValidationError:
        raise InvalidInput(
            f'{IN_FILE} must be JSON such as [{{"text": "Hi", "metadata": {{"label": 1}}}}], with '
            "an object for each State."
        ) from None
    return [labels_of(row.get("text"), row.get("metadata")) for row in rows]


def checked(given: object) -> Changes:
    """Check a caller's labels, and make their values plain. A missing value becomes None."""
    if not isinstance(given, Mapping):
        raise InvalidInput(
            f"Metadata must be a dict such as {{'label': 1}}, not {validation.quoted(given)}."
        )
    found = {}
    for key, value in given.items():
        if is_reserved(validation.label(key, "A metadata key")):
            raise InvalidInput(
                f"Manifold writes the metadata key {key!r} itself. Use another, such as "
                f"{column_key(key)!r}."
            )
        found[key] = value_of(value, key)
    require_small(found)
    return found


def labels_of(text: object, given: object) -> Labels:
    """Check the text and the labels that a caller gives a new State. Either may be missing."""
    if not isinstance(text, str) and value_of(text, "text") is None:
        words = None
    else:
        words = str(validation.text(text, "A State's text", limits.TEXT_LENGTH))
    return Labels(text=words, metadata={} if given is None else present(checked(given)))


def present(changes: Mapping[str, Value | None]) -> Metadata:
    return {key: value for key, value in changes.items() if value is not None}


def without_words(metadata: Metadata) -> Metadata:
    """Leave out the labels that are text, since any of them may hold a sentence."""
    return {k: v for k, v in metadata.items() if is_reserved(k) or not isinstance(v, str)}


def require_small(metadata: Mapping[str, Value | None]) -> None:
    """Refuse labels that pass the limits for one State."""
    length = sum(len(key) + len(str(value)) for key, value in metadata.items())
    if length > limits.METADATA_LENGTH or len(metadata) > limits.METADATA_KEYS:
        longest = max(metadata, key=lambda key: len(str(metadata[key])))
        raise TooLarge(
            f"A State's metadata may have {limits.METADATA_KEYS:,} keys and "
            f"{limits.METADATA_LENGTH:,} characters, and this has {len(metadata):,} and "
            f"{length:,}. Leave some out, such as {validation.quoted(longest)}."
        )


def value_of(given: Any, key: str = "metadata") -> Value | None:
    """Convert a cell to a value, or to None if it is missing.

    What has no type of its own becomes text: a date in ISO 8601, and a list or a dict in JSON.
    """
    try:
        plain = _plain(given)
    except (TypeError, ValueError, RecursionError):
        raise InvalidInput(
            f"The value of {validation.quoted(key)} is a {type(given).__name__}, which metadata "
            "cannot hold. Make it text or a number, or leave it out."
        ) from None
    if isinstance(plain, list | dict):
        plain = json.dumps(plain, ensure_ascii=False)
    if isinstance(plain, str) and not plain.isascii():
        validation.text(plain, f"The value of {validation.quoted(key)}", len(plain))
    return plain  # type: ignore[no-any-return]


def _plain(given: Any) -> Any:
    """Convert a value to what JSON holds exactly. Raises TypeError if there is no such form."""
    match given:
        case None | bool():
            return given
        case Enum():
            return _plain(given.value)
        case str():
            return str(given)
        case int():
            return int(given) if int(given) in _INTEGERS else str(given)
        case float() | np.floating():
            # By way of its digits, so that a float32's 0.1 is not 0.10000000149.
            number = float(given if isinstance(given, float) else str(given))
            return number if math.isfinite(number) else None if math.isnan(number) else str(number)
        case _ if type(given).__name__ in ("NAType", "NaTType"):  # pandas.
            return None
        case _ if type(given).__name__ in ("Interval", "Period"):
            return str(given)
        case np.datetime64() | np.timedelta64():
            return None if np.isnat(given) else str(given)
        case date() | time():
            return given.isoformat()
        case Decimal():
            return None if given.is_nan() else parse_value(str(given))
        case timedelta() | UUID() | PurePath():
            return str(given)
        case bytes():
            return given.decode()
        case Mapping():
            return {str(key): _plain(value) for key, value in given.items()}
        case list() | tuple() | set() | frozenset():
            is_ordered = isinstance(given, Sequence)
            return [_plain(each) for each in (given if is_ordered else sorted(given, key=str))]
    return _plain(_unwrapped(given))


def _unwrapped(given: Any) -> Any:
    """Take a value or a list out of Arrow, NumPy, torch, pandas or Polars. A float32 stays one."""
    for method in ("as_py", "to_pylist", "tolist", "to_list"):
        if hasattr(given, method):
            found = getattr(given, method)()
            kind = str(getattr(given, "dtype", getattr(given, "type", ""))).lower()
            if kind not in ("float", "float32", "torch.float32"):
                return found
            narrow = np.array(found, np.float32)
            return list(narrow) if narrow.ndim else narrow[()]
    raise TypeError


def column_values(column: Any) -> list[Any]:
    """List the cells of a column of any library."""
    if isinstance(column, np.ndarray):
        return list(column)
    try:
        return list(_unwrapped(column))
    except TypeError:
        return list(column)
    except ValueError:  # Python's times have no nanoseconds, which Arrow's may have.
        return list(column.cast("string").to_pylist())


def same(a: Value | None, b: Value | None) -> bool:
    """Compare two values by type too: True is not 1, while 1 is 1.0."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def as_text(value: Value) -> str:
    """Write a value as it is typed in the shell: `pos`, `1`, `0.5` or `true`."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_value(text: str) -> Value:
    """Read typed text as a boolean or a number if that loses nothing. Double quotes keep text."""
    if len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1]
    if not (number := _NUMBER.fullmatch(text)):
        return _BOOLEANS.get(text.lower(), text)
    if not (number[2] or number[3]):
        return int(text) if int(text) in _INTEGERS else text
    digits = len(Decimal(text).normalize().as_tuple().digits)
    return float(text) if Decimal(f"{float(text):.{digits - 1}e}") == Decimal(text) else text


def parse_pair(pair: str) -> tuple[str, Value]:
    """Read the shell's `key=value`."""
    key, equals, text = pair.partition("=")
    if not (equals and key.strip()):
        raise InvalidInput(f"{validation.quoted(pair)} is not key=value, as in label=pos.")
    return key.strip(), parse_value(text)


def parse_column(cells: Iterable[str]) -> list[Value | None]:
    """Give a sheet's column one type: numbers or booleans if no cell loses by it, or else text.

    So one `007` keeps all the codes as text, and `1.10` beside `1.1` keeps all the versions. An
    empty cell is missing, and so is `NA` or `NaN` in a column that is not text.
    """
    listed = list(cells)
    known = {cell.strip() for cell in listed if cell.strip().lower() not in ("", *_MISSING)}
    typed = {cell: cell if _CODE.fullmatch(cell) else parse_value(cell) for cell in known}
    kinds = set(map(type, typed.values()))
    are_numbers = kinds <= {int, float} and len(set(map(repr, typed.values()))) == len(typed)
    if typed and (are_numbers or kinds == {bool}):
        return [typed.get(cell.strip()) for cell in listed]
    return [cell or None for cell in listed]

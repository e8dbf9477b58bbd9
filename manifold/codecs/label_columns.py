"""States' labels as the columns of a table, each of one type, and back again without loss."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from manifold.schemas import metadata
from manifold.schemas.metadata import Value

BUILT_IN = (
    *("id", "name", "model", "layer", "site", "policy", "dtype", "row"),
    *("conversation", "session", "source", "key", "place", "token_id", "text"),
)
"""The columns that come before the labels. `vector` comes after them."""

_PREFIX = "metadata."
_EXACT_IN_FLOAT = 2**53

Kind = Literal["bool", "int64", "float64", "string", "mixed"]


def gather(rows: Sequence[Mapping[str, Value]]) -> dict[str, list[Value | None]]:
    """Turn each State's metadata into a column for each label, by its name in a table."""
    columns: defaultdict[str, list[Value | None]] = defaultdict(lambda: [None] * len(rows))
    for number, row in enumerate(rows):
        for key, value in row.items():
            columns[key][number] = value
    return {_name_of(key): cells for key, cells in columns.items() if not metadata.is_reserved(key)}


def _name_of(key: str) -> str:
    # A key that has the prefix gets it again, so that no two keys share a name.
    return _PREFIX + key if key in (*BUILT_IN, "vector") or key.startswith(_PREFIX) else key


def key_of(name: str) -> str:
    """Return the label's key for a column of an exported table."""
    return metadata.column_key(name.removeprefix(_PREFIX) or name)


def kind_of(cells: Sequence[Value | None]) -> Kind:
    """Return the one type that holds all these values exactly, or else `mixed`."""
    types = set(map(type, cells)) - {type(None)}
    if types == {int, float}:
        are_exact = all(abs(cell) <= _EXACT_IN_FLOAT for cell in cells if isinstance(cell, int))
        return "float64" if are_exact else "mixed"
    kinds: dict[type, Kind] = {bool: "bool", int: "int64", float: "float64", str: "string"}
    return kinds[types.pop()] if len(types) == 1 else "mixed"


def encode(value: Value) -> str:
    """Write a cell of a mixed column: as JSON, except for text that could not be taken for that."""
    is_plain = isinstance(value, str) and decode(value) is value
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)


def decode(cell: str) -> Value:
    """Read a cell of a mixed column."""
    if not cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            value: Value | None = json.loads(cell)
            return cell if value is None else value
    return cell

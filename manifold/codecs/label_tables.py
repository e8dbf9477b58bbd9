"""Labels from a table: a data frame, Arrow data, a Hugging Face dataset, columns or rows."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from manifold import validation
from manifold.errors import InvalidInput
from manifold.schemas import metadata
from manifold.schemas.metadata import Changes, Labels, Metadata

Column = tuple[Any, Any]
"""A name, and cells that can be listed."""
Classes = Mapping[str, Sequence[str]]
"""The name of each class, in the order of their numbers, by column."""


def columns_of(given: Any) -> list[Column] | None:
    """Return the columns of a data frame, a dataset or Arrow data, or None for anything else."""
    if hasattr(given, "iloc"):  # Arrow would refuse a column of pandas that mixes types.
        if given.ndim == 1:
            return None
        levels = [name for name in given.index.names if name is not None and name not in given]
        return [*((name, given.index.get_level_values(name)) for name in levels), *given.items()]
    if hasattr(given, "__arrow_c_stream__"):
        rows = pa.chunked_array(given)
        if pa.types.is_struct(rows.type):
            return list(zip((field.name for field in rows.type), rows.flatten(), strict=True))
    elif hasattr(given, "features") and hasattr(given, "__len__"):
        return [(name, _dataset_column(given, name)) for name in given.column_names]
    return None


def _dataset_column(dataset: Any, name: str) -> Any:
    """Read a dataset's column, and undo its widening of float32, which adds false digits."""
    is_narrow = getattr(dataset.features[name], "dtype", None) == "float32"
    return np.array(list(dataset[name]), np.float32) if is_narrow else dataset[name]


def class_names(given: Any) -> Classes:
    """Return the names of each `ClassLabel` column, from a dataset or its Arrow schema."""
    if isinstance(features := getattr(given, "features", None), Mapping):
        return {name: each.names for name, each in features.items() if hasattr(each, "int2str")}
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        features = json.loads(given.schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: each["names"]
            for name, each in features.items()
            if isinstance(each, dict) and each.get("_type") == "ClassLabel"
        }
    return {}


def from_columns(
    columns: Sequence[Column], count: int, classes: Classes | None = None
) -> list[Metadata]:
    """Return the labels of each of a table's `count` rows.

    A column in `classes` keeps its numbers, and their names go under `KEY_name`.
    """
    keys = [_key(name, number) for number, (name, _) in enumerate(columns, 1)]
    rows: list[Metadata] = [{} for _ in range(count)]
    for key, (name, column) in zip(keys, columns, strict=True):
        values = [metadata.value_of(cell, key) for cell in metadata.column_values(column)]
        if len(values) != count:
            raise InvalidInput(
                f"The column {key!r} has {len(values):,} cells, for "
                f"{validation.counted(count, 'row')}. Give it one for each."
            )
        named = dict(enumerate((classes or {}).get(name, ()))) if f"{key}_name" not in keys else {}
        for row, value in zip(rows, values, strict=True):
            if value is not None and key in row:
                raise InvalidInput(f"Two columns would both be the label {key!r}. Rename one.")
            if value is not None:
                row[key] = value
            if isinstance(value, int) and value in named:
                row[f"{key}_name"] = named[value]
    for row in rows:
        metadata.require_small(row)
    return rows


def for_rows(texts: Any, table: Any) -> list[Labels] | None:
    """Pair the `texts` and the `metadata` that a caller gives for the rows of a matrix."""
    if texts is None and table is None:
        return None
    listed = None if texts is None else _cells(texts, "texts")
    rows = [None] * len(listed or ()) if table is None else _rows(table)
    if listed is not None and len(listed) != len(rows):
        raise InvalidInput(
            f"There are {len(listed):,} texts, and metadata for {len(rows):,}. Give one of each "
            "for every row, with None for what is missing."
        )
    return list(map(metadata.labels_of, listed or [None] * len(rows), rows))


def to_annotate(given: Any, count_states: Callable[[], int]) -> Changes | list[Changes]:
    """Read labels for all the States of a selection, or a table with a row for each of them.

    In a dict, an array or a series has a value for each State, and anything else is one for all.
    """
    if not isinstance(given, Mapping):
        if (columns := columns_of(given)) is None:
            return list(map(metadata.checked, _cells(given, "Metadata that is no dict")))
        given = dict(columns)
        arrays = set(given)
    else:
        arrays = {key for key, value in given.items() if _is_array(value)}
    lengths = {k: len(v) for k, v in given.items() if isinstance(v, list | tuple) and len(v) > 1}
    if lengths and not arrays.issuperset(lengths):
        count = count_states()
        if unclear := [key for key in lengths if lengths[key] == count and key not in arrays]:
            raise InvalidInput(
                f"The list for {validation.quoted(unclear[0])} is as long as the selection. To "
                "give each State one of its values, pass it as a NumPy array. To give them all "
                "the whole list, pass it as JSON text."
            )
    shared = metadata.checked({key: given[key] for key in given if key not in arrays})
    cells = {key: metadata.column_values(given[key]) for key in given if key in arrays}
    if len({*map(len, cells.values())}) > 1:
        raise InvalidInput("The arrays differ in length. Give each a value for every State.")
    rows = (dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True))
    return [shared | metadata.checked(row) for row in rows] if cells else shared


def _is_array(value: object) -> bool:
    """Return whether it is an array or a column of NumPy, torch, pandas, Polars or Arrow."""
    is_column = hasattr(value, "to_list") or hasattr(value, "to_pylist")
    return is_column or getattr(value, "ndim", 0) > 0


def _rows(table: Any) -> Sequence[object]:
    columns = list(table.items()) if isinstance(table, Mapping) else columns_of(table)
    if columns is None:
        return _cells(table, "metadata")
    columns = [(name, _cells(column, f"The column {name!r}")) for name, column in columns]
    return from_columns(columns, len(columns[0][1]) if columns else 0, class_names(table))


def _cells(column: Any, what: str) -> list[Any]:
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Iterable):
        raise InvalidInput(
            f"{what} must list a value for each row, and is {validation.quoted(column)}."
        )
    return metadata.column_values(column)


def _key(name: object, number: int) -> str:
    text = str(name) if str(name).strip() else f"column_{number}"
    return metadata.column_key(validation.label(text, "A column's name"))

"""Prompts and their labels, from a list, from a table in memory, or from a file of either."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from manifold import validation
from manifold.codecs import chat, label_tables, message_shapes, prompts, text
from manifold.codecs.label_tables import Classes, Column
from manifold.errors import InvalidInput
from manifold.schemas.metadata import Metadata, Value, column_values, parse_column, value_of

Prompt = str | Sequence[Mapping[str, Any]]

_USUAL_COLUMNS = ("prompt", "text", "messages", "conversations")
_DELIMITERS = {"csv": text.DELIMITERS, "tsv": "\t", "tab": "\t"}
_FIRST_ROWS = 20
_FENCED = re.compile(rb"\s*+```(?:csv|tsv|jsonl?)?(\r?\n.*\n)```\s*+", re.DOTALL)
"""A table that was copied from a chat, with its Markdown fence."""
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
# `1,234` may be a thousand, and `1,2` or `0,2` a list of two classes. These can be neither.
_DECIMAL_COMMA = re.compile(r"-0,[0-9]+|-?[0-9]+,0[0-9](?:[0-9]{2,})?|0,[0-9]{3,}")
_NO_HEADER = (
    " If the file has no header and a prompt on each line, end it in .txt, or if those hold tabs, "
    'write each as {"prompt": "..."}.'
)


class PromptList(NamedTuple):
    """Prompts, each with the labels that the other columns of its table give it."""

    prompts: list[Prompt]
    labels: list[Metadata]


def from_value(given: Any, column: str | None = None) -> PromptList:
    """Read one text, a list of prompts or of rows, a dict of columns, or any other table.

    `column` names the column of prompts, where there are columns.
    """
    if isinstance(given, str):
        given = [given]
    elif isinstance(given, Mapping):
        if any(hasattr(each, "column_names") for each in given.values()):
            raise InvalidInput(f"That holds several datasets. Give one of {_listed([*given])}.")
        if given and all(map(_is_column, given.values())):
            return _from_columns(list(given.items()), column)
        given = [given]
    classes = label_tables.class_names(given)
    if (columns := label_tables.columns_of(given)) is not None:
        return _from_columns(columns, column, classes)
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidInput(f"Give some text, a list or a table, not {validation.quoted(given)}.")
    return _from_records(list(enumerate(column_values(given), 1)), "Row", column, classes)


def from_file(data: bytes, name: str, column: str | None = None) -> PromptList:
    """Read Parquet, Arrow, CSV, TSV, JSON or JSON Lines, or else a prompt from each line."""
    suffix = name.lower().rpartition(".")[2]
    if suffix != "txt" and (fenced := _FENCED.fullmatch(data)):
        data = fenced[1]
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidInput("It is a workbook or an archive. Save its sheet as CSV UTF-8.")
    if data.startswith((b"PAR1", b"ARROW1")) and b"\0" in data:
        found = _from_arrow_file(data, column)
    elif delimiters := _DELIMITERS.get(suffix) or _sheet_delimiter(data, name, column):
        found = _from_sheet(text.decode(data), delimiters, column)
    else:
        records = prompts.records(data, name)
        if len(records) == 1 and isinstance(records[0][1], dict):
            found = from_value(records[0][1], column)
        else:
            found = _from_records(records, "Line", column)
    if not found.prompts:
        raise InvalidInput("It is empty. Write a prompt on each line.")
    return found


def _from_records(
    records: list[tuple[int, Any]], unit: str, column: str | None, classes: Classes | None = None
) -> PromptList:
    """Read numbered records: prompts, rows, or the messages of one chat."""
    values = [record for _, record in records]
    if column is None and _is_chat(values) and not any("conversation" in each for each in values):
        return PromptList([_prompt(values, "It")], [{}])
    rows = [row if isinstance(row, Mapping) else {} for row in values]
    names = list(dict.fromkeys(key for row in rows for key in row))
    if column is not None and values and not names:
        raise InvalidInput("These prompts are not in a table, so they have no text column to name.")
    chosen = _choose(names, column) if names else None
    found = [
        _prompt(record.get(chosen) if isinstance(record, Mapping) else record, f"{unit} {number}")
        for number, record in records
    ]
    others = [(name, [row.get(name) for row in rows]) for name in names if name != chosen]
    return PromptList(found, label_tables.from_columns(others, len(found), classes))


def _from_columns(
    columns: list[Column], column: str | None, classes: Classes | None = None
) -> PromptList:
    chosen = _choose([name for name, _ in columns], column)
    cells = column_values(dict(columns)[chosen])
    others = [each for each in columns if each[0] != chosen]
    labels = label_tables.from_columns(others, len(cells), classes)
    # A frame keeps the empty rows that end a sheet. Leaving those out moves no other row.
    while others and len(cells) > 1 and not labels[-1] and _is_missing(cells[-1]):
        del cells[-1], labels[-1]
    return PromptList([_prompt(cell, f"Row {n}") for n, cell in enumerate(cells, 1)], labels)


def _is_missing(cell: Any) -> bool:
    return not _is_list(cell) and value_of(cell, "prompt") in (None, "")


def _from_arrow_file(data: bytes, column: str | None) -> PromptList:
    import pyarrow.parquet as pq

    try:
        if data.startswith(b"ARROW1"):
            return from_value(pa.ipc.open_file(data).read_all(), column)
        return from_value(pq.ParquetFile(pa.BufferReader(data)).read(), column)
    except (pa.ArrowException, OSError) as error:
        raise InvalidInput(f"It is damaged ({error}). Write it again.") from None


def _sheet_delimiter(data: bytes, name: str, column: str | None) -> str | None:
    """Return the delimiter of a sheet under any name. Excel calls a tab-separated one `.txt`.

    Prose has commas too, so those count only under a header that names the prompts' column.
    """
    content = text.decode(data)
    if prompts.is_json(content, name):
        return None
    for delimiter in text.DELIMITERS:
        with suppress(csv.Error):
            reader = csv.reader(io.StringIO(content), delimiter=delimiter)
            rows = list(islice((row for row in reader if "".join(row).strip()), _FIRST_ROWS))
            wide = [row for row in rows if sum(bool(cell.strip()) for cell in row) > 1]
            if not wide:
                continue
            below = rows[rows.index(wide[0]) :]
            is_even = len(below) > 1 and len({*map(len, below)}) == 1
            if delimiter == "\t" and (_matching(wide[0], column) or (is_even and below == rows)):
                return delimiter
            if is_even and _matching(wide[0], column):
                return delimiter
    return None if column is None else text.DELIMITERS


def _from_sheet(content: str, delimiters: str, column: str | None) -> PromptList:
    names = _sheet_columns(content, delimiters, column)
    if not names:
        return PromptList([], [])
    # A lone column must be named too, or a sheet without a header would lose its first prompt.
    chosen = _choose(names, column, any_name=False)
    header, rows = text.csv_table(content, [chosen.lower()], delimiters)
    rows = [(n, cells + [""] * (len(header) - len(cells))) for n, cells in rows if any(cells)]
    at = [name.lower() for name in header].index(chosen.lower())
    if len(rows) > 1 and _is_total(rows[-1][1], at):
        raise InvalidInput(
            f"Row {rows[-1][0]} looks like the sheet's totals. Remove it, or if it is a prompt, "
            "move it up."
        )
    found = [_prompt(cells[at], f"Row {number}") for number, cells in rows]
    others = [
        (name, _sheet_column([cells[index] for _, cells in rows]))
        for index, name in enumerate(header)
        if index != at
    ]
    return PromptList(found, label_tables.from_columns(others, len(found)))


def _is_total(last: list[str], at: int) -> bool:
    """Return whether a row has "Total" for its prompt, and only figures beside that."""
    rest = "".join(cell for index, cell in enumerate(last) if index != at)
    return bool(_TOTAL.fullmatch(last[at]) and rest) and not any(map(str.isalpha, rest))


def _sheet_column(cells: list[str]) -> list[Value | None]:
    """Type a column, reading `0,5` as a number if some cell shows the comma to be decimal."""
    if any(map(_DECIMAL_COMMA.fullmatch, cells)) and not any("." in cell for cell in cells):
        numbers = parse_column(cell.replace(",", ".") for cell in cells)
        if not any(isinstance(each, str) for each in numbers):
            return numbers
    return parse_column(cells)


def _sheet_columns(content: str, delimiters: str, column: str | None) -> list[str]:
    """Return the cells of a sheet's header: its first row, unless that is a title over columns."""
    lines = [line.strip(text.INVISIBLE) for line in content.split("\n", _FIRST_ROWS)[:_FIRST_ROWS]]
    rows: list[list[str]] = []
    for line in lines:
        with suppress(csv.Error):
            splits = [next(csv.reader([line], delimiter=each), []) for each in delimiters]
            cells = max(([cell.strip() for cell in split] for split in splits), key=len)
            rows += [cells] if any(cells) and not line.lower().startswith("sep=") else []
    if not rows or _matching(rows[0], column):
        return next(iter(rows), [])
    return next((cells for cells in rows if sum(map(bool, cells)) > 1), rows[0])


def _matching(names: Sequence[Any], column: str | None) -> list[Any]:
    """Return the columns that are called `column`, or without one, those with a usual name."""
    wanted = _USUAL_COLUMNS if column is None else [str(column).strip().casefold()]
    exact = [name for name in names if name == column]
    return exact or [name for name in names if str(name).strip().casefold() in wanted]


def _choose(names: Sequence[Any], column: str | None, *, any_name: bool = True) -> Any:
    """Return the column that was asked for, or else `prompt`, a usual name, or the only one."""
    found = _matching(names, column or "prompt") or _matching(names, column)
    if len(found) == 1:
        return found[0]
    if column is None and any_name and len(names) == 1:
        return names[0]
    problem = "Which column holds the prompts?"
    if column is not None:
        problem = f"There is {'more than one' if found else 'no'} column {column!r}."
    cure = "" if any_name else _NO_HEADER
    raise InvalidInput(
        f"{problem} Name one of {_listed(names)} with --text-column, or text_column= in "
        f"Python.{cure}"
    )


def _prompt(cell: Any, place: str) -> Prompt:
    cell = column_values(cell) if _is_list(cell) else cell
    if isinstance(cell, str) and cell:
        return cell
    if not _is_chat(cell):
        raise InvalidInput(
            f"{place} has no prompt: {validation.quoted(cell)} is not some text or a list of chat "
            "messages. Fill it in, or remove it."
        )
    if all("role" in message and not {"parts", "value"} & message.keys() for message in cell):
        return list(cell)
    return chat.to_messages((each.speaker, each.text) for each in chat.parse_messages(cell))


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(message_shapes.is_message, value))


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_column(value: Any) -> bool:
    return _is_list(value) and not _is_chat(value)


def _listed(names: Sequence[object]) -> str:
    return ", ".join(map(validation.quoted, names[:12])) + (", ..." if len(names) > 12 else "")

"""Text files: bytes to text, and text to JSON or CSV records with their line numbers."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence

from manifold import validation
from manifold.errors import InvalidInput

INVISIBLE = "\ufeff\u200b\x1a"
"""What joining or pasting files leaves: byte-order marks, zero-width spaces, DOS's end of file."""
DELIMITERS = ",;\t"

_LINE_END = re.compile(r"\r(?:\r?\n)?")  # Python's csv writes CR CR LF on Windows.
_BETWEEN_RECORDS = re.compile(rf"[\s,{INVISIBLE}]*")
# Inside one array, a comma would stand between these.
_ARRAY_THEN_RECORD = re.compile(rf'\][ \t]*+\n[\s{INVISIBLE}]*+[\[{{"]')
# A raw tab inside a string has one possible meaning, so it is let through.
_DECODER = json.JSONDecoder(strict=False)
_LINES_BEFORE_HEADER = 20


class UnfinishedRecord(InvalidInput):
    """The text stops inside its last record, as it does while a writer is at work."""


def decode(data: bytes) -> str:
    """Decode UTF-8, or UTF-16 that has a byte-order mark, and turn every line end into LF.

    Nothing else is tried: one code page cannot be told from another, and a wrong guess would
    alter the text.
    """
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        content = _LINE_END.sub("\n", data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line = _LINE_END.sub("\n", before).count("\n") + 1
        raise InvalidInput(
            f"Line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8."
        ) from None
    if (nul := content.find("\0")) >= 0:
        line = content.count("\n", 0, nul) + 1
        raise InvalidInput(
            f"Line {line} has a NUL character, so the file is damaged, or is UTF-32 or UTF-16 "
            "without a byte-order mark. Save the file as UTF-8."
        )
    return content


def preview(head: bytes) -> str:
    """Return the ASCII characters at the start of a file, without leading space.

    JSON's punctuation and our field names are ASCII, so this tells a file's kind in any encoding,
    also one that `decode` goes on to refuse.
    """
    return head.replace(b"\0", b"").decode("ascii", "ignore").lstrip()


def json_records(text: str) -> Iterator[tuple[int, object]]:
    """Yield each JSON value with its line, from JSON Lines, indented records or one array.

    Raises `UnfinishedRecord` if only the last line is malformed, and otherwise `InvalidInput`.
    """
    offset = _next_record(text, 0)
    end = len(text)
    if text.startswith("[", offset) and not _ARRAY_THEN_RECORD.search(text):
        last = text.rfind("]")
        if last > 0 and _next_record(text, last + 1) == end:
            offset, end = _next_record(text, offset + 1), last
    line = text.count("\n", 0, offset) + 1
    while offset < end:
        try:
            value, after = _DECODER.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            raise _json_error(error, line, is_last="\n" not in text[offset:]) from None
        yield line, value
        after = _next_record(text, after)
        line += text.count("\n", offset, after)
        offset = after


def _next_record(text: str, offset: int) -> int:
    match = _BETWEEN_RECORDS.match(text, offset)
    return match.end() if match else offset


def _json_error(error: Exception, line: int, *, is_last: bool) -> InvalidInput:
    if not isinstance(error, json.JSONDecodeError):
        return InvalidInput(f"Line {line} is nested too deeply, or holds a huge number. Mend it.")
    if error.doc.split("\n", line)[line - 1].strip() == "{":
        line = error.lineno  # The record is indented over many lines.
    place = f" at column {error.colno}" if error.lineno == line else ""
    problem = f"Line {line} is not valid JSON ({error.msg.removesuffix(' at')}{place})."
    cure = "Mend it, or if the file is still being written, try again later."
    return (UnfinishedRecord if is_last else InvalidInput)(f"{problem} {cure}")


def int_if_whole(value: object) -> object:
    """Turn a JSON 7.0 into 7, since data frames write whole numbers as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def csv_records(
    text: str, required: Sequence[str], delimiters: str = DELIMITERS
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row below the header with its number, as cells by lower-case column name.

    `csv_table` says how the header is found.
    """
    header, rows = csv_table(text, required, delimiters)
    columns = [name.lower() for name in header]
    return ((number, dict(zip(columns, cells, strict=False))) for number, cells in rows)


def csv_table(
    text: str, required: Sequence[str], delimiters: str = DELIMITERS
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return a sheet's header, and the cells of each row below it, with the row's number.

    The header is the first line that names the `required` columns, so a title may stand above it.
    Its delimiter, a comma, semicolon or tab, is that of the file.
    """
    lines = io.StringIO(text.replace("\ufeff", "").rstrip(INVISIBLE)).readlines()
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    found = []
    try:
        start, delimiter, columns = _csv_header(lines, required, delimiters)
        rows = csv.reader(
            lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True
        )
        for number, cells in enumerate(rows, start + 2):
            if extra := "".join(cells[len(columns) :]).strip():
                raise InvalidInput(
                    f"Row {number} has {validation.quoted(extra)} beyond its last column. Put "
                    f"quotes around a value that contains {delimiter!r}, or name that column."
                )
            found.append((number, [cell.strip() for cell in cells[: len(columns)]]))
    except csv.Error as error:
        raise InvalidInput(f"The sheet is not valid CSV ({error}). Check its quotes.") from None
    return columns, found


def _csv_header(
    lines: list[str], required: Sequence[str], delimiters: str
) -> tuple[int, str, list[str]]:
    """Return the header's index, its delimiter and its column names."""
    for index, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in delimiters:
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            columns = [cell.strip().lower() for cell in cells]
            if set(required) <= set(columns):
                if twice := [name for name in required if columns.count(name) > 1]:
                    raise InvalidInput(f"The sheet has two `{twice[0]}` columns. Rename one.")
                return index, delimiter, [cell.strip() for cell in cells]
    lacking = " or ".join(f"a `{name}`" for name in required)
    raise InvalidInput(f"The sheet lacks {lacking} column. Name them in its first row.")

"""Text files, however they were saved."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence

from manifold.errors import InvalidInput

# What editors and `cat` leave between records: space, byte-order marks, commas, DOS's EOF.
_BETWEEN = re.compile(r"[\s\ufeff\u200b\x1a,]*")
_RETURNS_BEFORE_LF = re.compile(r"(?<!\r)\r++(?=\n)")  # Each run is tried once.
# A raw tab inside a string has one possible meaning, so it is let through.
_DECODER = json.JSONDecoder(strict=False)


class UnfinishedRecord(InvalidInput):
    """The text stops inside its last record, as it does while a writer is at work."""


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with line ends as LF."""
    encoding = json.detect_encoding(data)
    try:
        return _one_line_end(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = _one_line_end(data[: error.start].decode(encoding, "ignore")).count("\n") + 1
        # A legacy code page cannot be told from another, and a wrong guess would alter the text.
        raise InvalidInput(
            f"Line {line} is not valid {encoding.upper().removesuffix('-SIG')}. "
            "Save the file as UTF-8."
        ) from None


def preview(head: bytes) -> str:
    """The start of a file as text, good enough to tell what kind of file it is."""
    return head.decode(json.detect_encoding(head), "ignore")


def _one_line_end(text: str) -> str:
    return _RETURNS_BEFORE_LF.sub("", text).replace("\r", "\n") if "\r" in text else text


def json_records(text: str) -> Iterator[tuple[int, object]]:
    """Each JSON value with its line: from JSON Lines, indented records, or one array of them."""
    offset = _skip(text, 0)
    end = len(text)
    if text.startswith("[", offset) and text.rstrip().endswith("]"):
        offset, end = _skip(text, offset + 1), len(text.rstrip()) - 1
    line = text.count("\n", 0, offset) + 1
    while offset < end:
        try:
            value, after = _DECODER.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            raise _malformed(error, line, is_last="\n" not in text[offset:]) from None
        yield line, value
        after = _skip(text, after)
        line += text.count("\n", offset, after)
        offset = after


def _skip(text: str, offset: int) -> int:
    match = _BETWEEN.match(text, offset)
    return match.end() if match else offset


def _malformed(error: Exception, line: int, *, is_last: bool) -> InvalidInput:
    if not isinstance(error, json.JSONDecodeError):
        return InvalidInput(f"Line {line} is nested too deeply, or holds a huge number. Mend it.")
    if error.doc.split("\n", line)[line - 1].strip() == "{":
        line = error.lineno  # The record is indented over many lines.
    place = f" at column {error.colno}" if error.lineno == line else ""
    problem = f"Line {line} is not valid JSON ({error.msg.removesuffix(' at')}{place})."
    cure = "Mend it, or if the file is still being written, try again later."
    return (UnfinishedRecord if is_last else InvalidInput)(f"{problem} {cure}")


# MERGED: CSV with a header, however a spreadsheet saved it.


_LINES_BEFORE_HEADER = 20


def csv_records(content: str, needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its number. Whatever stands above the header, such as a title, is passed by."""
    lines = content.replace("\0", "").replace("\ufeff", "").split("\n")
    for start, line in enumerate(lines[:_LINES_BEFORE_HEADER]):
        delimiter = max(",;\t", key=line.count)
        names = [name.strip().strip('"').lower() for name in line.split(delimiter)]
        if set(needed) <= set(names):
            below = csv.reader(io.StringIO("\n".join(lines[start + 1 :])), delimiter=delimiter)
            try:
                for number, cells in enumerate(below, start + 2):
                    yield number, dict(zip(names, map(str.strip, cells), strict=False))
            except csv.Error as error:
                raise InvalidInput(
                    f"The sheet is not valid CSV ({error}). Save it again."
                ) from None
            return
    lacking = " or ".join(f"a `{name}`" for name in needed)
    raise InvalidInput(f"The sheet lacks {lacking} column. Name them in its first row.")

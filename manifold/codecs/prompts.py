"""Files of prompts: one on each line, or JSON records."""

import re

from manifold.codecs import text
from manifold.errors import InvalidInput

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# On any line, so that a title above the records is refused and does not make prompts of them.
_JSON_LINE = re.compile(
    rf'^[ \t{text.INVISIBLE}]*+(\{{\s*+["\']|\[\s*+(\[\s*+)?[{{"])', re.MULTILINE
)


def lines(data: bytes) -> list[tuple[int, str]]:
    """Return each line that is not blank, with its number."""
    stripped = (line.strip(text.INVISIBLE).strip() for line in text.decode(data).split("\n"))
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def is_json(content: str, name: str) -> bool:
    """Return whether a file's `name` has a JSON suffix, or any line starts like a record."""
    return name.lower().endswith(_JSON_SUFFIXES) or bool(_JSON_LINE.search(content))


def records(data: bytes, name: str) -> list[tuple[int, object]]:
    """Return a file's JSON records, or else its lines, each with its line number."""
    content = text.decode(data)
    if name.lower().endswith(_JSON_SUFFIXES):
        return list(text.json_records(content))
    if not is_json(content, name):
        return list(lines(data))
    try:
        return list(text.json_records(content))
    except InvalidInput as error:
        raise InvalidInput(
            f"{error} The file is read as JSON because a line starts like it. If that line is a "
            'prompt, write every line as {"prompt": "..."}.'
        ) from None

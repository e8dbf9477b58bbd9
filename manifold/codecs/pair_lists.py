"""Pair lists, as CSV or JSON Lines: a `source` ref, a `target` ref and an optional `group`."""

from collections.abc import Iterator

from manifold import validation
from manifold.codecs import text
from manifold.errors import InvalidInput

_REFS = ("source", "target")
_FIELDS = (*_REFS, "group")


def decode(data: bytes) -> Iterator[tuple[str, str, str | None]]:
    """Yield each pair as (source, target, group). An error names its line."""
    content = text.decode(data)
    is_json = content.lstrip().startswith(("{", "["))
    for line, record in text.json_records(content) if is_json else text.csv_records(content, _REFS):
        if not isinstance(record, dict):
            raise InvalidInput(
                f'Line {line} is not like {{"source": REF, "target": REF}}. Mend it.'
            )
        fields = {key.strip().lower(): value for key, value in record.items()}
        source, target, group = (_cell(fields.get(key), key, line) for key in _FIELDS)
        if not is_json and (not any(fields.values()) or (source.lower(), target.lower()) == _REFS):
            continue  # An empty row, or the header of a second file.
        if not source or not target:
            raise InvalidInput(f"Line {line} lacks a `source` or a `target`. Give a ref for each.")
        # A misspelt group would put one conversation on both sides, and nothing would show it.
        if "group" not in fields and (unknown := sorted(fields.keys() - {*_REFS, ""})):
            raise InvalidInput(
                f"Line {line} has {validation.quoted(unknown[0])}, but no `group`. Rename it if it "
                "says which pairs belong together, or else remove it."
            )
        yield source, target, group or None


def _cell(value: object, key: str, line: int) -> str:
    if value is None:
        return ""
    if key == "group" and isinstance(number := text.int_if_whole(value), int):
        return str(number)
    return validation.text(value, f"The {key} on line {line}").strip()

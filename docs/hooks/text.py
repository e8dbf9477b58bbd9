"""Write Markdown, and read what a docstring says of each argument or attribute."""

import re
from collections.abc import Iterable, Sequence

import griffe

_LISTS = (griffe.DocstringSectionParameters, griffe.DocstringSectionAttributes)


def prose(text: str) -> str:
    """Escape what Markdown would take for HTML or emphasis, outside code spans."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = [re.sub(r"[*\[]", r"\\\g<0>", part).replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table, or nothing if it has no rows."""
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(cell.split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells) if len(lines) > 2 else ""


def parse_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Return a docstring's running text, and its Args or Attributes by name."""
    sections = griffe.Docstring(docstring or "").parse("google", warnings=False)
    text = [each.value for each in sections if isinstance(each, griffe.DocstringSectionText)]
    items = [item for each in sections if isinstance(each, _LISTS) for item in each.value]
    return "\n\n".join(text), {item.name: item.description for item in items}

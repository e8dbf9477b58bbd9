"""How lists of records show in a terminal and in a notebook."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from manifold import validation

T = TypeVar("T")

SHOWN = 20
"""The most items of a list, and the most labels of an item, that are shown."""

_CELL_LENGTH = 120


class Listing(list[T]):
    """A list that shows only its start. In a notebook it is its items' `_table`."""

    def __repr__(self) -> str:
        items = [*map(repr, self[:SHOWN])]
        items += [f"... and {len(self) - SHOWN:,} more"] if len(self) > SHOWN else []
        return "[{}]".format(",\n ".join(items))

    def _repr_html_(self) -> str | None:
        shown: list[Any] = self[:SHOWN]
        if len(set(map(type, shown))) != 1 or not hasattr(shown[0], "_table"):
            return None
        more = f"; the first {SHOWN} are shown" if len(self) > SHOWN else ""
        return html_table(shown[0]._table(shown), self._summary() + more)

    def _summary(self) -> str:
        return validation.counted(len(self), type(self[0]).__name__)


def html_table(rows: Sequence[Mapping[str, object]], caption: str) -> str:
    """Make a table in which all text stays text. A column that has no value is left out."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [key for key in keys if any(row.get(key) is not None for row in rows)]

    def line(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_cell(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", map(row.get, columns)) for row in rows)
    # The classes keep Jupyter from reading dollar signs as formulas.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{_cell(caption)}</caption>'
        f"<thead>{line('th', columns)}</thead><tbody>{body}</tbody></table>"
    )


def one_line(text: str, length: int) -> str:
    """Collapse whitespace, and cut the text to `length` characters with an ellipsis."""
    line = " ".join(text.split())
    return line if len(line) <= length else f"{line[: length - 1]}…"


def _cell(value: object) -> str:
    return html.escape(
        validation.escape(one_line("" if value is None else str(value), _CELL_LENGTH))
    )

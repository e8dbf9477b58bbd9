"""CSV with a header, however a spreadsheet saved it."""

import csv
import io
from collections.abc import Iterator, Sequence

from manifold.schemas.errors import InvalidInput

_LINES_BEFORE_HEADER = 20


def rows(content: str, needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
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
